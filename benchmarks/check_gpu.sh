#!/bin/bash
# `make check-gpu`: the GPU tests and the GPU benchmark, with the machine's own Python and no network.
# With no CUDA device it rehearses: the same tests on the stand-in accelerator, and a tiny benchmark on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 wheels=$2
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT

# Nothing is installed into that Python: the wheels and a copy of stagewise go first on its path.
[ -d "$wheels" ] || { echo "error: $wheels/ is missing. Run \`make gpu-wheels\` where there is a network." >&2; exit 1; }
"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target "$packages" "$wheels"/*.whl
cp -r src/stagewise "$packages"
cp -r conf "$packages/stagewise"
export PYTHONPATH=$packages HF_HUB_OFFLINE=1 USE_HUB_KERNELS=NO PYTHONUNBUFFERED=1

if "$python" -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" 2>/dev/null; then
  chosen=(-m gpu) rehearse=()
else
  echo "There is no CUDA device, so this is a rehearsal."
  chosen=(-k standin) rehearse=(--rehearse)
fi
at_once=$(($(nproc) > 12 ? 6 : 2))
status=0
timeout -k 5 "${TEST_SECONDS:-260}" "$python" -m pytest -v --tb=short -p no:cacheprovider -n "$at_once" --dist worksteal \
  "${chosen[@]}" tests/devices/test_accelerator.py tests/devices/test_cuda.py || status=$?
timeout -k 5 190 "$python" benchmarks/gpu.py "${rehearse[@]}" || status=$?
echo "check-gpu ended with status $status after $SECONDS s."
exit $status
