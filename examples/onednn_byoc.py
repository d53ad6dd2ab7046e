"""Offloads a small Relax network to oneDNN, exports it, and runs the export in a new process.

pip install ".[dnnl]"
python examples/onednn_byoc.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import tvm_ops.dnnl

# The new process needs TVM's runtime and oneDNN, but not tvm_ops.
RUN_EXPORT = """
import sys, numpy as np, tvm
from tvm import relax
library, scan, result = sys.argv[1:]
machine = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())
np.save(result, machine["main"](tvm.runtime.tensor(np.load(scan))).numpy())
"""


def network(shape: tuple[int, ...], random: np.random.Generator) -> tvm.IRModule:
    """conv + bias + ReLU, max pool and deconv + bias go to oneDNN. The sigmoid stays with TVM."""

    def weight(*shape: int) -> relax.Expr:
        return relax.const(random.normal(0, 0.2, shape).astype("float32"))

    nn = relax.op.nn
    builder = relax.BlockBuilder()
    scan = relax.Var("scan", relax.TensorType(shape, "float32"))
    with builder.function("main", [scan]):
        with builder.dataflow():
            features = nn.relu(nn.conv3d(scan, weight(16, 1, 3, 3, 3), padding=1) + weight(16, 1, 1, 1))
            coarse = nn.max_pool3d(features, pool_size=2, strides=2)
            logits = nn.conv3d_transpose(coarse, weight(16, 2, 2, 2, 2), strides=2) + weight(2, 1, 1, 1)
            mask = builder.emit_output(relax.op.sigmoid(logits))
        builder.emit_func_output(mask)
    return builder.get()


def main() -> None:
    random = np.random.default_rng(0)
    scan = random.random((1, 1, 32, 32, 32), np.float32)
    mod = network(scan.shape, random)

    offloaded = relax.transform.RunCodegen()(tvm_ops.dnnl.partition(mod))
    print(offloaded["main"].script())

    with tempfile.TemporaryDirectory() as folder:
        library, scan_file, mask_file = (Path(folder, name) for name in ("net.so", "scan.npy", "mask.npy"))
        tvm.compile(offloaded, target="llvm").export_library(str(library))
        np.save(scan_file, scan)
        subprocess.run([sys.executable, "-c", RUN_EXPORT, library, scan_file, mask_file], check=True)
        mask = np.load(mask_file)

    tvm_alone = relax.VirtualMachine(tvm.compile(mod, target="llvm"), tvm.cpu())
    expected = tvm_alone["main"](tvm.runtime.tensor(scan)).numpy()
    np.testing.assert_allclose(mask, expected, atol=1e-5)
    print(f"The export agrees with TVM alone to {np.abs(mask - expected).max():.1e}")


if __name__ == "__main__":
    main()
