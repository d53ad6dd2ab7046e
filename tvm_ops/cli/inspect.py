"""Describe a bundle, an exported library or an ONNX model, without running any of it."""

import argparse
import json
from pathlib import Path
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="FILE", help="libNAME.so or MODEL.onnx")
    parser.add_argument("--json", action="store_true", help="the whole manifest, as JSON")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.export import reading
    from tvm_ops.export.manifest import BundleManifest, ModelManifest
    from tvm_ops.onnx.layers import is_onnx
    from tvm_ops.predict.nnunet.library import FolderManifest

    path = args.library
    if is_onnx(path):
        from tvm_ops.export.models import described
        from tvm_ops.onnx.reading import read_model

        fields = described(read_model(path))
        print(json.dumps(fields, indent=1)) if args.json else _show_model(fields)
        return
    kind = next(
        (each for each in (FolderManifest, ModelManifest) if reading.holds(path, each)), BundleManifest
    )
    manifest = reading.read(path, kind)
    if args.json:
        print(json.dumps(manifest.fields, indent=1))
        return
    print(f"{manifest.name}: {kind.KIND.noun} format {manifest.format}, made by {manifest.made_by}")
    print(f"Instruction sets: {', '.join(manifest.isas)}. Threads planned for: {manifest.threads}.")
    if isinstance(manifest, FolderManifest):
        _show_folds(manifest.fields)
    elif isinstance(manifest, BundleManifest):
        for function in manifest.functions:
            print(f"\n{function.name}\n  {json.dumps(function.layer)}")
            _show_kernels([variant.to_json() for variant in function.variants])
    else:
        _show_model(manifest.fields)


def _show_model(fields: dict[str, Any]) -> None:
    from tvm_ops.graph.open_program import Port

    for role in ("input", "output"):
        for port in fields[f"{role}s"]:
            print(f"{role.capitalize()} {Port(**port)}")
    print(f"{fields['weight_bytes'] / 2**20:.2f} MB of weights, in {len(fields['steps'])} steps:\n")
    for step in fields["steps"]:
        print(f"{step['name']!a} {step['operation']}")
        _show_kernels(step.get("kernels", []))


def _show_folds(fields: dict[str, Any]) -> None:
    trainer, configuration = (fields["training"][key] for key in ("trainer", "configuration"))
    print(f"Configuration {configuration!a}, trained by {trainer!a}. Folds: {', '.join(fields['folds'])}.")
    print(f"Labels: {json.dumps(fields['dataset']['labels'])}\n\nThe first fold:")
    _show_model(next(iter(fields["folds"].values())))


def _show_kernels(variants: list[dict[str, Any]]) -> None:
    for each in variants:
        volumes = f"from {each['least']} positions: " if each["least"] else ""
        knobs = " ".join(f"{knob}={value}" for knob, value in each["knobs"].items())
        print(f"  {each['machine']:12} {volumes}{each['algorithm']} {knobs} (from {each['source']})")
