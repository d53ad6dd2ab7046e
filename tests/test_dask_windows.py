"""`tvm_ops.dask.sliding_window` against the call in memory."""

from random import Random

import dask.array as da
import numpy as np
import pytest
from clusters import local_client
from onnx_models import OPEN, saved
from volume_cases import check_chunks, floats

import tvm_ops.dask


def pointwise(sketch):
    return [sketch.Conv(sketch.input("x", OPEN), sketch.weight(2, 1, 1, 1, 1))]


def test_any_chunking_gives_the_same_bits():
    for seed in range(25):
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


def test_a_loaded_model_and_a_function_reach_the_workers(tmp_path):
    model, x = tvm_ops.load_model(saved(pointwise, tmp_path)), floats(1, 1, 30, 9, 20)
    models, options = [model, lambda window: window.repeat(2, 1)], {"labels": True, "size": (40, 9, 15)}
    want = tvm_ops.sliding_window(models, x, 8, **options)
    da.from_array(x, 10).to_zarr(tmp_path / "x.zarr")
    with local_client(tmp_path, "auto"):
        lazy = tvm_ops.dask.sliding_window(models, da.from_zarr(tmp_path / "x.zarr"), 8, **options)
        lazy.to_zarr(tmp_path / "y.zarr")
    np.testing.assert_array_equal(da.from_zarr(tmp_path / "y.zarr").compute(), want, strict=True)
    assert set(np.unique(want)) == {0, 1}
