"""Forks, floating-point flags and Ctrl-C, for cached kernels, bundles and oneDNN; and what builds them."""

import importlib.util
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tvm_ops
from tvm_ops.runtime import toolchain

LAYER = {
    "op": "conv3d", "in_channels": 16, "out_channels": 16, "size": 16, "kernel": 1, "layout": "NDHWC",
    "passes": ["forward"],
}  # fmt: skip
# OpenMP's own interface stands in for PyTorch, which takes seconds to import and has tests of its own.
PRELUDE = """
import ctypes, os, signal, threading
tvm_ops.set_num_threads(2)
x, weight = np.ones((1, 16, 16, 16, 16), np.float32), np.ones((16, 16, 1, 1, 1), np.float32)
gomp = ctypes.CDLL("libgomp.so.1")

def on_each_thread(function):
    gomp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function()), None, 2, 0)

def convolve(x=x, weight=weight, **options):
    if WAY.endswith(".so"):
        with tvm_ops.load_bundle(WAY, strict=True):
            return tvm_ops.conv3d(x, weight, layout="NDHWC", **options)
    return tvm_ops.conv3d(x, weight, layout="NDHWC", backend=WAY, **options)
"""


@pytest.fixture(scope="module", params=["tvm", "dnnl", "bundle"])
def prelude(request, tmp_path_factory):
    way = request.param
    if way == "dnnl" and not tvm_ops.dnnl.version():
        pytest.skip("needs oneDNN")
    if way == "bundle":
        way = tvm_ops.export(
            [LAYER], tmp_path_factory.mktemp("bundle") / "libnet.so", isa="generic", threads=2
        )
    return f"WAY = {str(way)!r}{PRELUDE}"


def test_a_forked_child_works_whatever_the_parent_did(python, prelude):
    python(f"""{prelude}
def in_child(*steps):
    if not (child := os.fork()):
        signal.alarm(120)
        for step in steps:
            step()
        os._exit(not ((convolve() == 16).all() and gomp.omp_get_max_threads() == 5))
    assert os.waitpid(child, 0)[1] == 0

def on_another_thread():
    (thread := threading.Thread(target=convolve)).start()
    thread.join()

gomp.omp_set_num_threads(5)
on_each_thread(int)
in_child()  # before any of our code is loaded
in_child(on_another_thread)
convolve()
tvm_ops.dispatch.forget()  # unloads the kernel, as tune() does
in_child(convolve, in_child)
assert (convolve() == 16).all()
""")


def test_no_threads_flags_change_the_bits_and_each_keeps_its_own(python, prelude):
    python(f"""{prelude}
libm, random = ctypes.CDLL("libm.so.6"), np.random.default_rng(0)
FLUSH_AND_ROUND_UP, CONTROL_BITS = 0x1F80 | 0x8040 | 0x4000, 0xFFC0

def flags(new=None):
    environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    if new:
        environment[7] = new
        libm.fesetenv(environment)
    return environment[7] & CONTROL_BITS

x, weight = (random.standard_normal(each.shape, np.float32) for each in (x, weight))
x[:, ::2] *= 1e-39
right = convolve(x, weight)
assert right[:, ::2].any()
on_each_thread(lambda: flags(FLUSH_AND_ROUND_UP))
assert all(convolve(x, weight).tobytes() == right.tobytes() for _ in range(10))
kept = []
on_each_thread(lambda: kept.append(flags()))
assert kept == [FLUSH_AND_ROUND_UP] * 2

from tvm_ops.runtime.arrays import Form
converted = Form((2,), "float32").copy_of(np.array([2.0**-140, 1 + 2.0**-40]))
assert converted.view(np.uint32).tolist() == [1 << 9, 0x3F800000]
""")


def test_a_lazily_negated_tensor():
    torch = pytest.importorskip("torch")
    x = torch.complex(torch.zeros(1, 1, 4), torch.arange(4.0)).to(torch.complex128).conj().imag
    assert tvm_ops.avg_pool1d(x, 2).tolist() == [[[-0.5, -2.5]]]
    with pytest.raises(ValueError, match="out is a lazily negated"):
        tvm_ops.avg_pool1d(np.zeros((1, 1, 4)), 2, out=x[..., :2])


def interrupt(script):
    """Sends Ctrl-C once the script has printed a line. Returns when its workers have ended too."""
    process = subprocess.Popen(
        [sys.executable, "-uc", textwrap.dedent(script)], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    try:
        assert process.stdout.readline(), process.stderr.read()
        process.send_signal(signal.SIGINT)
        return process.communicate(timeout=60)
    finally:
        process.kill()


def test_ctrl_c_stops_a_kernel_unless_the_program_handles_it(python):
    python("""
        import os, pytest, signal, threading
        tvm_ops.set_num_threads(2)
        x, weight = np.ones((1, 64, 64, 64, 16), np.float32), np.ones((16, 16, 15, 15, 15), np.float32)
        out = np.zeros((1, 50, 50, 50, 16), np.float32)

        def convolve_and_interrupt():
            def interrupt():
                while not out[0, 0, 0, 0, 0]:
                    os.sched_yield()
                os.kill(os.getpid(), signal.SIGINT)

            out[:] = 0
            threading.Thread(target=interrupt).start()
            tvm_ops.conv3d(x, weight, layout="NDHWC", algorithm="direct", backend="tvm", out=out)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            convolve_and_interrupt()
        assert not out.all()
        handled = []
        signal.signal(signal.SIGINT, lambda *details: handled.append(True))
        convolve_and_interrupt()
        assert handled and out.all()
    """)


def test_ctrl_c_stops_planning_and_compiling_on_other_threads():
    output, errors = interrupt("""
        import itertools, time, psutil
        from tvm_ops.compiler import worker
        worker.worker_count = lambda threads=None: 2
        def plan_for_ever():
            for _ in itertools.count():
                time.sleep(1)
        def compile_for_ever():
            worker.call_in_worker("os:getpid")
            print("compiling")
            worker.call_in_worker("time:sleep", 600)
        try:
            worker.in_parallel(lambda work: work(), [(plan_for_ever,), (compile_for_ever,)], progress=False)
        except KeyboardInterrupt:
            while psutil.Process().children() and not worker._pool().idle:
                time.sleep(0.05)
            print("stopped")
    """)
    assert (output, errors) == ("stopped\n", "")


def test_a_failed_compilation_leaves_no_thread_running_at_exit(python):
    done = python("""
        import atexit, contextlib, threading, time
        atexit.register(lambda: print(threading.active_count()))
        from tvm_ops.compiler import worker
        begun = threading.Event()
        def plan():
            begun.set()
            time.sleep(0.3)
        def fail():
            begun.wait()
            raise RuntimeError
        with contextlib.suppress(RuntimeError):
            worker.in_parallel(lambda work: work(), [(plan,), (fail,)], progress=False)
    """)
    assert done.stdout == "1\n"


def test_a_compilers_error_is_shown_and_not_its_notes(tmp_path):
    warnings = "".join(f"#warning {'noise ' * 20}\n" for _ in range(30))
    (tmp_path / "bad.c").write_text(f"{warnings}int f(void) {{ return unheard_of; }}\n{warnings}")
    with pytest.raises(RuntimeError, match=r"failed with status 1: .*error: .*unheard_of"):
        toolchain.build_library([tmp_path / "bad.c"], tmp_path / "bad.so")


def test_a_kernel_costs_no_run_of_the_c_compiler(home, python, tmp_path):
    (tmp_path / "cc").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/runs\nexec gcc "$@"\n')
    (tmp_path / "cc").chmod(0o755)
    script = """
        tvm_ops.avg_pool1d(np.zeros((1, 1, 4)), 2)
        first = open("runs").read()
        tvm_ops.avg_pool1d(np.zeros((1, 1, 4)), 3)
        assert "launch.c" in first and open("runs").read() == first
    """
    python(script, CC=tmp_path / "cc")


def test_everything_with_no_gcc_and_no_libgomp(home, python, tmp_path):
    if not importlib.util.find_spec("ziglang"):
        pytest.skip("needs the extra cc")
    # The loader stops at the first file of that name, so a broken one hides the system's.
    (tmp_path / "libgomp.so.1").touch()
    script = f"""
        x, weight = np.ones((1, 16, 16, 16, 16), np.float32), np.ones((16, 16, 1, 1, 1), np.float32)
        for backend in ["tvm", "dnnl"] if {bool(tvm_ops.dnnl.version())} else ["tvm"]:
            assert (tvm_ops.conv3d(x, weight, layout="NDHWC", backend=backend) == 16).all()
        assert tvm_ops.tune([{LAYER}], trials=1, dnnl=False)[0].winner
        bundle = tvm_ops.export([{LAYER}], "libnet.so", isa="generic", any_size=True)
        with tvm_ops.load_bundle(bundle, strict=True):
            assert (tvm_ops.conv3d(x[:, :5].copy(), weight, layout="NDHWC") == 16).all()
        assert "/libgomp.so" not in open("/proc/self/maps").read()
    """
    python(script, PATH=os.devnull, CC="", LD_LIBRARY_PATH=tmp_path)
