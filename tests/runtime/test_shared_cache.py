"""A cache that was filled while building an image, and is used by another user."""

import os
import shutil
import subprocess
import warnings

import numpy as np
import pytest

import tvm_ops
from support.paths import ROOT
from tvm_ops import dispatch
from tvm_ops.compiler import worker
from tvm_ops.dispatch import choice, disk_cache
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.runtime import cache

ROW = np.arange(4.0).reshape(1, 1, 4)
AVERAGES = "assert tvm_ops.avg_pool1d(np.arange(4.0).reshape(1, 1, 4), 2).tolist() == [[[0.5, 2.5]]]"
BUILDER = 4321
needs_root = pytest.mark.skipif(os.geteuid(), reason="only root can give files to another user")


def publish(folder, mode="a=rX"):
    subprocess.run(["chmod", "-R", mode, folder], check=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def as_another_user(home, monkeypatch):
    """Hands the cache over, and puts it where only its maker could have."""

    def change(mode):
        publish(home, mode)
        monkeypatch.setattr(os, "geteuid", lambda: home.stat().st_uid + 1)
        monkeypatch.setattr(cache, "_could_be_planted", lambda place: False)
        dispatch.forget()

    yield change
    publish(home, "u+w")


def test_it_serves_on_another_cpu_and_what_it_lacks_still_works(home, as_another_user, monkeypatch):
    exec(AVERAGES)
    as_another_user("a=rX")
    before = contents(home)
    monkeypatch.setattr(disk_cache, "cpu_name", lambda: "an older model")
    monkeypatch.setattr(choice, "host_machine", lambda: MACHINES[host_machine().isa])
    # The temporary folder is really ours, whoever we pretend to be.
    monkeypatch.setattr(
        cache, "_owner", lambda place, real=cache._owner: real(place) if home in place.parents else 0
    )
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(worker, "check_installed", lambda: pytest.fail("it must start no compiler"))
        exec(AVERAGES)
    monkeypatch.setattr(cache, "_owner", lambda place: os.getuid())
    with pytest.warns(RuntimeWarning, match="belongs to another user.*kernels that it lacks") as caught:
        assert tvm_ops.max_pool1d(ROW, 2).tolist() == [[[1, 3]]]
    assert len(caught) == 1 and contents(home) == before


@pytest.mark.parametrize("writable", ["a=rX,g+w", "a=rX,o+w", "entry"])
def test_one_that_others_can_write_to_is_not_trusted(home, as_another_user, writable):
    entry = cache.write("key", ".so", b"code")
    as_another_user("a=rX")
    assert cache.read("key", ".so")
    publish(*((entry, "o+w") if writable == "entry" else (home, writable)))
    assert cache.read("key", ".so") is None


@needs_root
def test_nor_is_one_that_its_owner_can_write_to_or_could_have_planted(home):
    entry = cache.write("key", ".so", b"code")
    os.chown(entry, BUILDER, BUILDER)
    assert cache.read("key", ".so") is None  # in our folder, which was once open
    for folder in (home, entry.parent):
        os.chown(folder, BUILDER, BUILDER)
    publish(home, "u=rwX,go=rX")
    assert cache.read("key", ".so") is None
    publish(home)
    assert cache.read("key", ".so")
    home.parent.chmod(0o1777)
    assert cache.read("key", ".so") is None


def test_nor_is_one_that_the_user_did_not_name(home, as_another_user, monkeypatch):
    """As when sudo keeps HOME."""
    monkeypatch.delenv("TVM_OPS_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    entry = cache.write("key", ".so", b"code")
    if not os.geteuid():
        subprocess.run(["chown", "-R", str(BUILDER), home], check=True)
    as_another_user("a=rX")
    assert cache.read("key", ".so") is None
    monkeypatch.setenv("TVM_OPS_HOME", str(entry.parent.parent))
    assert cache.read("key", ".so")


def test_reading_our_own_leaves_it_readable_to_others(home):
    entry = cache.write("key", ".so", b"code")
    publish(home, "a+rX")
    assert cache.read("key", ".so") and entry.parent.stat().st_mode & 0o777 == 0o755


def test_it_serves_at_another_path_with_other_cores_and_no_compiler(home, python, tmp_path):
    python(AVERAGES, OMP_NUM_THREADS=3)
    moved = home.rename(tmp_path / "moved")
    publish(moved)
    if not os.geteuid():
        subprocess.run(["chown", "-R", str(BUILDER), moved], check=True)
    for folder in ("tvm_ops", "schedules", "autotune_logs"):  # the script's folder comes first
        shutil.copytree(ROOT / folder, tmp_path / folder)
    before = contents(moved)
    script = f"""
        import os, sys
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        {AVERAGES}
        assert tvm_ops.__file__.startswith(os.getcwd())
        assert not {{"tvm", "tvm_ops.planning.planner", "tvm_ops.compiler.worker"}} & set(sys.modules)
    """
    done = python(script, TVM_OPS_HOME=moved, OMP_NUM_THREADS=3, PATH=tmp_path, CC="none")
    assert not done.stderr and contents(moved) == before
    publish(moved, "u+w")
