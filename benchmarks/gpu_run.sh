#!/usr/bin/env bash
# Runs stages of gpu_check.py from the bundle that holds this script. It needs no network.
#   bash run RESULTS [STAGE...] [--seconds LIMIT]
# With no stage it runs `quick`. PYTHON names the interpreter, and python3 is the default.
set -euo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: bash run RESULTS [STAGE...]}"
results=$(cd "$1" && pwd)
shift
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')

# The bundle itself stays unchanged. A later run of the same bundle reuses the build.
name=$(cat "$bundle"/*.tar.* - <<<"$python" | cksum | cut -d ' ' -f 1)
work=${XDG_CACHE_HOME:-$HOME/.cache}/sparseconv/bundle-$name
mkdir -p "$work"
cd "$work"
export PYTHONPATH=$work:$work/peers SPARSECONV_DATA=$work/data

if [ ! -e built ]; then
  {
    "$python" -W ignore -m tarfile --extract "$bundle/peers.tar.xz" &
    "$python" -W ignore -m tarfile --extract "$bundle/sources.tar.gz"
    "$python" setup.py --quiet build_ext --inplace
    wait $!
    touch built
    echo "Unpacked and built in $SECONDS s"
  } 2>&1 | tee "$results/build.txt"
fi
if [[ "${1:--}" == -* ]]; then set -- quick "$@"; fi # Stages come before options.
exec "$python" benchmarks/gpu_check.py --results "$results" "$@"
