#!/usr/bin/env bash
# Install the real Triton 2.51 and its Python backend, from NVIDIA's wheel, into a folder.
# Needs Linux on x86_64, and a Python 3.11 with a shared libpython, which Triton's stub links to.
set -euo pipefail
target=$(realpath -m "${1:?usage: install_triton.sh FOLDER}")

"${PYTHON:-python3.11}" -m venv "$target"
"$target/bin/pip" install --quiet nvidia-pytriton==0.7.0 'numpy<2'
site=$target/lib/python3.11/site-packages
home=$site/pytriton/tritonserver
cp "$home/python_backend_stubs/3.11/triton_python_backend_stub" "$home/backends/python/"
libpython=$("$target/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')

cat > "$target/tritonserver" << END
#!/bin/sh
export LD_LIBRARY_PATH="$site/nvidia_pytriton.libs:$libpython" PATH="$target/bin:\$PATH"
exec "$home/bin/tritonserver" --backend-directory "$home/backends" "\$@"
END
chmod +x "$target/tritonserver"
echo "$target/tritonserver"
