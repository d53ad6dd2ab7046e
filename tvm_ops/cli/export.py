"""Build a model, or a workload file's kernels, into one shared library, with a C header beside it."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    """Each argument is stored under the name that `export` has for it."""
    parser.add_argument(
        "workloads",
        type=Path,
        metavar="FILE",
        help="an ONNX model, an nnU-Net model folder or a workload file",
    )
    parser.add_argument("-o", "--output", dest="path", type=Path, required=True, metavar="libNAME.so")
    parser.add_argument(
        "--isa", nargs="+", action="extend", help="only these of avx512, avx2 and generic (default: all)"
    )
    parser.add_argument("--any-size", action="store_true", help="take batch and spatial sizes as arguments")
    parser.add_argument(
        "--size", nargs="+", type=int, metavar="N", help="of a model's input, to plan for too"
    )
    parser.add_argument(
        "--algorithm",
        choices=("auto", "direct"),
        default="auto",
        help="direct: no layer of a model takes Winograd's",
    )
    parser.add_argument(
        "--precision", choices=("single", "half"), help="half: convolutions may multiply in 16 bits"
    )
    parser.add_argument(
        "-f", dest="folds", nargs="+", metavar="FOLD", help="of a model folder, as for segment"
    )
    parser.add_argument("-chk", dest="checkpoint", help="of a model folder, as for segment")
    parser.add_argument("--threads", type=int, help="that plans are chosen for (default: as many as here)")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.export.linking import header_path
    from tvm_ops.exporting import export

    args.isa = args.isa and ",".join(args.isa)
    path = export(**vars(args))
    print(f"Wrote {path} ({path.stat().st_size / 2**20:.2f} MB) and {header_path(path)}")
