"""system.c resets libgomp's thread-local storage in a forked child, which libgomp does not document.

It holds for the libgomp of GCC 7.5, 8.5, 9.5, 11.4, 12.2, 13.4, 14.4, 15.3 and 16.2, and for the copies in
the wheels of PyTorch 2.13 and xgboost 3.2. To check another, put its libgomp.so.1 on LD_LIBRARY_PATH.
"""

import importlib.util
from pathlib import Path

import pytest

SCRIPT = """
import ctypes, os, signal
from tvm_ops.runtime import launcher, loader

if COPY:  # under the usual name, so that the launcher takes it
    name = os.path.basename(COPY).encode()
    loader.load_bytes(open(COPY, "rb").read().replace(name, b"libgomp.so.1".ljust(len(name), b"\\0")))
gomp = ctypes.CDLL("libgomp.so.1")

def team():
    members = set()
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: members.add(gomp.omp_get_thread_num()))
    gomp.GOMP_parallel(body, None, 0, 0)
    return members

def has_its_team_after_fork(generations):
    if not (child := os.fork()):
        signal.alarm(60)
        launcher.load()
        os._exit(team() != {0, 1, 2} or (generations > 1 and not has_its_team_after_fork(generations - 1)))
    return os.waitpid(child, 0)[1] == 0

gomp.omp_set_num_threads(3)
assert team() == {0, 1, 2}
assert has_its_team_after_fork(2)  # loaded in the child only
launcher.load()
assert has_its_team_after_fork(2) and team() == {0, 1, 2}
"""


@pytest.mark.parametrize("owner", ["system", "torch", "xgboost"])
def test_a_child_starts_a_team_of_the_same_size(python, owner):
    copy = ""
    if owner != "system":
        package = importlib.util.find_spec(owner) or pytest.skip(f"needs {owner}")
        folder = Path(package.origin).parent
        copies = [*folder.glob("lib/libgomp*"), *folder.parent.glob(f"{owner}*.libs/libgomp*")]
        copy = str(copies[0]) if copies else pytest.skip(f"this {owner} has no libgomp of its own")
    python(f"COPY = {copy!r}{SCRIPT}")
