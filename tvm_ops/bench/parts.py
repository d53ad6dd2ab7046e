"""The command of a benchmark that is a few separate measurements."""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from tvm_ops import dispatch, get_num_threads
from tvm_ops.bench.report import machine_line
from tvm_ops.problem.arguments import one_of


def run_parts(
    name: str, about: str, parts: Sequence[Callable[[Path], None]], argv: Sequence[str] | None
) -> None:
    """Each gets a folder of its own, which holds the kernel cache and so starts empty."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(f"tvm-ops bench {name}", description=about)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(named)} (default: all)")
    chosen = [one_of("PART", each, named) for each in parser.parse_args(argv).parts or named]
    print(machine_line(get_num_threads()))
    for each in chosen:
        with (
            tempfile.TemporaryDirectory(prefix="tvm-ops-") as home,
            mock.patch.dict(os.environ, TVM_OPS_HOME=home),
        ):
            named[each](Path(home))
        dispatch.forget()
