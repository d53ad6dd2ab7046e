"""The arguments that pick layers from a workload file or a model."""

import argparse
import dataclasses
from pathlib import Path

from tvm_ops.bench import SUITE
from tvm_ops.problem.arguments import one_of
from tvm_ops.problem.conv import PRECISIONS
from tvm_ops.tuning.jobs import in_layouts
from tvm_ops.workloads.files import layers_of
from tvm_ops.workloads.layer import Layer


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=SUITE,
        metavar="FILE",
        help="a workload file or an ONNX model (default: the built-in suite)",
    )
    parser.add_argument(
        "--size", nargs="+", type=int, metavar="N", help="the spatial size of a model's input"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="only the layers with these names or families"
    )
    parser.add_argument(
        "--passes", nargs="+", metavar="PASS", help="only these passes, such as forward data weights"
    )
    parser.add_argument(
        "--layouts", nargs="+", metavar="LAYOUT", help="each layer in these layouts, not its own"
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="each convolution in this, not its own")
    parser.add_argument("--threads", type=int, help="default: as many as a call would use")


def chosen_layers(args: argparse.Namespace) -> list[Layer]:
    from tvm_ops.onnx.layers import is_onnx, layers_at

    if args.file.suffix == ".so":
        raise ValueError(
            f"{args.file} is built already: give the ONNX file or the workload file it came from"
        )
    is_model = is_onnx(args.file)
    if args.layouts if is_model else args.size:
        raise ValueError("--size goes with a model, and --layouts with a workload file")
    layers = layers_at(args.file, args.size) if is_model else layers_of(args.file)
    if not layers:
        raise ValueError(f"{args.file} holds no layers")
    if args.only:
        known = {word.lower(): None for layer in layers for word in (layer.name, layer.family) if word}
        names = {one_of("--only", name, known) for name in args.only}
        layers = [layer for layer in layers if names & {layer.name.lower(), layer.family.lower()}]
    if args.passes:
        known = {which: None for layer in layers for which in layer.problems}
        passes = {one_of("--passes", which, known) for which in args.passes}
        layers = [
            dataclasses.replace(layer, passes=kept)
            for layer in layers
            if (kept := (*passes & {*layer.problems},))
        ]
    if args.precision:
        layers = [layer.in_precision(args.precision) for layer in layers]
    return in_layouts(layers, args.layouts)
