"""The benchmarks behind `tvm-ops bench`, which give every figure in the docs."""

from pathlib import Path

SUITE = Path(__file__).with_name("suite.json")
