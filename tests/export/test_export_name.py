"""`tvm_ops.export` is a function, although a package has the same name."""

import subprocess
import sys

import pytest

CHECK = """
import inspect, pickle, pydoc, tvm_ops
from tvm_ops import export
from tvm_ops.export import checksummed
assert inspect.isfunction(export) and export is tvm_ops.export is pickle.loads(pickle.dumps(export))
assert list(inspect.signature(export).parameters)[:2] == ["workloads", "path"]
assert "libNAME.so" in pydoc.render_doc(export) and "export" in dir(tvm_ops)
"""


@pytest.mark.parametrize(
    "first", ["import tvm_ops.export", "import tvm_ops.export.loading", "import tvm_ops; tvm_ops.load_model"]
)
def test_it_is_the_function_whatever_was_imported_first(first):
    subprocess.run([sys.executable, "-c", first + CHECK], check=True)


def test_importing_the_package_imports_nothing_that_exports():
    code = "import sys, tvm_ops; print(*sorted(m for m in sys.modules if m.startswith(('tvm', 'numpy'))))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tvm_ops tvm_ops.export\n"
