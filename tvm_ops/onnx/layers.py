"""A model at one size, as the layers that `tune` and `bench` take."""

import os
from collections.abc import Sequence
from pathlib import Path

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.problem import arguments
from tvm_ops.problem.sizes import MAX_EXTENT
from tvm_ops.workloads.layer import KernelLayer, Layer


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """By its name, or by the field that writers put first."""
    if Path(path).suffix.lower() == ".onnx" or not Path(path).is_file():  # a pipe can be read only once
        return Path(path).suffix.lower() == ".onnx"
    with open(path, "rb") as file:
        return file.read(1) == b"\x08"


def shapes_at(source: OpenProgram, size: Sequence[int] | None) -> list[tuple[int, ...]]:
    """Of the inputs, with one item. Each takes its open sizes from `size`, which may hold fixed ones too."""
    if size is not None and not arguments.is_sequence(size):
        raise TypeError(f"size must be a sequence of integers, not {arguments.shown(size)}")
    given = [arguments.integer("size", each, 1, MAX_EXTENT) for each in ([] if size is None else size)]
    shapes = []
    for port in source.inputs:
        shape = [each if isinstance(each, int) else 1 for each in port.shape]
        axes = [axis for axis, each in enumerate(port.shape) if axis and not isinstance(each, int)]
        if axes and len(axes) != len(given):
            if len(given) != len(shape) - 2:
                raise ValueError(f"input {port} needs a size of {len(axes)} numbers, as in --size D H W")
            axes = list(range(1, len(shape) - 1) if 1 in axes else range(2, len(shape)))
        for axis, each in zip(axes, given, strict=False):
            shape[axis] = each
        port.check(shape)
        shapes.append(tuple(shape))
    source.at(shapes)
    return shapes


def layers_at(path: str | os.PathLike[str], size: Sequence[int] | None) -> list[Layer]:
    """One for each step, so a kernel that runs twice is there twice."""
    from tvm_ops.onnx.reading import read_model

    source = read_model(path)
    program, _ = source.at(shapes_at(source, size))
    return [
        KernelLayer(
            name=ascii(label.name)[1:-1][-60:],
            family=step.problem.op,
            computes=step.problem,
            algorithm=step.algorithm,
        )
        for step, label in zip(program.steps, source.labels, strict=True)
    ]
