"""Threads, processes, a hostile disk and scarce memory: the result is right, or the error is clear."""

import contextlib
import errno
import json
import os
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import tvm_ops
from support.paths import ROOT
from support.torch_reference import normal
from tvm_ops import dispatch
from tvm_ops.compiler import worker
from tvm_ops.dispatch import choice, compilation, fingerprint
from tvm_ops.dispatch.solver import MAX_SOLVERS
from tvm_ops.machine import detection as cpu
from tvm_ops.runtime import cache

POOLS = "assert tvm_ops.avg_pool1d(np.arange(4.0).reshape(1, 1, 4), 2).tolist() == [[[0.5, 2.5]]]"
CONVOLVES = """
x, weight = np.ones((1, 16, 8, 9, 10), np.float32), tvm_ops.constant(np.ones((16, 16, 3, 3, 3), np.float32))

def convolve(weight):
    return round(tvm_ops.conv3d(x, weight, padding=1).max())
"""


def pools():
    exec(POOLS)


def libraries(home):
    return sorted((home / "kernels").glob("*.so"))


@pytest.fixture
def compiles(monkeypatch):
    """The list of the kernels that this process has had built."""
    found, real = [], worker.call_in_worker

    def call(function, *arguments, **options):
        if function.endswith(":outline"):
            found.append(arguments)
        return real(function, *arguments, **options)

    monkeypatch.setattr(worker, "call_in_worker", call)
    return found


def test_many_threads_on_one_kernel_and_one_constant(home, compiles):
    weight = tvm_ops.constant(normal((16, 16, 3, 3, 3)))
    inputs = [normal((1, 16, 8, 9, 10), seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: tvm_ops.conv3d(x, weight, padding=1), inputs * 25))
    assert len(compiles) == 1
    for x, y in zip(inputs * 25, results, strict=True):
        assert_array_equal(y, tvm_ops.conv3d(x, np.asarray(weight), padding=1))


def test_many_cold_processes_then_a_warm_one_with_no_compiler(home, python, tmp_path):
    python(f"""
        import subprocess, sys
        command = [sys.executable, "-W", "error", "-c", {"import numpy as np, tvm_ops; " + POOLS!r}]
        assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3
    """)
    kept = sorted(path.suffix for path in (home / "kernels").iterdir() if path.suffix != ".answer")
    assert kept == [".launcher", ".o", ".plan", ".so", ".symbol"]
    python(
        f"{POOLS}; import sys; assert not {{'tvm', 'tvm_ffi'}} & set(sys.modules)", PATH=tmp_path, CC="none"
    )


def test_with_no_c_compiler_the_error_says_what_to_install(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(RuntimeError, match=r"needs a C compiler.*apt install gcc"):
        pools()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_after_a_parallel_call(python, method):
    python(f"""{CONVOLVES}
if __name__ == "__main__":
    import multiprocessing
    tvm_ops.set_num_threads(2)
    assert convolve(weight) == 432
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        assert pool.map_async(convolve, [weight] * 4).get(120) == [432] * 4
    assert convolve(weight) == 432
""")


def test_a_forked_child_compiles_with_a_worker_of_its_own(home, python):
    python("""
        import os
        from tvm_ops.compiler.worker import call_in_worker
        parents = call_in_worker("os:getpid")
        if not os.fork():
            os._exit(call_in_worker("os:getppid") != os.getpid())
        assert os.wait()[1] == 0 and call_in_worker("os:getpid") == parents
    """)


def test_a_killed_compiler_is_replaced_and_one_that_always_dies_is_reported():
    first = worker.call_in_worker("os:getpid")
    os.kill(first, 9)
    assert worker.call_in_worker("os:getpid") != first
    with pytest.raises(RuntimeError, match="the compiler's process ended with status 3"):
        worker.call_in_worker("os:_exit", 3)


@pytest.mark.parametrize("moment", ["worker.Process.call", "pathlib.Path.replace"])
def test_a_kill_in_the_middle_of_a_compile(home, python, moment):
    doomed = f"""
import os, pathlib, psutil, numpy as np, tvm_ops
from tvm_ops.compiler import worker
worker.call_in_worker("os:getpid")
def die(*arguments, **options):
    print(*(child.pid for child in psutil.Process().children()), flush=True)
    os.kill(os.getpid(), 9)
{moment} = die
{POOLS}"""
    done = python(
        f"import subprocess, sys; assert subprocess.run([sys.executable, '-c', {doomed!r}]).returncode == -9"
    )
    assert done.stdout.split()
    for pid in done.stdout.split():  # its workers do not outlive it
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan, deadline = psutil.Process(int(pid)), time.monotonic() + 60
            while orphan.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
    assert not libraries(home)
    pools()


@pytest.mark.parametrize("suffix", [".so", ".answer", ".plan", ".symbol", ".o"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:9] + b"?" + data[10:]],
    ids=["cut", "emptied", "altered"],
)
def test_a_damaged_entry_is_made_again(home, damage, suffix):
    pools()
    dispatch.forget()
    # A plan is read only where the answer that repeats it is lost, and a launch where its library is.
    lost = {suffix, ".so" if suffix == ".o" else ".answer"}
    paths = [path for ending in lost for path in (home / "kernels").glob(f"*{ending}")]
    whole = {path: path.read_bytes() for path in paths}
    for path, content in whole.items():
        path.unlink()
        path.write_bytes(damage(content))
    pools()
    assert suffix in {path.suffix for path in paths}
    assert all(path.read_bytes() != damage(content) for path, content in whole.items())


def test_a_home_that_cannot_be_written_warns_once(home):
    home.write_text("a file, so that not even root can make a folder here")
    with pytest.warns(RuntimeWarning, match="cannot write its kernel cache") as caught:
        pools()
        dispatch.forget()
        pools()
    assert len([each for each in caught if "kernel cache" in str(each.message)]) == 1


def test_a_full_disk_leaves_no_partial_entry(home, monkeypatch):
    def replace(path, target, real=Path.replace):
        if home in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.warns(RuntimeWarning, match="No space left on device"):
        pools()
    assert not list((home / "kernels").iterdir())


def test_another_cpu_or_another_tvm_gets_kernels_of_its_own(home, monkeypatch, compiles):
    if cpu.host_machine().name == "generic":
        pytest.skip("this CPU runs only one instruction set")
    for change in (
        lambda: None,
        lambda: monkeypatch.setenv("TVM_OPS_ISA", "generic"),
        lambda: monkeypatch.setattr(fingerprint, "of_tvm", lambda: "99"),
        monkeypatch.undo,
    ):
        change()
        monkeypatch.setenv("TVM_OPS_HOME", str(home))
        dispatch.forget()
        pools()
    assert len(libraries(home)) == len(compiles) == 3


def test_an_upgrade_of_our_code_compiles_again(home, python, tmp_path):
    pools()
    for folder in ("tvm_ops", "schedules", "autotune_logs"):  # the script's folder comes first
        shutil.copytree(ROOT / folder, tmp_path / folder)
    python(POOLS)
    assert len(libraries(home)) == 1
    with (tmp_path / "tvm_ops" / "runtime" / "launch.c").open("a") as source:
        source.write("/* a later release */\n")
    python(POOLS)
    assert len(libraries(home)) == 2


def test_the_cache_is_private_and_drops_what_was_used_longest_ago(home, monkeypatch):
    monkeypatch.setenv("TVM_OPS_CACHE_MB", "1")
    (home / "kernels").mkdir(parents=True)
    (home / "kernels").chmod(0o777)
    abandoned = home / "kernels" / ".old.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for age, key in enumerate("abc"):
        os.utime(path := cache.write(key, ".so", bytes(300_000)), (age, age))
    cache.read("a", ".so")
    cache.write("d", ".so", bytes(300_000))
    assert [key for key in "abcd" if cache.read(key, ".so")] == ["a", "c", "d"]
    assert cache.size()[0] == 3 and not abandoned.exists()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_another_users_cache_is_not_trusted(home, monkeypatch):
    cache.write("key", ".so", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: home.stat().st_uid + 1)
    assert cache.read("key", ".so") is None


def test_an_allocation_past_a_memory_cap_raises_memory_error(python):
    python(f"""{CONVOLVES}
import psutil, pytest, resource
from tvm_ops.runtime import memory
convolve(weight)
cap = psutil.Process().memory_info().vms + (500 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for allocate in (lambda: tvm_ops.conv3d(x, weight, padding=200), lambda: memory.scratch(1 << 30)):
    with pytest.raises(MemoryError):
        allocate()
memory.allocate(300 << 20)  # dies at once into the pool, which must give way
memory.allocate(250 << 20)
assert convolve(weight) == 432
""")


def test_many_calls_keep_no_objects():
    x, weight = normal((1, 16, 8, 9, 10)), normal((16, 16, 3, 3, 3))
    blocks = []
    for _ in range(3):
        for _ in range(300):
            tvm_ops.conv3d(x, weight, padding=1)
            tvm_ops.conv3d(x, tvm_ops.constant(weight), padding=1)
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 100


def test_a_thousand_sizes_share_a_few_kernels(home, compiles):
    for length in range(64, 1064):
        assert tvm_ops.avg_pool1d(np.ones((1, 1, length)), 2).sum() == length // 2
    assert len(compiles) == len(libraries(home)) <= 3


def test_a_thousand_layers_keep_a_bounded_number_of_libraries_loaded(home, monkeypatch, compiles):
    pools()
    # The first layer's code stands in for each later one's, which saves a thousand compilations.
    code, plan = compilation.library(*compiles[0])[1], compiles[0][1]
    monkeypatch.setattr(compilation, "library", lambda *subject: (repr(subject), code))
    monkeypatch.setattr(
        choice, "_searched", lambda *arguments: json.dumps([plan.algorithm, plan.knobs]).encode()
    )
    monkeypatch.setattr(cache, "_trim", lambda *arguments: None)
    for divisor in range(5, 1005):
        tvm_ops.avg_pool1d(np.zeros((1, 1, 4)), 2, divisor_override=divisor)
    loaded = [region for region in psutil.Process().memory_maps() if region.path.startswith(str(home))]
    assert len(libraries(home)) == 1001 and len(loaded) == MAX_SOLVERS
