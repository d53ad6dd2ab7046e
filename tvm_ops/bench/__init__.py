"""The benchmark behind `tvm-ops bench`: our kernels beside the machine's peak, oneDNN and PyTorch."""

from pathlib import Path

SUITE = Path(__file__).with_name("suite.json")
