"""How a model's steps find their kernels on the executor."""

from types import SimpleNamespace

import numpy as np
import pytest

import tvm_ops
from support.onnx_models import assert_close, expected, saved, unet, volume
from tvm_ops import dispatch
from tvm_ops.dispatch import choice, executable
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model
from tvm_ops.planning import records
from tvm_ops.planning.planner import default_plan
from tvm_ops.runtime import executor

X, OTHER = volume(1, 1, 6, 8, 10), volume(1, 1, 8, 6, 8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(unet, tmp_path_factory.mktemp("unet"))


def check(model, path, x):
    for got, want in zip(model(x), expected(path, x), strict=True):
        assert_close(got, want)


def test_a_new_size_of_the_same_classes_needs_no_python_for_its_steps(path, monkeypatch):
    model = tvm_ops.load_model(path)
    model(X)
    monkeypatch.delattr(executable, "sized")
    check(model, path, OTHER)


@pytest.mark.parametrize("most_variants", [64, 0.5], ids=["kept", "started afresh"])
def test_a_record_takes_one_size_from_a_loaded_class_and_may_prefer_onednn(path, monkeypatch, most_variants):
    monkeypatch.setattr(executable, "_MOST_VARIANTS", most_variants)
    steps = read_model(path).at([X.shape])[0].steps
    pooling = next(step.problem for step in steps if step.problem.op == "pool")
    match = SimpleNamespace(prefers_dnnl=True, source="a record")
    recorded = lambda machine: [list(pooling.extents)]  # noqa: E731
    recorded.cache_clear = lambda: None
    monkeypatch.setattr(choice, "_recorded_extents", recorded)
    monkeypatch.setattr(records, "find", lambda problem, *_: match if problem == pooling else None)
    dispatch.forget()
    try:
        model = tvm_ops.load_model(path)
        for x in (OTHER, X, volume(1, 1, 8, 8, 6)):
            check(model, path, x)
            assert [row.kernel for row in model.report()].count("oneDNN") == (x is X)
    finally:
        dispatch.forget()


def pooling_of_rows(sketch):
    return [sketch.MaxPool(sketch.input("x", (1, 4, "n")), kernel_shape=[3], strides=[2], pads=[1, 1])]


def check_rows(model, path, *lengths):
    for x in (volume(1, 4, length) for length in lengths):
        np.testing.assert_array_equal(model(x), *expected(path, x))


def test_a_bundles_kernel_of_the_other_layout_serves_only_a_single_voxel(tmp_path):
    path = saved(pooling_of_rows, tmp_path)
    layer = {"op": "max_pool1d", "in_channels": 4, "size": 9, "kernel": 3, "stride": 2, "padding": 1}
    layer |= {"layout": "NWC", "passes": "forward"}
    with tvm_ops.load_bundle(tvm_ops.export([layer], tmp_path / "librows.so", isa="generic", any_size=True)):
        check_rows(tvm_ops.load_model(path), path, 1, 2)


def test_a_records_kernel_serves_only_its_size_after_the_record_is_gone(tmp_path, monkeypatch):
    path = saved(pooling_of_rows, tmp_path)
    (step,) = read_model(path).at([(1, 4, 9)])[0].steps
    match = SimpleNamespace(prefers_dnnl=False, plan=default_plan(step.problem, host_machine(), 1), source="")
    dispatch.forget()
    with monkeypatch.context() as patch:
        patch.setattr(choice, "_recorded_extents", lambda machine: [list(step.problem.extents)])
        patch.setattr(records, "find", lambda *_: match)
        check_rows(tvm_ops.load_model(path), path, 9)
    try:
        check_rows(tvm_ops.load_model(path), path, 9, 11)
    finally:
        dispatch.forget()


def test_a_call_keeps_its_kernels_while_another_thread_starts_the_variants_afresh(tmp_path, monkeypatch):
    path, add = saved(pooling_of_rows, tmp_path), executable.Executable._add_variants

    def overtaken(self, *arguments):
        added = add(self, *arguments)
        self._start()
        return added

    monkeypatch.setattr(executable.Executable, "_add_variants", overtaken)
    check_rows(tvm_ops.load_model(path), path, 9)


def test_with_no_executor_the_steps_run_one_by_one(path, monkeypatch):
    want = tvm_ops.load_model(path)(X)
    monkeypatch.setattr(executor, "is_available", lambda: False)
    model = tvm_ops.load_model(path)
    with tvm_ops.record() as seen:
        for got, each in zip(model(X), want, strict=True):
            np.testing.assert_array_equal(got, each)
    assert len(seen) == len(model.report())
    with pytest.raises(ValueError, match=r"cannot take input 'x' of shape \(1, 1, 6, 8, 9\).*join"):
        model(X[..., :9])


def test_ctrl_c_is_seen_between_short_steps(python):
    python("""
        import os, pytest, signal, threading
        from tvm_ops.dispatch.executable import Executable
        from tvm_ops.problem.channelwise import Reorder
        from tvm_ops.runtime import memory
        from tvm_ops.runtime.program import Buffer, Program

        program = Program.of_one(Reorder(1, 4, (128, 128, 128), "NDHWC"), "auto")
        program.outputs.append(Buffer(program.outputs[0].operand))
        program.steps[:] = [*program.steps * 3000, program.steps[0]._replace(writes=(program.outputs[1],))]
        x, first, last = (memory.allocate(32 << 20).view(np.float32) for _ in range(3))
        x[:], first[-1], last[-1] = 1, 0, 0
        sized = Executable(program, 1).at()
        outputs = [first.ctypes.data, last.ctypes.data]
        workspace = np.empty(sized.workspace_bytes, np.uint8)

        def interrupt():
            while not first[-1]:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            sized.run([x.ctypes.data], outputs, workspace.ctypes.data, [None] * 3001)
        assert not last[-1]
    """)
