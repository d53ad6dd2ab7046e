"""Random calls of `resample` and `sliding_window`, against scikit-image and MONAI. `soak` runs many."""

import itertools
import os
import tracemalloc
from random import Random

import dask.array as da
import numpy as np
from skimage.transform import resize

import tvm_ops
import tvm_ops.dask
from support.clusters import local_client
from support.onnx_models import OPEN, saved
from tvm_ops.reference import mismatch
from tvm_ops.runtime import memory


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def peak_bytes(function):
    """Of its second run, so that imports and kernels do not count."""
    function()
    memory.release_idle()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def by_skimage(x, size, order):
    x, options = x.astype(np.float64), {"mode": "edge", "anti_aliasing": False}
    return np.array([[resize(channel, size, order, **options) for channel in item] for item in x])


def assert_equals_skimage(x, size, order, dtype=np.float32):
    got, bound = tvm_ops.resample(x, size, order=order), 1e-6 if dtype == np.float32 else 1e-12
    assert got.dtype == dtype
    assert mismatch(got, by_skimage(x, size, order), bound * bool(order)) is None, (x.shape, size, order)


def check_resample(random, longest=100):
    """In any order of memory, and with gaps."""
    rank = random.randint(1, 3)
    size, out = ([random.randint(1, longest // rank) for _ in range(rank)] for _ in range(2))
    axes = random.sample(range(rank + 2), rank + 2) if random.random() < 0.5 else range(rank + 2)
    x = floats(2, 2, *size).transpose(axes).copy().transpose(np.argsort(axes))
    assert_equals_skimage(x[..., :: random.choice((1, 1, -1, 2))], out, random.choice((0, 1, 3)))


def model_of(patch, classes=3, seed=0):
    """A function of NumPy windows that tells each cell's place, and so a window from its mirror image."""
    gains, bias = np.random.default_rng(seed).standard_normal((2, 1, classes, *patch), np.float32)
    return lambda window: (window[:, :1] + np.roll(window[:, -1:], 1, -1)) * gains + bias


def pointwise(sketch):
    return [sketch.Conv(sketch.input("x", OPEN), sketch.weight(2, 1, 1, 1, 1))]


def by_monai(models, x, patch, overlap=0.5, blend="gaussian", mirror=(), size=None):
    import torch
    from monai.inferers import sliding_window_inference

    axes = [axis + 2 for axis in mirror]
    flips = [each for count in range(len(axes) + 1) for each in itertools.combinations(axes, count)]

    def averaged(windows):
        results = [np.flip(model(np.flip(windows.numpy(), at)), at) for model in models for at in flips]
        return torch.from_numpy(np.mean(results, 0))

    wide = torch.from_numpy(x.astype(np.float64))
    logits = sliding_window_inference(wide, patch, 64, averaged, overlap, blend).numpy()
    return logits if size is None else by_skimage(logits, size, 1)


def random_call(random, longest):
    rank = random.randint(1, 3)
    lengths = [random.randint(1, longest // rank) for _ in range(rank)]
    patch = [random.randint(max(length // 5, 1), length // 2 + 4) for length in lengths]
    options = {
        "overlap": [random.choice((0, 0.25, 0.5, 0.6)) for _ in patch],
        "blend": random.choice(("gaussian", "constant")),
        "mirror": random.sample(range(rank), random.randint(0, rank)) if random.random() < 0.4 else (),
        "size": random.choice((None, [random.choice((n, random.randint(1, 2 * n))) for n in lengths])),
    }
    models = [model_of(patch, seed=seed) for seed in range(random.choice((1, 1, 2)))]
    return models, floats(random.choice((1, 2)), 2, *lengths), patch, options


def check_sliding_window(random, longest=60):
    *arguments, options = random_call(random, longest)
    logits, case = tvm_ops.sliding_window(*arguments, **options), (arguments[1].shape, arguments[2], options)
    assert mismatch(logits, by_monai(*arguments, **options), 2e-6) is None, case
    labels = tvm_ops.sliding_window(*arguments, labels=True, **options)
    np.testing.assert_array_equal(labels, logits.argmax(1).astype(np.uint8), str(case), strict=True)


def check_chunks(random, longest=40):
    models, x, patch, options = random_call(random, longest)
    options["labels"] = random.random() < 0.5
    want = tvm_ops.sliding_window(models, x, patch, **options)
    given, chunks = ([random.randint(n // 3 + 1, n + 1) for n in each.shape] for each in (x, want))
    chunks = random.choice((None, chunks[-len(patch) :]))
    lazy = tvm_ops.dask.sliding_window(models, da.from_array(x, given), patch, chunks=chunks, **options)
    assert (lazy.shape, lazy.dtype) == (want.shape, want.dtype)
    case = str((x.shape, patch, options, given, chunks))
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), want, case, strict=True)


def check_zarr_beyond_memory(folder):
    """A volume of three times a worker's memory, on a cluster. `folder` is an empty Path."""
    import zarr

    shape, chunks, limit = (1, 1, 5120, 256, 256), (1, 1, 32, 256, 256), 400 << 20
    assert np.prod(shape) * 4 > 3 * limit
    # It compresses well, and it and the windows repeat every 96 slices, which no chunk holds.
    period = np.broadcast_to(floats(1, 1, 96, 256, 1), (1, 1, 96, 256, 256))
    source = zarr.create_array(folder / "x.zarr", shape=shape, chunks=chunks, dtype="float32")
    for start in range(0, shape[2], 32):
        source[:, :, start : start + 32] = period[:, :, np.arange(start, start + 32) % 96]
    patch, options = (16, 256, 256), {"labels": True, "overlap": 0.25}
    gains = floats(1, 2, 16, 1, 256)
    model = [tvm_ops.load_model(saved(pointwise, folder)), lambda window: window * gains]
    with local_client(folder, limit) as client:
        workers = client.run(os.getpid)
        lazy = tvm_ops.dask.sliding_window(model, da.from_zarr(source), patch, **options)
        lazy.to_zarr(folder / "y.zarr")
        assert client.run(os.getpid) == workers, "a worker passed its limit and was restarted"

    want, result = (
        tvm_ops.sliding_window(model, source[:, :, :288], patch, **options),
        zarr.open(folder / "y.zarr"),
    )
    assert 0.1 < want.mean() < 0.9
    np.testing.assert_array_equal(result[:, :96], want[:, :96])
    for start in range(96, shape[2] - 192, 96):
        assert np.array_equal(result[:, start : start + 96], want[:, 96:192])


def soak(seed):
    """One larger case of each kind. Raises AssertionError."""
    check_resample(Random(seed), 400)
    check_sliding_window(Random(seed), 200)
    check_chunks(Random(seed), 120)
