"""`tvm_ops.dask.sliding_window` against the call in memory."""

from random import Random

import cloudpickle
import dask.array as da
import numpy as np
import pytest

import tvm_ops.dask
from support.onnx_models import saved
from support.volume_cases import check_chunks, floats, pointwise


def test_any_chunking_gives_the_same_bits():
    for seed in range(15):
        check_chunks(Random(seed))


def test_a_chunk_repeats_only_the_windows_across_its_edges():
    calls = []
    x = da.ones((1, 1, 400), chunks=37, dtype=np.int16)
    lazy = tvm_ops.dask.sliding_window(lambda window: calls.append(1) or window, x, 8)
    assert (lazy.chunks[2], len(calls)) == ((40,) * 10, 1)
    assert (lazy.compute(scheduler="sync") == 1).all()
    assert len(calls) == 1 + 99 + 9


def test_bad_arguments_are_refused_before_anything_runs():
    x = da.ones((1, 1, 5000, 5000, 5000), chunks=1000, dtype=np.float32)
    with pytest.raises(ValueError, match="the model gave"):
        tvm_ops.dask.sliding_window(lambda window: window[0], x, 16)
    with pytest.raises(ValueError, match="chunks"):
        tvm_ops.dask.sliding_window(abs, x, 16, chunks=0)
    with pytest.raises(TypeError, match="Dask array"):
        tvm_ops.dask.sliding_window(abs, floats(1, 1, 4), 2)


def test_a_loaded_model_that_has_run_can_travel_to_a_worker(tmp_path):
    model, x = tvm_ops.load_model(saved(pointwise, tmp_path)), floats(1, 1, 30, 9, 20)
    want = tvm_ops.sliding_window(model, x, 8)
    lazy = tvm_ops.dask.sliding_window(model, da.from_array(x, 10), 8)
    np.testing.assert_array_equal(cloudpickle.loads(cloudpickle.dumps(lazy)).compute(scheduler="sync"), want)
