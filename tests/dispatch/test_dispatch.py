"""Recording, explaining, threads, machine detection and memory."""

import gc
import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest

import tvm_ops
from support.paths import ROOT
from support.torch_reference import channels_last, integers
from tvm_ops.dispatch import fingerprint
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine import detection as cpu
from tvm_ops.ops.call import resolved
from tvm_ops.runtime import memory
from tvm_ops.workloads.files import layers_of

X, WEIGHT, BIAS = integers((2, 3, 4, 5, 6)), integers((4, 3, 2, 2, 2), 1), integers(4, 2)


def test_a_saved_recording_holds_exactly_the_problems_that_ran(tmp_path):
    grad, options = integers((2, 4, 3, 4, 5)), {"algorithm": "direct"}
    calls = [
        lambda: tvm_ops.conv3d(X, WEIGHT, BIAS, **options),
        lambda: tvm_ops.max_pool3d(np.ones((1, 1, 4, 4, 4), np.float32), 2),
        lambda: tvm_ops.conv3d_backward_data(grad, WEIGHT, X.shape, **options),
        lambda: tvm_ops.conv3d(channels_last(X), WEIGHT, BIAS, **options),
    ]
    with tvm_ops.record() as seen:
        for call in calls * 2:
            call()
    tvm_ops.max_pool3d(np.ones((1, 1, 4, 4, 4), np.float32), 2, return_indices=True)
    seen.save(tmp_path / "layers.json")
    layers = layers_of(tmp_path / "layers.json")
    assert [(layer.name, layer.passes) for layer in layers] == [
        ("conv3d_1", ("forward", "data")),
        ("max_pool3d_2", ("forward",)),
        ("conv3d_3", ("forward",)),
    ]
    requests = [resolved(call)[0][0] for call in calls]
    ran = {request.problem for request in requests}
    assert {problem for layer in layers for problem in layer.problems.values()} == ran


def test_explain_gives_the_plan_and_every_other_candidates_reason():
    out = np.zeros((2, 4, 3, 4, 5), np.float32)
    found = tvm_ops.explain(tvm_ops.conv3d, X, WEIGHT, BIAS, algorithm="direct", backend="tvm", out=out)
    assert not out.any()
    assert (found.backend, found.source) == ("tvm", "the cost model")
    assert (
        ALGORITHMS[found.algorithm].family == "direct" and found.knobs and found.packed_bytes >= WEIGHT.nbytes
    )
    assert found.declined["dnnl"] == "excluded by backend='tvm'" and found.declined["winograd"]
    assert all(f"{knob}={value}" in str(found) for knob, value in found.knobs.items())
    assert found == tvm_ops.explain("conv3d", X, WEIGHT, BIAS, algorithm="direct", backend="tvm")
    with pytest.raises(ValueError, match="op must be an operator"):
        tvm_ops.explain("conv4d", X, WEIGHT)


@pytest.mark.parametrize("op", ["conv3d", "conv3d_backward_weights"])
def test_scratch_grows_with_the_volume_only_by_a_word_for_each_tile(op):
    def explained(depth):
        x = np.broadcast_to(np.float32(0), (1, 16, depth, 128, 128))
        arrays = (x, np.zeros((16, 16, 3, 3, 3), np.float32)) if op == "conv3d" else (x, x, (16, 16, 3, 3, 3))
        return tvm_ops.explain(op, *arrays, padding=1)

    small, large = explained(128), explained(1280)
    if op == "conv3d":  # Winograd's guard notes which tiles are in doubt
        edges = {"tile_d": 1280 - 128, "tile_h": 128, "tile_w": 128}
        tiles = math.prod(math.ceil(edge / large.knobs[knob]) for knob, edge in edges.items())
        assert large.scratch_bytes - small.scratch_bytes <= 4 * tiles + 64
    else:
        assert large.scratch_bytes <= 1.25 * small.scratch_bytes


def test_the_default_thread_count(python):
    script = "print(tvm_ops.get_num_threads())"
    assert python(script, OMP_NUM_THREADS="3,1").stdout == "3\n"
    narrowed = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {script}"
    assert python(narrowed, OMP_NUM_THREADS="").stdout == "1\n"
    with pytest.raises(ValueError, match="n must be from 1 to 1024, not 0"):
        tvm_ops.set_num_threads(0)


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("TVM_OPS_ISA", "Generic")
    assert cpu.host_machine().name == "generic"
    monkeypatch.setenv("TVM_OPS_ISA", "avx3")
    with pytest.raises(ValueError, match="TVM_OPS_ISA must be one of"):
        cpu.host_machine()


def covered_by(parts):
    roots = [ROOT / ("" if part.startswith("schedules") else "tvm_ops") / part for part in parts]
    return {path for root in roots for path in (root, *root.rglob("*.py"))}


def test_all_code_that_writes_kernels_is_in_their_cache_key():
    for path in covered_by(fingerprint.KERNELS):
        imported = re.findall(r"^\s*from tvm_ops\.(\w+)", path.read_text(), re.M) if path.is_file() else ()
        assert set(imported) <= {*fingerprint.KERNELS, "runtime"}, path


def test_each_function_that_is_expanded_in_a_launch_is_in_its_cache_key():
    files = [path for path in covered_by(fingerprint.KERNELS) if path.is_file()]
    expanding = {path for path in files if re.search(r"@expanded|\bexpanded\(", path.read_text())}
    assert expanding and expanding <= covered_by(fingerprint.COMPILER)


def test_a_buffer_is_reused_only_after_its_last_view_dies():
    memory.release_idle()
    form = replace(resolved("conv3d", X, WEIGHT)[0][0].outputs[0], shape=(1 << 20,))
    first = form.empty()
    address, view = first.ctypes.data, first[5:].reshape(1, -1).T
    assert address % 64 == 0
    del first
    second = form.empty()
    assert second.ctypes.data != address
    del view
    assert form.empty().ctypes.data == address


def test_the_pool_is_bounded():
    held = [memory.allocate((n + 1) << 22) for n in range(40)]
    assert sum(array.nbytes for array in held) > 2 * memory.POOL_BYTES
    del held
    gc.collect()
    assert 0 < memory.idle_bytes() <= memory.POOL_BYTES


def test_a_later_process_needs_no_planner_for_a_new_size(python):
    script = """
        import os, sys
        tvm_ops.max_pool3d(np.ones((1, 1, 4, 4, int(os.environ["WIDTH"])), np.float32), 2)
        slow = ("planner", "kernels.registry", "planning.records")
        print([name for name in sys.modules if name.endswith(slow)])
    """
    python(script, WIDTH=4, PYTHONHASHSEED=1)
    assert python(script, WIDTH=6, PYTHONHASHSEED=2).stdout == "[]\n"
