"""Print a bundle's manifest, without running any of its code."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="libNAME.so")
    parser.add_argument("--json", action="store_true", help="the whole manifest, as JSON")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.deploy import manifest as manifests

    manifest, _ = manifests.read(args.library)
    if args.json:
        print(json.dumps(manifest.to_json(), indent=1))
        return
    print(f"{manifest.name}: bundle format {manifest.format}, made by {manifest.made_by}")
    print(f"Instruction sets: {', '.join(manifest.isas)}. Threads planned for: {manifest.threads}.")
    for function in manifest.functions:
        print(f"\n{function.name}\n  {json.dumps(function.layer)}")
        for variant in function.variants:
            plan = variant.code.plan
            knobs = " ".join(f"{knob}={value}" for knob, value in plan.settings)
            volumes = f"from {variant.least} positions: " if variant.kind else ""
            print(f"  {variant.machine:12} {volumes}{plan.algorithm} {knobs} (from {variant.code.source})")
