"""Random problems of resampling and sliding windows. They have one layout, and every extent open."""

from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Take
from tvm_ops.problem.window_mean import WindowMean

# Below, at and above a vector, a register tile and a task.
_EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 70)


def _size(random):
    edges = [random.choice(_EDGES), random.choice(_EDGES), random.randint(1, 3)]
    return tuple(random.sample(edges, 3) if random.random() < 0.4 else edges[::-1])


def _volumes(random):
    return random.choice((1, 2, 5)), _size(random), _size(random)


def take(random, layout):
    return Take(*_volumes(random), random.choice(("float32", "float64", "bfloat16", "uint8")))


def resample(random, layout):
    taps = tuple(random.choice((1, 2, 5)) for _ in range(3))
    return Resample(*_volumes(random), taps, random.choice(("float32", "float64")))


def resample_labels(random, layout):
    return ResampleLabels(*_volumes(random), random.random() < 0.5, random.choice(("uint8", "int32")))


def min_max(random, layout):
    cells = random.choice(_EDGES) * random.choice((1, 9))
    return MinMax(random.randint(1, 9), cells, random.choice(("float32", "float64")))


def window_mean(random, layout):
    return WindowMean(*_volumes(random))


GENERATORS = {
    Take: take,
    Resample: resample,
    ResampleLabels: resample_labels,
    MinMax: min_max,
    WindowMean: window_mean,
}
