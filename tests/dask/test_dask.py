"""Chunked operators against the reference on the whole volume."""

import os

import dask.array as da
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_ops.dask
from support.clusters import local_client
from tvm_ops import dispatch, reference
from tvm_ops.dask.halos import chunks_of
from tvm_ops.ops.call import operators, resolved
from tvm_ops.problem.base import Axis

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def by_reference(problem, inputs, *options):
    """Stands in for dispatch.run_problem, so that many geometries cost no compiling."""
    dense = [
        array.reshape(operand.memory_shape) for operand, array in zip(problem.inputs, inputs, strict=True)
    ]
    results = reference.evaluate(problem, list(map(reference.from_memory, problem.inputs, dense)))
    return tuple(map(reference.to_memory, problem.outputs, results))


def assert_equals_unchunked(op, x, input_chunks, *args, chunks=None, **kwargs):
    (request,), arrays = resolved(operators[op], x, *args, **kwargs)
    inputs = [form.copy_of(arrays[name]).ravel("K") for name, form in request.inputs.items()]
    want = by_reference(request.layer.problem("forward"), inputs)[0].reshape(request.outputs[0].shape)
    lazy = getattr(tvm_ops.dask, op)(da.from_array(x, input_chunks), *args, chunks=chunks, **kwargs)
    assert (lazy.shape, lazy.dtype) == (want.shape, want.dtype)
    assert reference.mismatch(lazy.compute(scheduler="sync"), want, 2e-5) is None


@settings(max_examples=60, phases=[Phase.generate])
@given(data=st.data(), kind=st.sampled_from(["conv", "deconv", "max_pool", "avg_pool"]), last=st.booleans())
def test_any_geometry_and_chunking_equals_the_unchunked_result(data, kind, last):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    size, kernel, stride, dilation = pair(7, 13), pair(1, 3), pair(1, 4), pair(1, 3)
    x = floats(2, *size, 4) if last else floats(2, 4, *size)
    options = {"stride": stride, "dilation": dilation, "layout": "NHWC" if last else "NCHW"}
    if "conv" in kind:
        args = (floats(4, 2, *kernel), floats(4))
        options |= {"groups": 2, "padding": (pair(0, 3), pair(0, 3))}
        if kind == "deconv":
            options["output_padding"] = tuple(data.draw(st.integers(0, step - 1)) for step in stride)
    else:
        args = (kernel,)
        options |= {"ceil_mode": data.draw(st.booleans()), "padding": tuple(taps // 2 for taps in kernel)}
        if kind == "avg_pool":
            options["count_include_pad"] = data.draw(st.booleans())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "run_problem", by_reference)
        chunks = data.draw(st.none() | st.integers(3, 9))
        assert_equals_unchunked(f"{kind}2d", x, (1, *pair(3, 9), 3), *args, chunks=chunks, **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_inner_chunks_share_a_kernel(transposed):
    assert len({chunk.axis for chunk in chunks_of(Axis(200, 100, 3, 2, 1, 1), transposed, 10)}) <= 3


@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        (
            "conv3d",
            (floats(8, 4, 3, 3, 3), floats(8)),
            {"stride": 2, "padding": "same", "activation": "relu"},
        ),
        ("deconv3d", (np.asfortranarray(floats(4, 8, 4, 4, 4)),), {"stride": 2, "padding": 1}),
        ("max_pool3d", (3, 2, 1), {"ceil_mode": True}),
    ],
)
def test_real_kernels(op, args, options):
    assert_equals_unchunked(op, floats(1, 4, 14, 6, 9), (1, 4, 7, 6, 9), *args, **options)


def test_bad_arguments_are_refused_before_anything_runs():
    x = da.ones((1, 2, 5000, 5000, 5000), chunks=1000, dtype=np.float32)
    with pytest.raises(ValueError, match="2 channels"):
        tvm_ops.dask.conv3d(x, floats(4, 3, 3, 3, 3))
    with pytest.raises(ValueError, match="return_indices"):
        tvm_ops.dask.max_pool3d(x, 2, return_indices=True)
    with pytest.raises(ValueError, match="chunks"):
        tvm_ops.dask.avg_pool3d(x, 2, chunks=0)
    with pytest.raises(TypeError, match="Dask array"):
        tvm_ops.dask.avg_pool3d(floats(1, 1, 4, 4, 4), 2)


def test_empty_chunks_are_passed_over(monkeypatch):
    monkeypatch.setattr(dispatch, "run_problem", by_reference)
    chunks = ((0, 2, 0), (1, 0, 3), (0, 5, 0, 0, 4, 0))
    assert_equals_unchunked("conv1d", floats(2, 4, 9), chunks, floats(3, 4, 3), padding=1)
    assert_equals_unchunked("max_pool1d", floats(2, 4, 9), chunks, 3, 2)


def test_results_that_differ_only_in_weights_stay_apart(monkeypatch):
    monkeypatch.setattr(dispatch, "run_problem", by_reference)
    x = da.ones((1, 1, 9), chunks=3, dtype=np.float32)
    one, two = (tvm_ops.dask.conv1d(x, np.full((1, 1, 3), value, np.float32)) for value in (1, 2))
    assert ((two - one).compute(scheduler="sync") == 3).all()


def test_the_graph_has_a_few_tasks_for_each_chunk():
    """On each axis two halos and their joining, then the chunk itself and its kernel."""
    x = da.ones((1, 2, 64, 64, 64), chunks=8, dtype=np.float32)
    graph = tvm_ops.dask.conv3d(x, floats(2, 2, 3, 3, 3), padding=1).__dask_graph__()
    assert len(graph.layers) == 2 and len(graph) <= 11 * 8**3


def test_with_query_planning(python):
    python(
        """
        import dask.array as da, tvm_ops.dask

        assert da.array_expr_enabled()
        x = np.arange(24, dtype=np.float32).reshape(2, 1, 12)
        weight = np.ones((1, 1, 2), np.float32)
        y = tvm_ops.dask.conv1d(-da.from_array(x, 3).rechunk(4), weight, stride=2, algorithm="direct")
        assert y.chunks[2] == (2, 2, 2)
        np.testing.assert_array_equal((-y)[1].compute(), (x[..., ::2] + x[..., 1::2])[1])
        """,
        DASK_ARRAY__QUERY_PLANNING=True,
    )


def test_a_zarr_volume_larger_than_the_workers_memory(tmp_path):
    import zarr

    shape, chunks, limit = (1, 1, 4096, 256, 256), (1, 1, 32, 256, 256), 400 << 20
    assert np.prod(shape) * 4 > 2 * limit
    # A pattern that compresses well, and whose period does not divide a chunk.
    period = floats(1, 1, 7, 1, 1) * np.linspace(-1, 1, 256, dtype=np.float32)
    source = zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=chunks, dtype="float32")
    for start in range(0, shape[2], chunks[2]):
        source[:, :, start : start + 32] = np.broadcast_to(
            period[:, :, np.arange(start, start + 32) % 7], chunks
        )
    weight = floats(1, 1, 3, 3, 3)
    with local_client(tmp_path, limit) as client:
        workers = client.run(os.getpid)
        tvm_ops.dask.conv3d(da.from_zarr(source), weight, stride=2, padding=1).to_zarr(tmp_path / "y.zarr")
        assert client.run(os.getpid) == workers, "a worker passed its limit and was restarted"

    # The result repeats every seven slices too, after the first, which meets the padding.
    start = source[:, :, :16]
    (request,), _ = resolved(tvm_ops.conv3d, start, weight, stride=2, padding=1)
    (want,) = reference.evaluate(request.layer.problem("forward"), [start, weight])
    result = zarr.open_array(tmp_path / "y.zarr")
    assert result.shape == (1, 1, 2048, 128, 128)
    for at in range(0, 2048, 256):
        slices = np.arange(at, at + 256)
        expected = want[:, :, np.where(slices == 0, 0, (slices - 1) % 7 + 1)]
        assert reference.mismatch(result[:, :, at : at + 256], expected, 2e-5) is None
