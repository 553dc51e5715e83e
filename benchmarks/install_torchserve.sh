#!/usr/bin/env bash
# Install the real TorchServe 0.12 and modelport into one environment, so that both run a handler on
# the same libraries. TorchServe also needs Java 17 on the PATH.
set -euo pipefail
target=$(realpath -m "${1:?usage: install_torchserve.sh FOLDER}")

"${PYTHON:-python3}" -m venv "$target"
"$target/bin/pip" install --quiet torchserve==0.12.0 torch torchvision captum "$(dirname "$0")/.."
echo "$target"
