"""Segment scans with an nnU-Net model, or with a library exported from one."""

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    """Each argument is stored under the name that `segment` has for it."""
    add = parser.add_argument
    add("-m", dest="model", type=Path, required=True, help="an nnU-Net model folder, or libNAME.so")
    add("-i", dest="scans", type=Path, required=True, help="a folder of scans, or one scan")
    add("-o", dest="masks", type=Path, required=True, help="a folder for the masks, or a file for one")
    add("-f", dest="folds", nargs="+", metavar="FOLD", help="numbers, or all (default: the model's)")
    add("-step_size", type=float, default=0.5, help="between windows, as a share of one (default: 0.5)")
    add("--disable_tta", action="store_true", help="do not average over mirror images")
    add("-chk", dest="checkpoint", help="each fold's file (default: checkpoint_final.pth)")
    add("--save_probabilities", action="store_true", help="write CASE.npz and CASE.pkl too")
    add("--continue_prediction", "--c", action="store_true", help="skip the scans that have their results")
    add("-prev_stage_predictions", type=Path, metavar="FOLDER", help="the masks of a cascade's last stage")
    add("--precision", choices=("single", "half"), help="half is faster (default: single, or a library's)")
    add("--preview", action="store_true", help="write a PNG of three planes beside each mask")
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster to spread the scans over")
    add("--disable_progress_bar", dest="progress", action="store_false")
    unused = parser.add_argument_group("accepted for nnU-Net's sake, with no effect").add_argument
    unused("-device", dest="unused", choices=["cpu"])
    unused("-npp", dest="unused", type=int, metavar="N")
    unused("-nps", dest="unused", type=int, metavar="N")
    unused("--verbose", dest="unused", action="store_true")
    unused("--not_on_device", dest="unused", action="store_true")


def run(args: argparse.Namespace) -> None:
    from tvm_ops.predict.segmenting import ScansFailed, segment

    start = "\r\x1b[K" if sys.stderr.isatty() else ""  # over the progress bar
    del args.unused
    try:
        masks = segment(
            **vars(args), on_failure=lambda why: print(f"{start}tvm-ops: error: {why}", file=sys.stderr)
        )
    except ScansFailed as error:
        raise ValueError(error.summary) from None
    print(f"{len(masks)} {'mask is' if len(masks) == 1 else 'masks are'} in {masks[0].parent}")
