#!/usr/bin/env bash
# Install the peers into a folder, each in an environment of its own: install_peers.sh FOLDER
# Needs Linux on x86_64, Java 17, and a Python 3.11 with a shared libpython for Triton's stub.
set -euo pipefail
peers=$(realpath -m "${1:?usage: install_peers.sh FOLDER}")
here=$(dirname "$0")

# pip cannot resolve MLServer's requirements, and uv can.
"${PYTHON:-python3.11}" -m venv "$peers/uv"
"$peers/uv/bin/pip" install --quiet uv
install() {
  "${PYTHON:-python3.11}" -m venv "$peers/$1"
  "$peers/uv/bin/uv" pip install --quiet --python "$peers/$1/bin/python" onnxruntime==1.32.0 "${@:2}"
}

install mosec mosec==0.9.8 orjson
install litserve litserve==0.2.19 orjson
# A newer uvloop kills its workers. The libraries have our versions, since both load the same pickles.
install mlserver mlserver==1.7.1 mlserver-sklearn==1.7.1 'uvloop<0.22' httptools \
  $(grep -E '^(scikit-learn|xgboost-cpu|lightgbm|pandas)==' "$(dirname "$0")/../constraints.txt")
install kserve kserve==0.21.0
install litellm 'litellm[proxy]==1.108.22'
"$here/install_torchserve.sh" "$peers/torchserve"
"$peers/torchserve/bin/pip" install --quiet onnxruntime==1.32.0 orjson

# The real Triton 2.51 and its Python backend are inside this wheel of NVIDIA's.
install triton nvidia-pytriton==0.7.0 'numpy<2'
site=$peers/triton/lib/python3.11/site-packages
home=$site/pytriton/tritonserver
cp "$home/python_backend_stubs/3.11/triton_python_backend_stub" "$home/backends/python/"
libpython=$("$peers/triton/bin/python" -c 'import sysconfig as s; print(s.get_config_var("LIBDIR"))')
cat > "$peers/tritonserver" << END
#!/bin/sh
export LD_LIBRARY_PATH="$site/nvidia_pytriton.libs:$libpython" PATH="$peers/triton/bin:\$PATH"
exec "$home/bin/tritonserver" --backend-directory "$home/backends" "\$@"
END
chmod +x "$peers/tritonserver"
