"""Builds the passes of workloads into a bundle."""

from pathlib import Path

from tvm_ops.export import c_source
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import BundleManifest, Function
from tvm_ops.export.size_classes import SizeClass, classes_of_layer
from tvm_ops.machine.table import ISAS, MACHINES, Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.workloads.layer import Layer

# The machines whose extra instructions a convolution in that type can use.
_EXTRA_MACHINES = {"int8": ("avx512_vnni", "avx2_vnni"), "bfloat16": ("avx512_bf16",)}


def write_bundle(layers: list[Layer], library: Library, any_size: bool) -> None:
    if not layers:
        raise ValueError("there is nothing to export: the workloads hold no layer")
    passes = c_source.name_passes(library.name, layers)
    wanted = [
        (layer.algorithm_of(which), classes_by_machine(layer, which, library.isas, any_size))
        for layer, which in passes.values()
    ]
    functions = [
        Function(name, layer.to_json(), which, layer.problem(which), layer.algorithm_of(which), variants)
        for (name, (layer, which)), variants in zip(
            passes.items(), library.kernels.variants(wanted), strict=True
        )
    ]
    library.add(
        c_source.definitions(library.name, functions, any_size),
        c_source.header(library.name, functions, any_size),
    )
    fields = {"any_size": any_size, "functions": [each.to_json() for each in functions]}
    library.write(
        library.heading(BundleManifest) | fields, BundleManifest, Path(__file__).with_name("bundle.c")
    )


def classes_by_machine(
    layer: Layer, which: str, isas: tuple[str, ...], any_size: bool
) -> dict[Machine, list[SizeClass]]:
    problem = layer.problem(which)
    dtypes = {operand.dtype for operand in problem.inputs} if isinstance(problem, Conv) else set()
    names = {*ISAS, *(name for dtype in dtypes for name in _EXTRA_MACHINES.get(dtype, ()))}
    machines = [machine for machine in MACHINES.values() if machine.name in names and machine.isa in isas]
    if not any_size:
        return {machine: [SizeClass(problem)] for machine in machines}
    sized, count = c_source.at_any_size(layer, which)
    try:
        return {machine: classes_of_layer(sized, count, problem, machine) for machine in machines}
    except ValueError as error:
        raise ValueError(f"{layer.name or layer.op!r} cannot take any size, since {error}") from None
