"""What follows from constants is worked out at load, in bounded memory and time."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.onnx_models import Sketch, assert_close, expected, interpreted, volume
from tvm_ops.onnx.reading import read_model

SHAPE = (1, 2, 3, 4, 5)


def kernels(path):
    return [step.problem.op for step in read_model(path).program.steps]


CONSTANTS = {
    "assigned": lambda s: s.ScatterND(s.ConstantOfShape([4, 5]), [[1], [-1]], s.weight(2, 5)),
    "looked up": lambda s: s.GatherND(s.weight(3, 2, 5), [[0, 1], [2, -1], [1, 0], [0, 0]]),
    "largest": lambda s: s.TopK(s.weight(4, 9), [5], outputs=2)[0],
    "places": lambda s: s.Cast(s.NonZero([1, 0, 1, 1, 0, 1, 0, 1]), to=1),
    "identity": lambda s: s.Tan(s.EyeLike(s.weight(4, 5), k=1)),
    "in float64": lambda s: s.Cast(s.Softmax(s.Cast(s.weight(5), to=11)), to=1),
    "integer product": lambda s: s.Cast(s.MatMul([[1], [2], [3], [4]], [[1, 2, 3, 4, 5]]), to=1),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_any_operator_on_constants_takes_no_kernel(name, tmp_path):
    s, x = Sketch(), volume(*SHAPE)
    path = s.save(tmp_path / "m.onnx", s.Max(s.input("x", SHAPE), CONSTANTS[name](s)))
    evaluator = ReferenceEvaluator(str(path))
    assert_close(interpreted(path, x)[0], evaluator.run(None, {"x": x})[0])
    assert kernels(path) == ["elementwise"]


def pairs(s, count):
    labels = np.arange(count, dtype=np.float32) // 100
    return s.Where(s.Equal(s.Sub(labels[:, None], labels[None]), [0.0]), [0.0], [-100.0])


def test_a_large_broadcast_of_constants_is_not_stored(tmp_path):
    s, x = Sketch(), volume(1, 1, 600, 600)
    path = s.save(tmp_path / "m.onnx", s.Add(s.input("x", x.shape), pairs(s, 600)))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])
    assert sum(each.size for each in read_model(path).constants.values()) == 1200


def test_it_is_stored_for_a_node_that_needs_a_constant(tmp_path):
    s, x = Sketch(), volume(1, 600, 2)
    path = s.save(tmp_path / "m.onnx", s.Conv(s.input("x", x.shape), s.Unsqueeze(pairs(s, 600), [2])))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])


def chain(s, links):
    """Of arrays of 16 MiB."""
    found = [s.ConstantOfShape([1 << 22])]
    for _ in range(links):
        found.append(s.Add(found[-1], [1.0]))
    return found


def test_memory_that_is_freed_serves_again_but_not_for_ever(tmp_path):
    def loaded(build):
        s = Sketch()
        y = s.Add(s.input("x", SHAPE), s.Gather(build(s), [0]))
        return interpreted(s.save(tmp_path / "m.onnx", y), np.zeros(SHAPE, np.float32))[0]

    assert (loaded(lambda s: chain(s, 20)[-1]) == 20).all()
    for build in (lambda s: s.Max(*chain(s, 20)), lambda s: chain(s, 100)[-1]):
        with pytest.raises(ValueError, match="too large"):
            loaded(build)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.HannWindow(2**40), "too large"),
        (lambda s: s.TopK([1.0, 2.0], [3], outputs=2)[0], "TopK"),
        (lambda s: s.Tan([1.0], colour=2), "colour"),
        (lambda s: s.GatherND([1.0, 2.0], [[2]]), "out of bounds"),
        (lambda s: s.RandomNormal(shape=[5]), "not supported: RandomNormal"),
    ],
)
def test_a_bad_node_of_constants_is_refused(build, message, tmp_path):
    s = Sketch()
    with pytest.raises(ValueError, match=message):
        read_model(s.save(tmp_path / "m.onnx", s.Add(s.input("x", SHAPE), build(s))))
