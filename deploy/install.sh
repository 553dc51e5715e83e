#!/bin/sh
# Make the image's environment: install.sh FOLDER SOURCE cpu|cuda EXTRA,EXTRA
set -eu
folder=$1 source=$2 device=$3 extras=$4
case $device in
  cpu | cuda) ;;
  *) echo "DEVICE is $device; expected cpu or cuda" >&2; exit 2 ;;
esac
python3 -m venv "$folder"
pip() { "$folder/bin/python" -m pip --disable-pip-version-check --no-cache-dir "$@"; }
pip install "$source${extras:+[$extras]}"
if [ "$device" = cuda ] && pip show --quiet onnxruntime; then
  pip uninstall --yes onnxruntime # both packages have the same module
  pip install 'onnxruntime-gpu[cuda,cudnn]'
fi
install -m 755 "$(dirname "$0")/entry.sh" "$folder/bin/modelport-entry"
