"""Time whole commands, from a scan's file to its mask's, beside nnU-Net's own. Further options go to each."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_ops import get_num_threads
from tvm_ops.bench.processes import run_timed
from tvm_ops.bench.report import machine_line
from tvm_ops.predict.formats import read_image

_OURS, _NNUNET = (
    [sys.executable, "-m", "tvm_ops.cli"],
    ["nnUNetv2_predict_from_modelfolder", "-device", "cpu"],
)
COMMANDS = {"nnunet": _NNUNET, "run": [*_OURS, "run", *_NNUNET], "segment": [*_OURS, "segment"]}
_NOT_MASKS = (".json", ".npz", ".pkl", ".png")


def agreement(masks: Path, expected: Path) -> float:
    """The share of voxels that have the same label in both folders."""
    same = total = 0
    for path in expected.iterdir():
        if path.suffix not in _NOT_MASKS:
            got, want = (read_image(each, False).voxels for each in (masks / path.name, path))
            same, total = same + int(np.count_nonzero(got == want)), total + want.size
    return same / total


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench segment", description=__doc__, allow_abbrev=False)
    parser.add_argument("-m", dest="model", required=True, help="an nnU-Net model folder")
    parser.add_argument("-i", dest="scans", required=True, help="a folder of scans")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=[*COMMANDS], help="default: all")
    args, options = parser.parse_known_args(argv)
    if any(option.startswith("-o") for option in options):
        raise ValueError("the masks go to a temporary folder, so there is no -o")
    if {"nnunet", "run"} & {*args.commands} and not shutil.which(_NNUNET[0]):
        raise ImportError(f"{_NNUNET[0]} is missing: pip install nnunetv2, or give --commands segment")
    print(machine_line(get_num_threads()), f"\n{'':18}seconds  peak MB  labels as {args.commands[0]}'s")
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        outputs: list[Path] = []
        for name in dict.fromkeys(args.commands):
            for title in [name] if name == "nnunet" else [f"{name}, cold", f"{name}, warm"]:
                outputs.append(Path(folder, str(len(outputs))))
                command = [*COMMANDS[name], "-m", args.model, "-i", args.scans, "-o", outputs[-1], *options]
                seconds, peak_mb, _ = run_timed(command, Path(folder, name), memory=True)
                same = agreement(outputs[-1], outputs[0])
                print(f"{title:18}{seconds:7.1f}{peak_mb:9.0f}{same:11.4%}", flush=True)
