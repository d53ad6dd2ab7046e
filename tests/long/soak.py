"""Random problems under guard pages, random PyTorch programs, ONNX models, then very large inputs."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import numpy as np
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import tvm_ops
from support import volume_cases
from support.any_size import CFunction, random_layer
from support.guarded import check, runnable_machines
from support.random_problems import random_case, shared_case
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import host_machine
from tvm_ops.problem.base import LAYOUTS
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pooling

TESTS = Path(__file__).parents[1]
SHARES = {Conv: 6, Pooling: 3}  # of each algorithm in the cases, by how much code it has; the rest have 1


def random_problem(seed, names):
    random = Random(seed)
    algorithms, machines = [ALGORITHMS[name] for name in names], list(runnable_machines().values())
    for _ in range(20):
        (algorithm,) = random.choices(algorithms, [SHARES.get(each.solves, 1) for each in algorithms])
        machine, layout = random.choice(machines), random.choice(LAYOUTS + LAYOUTS[:2])
        case = shared_case(random, algorithm, machine) if random.random() < 0.25 else None
        if case := case or random_case(
            random, algorithm, layout, machine, random.random() < 0.5, random.random() < 0.75
        ):
            problem, plan, sizes = case
            return check(problem, plan, machine, sizes=sizes, is_uneven=True)
    raise AssertionError(f"none of {names} serves any problem on this CPU")


def random_bundle(seed):
    layer = random_layer(random := Random(seed))
    with tempfile.TemporaryDirectory() as folder:
        isa = random.choice([host_machine().isa, "generic"])
        path = tvm_ops.export([layer], f"{folder}/libnet.so", isa=isa, any_size=True, progress=False)
        CFunction(path, f"net_{layer.op}_1_{layer.passes[0]}", layer).check(random, 30)


def random_program(seed):
    import torch

    from support.random_programs import check

    check(seed, torch.float64 if seed % 4 == 3 else torch.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_all(array, value, bound=2e-5):
    """Without a temporary of the array's size."""
    assert_allclose([array.min(), array.max()], value, rtol=bound)


def fill_randomly(array):
    """Small integers with a long, odd period, so that an offset that wrapped around would show."""
    pattern = np.random.default_rng(0).integers(-3, 4, 10_000_019).astype(array.dtype)
    flat = array.reshape(-1)
    for start in range(0, flat.size, pattern.size):
        flat[start : start + pattern.size] = pattern[: flat.size - start]
    return array


def offsets_past_4_gib():
    x, weight = ones(1, 28, 514, 514, 256), ones(12, 28, 1, 1, 1)
    y = tvm_ops.conv3d(x, weight)
    assert_all(y, 28)
    tvm_ops.conv3d(fill_randomly(x), fill_randomly(weight), out=y)
    for crop in (np.s_[..., :2, :2, :], np.s_[..., 300:302, 7:9, :], np.s_[..., -2:, -2:, :]):
        assert_array_equal(y[crop], np.einsum("ncdhw,kc->nkdhw", x[crop], weight[..., 0, 0, 0]))


def more_than_2_to_the_31_elements():
    """In one volume of one channel, so that indices pass 2^31 as well as offsets."""
    x = fill_randomly(np.empty((1, 1, 1304, 1288, 1288), bfloat16))
    x[0, 0, -1, -1, -1] = 9
    corner = x[..., -8:, -8:, -8:].astype(np.float32)
    y, indices = tvm_ops.max_pool3d(x, 8, return_indices=True)
    assert (y[0, 0, -1, -1, -1], indices[0, 0, -1, -1, -1]) == (9, x.size - 1)
    assert_array_equal(x.reshape(-1)[indices], y)
    assert tvm_ops.avg_pool3d(x, 8, out_dtype=np.float32)[0, 0, -1, -1, -1] == corner.mean()
    sums = tvm_ops.conv3d(x, ones(2, 1, 3, 3, 3, dtype=bfloat16), stride=4, out_dtype=np.float32)
    assert sums[0, 1, -1, -1, -1] == corner[..., 4:7, 4:7, 4:7].sum()
    grad = tvm_ops.max_pool3d_backward(y, x, 8, indices=indices)
    assert_array_equal(grad.reshape(-1)[indices], y)
    assert np.count_nonzero(grad.view(np.uint16)) == np.count_nonzero(y)


def long_sums():
    x = ones(1, 1, 360, 360, 360)
    _, grad_weight, grad_bias = tvm_ops.conv3d_backward(x, x, ones(1, 1, 3, 3, 3), padding=1)
    overlaps = np.array([359.0, 360.0, 359.0])
    assert_allclose(grad_weight[0, 0], np.einsum("d,h,w->dhw", *[overlaps] * 3), rtol=5e-5)
    assert_all(grad_bias, 46_656_000, 0)


def a_large_kernel_is_not_unfolded():
    x, weight = ones(1, 1, 134, 284, 284), ones(1, 1, 25, 25, 25)
    assert tvm_ops.explain("conv3d", x, weight).scratch_bytes < x.nbytes
    assert_all(tvm_ops.conv3d(x, weight), 15_625)


def the_kernel_covers_the_output():
    assert_all(tvm_ops.deconv3d(ones(200, 50, 1, 1, 1), ones(50, 1, 28, 28, 1)), 50)


def with_python(*arguments, **environment):
    subprocess.run([sys.executable, *arguments], cwd=TESTS, env=os.environ | environment, check=True)


def onnx_node_tests_on_kernels():
    with_python("-m", "pytest", "-q", "onnx/test_onnx_nodes.py", TVM_OPS_NODE_KERNELS="1")


def mutated_onnx_models():
    with_python("-m", "long.fuzz_onnx", "50000", "1000", OPENBLAS_NUM_THREADS="1")


def a_zarr_volume_larger_than_its_workers():
    """Dask's workers import the main module, and with this one's TVM they would pass their limit."""
    program = (
        "import pathlib, sys; from support.volume_cases import check_zarr_beyond_memory as check;"
        "check(pathlib.Path(sys.argv[1]))"
    )
    with tempfile.TemporaryDirectory() as folder:
        with_python("-c", program, folder)


ONNX = (onnx_node_tests_on_kernels, mutated_onnx_models)
LARGE = (
    long_sums,
    a_large_kernel_is_not_unfolded,
    the_kernel_covers_the_output,
    more_than_2_to_the_31_elements,
    offsets_past_4_gib,
    a_zarr_volume_larger_than_its_workers,
)


def passes(label, test, *arguments):
    try:
        test(*arguments)
    except Exception as error:
        print(f"FAILED {label}: {error}", flush=True)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=2000, help="how many random problems")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--algorithms", nargs="+", choices=list(ALGORITHMS), default=list(ALGORITHMS))
    parser.add_argument("--no-large", action="store_true", help="skip the inputs that need 11 GB of memory")
    parser.add_argument("--no-onnx", action="store_true", help="skip ONNX's node tests and mutated models")
    parser.add_argument("--programs", type=int, default=5000, help="how many random PyTorch programs")
    parser.add_argument("--bundles", type=int, default=100, help="how many random layers to export")
    parser.add_argument(
        "--volumes", type=int, default=100, help="how many to resample and slide windows over"
    )
    options, start, results = parser.parse_args(), time.monotonic(), []

    def progress(label):
        print(f"{label}: {results.count(False)} failures, {time.monotonic() - start:.0f} s", flush=True)

    for seed in range(options.first, options.first + options.problems):
        results.append(passes(f"seed {seed}", random_problem, seed, options.algorithms))
        if len(results) % 50 == 0 or len(results) == options.problems:
            progress(f"{len(results)} random problems")
    for seed in range(options.first, options.first + options.bundles):
        results.append(passes(f"bundle {seed}", random_bundle, seed))
    progress(f"{options.bundles} random bundles")
    for seed in range(options.first, options.first + options.programs):
        results.append(passes(f"program {seed}", random_program, seed))
        if (done := seed + 1 - options.first) % 500 == 0 or done == options.programs:
            progress(f"{done} random PyTorch programs")
    for seed in range(options.first, options.first + options.volumes):
        results.append(passes(f"volume {seed}", volume_cases.soak, seed))
    progress(f"{options.volumes} random volumes")
    for test in ONNX * (not options.no_onnx) + LARGE * (not options.no_large):
        results.append(passes(test.__name__, test))
        progress(test.__name__)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
