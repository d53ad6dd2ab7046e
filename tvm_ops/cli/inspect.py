"""Describe a bundle, an exported library or an ONNX model, without running any of it."""

import argparse
import json
from pathlib import Path
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="FILE", help="libNAME.so or MODEL.onnx")
    parser.add_argument("--json", action="store_true", help="the whole manifest, as JSON")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.export import bundle_manifest as bundles
    from tvm_ops.export import model_manifest as models
    from tvm_ops.onnx.layers import is_onnx
    from tvm_ops.predict.nnunet import library as segmentation

    path = args.library
    if is_onnx(path):
        fields, show = _onnx_fields(path), _show_model
    elif models.is_library(path) and models.holds(segmentation.KIND, path):
        with path.open("rb") as file:
            fields, show = models.read(path, file, segmentation.KIND, dict)[0], _show_folds
    elif models.is_library(path) and models.holds(models.KIND, path):
        with path.open("rb") as file:
            model, _ = models.read(path, file, models.KIND, models.Manifest.from_json)
        fields, show = model.to_json(), _show_model
    else:
        manifest, _ = bundles.read(path)
        fields, show = manifest.to_json(), lambda fields: _show_bundle(manifest)
    print(json.dumps(fields, indent=1)) if args.json else show(fields)


def _onnx_fields(path: Path) -> dict[str, Any]:
    """Those of a model library's manifest that do not depend on its kernels."""
    from tvm_ops.onnx.reading import read_model

    source = read_model(path)
    return {
        "inputs": [port._asdict() for port in source.inputs],
        "outputs": [port._asdict() for port in source.outputs],
        "weight_bytes": sum(array.nbytes for array in source.constants.values()),
        "steps": [label._asdict() for label in source.labels],
    }


def _show_model(fields: dict[str, Any]) -> None:
    from tvm_ops.graph.open_program import Port

    if "format" in fields:
        _show_heading("model library", *map(fields.get, ("name", "format", "made_by", "isas", "threads")))
    for role in ("input", "output"):
        for port in fields[f"{role}s"]:
            print(f"{role.capitalize()} {Port(**port)}")
    print(f"{fields['weight_bytes'] / 2**20:.2f} MB of weights, in {len(fields['steps'])} steps:\n")
    for step in fields["steps"]:
        print(f"{step['name']!a} {step['operation']}")
        for each in step.get("kernels", ()):
            volumes = (
                "where no other serves: " if each["least"] is None else f"from {each['least']} positions: "
            )
            _show_kernel(each["isa"], volumes, each["algorithm"], each["knobs"], each["source"])


def _show_folds(fields: dict[str, Any]) -> None:
    _show_heading("segmentation library", *map(fields.get, ("name", "format", "made_by", "isas", "threads")))
    trainer, configuration = (fields["training"][key] for key in ("trainer", "configuration"))
    print(f"Configuration {configuration!a}, trained by {trainer!a}. Folds: {', '.join(fields['folds'])}.")
    print(f"Labels: {json.dumps(fields['dataset']['labels'])}\n\nThe first fold:")
    first = next(iter(fields["folds"].values()))
    _show_model({key: first[key] for key in ("inputs", "outputs", "weight_bytes", "steps")})


def _show_bundle(manifest: Any) -> None:
    _show_heading("bundle", manifest.name, manifest.format, manifest.made_by, manifest.isas, manifest.threads)
    for function in manifest.functions:
        print(f"\n{function.name}\n  {json.dumps(function.layer)}")
        for variant in function.variants:
            volumes, code = f"from {variant.least} positions: " if variant.kind else "", variant.code
            _show_kernel(variant.machine, volumes, code.plan.algorithm, code.plan.knobs, code.source)


def _show_heading(kind: str, name: Any, version: Any, made_by: Any, isas: Any, threads: Any) -> None:
    print(f"{name}: {kind} format {version}, made by {made_by}")
    print(f"Instruction sets: {', '.join(isas)}. Threads planned for: {threads}.")


def _show_kernel(machine: str, volumes: str, algorithm: str, knobs: dict[str, Any], source: str) -> None:
    settings = " ".join(f"{knob}={value}" for knob, value in knobs.items())
    print(f"  {machine:12} {volumes}{algorithm} {settings} (from {source})")
