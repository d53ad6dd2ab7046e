#!/usr/bin/env bash
# Exports deepbet, strips the skull of the MNI152 template from Python and from C, and compares with PyTorch.
# Needs pip install ".[torch,onnx,demo]" deepbet, and writes into the current folder.
# Arguments narrow the instruction sets, as in: run.sh avx2
set -euo pipefail
here=$(dirname "$0")

python "$here/export.py" "$@"
python "$here/strip.py" mni152.nii mask_python.nii
gcc -O2 "$here/strip.c" -I. -L. -lfinder -loutliner -lm -Wl,-rpath,'$ORIGIN' -o strip
./strip mni152.nii mask_c.nii
python "$here/compare.py" mni152.nii mask_python.nii mask_c.nii
