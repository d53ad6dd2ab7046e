"""Times an ONNX model against OpenVINO, in new processes and on sizes that they have never seen."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tvm_ops.onnx.layers import shapes_at
from tvm_ops.onnx.reading import read_model

_PROCESS = Path(__file__).with_name("model_process.py")
# In steps from the given size. The first process fills the cache, and the second is timed.
_FILLING = ((0, 0, 0), (1, 0, -1), (-1, 1, 1), (0, -1, -1))
_TIMED = ((0, 1, -1), (1, -1, 0), (-1, 0, 1), (1, 1, -1))
_TOLERANCE = 3e-2  # of the largest output. OpenVINO is 1e-2 from PyTorch on a few of deepbet's voxels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("library", type=Path, metavar="libNAME.so", nargs="?", help="its export, to time too")
    parser.add_argument("--size", type=int, nargs=3, metavar=("D", "H", "W"), required=True)
    parser.add_argument("--step", type=int, default=16, help="between the sizes that the model takes")
    args = parser.parse_args()
    source = read_model(args.model)
    filling, timed = (
        [shapes_at(source, (np.array(each) * args.step + args.size).tolist()) for each in steps]
        for steps in (_FILLING, _TIMED)
    )
    runs = [("openvino", args.model), ("onnx", args.model), *[("library", args.library)] * bool(args.library)]
    print(f"{'':10}{'start s':>9}{'new s':>9}{'repeat s':>9}{'peak MB':>9}")
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        for runner, path in runs:
            for calls in [filling, timed] if runner == "onnx" else [filling[:1], timed]:
                *seconds, peak_mb = _scan(folder, runner, path, calls)
            got, expected = (np.load(f"{folder}/{each}.npy") for each in (runner, "openvino"))
            if not (error := np.abs(got - expected).max() / np.abs(expected).max()) <= _TOLERANCE:
                raise RuntimeError(f"{runner} differs from OpenVINO by {error:.2g} of its largest output")
            print(f"{runner:10}{''.join(f'{each:9.2f}' for each in seconds)}{peak_mb:9.0f}", flush=True)


def _scan(folder: str, runner: str, path: Path, calls: list[list[tuple[int, ...]]]) -> list[float]:
    arguments = [runner, str(path), calls, f"{folder}/{runner}.npy", time.time()]
    done = subprocess.run(
        [sys.executable, "-P", _PROCESS, json.dumps(arguments)], stdout=subprocess.PIPE, check=True
    )
    return list(json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    main()
