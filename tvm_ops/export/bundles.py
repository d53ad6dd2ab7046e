"""Builds the passes of workloads into a bundle."""

from collections.abc import Sequence
from pathlib import Path
from string import Template

from tvm_ops.export.building import machines_for
from tvm_ops.export.bundle_functions import SUFFIXES, BundleFunction
from tvm_ops.export.linking import Library, identifier
from tvm_ops.export.manifest import BundleManifest, Function
from tvm_ops.export.size_classes import SizeClass, classes_of_layer
from tvm_ops.machine.table import Machine
from tvm_ops.workloads.layer import Layer

_FOLDER = Path(__file__).parent


def write_bundle(layers: list[Layer], library: Library, any_size: bool) -> None:
    if not layers:
        raise ValueError("there is nothing to export: the workloads hold no layer")
    name, functions = library.name, functions_of(library.name, layers, any_size)
    wanted = [
        (each.layer.algorithm_of(each.which), classes_by_machine(each, library.isas)) for each in functions
    ]
    source, described = "", []
    for each, (algorithm, _), variants in zip(
        functions, wanted, library.kernels.variants(wanted), strict=True
    ):
        source += each.definition(library, variants)
        layer, which = each.layer, each.which
        described.append(
            Function(each.name, layer.to_json(), which, layer.problem(which), algorithm, variants)
        )
    library.add("bundle.c", name, f"{functions[0].name}_entry", source, header(name, functions))
    fields = {"any_size": any_size, "functions": [each.to_json() for each in described]}
    library.write(BundleManifest, fields)


def functions_of(library: str, layers: Sequence[Layer], any_size: bool) -> list[BundleFunction]:
    """Raises ValueError if two would share any C name."""
    functions = []
    owners: dict[str, str] = {}
    for number, layer in enumerate(layers, 1):
        label = f"layer {number} ({layer.name!r})"
        for which in layer.problems:
            name = f"{library}_{identifier(layer.name) or f'{layer.op}_{number}'}_{which}"
            functions.append(BundleFunction(name, layer, which, any_size))
            for taken in (name + suffix for suffix in SUFFIXES):
                if taken in owners:
                    raise ValueError(f"{owners[taken]} and {label} clash as the C name {taken}: rename one")
                owners[taken] = label
    return functions


def classes_by_machine(function: BundleFunction, isas: Sequence[str]) -> dict[Machine, list[SizeClass]]:
    layer, problem = function.layer, function.layer.problem(function.which)
    machines = machines_for([problem], isas)
    if not function.size_count:
        return {machine: [SizeClass(problem)] for machine in machines}
    try:
        return {
            each: classes_of_layer(function.problem, function.size_count, problem, each) for each in machines
        }
    except ValueError as error:
        raise ValueError(f"{layer.name or layer.op!r} cannot take any size, since {error}") from None


def header(name: str, functions: Sequence[BundleFunction]) -> str:
    sizes = (_FOLDER / "any_size.template.h").read_text() if functions[0].size_count else ""
    declared = sizes + "\n".join(each.declaration() for each in functions)
    template = Template((_FOLDER / "bundle.template.h").read_text())
    return template.substitute(name=name, NAME=name.upper(), functions=declared)
