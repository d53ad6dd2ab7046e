"""Builds small ONNX models, and runs a model's program without compiling it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tvm_ops.dispatch.choice import choose_for
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.folding import by_reference
from tvm_ops.onnx.reading import read_model


class Sketch:
    """sketch.Relu(x) adds a node and returns its output's name. Arrays and lists become initializers."""

    def __init__(self, opset=20):
        self.opset, self.inputs, self.nodes, self.stored = opset, [], [], []
        self.random = np.random.default_rng(0)

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def weight(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def __getattr__(self, operator):
        def add(*inputs, name=None, outputs=1, **attributes):
            names = [f"{operator.lower()}{len(self.nodes)}" + "'" * number for number in range(outputs)]
            self.nodes.append(
                helper.make_node(operator, [*map(self._name, inputs)], names, name, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"stored{len(self.stored)}"))
        return self.stored[-1].name

    def model(self, *outputs, dtype=onnx.TensorProto.FLOAT):
        leaving = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, leaving, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])

    def save(self, path, *outputs, **options):
        onnx.save(self.model(*outputs, **options), path)
        return path


def volume(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def expected(path, *arrays):
    """By the onnx package's own evaluator, in float64."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind == "f":
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float64), tensor.name))
    feeds = {
        each.name: array.astype(np.float64) for each, array in zip(model.graph.input, arrays, strict=True)
    }
    return ReferenceEvaluator(model).run(None, feeds)


def interpreted(path, *arrays):
    return interpret(read_model(path), *arrays)


def interpret(source, *arrays):
    """The model's outputs, with each step done by its problem's reference."""
    program, shapes = source.at([array.shape for array in arrays])
    results = by_reference(program, source.constants | dict(enumerate(arrays)))
    leaving = zip(results, shapes, source.outputs, strict=True)
    return [result.reshape(shape).view(port.dtype) for result, shape, port in leaving]


def plans(source, shapes):
    """As a call would choose them. Raises ValueError if a step has no kernel."""
    steps = source.at(shapes)[0].steps
    return [choose_for(step.problem, host_machine(), 2, step.algorithm).plan for step in steps]


def assert_close(got, want, bound=2e-5):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=bound * np.abs(want[np.isfinite(want)]).max(initial=0))


OPEN = ("n", 1, "d", "h", "w")
SAME, HALVING = {"pads": [1] * 6}, {"kernel_shape": [2] * 3, "strides": [2] * 3}


def unet(sketch):
    """In few kernels, since tests compile it."""
    s, x = sketch, sketch.input("x", OPEN)
    skip = s.Conv(x, s.weight(4, 1, 3, 3, 3), s.weight(4), **SAME, name="stem")
    skip = s.Relu(s.InstanceNormalization(skip, s.weight(4), s.weight(4)))
    low = s.MaxPool(skip, **HALVING)
    joined = s.Concat(s.ConvTranspose(low, s.weight(4, 4, 2, 2, 2), **HALVING), skip, axis=1, name="join")
    return s.Conv(joined, s.weight(2, 8, 1, 1, 1)), low


def classifier(sketch):
    """Group normalisation and flattening as PyTorch spells them."""
    s, x = sketch, sketch.input("x", OPEN)
    x = s.Conv(x, s.weight(6, 1, 3, 3, 3), strides=[2, 1, 2], dilations=[1, 2, 1], pads=[1, 2, 0, 0, 2, 1])
    y = s.Reshape(s.InstanceNormalization(s.Reshape(x, [0, 3, -1]), [1.0] * 3, [0.0] * 3), s.Shape(x))
    y = s.PRelu(s.Add(s.Mul(y, s.weight(6, 1, 1, 1)), s.weight(6, 1, 1, 1)), s.weight(6, 1, 1, 1))
    y = s.Conv(y, s.weight(6, 2, 1, 1, 1), group=3)
    y = s.BatchNormalization(y, s.weight(6), s.weight(6), s.weight(6), 1 + abs(s.weight(6)))
    y = s.GlobalAveragePool(s.AveragePool(s.Add(x, y), **HALVING, ceil_mode=1))
    y = s.Reshape(y, s.Concat(s.Unsqueeze(s.Gather(s.Shape(y), 0), [0]), [-1], axis=0))
    return (s.Gemm(y, s.weight(2, 6), s.weight(2), transB=1, alpha=0.5),)


def keras(sketch):
    """Channels last, with each layer between two transposes and its bias apart."""
    s, x = sketch, sketch.input("x", ("n", "d", "h", "w", 2))

    def layer(operator, x, *operands, **attributes):
        y = getattr(s, operator)(s.Transpose(x, perm=[0, 4, 1, 2, 3]), *operands, **attributes)
        return s.Transpose(y, perm=[0, 2, 3, 4, 1])

    y = s.Add(layer("Conv", x, s.weight(4, 2, 3, 3, 3), auto_pad="SAME_UPPER"), s.weight(4))
    y = s.LeakyRelu(s.Add(s.Mul(y, s.weight(4)), s.weight(4)), alpha=0.3)
    low = layer("MaxPool", y, **HALVING, auto_pad="SAME_UPPER")
    up = layer("ConvTranspose", low, s.weight(4, 3, 3, 3, 3), strides=[2] * 3, auto_pad="SAME_UPPER")
    return (s.MatMul(s.Concat(y, up, axis=-1), s.weight(7, 3)),)


def padded(sketch):
    """Pads to a multiple of four and crops again, so that any size will do."""
    s, x = sketch, sketch.input("x", OPEN)
    size, four = s.Shape(x, start=2), [4]
    missing = s.Mod(s.Sub(four, s.Mod(size, four)), four)
    y = s.Conv(s.Pad(x, s.Pad(missing, [7, 0])), s.weight(4, 1, 4, 4, 4), strides=[4] * 3)
    y = s.Reshape(s.InstanceNormalization(s.Reshape(y, [0, 2, -1]), [1.0] * 2, [0.0] * 2), s.Shape(y))
    return (s.Slice(s.Resize(y, "", [1.0, 1, 4, 4, 4]), [0] * 3, size, [2, 3, 4]),)


def branch(operator, *inputs):
    """For If: one node that reads from around it."""
    leaving = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(operator, inputs, ["inner"])], "branch", [], [leaving])


def gated(sketch):
    """A normalised weight, gates by channel and by place, a stack and a squeeze, as PyTorch spells them."""
    s, x, weight = sketch, sketch.input("x", OPEN), sketch.weight(4, 1, 3, 3, 3)
    x = s.Conv(x, s.Div(weight, s.ReduceL2(weight, [1, 2, 3, 4])), **SAME)
    gate = s.ReduceMean(s.Reshape(x, [0, 0, -1]), [2], keepdims=0)
    x = s.Mul(x, s.Expand(s.Unsqueeze(s.Sigmoid(gate), [2, 3, 4]), s.Shape(x)))
    x = s.ReduceSum(
        s.Concat(*(s.Unsqueeze(each, [5]) for each in (x, s.Neg(s.Abs(x)))), axis=5), [5], keepdims=0
    )
    x, axis = s.ReduceMax(x, [1]), s.Identity([1])
    squeezes = s.Equal(s.Gather(s.Shape(x), axis), [1])
    return (s.If(squeezes, then_branch=branch("Squeeze", x, axis), else_branch=branch("Identity", x)),)


def attention(sketch):
    """With two heads, over the eight cells that a pooling leaves of a fixed size."""
    s, x = sketch, sketch.input("x", (1, 3, 4, 4, 4))
    tokens = s.Transpose(s.Reshape(s.MaxPool(x, **HALVING), [1, 3, 8]), perm=[0, 2, 1])
    parts = s.Transpose(s.Reshape(s.MatMul(tokens, s.weight(3, 30)), [1, 8, 3, 2, 5]), perm=[2, 0, 3, 1, 4])
    query, key, value = (s.Gather(parts, index) for index in range(3))
    return (s.MatMul(s.Softmax(s.Einsum(query, key, equation="bhxd,bhyd->bhxy")), value),)


def labelled(sketch):
    """Integers, a lookup, a range of an open size, and assignments to a slice and under a mask."""
    s, x = sketch, sketch.input("x", ("n", 3, "d", "h", "w"), np.int16)
    labels, width = s.ArgMax(x, axis=1), s.Range(0, s.Gather(s.Shape(x), 4), 1)
    y = s.Gather(s.weight(5), s.Mod(s.Add(s.CumSum(labels, 2), width), [5]))
    y = s.Add(y, s.GatherElements(s.Cast(x, to=1), labels, axis=1))
    y = s.ScatterND(y, [[0]], s.Trilu(s.Slice(y, [0], [1])))
    y = s.ScatterElements(s.Tile(y, [1, 3, 1, 1, 1]), labels, y, axis=1)
    places = s.Transpose(s.NonZero(s.Less(y, s.ReduceMax(s.TopK(s.weight(4), [2], outputs=2)[0]))))
    return (s.ScatterND(y, places, s.Reshape(s.Neg(s.GatherND(y, places)), [-1])),)


NETWORKS = {"gated": gated, "unet": unet, "classifier": classifier, "keras": keras, "padded": padded}


def saved(build, folder, opset=20):
    sketch = Sketch(opset)
    return sketch.save(folder / f"{build.__name__}.onnx", *build(sketch))
