"""What a size that was never seen costs."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tvm_ops
from tvm_ops.bench.parts import run_parts
from tvm_ops.dispatch.choice import choose
from tvm_ops.machine.detection import host_machine
from tvm_ops.ops.call import resolved
from tvm_ops.planning.planner import default_plan
from tvm_ops.tuning import building, measurement_server

_CHANNELS, _SLOW_SECONDS = 32, 0.05
Call = Callable[[np.ndarray], Any]


def _calls() -> dict[str, Call]:
    random = np.random.default_rng(0)
    dense, single = (random.random((_CHANNELS, count, 3, 3, 3), np.float32) for count in (_CHANNELS, 1))
    upward = random.random((_CHANNELS, 16, 2, 2, 2), np.float32)
    return {
        "dense": lambda x: tvm_ops.conv3d(x, dense, padding=1),
        "strided": lambda x: tvm_ops.conv3d(x, dense, stride=2, padding=1),
        "depthwise": lambda x: tvm_ops.conv3d(x, single, padding=1, groups=_CHANNELS),
        "deconv": lambda x: tvm_ops.deconv3d(x, upward, stride=2),
        "weight gradient": lambda x: tvm_ops.conv3d_backward_weights(x, x, dense.shape, padding=1),
        "max pool": lambda x: tvm_ops.max_pool3d(x, 2),
    }


def _cases(count: int) -> Iterator[tuple[str, Call, Iterator[np.ndarray]]]:
    """Each layer in each layout, with its volumes."""

    def volumes(last: bool) -> Iterator[np.ndarray]:
        random = np.random.default_rng(1)
        for _ in range(count):
            batch, size = random.integers(1, 3), random.integers(20, 57, 3)
            x = np.ones((batch, *size, _CHANNELS) if last else (batch, _CHANNELS, *size), np.float32)
            yield np.moveaxis(x, -1, 1) if last else x

    for (name, call), last in itertools.product(_calls().items(), (False, True)):
        yield f"{name}, {'channels last' if last else 'NCDHW'}", call, volumes(last)


def _seconds(call: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def compiles(folder: Path) -> None:
    for name, call, volumes in _cases(25):
        slow = sum(_seconds(call, x) - _seconds(call, x) > _SLOW_SECONDS for x in volumes)
        print(f"{name}: {slow} of 25 calls took {_SLOW_SECONDS * 1e3:.0f} ms longer than their repeat")


def fixed(folder: Path) -> None:
    """Against the faster of two kernels with constant sizes: the class's plan, and the size's own."""
    ratios, machine, threads = [], host_machine(), tvm_ops.get_num_threads()
    for name, call, volumes in _cases(5):
        for x in volumes:
            problem = resolved(call, x)[0][0].problem
            shared = choose(problem, threads, "auto", "tvm")
            assert shared.plan
            kernels = [
                (problem, plan, machine) for plan in (shared.plan, default_plan(problem, machine, threads))
            ]
            built = building.build_all(
                [(shared.compiled_for, shared.plan, machine), *kernels], folder, threads
            )
            found = measurement_server.measure([*map(str, built)], problem.to_json(), threads, 0, 15, False)
            first, *others = map(sum, found["seconds"])  # with packing, as in a plain call
            ratios.append(first / min(others))
            print(f"{name}, {x.shape}: {ratios[-1]:.2f}")
    print(f"over a fixed kernel: mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


def many(folder: Path) -> None:
    weight, process = np.ones((2, 2, 3, 3, 3), np.float32), psutil.Process()
    sizes = np.random.default_rng(0).permutation(list(itertools.product(range(3, 25), repeat=3)))[:10_000]
    extra = []
    for done, size in enumerate(sizes, 1):
        x = np.ones((1, 2, *size), np.float32)
        first, again = (_seconds(tvm_ops.conv3d, x, weight, None, 1, 1) for _ in range(2))
        extra.append(first - again)
        if done % 2500 == 0:
            cached = sum(file.stat().st_size for file in folder.rglob("*")) / 2**20
            resident, files = process.memory_info().rss / 2**20, process.num_fds()
            print(f"{done} sizes: {resident:.0f} MB resident, {files} open files, {cached:.2f} MB of cache")
    print(f"a new size's planning and checks: {statistics.median(extra) * 1e3:.2f} ms")


def main(argv: Sequence[str] | None = None) -> None:
    run_parts("sizes", __doc__, (compiles, fixed, many), argv)


if __name__ == "__main__":
    main()
