"""graph/ by itself, on NumPy arrays. The PyTorch tests check the values of each operator."""

import numpy as np
import pytest

import tvm_ops
from tvm_ops.dispatch.executable import Executable
from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.lowering import Output
from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.network import PLANAR, Graph
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.passes import lower
from tvm_ops.graph.pointwise import Activate, Sum
from tvm_ops.graph.pooling import WindowPooling
from tvm_ops.problem.across_channels import Softmax
from tvm_ops.problem.fusion import Activation
from tvm_ops.runtime import memory

SAME = Convolution(before=(1, 1, 1), after=(1, 1, 1))
RELU = Activate(Activation("relu"))
SHAPE, WEIGHT = (2, 4, 4, 6, 6), (4, 4, 3, 3, 3)


def residual_block(shape):
    graph = Graph()
    x, weight = graph.input(shape, layout=PLANAR), graph.input(WEIGHT, layout="OIDHW")
    skip = graph.add(RELU, graph.add(SAME, x, weight))
    y = graph.add(VolumeNorm(4), graph.add(SAME, skip, weight), None, None)
    y = graph.add(RELU, graph.add(Sum(), y, skip))
    graph.add(Concatenation(), y, skip)  # nothing needs it
    return lower(graph.nodes, [Output(graph.add(SAME, y, weight))])


def test_a_block_gives_the_values_of_its_operators():
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, np.float32) for shape in (SHAPE, WEIGHT))
    program, got = Executable(residual_block(SHAPE), 2).at(), np.empty(SHAPE, np.float32)
    tables, workspace = (
        [each.array({}) for each in residual_block(SHAPE).tables],
        memory.allocate(program.workspace_bytes),
    )
    program.run(
        [each.ctypes.data for each in (x, weight, *tables)],
        [got.ctypes.data],
        workspace.ctypes.data,
        [None] * 4,
    )

    skip = np.maximum(tvm_ops.conv3d(x, weight, padding=1), 0)
    y = tvm_ops.conv3d(skip, weight, padding=1)
    y = (y - y.mean((2, 3, 4), keepdims=True)) / np.sqrt(y.var((2, 3, 4), keepdims=True) + 1e-5)
    np.testing.assert_allclose(got, tvm_ops.conv3d(np.maximum(y + skip, 0), weight, padding=1), atol=5e-3)


def test_fusion_layouts_and_lifetimes_do_not_depend_on_sizes():
    def outline(shape):
        program = residual_block(shape)
        steps = [(step.values, [each.layout for each in step.problem.outputs]) for step in program.steps]
        return steps, list(program.working().values())

    assert outline(SHAPE) == outline((1, 4, 1, 1, 1)) == outline((3, 4, 200, 31, 7))
    assert [values for values, _ in outline(SHAPE)[0]] == [(2, 3), (4,), (5, 6, 7), (9,)]


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (SAME, [(1, 3, 4, 4, 4), WEIGHT], "cannot take 3 channels"),
        (SAME, [SHAPE, WEIGHT, (3,)], "bias must hold one value for each of 4"),
        (Convolution(), [(1, 4, 2, 4, 4), WEIGHT], "leaves nothing"),
        (WindowPooling("max", (5, 5, 5), (1, 1, 1)), [SHAPE], "leaves nothing"),
        (VolumeNorm(3), [SHAPE, (4,), (4,)], "do not divide"),
        (Concatenation(), [SHAPE, (2, 4, 4, 6, 5)], "differ in more"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(operator, shapes, message):
    graph = Graph()
    with pytest.raises(ValueError, match=message):
        graph.add(operator, *map(graph.input, shapes))
    assert len(graph.nodes) == len(shapes)


def test_a_new_process_reads_any_kind_of_problem_and_lists_the_api(python):
    problem = Softmax(1, 2, (3, 4, 5), "NCDHW")
    python(f"""
        import sys
        from tvm_ops.problem.base import Problem
        assert repr(Problem.from_json({problem.to_json()})) == {repr(problem)!r}
        assert "tvm_ops.ops" not in sys.modules
        assert {{"conv3d", "tune", "record"}} <= {{*dir(tvm_ops)}} & {{*tvm_ops.__all__}}
    """)
