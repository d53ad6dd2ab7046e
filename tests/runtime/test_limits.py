"""What a user or a container allows binds the kernels, the compilers and the tuner."""

import errno
import fcntl
import json
import os
import subprocess

import numpy as np
import pytest

import tvm_ops
from tvm_ops import cli
from tvm_ops.compiler import worker
from tvm_ops.machine import system
from tvm_ops.planning import records
from tvm_ops.runtime import limits, openmp, threads, toolchain

GIB = 1 << 30
HUGE = {"name": "huge", "op": "conv3d", "in_channels": 32, "out_channels": 32, "size": 2048, "kernel": 3}
V2 = "0::/pod/box"
V1 = "5:cpuset:/\n4:memory:/docker/id\n3:cpuacct,cpu:/docker/id\n0::/"  # Docker mounts that group as the root
ESCAPED = "0::/a\\x2db \r\f.scope/b\\ o\rx"  # as systemd names a unit with a dash


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process, on a machine of 64 CPUs, into control groups that hold the given files."""

    def enter(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(system, "_ROOT", tmp_path)
    monkeypatch.setattr(openmp, "cpus", lambda: set(range(64)))
    monkeypatch.setattr(threads, "_threads", 0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads._default.cache_clear()
    yield enter
    threads._default.cache_clear()


@pytest.mark.parametrize(
    ("version", "files", "cpus"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 64),
        (V2, {"pod/box/cpu.max": "200000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "900000 100000", "pod/cpu.max": "125000 50000"}, 3),
        (ESCAPED, {"b\\ o\rx/cpu.max": "500000 100000"}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_cpu_quota(container, monkeypatch, tmp_path, version, files, cpus):
    container(version, files)
    monkeypatch.setattr(limits, "memory_bytes", lambda: 64 * GIB)
    assert (tvm_ops.get_num_threads(), worker.worker_count()) == (cpus, min(cpus, worker.MAX_WORKERS))

    (tmp_path / "main.c").write_text(
        '#include "machine/system.c"\nint main(void) { omp_set_num_threads(64); return default_threads(); }'
    )
    options = ["-Wall", "-Werror", "-fopenmp", "-I", tvm_ops.__path__[0], f'-DROOT="{tmp_path}"']
    subprocess.run(["gcc", *options, "main.c"], cwd=tmp_path, check=True)
    assert subprocess.call([tmp_path / "a.out"]) == cpus
    assert subprocess.call([tmp_path / "a.out"], env={"OMP_NUM_THREADS": "64"}) == 64


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "OMP_THREAD_LIMIT", None])
def test_a_thread_count(container, monkeypatch, variable):
    container(V2, {})
    monkeypatch.setattr(limits, "memory_bytes", lambda: 64 * GIB)
    monkeypatch.setenv(variable, "3") if variable else tvm_ops.set_num_threads(3)
    assert (tvm_ops.get_num_threads(), worker.worker_count(), worker.worker_count(2)) == (3, 3, 2)


@pytest.mark.parametrize(("version", "file"), [(V2, "pod/memory.max"), (V1, "memory/memory.limit_in_bytes")])
def test_a_containers_memory(container, version, file):
    unlimited = limits.memory_bytes()
    container(version, {"pod/box/memory.max": "max"})
    assert limits.memory_bytes() == unlimited
    container(version, {file: "0"})
    swap = int(limits.memory_bytes())
    container(version, {file: str(GIB)})
    assert worker.worker_count() == min(1 + swap // GIB, worker.MAX_WORKERS)
    x = np.broadcast_to(np.float32(1), (1, 2 + swap // GIB, 512, 512, 1024))
    with pytest.raises(MemoryError, match=r"needs [\d.,]+ GiB of memory, and the machine or container has"):
        tvm_ops.max_pool3d(x, 1)


@pytest.mark.parametrize(
    ("first", "variable", "value"),
    [
        ("ctypes.CDLL('libgomp.so.1')", "OMP_PLACES", "threads"),  # as importing PyTorch does
        ("ctypes.CDLL(openmp._copy_in_xgboost())", "OMP_PROC_BIND", "true"),
    ],
)
def test_openmps_pinning_is_not_taken_for_a_limit(python, first, variable, value):
    script = f"""
        import ctypes, os
        from tvm_ops.runtime import limits, openmp, process
        allowed, usable = os.sched_getaffinity(0), min(len(os.sched_getaffinity(0)), {limits.usable_cpus()})
        {first}
        assert len(os.sched_getaffinity(0)) == 1
        assert limits.usable_cpus() == usable and openmp.load().omp_get_num_places() == len(allowed)
        assert process.Process().call("os:sched_getaffinity", 0)[0] == allowed
    """
    python(script, **{variable: value})


# As LLVM's and Intel's do, it pins the thread that first uses it.
PINNING_OPENMP = """
#define _GNU_SOURCE
#include <sched.h>
static int cpus[CPU_SETSIZE], count;
int omp_get_num_places(void) {
    cpu_set_t set;
    if (count || sched_getaffinity(0, sizeof set, &set)) return count;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &set) && (cpus[count++] = cpu, count > 1)) CPU_CLR(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
    return count;
}
int omp_get_place_num_procs(int place) { return 1; }
void omp_get_place_proc_ids(int place, int *ids) { *ids = cpus[place]; }
"""


@pytest.mark.parametrize(("name", "preloaded"), [("libiomp5.so", True), ("libomp.so.5", False)])
def test_kmp_affinity_is_not_taken_for_a_limit(python, tmp_path, name, preloaded):
    (tmp_path / "openmp.c").write_text(PINNING_OPENMP)
    toolchain.build_library([tmp_path / "openmp.c"], tmp_path / name)
    script = f"""
        import ctypes, os
        from tvm_ops.runtime import openmp
        allowed = os.sched_getaffinity(0)
        ctypes.CDLL("./{name}").omp_get_num_places()
        assert len(os.sched_getaffinity(0)) == 1
        assert openmp.cpus() == allowed and tvm_ops.get_num_threads() == {limits.usable_cpus()}
        # libgomp's threads take this one's affinity, unless the library that pinned it starts them instead.
        assert len(os.sched_getaffinity(0)) == (1 if {preloaded} else len(allowed))
    """
    settings = {"KMP_AFFINITY": "granularity=fine,compact,1,0", "OMP_NUM_THREADS": ""}
    python(script, LD_PRELOAD=tmp_path / name if preloaded else "", **settings)


@pytest.mark.parametrize("closed", [(), (0, 1, 2)])
def test_what_python_prints_or_reads_as_it_starts_does_not_reach_a_workers_calls(python, tmp_path, closed):
    (tmp_path / "sitecustomize.py").write_text("import sys; print('Welcome'); sys.stdin.read(1)")
    script = f"""
        import os
        from tvm_ops.runtime.process import Process
        list(map(os.close, {closed}))
        os.environ["PYTHONUNBUFFERED"] = "1"
        assert Process().call("builtins:abs", -3, timeout=60) == (3, None)
    """
    python(script)


def test_affinity_and_named_places_bind_us_and_our_workers(python):
    last = max(os.sched_getaffinity(0))
    check = f"""
from tvm_ops.compiler import worker
assert (tvm_ops.get_num_threads(), worker.worker_count()) == (1, 1)
assert worker.Process().call("os:sched_getaffinity", 0)[0] == {{{last}}}"""
    python(f"import os; os.sched_setaffinity(0, [{last}]){check}", OMP_NUM_THREADS="")
    python(check, OMP_PLACES=f"{{{last}}}", OMP_NUM_THREADS="")


def test_little_address_space_means_few_threads(container, monkeypatch):
    container(V2, {})
    monkeypatch.setattr(limits, "spare_address_space", lambda: 100 << 20)
    assert tvm_ops.get_num_threads() <= 4


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_problem_that_cannot_fit_is_refused_before_any_compiling(tmp_path, monkeypatch, capsys, command):
    (tmp_path / "huge.json").write_text(json.dumps([HUGE]))
    monkeypatch.setattr(worker, "Process", None)
    assert cli.main([command, str(tmp_path / "huge.json")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "huge forward" in line and "needs 7,153.0 GiB of memory" in line


def test_a_system_call_that_lacks_memory_in_the_compiler_is_a_memory_error():
    from tvm_ops.compiler.worker import call_in_worker

    with pytest.raises(MemoryError, match="the compiler ran out of memory"):
        call_in_worker("builtins:exec", "import errno; raise OSError(errno.ENOMEM, 'no room')")


def test_a_compiler_that_does_not_fit_names_the_limit(home, python):
    python(
        """
        import psutil, pytest, resource
        from tvm_ops import avg_pool1d, runtime
        runtime.launcher.load()
        cap = psutil.Process().memory_info().vms + (30 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        with pytest.raises((MemoryError, RuntimeError), match="ulimit -v"):
            avg_pool1d(np.zeros((1, 1, 4)), 2)
        """,
        OPENBLAS_NUM_THREADS=1,
    )


def test_a_cache_on_a_noexec_mount(python, tmp_path):
    (tmp_path / "mount").mkdir()
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o noexec none mount && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    script = """
        x = np.arange(4.0).reshape(1, 1, 4)
        assert tvm_ops.avg_pool1d(x, 2).tolist() == [[[0.5, 2.5]]]
        assert tvm_ops.max_pool1d(x, 2).tolist() == [[[1, 3]]]
    """
    python(script, prefix=prefix, TVM_OPS_HOME=tmp_path / "mount", TMPDIR=tmp_path / "mount")


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    first = next(iter(records.read(records.shipped_file("avx2")).values()))
    records.append(tmp_path / "records.jsonl", [first])
    assert [*records.read(tmp_path / "records.jsonl").values()] == [first]


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"\x08\x0a\x12\x07pytorch", "damaged or no ONNX model"), (b"PK\x03\x04", "is not a text file")],
    ids=["onnx", "torch"],
)
@pytest.mark.parametrize("size", [100, 17 << 20])
def test_a_model_is_not_taken_for_a_workload_file(tmp_path, capsys, start, cause, size):
    (tmp_path / "model").write_bytes(start + b"\xfe" * size)
    assert cli.main(["export", str(tmp_path / "model"), "-o", str(tmp_path / "libnet.so")]) == 1
    assert cause in capsys.readouterr().err
