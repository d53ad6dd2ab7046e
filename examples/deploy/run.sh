#!/usr/bin/env bash
# Record, tune, export, and run from C. Needs tvm-ops on PATH, and writes into the current folder.
set -euo pipefail
here=$(dirname "$0")

python "$here/record.py"
tvm-ops tune edges.json --seconds "${TUNE_SECONDS:-5}"
tvm-ops export edges.json -o libedges.so "$@"
gcc "$here/main.c" -I. -L. -ledges -lm -Wl,-rpath,'$ORIGIN' -o edges
./edges
