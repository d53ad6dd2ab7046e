"""What exporters write for the layers of a transformer: its values, and the kernels that it takes."""

import functools
import itertools
import math
import warnings
from random import Random

import numpy as np
import pytest

import tvm_ops
from support.onnx_models import Sketch, assert_close, expected, interpreted, volume
from tvm_ops.onnx.reading import read_model


def kernels_of(build, shape, folder, opset=20, opened=()):
    """After a check of the model's values."""
    s, x = Sketch(opset), volume(*shape)
    declared = [f"size{axis}" if axis in opened else size for axis, size in enumerate(shape)]
    path = s.save(folder / "m.onnx", build(s, s.input("x", declared)))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])
    return [step.problem.op for step in read_model(path).program.steps]


def spelt_out_norm(s, x, axis=-1, variance_axis=None, vector=(6,)):
    centred = s.Sub(x, s.ReduceMean(x, axes=[axis]))
    variance = s.ReduceMean(s.Pow(centred, 2.0), axes=[variance_axis or axis])
    y = s.Div(centred, s.Sqrt(s.Add(variance, 0.01)))
    return s.Add(s.Mul(y, s.weight(*vector)), s.weight(*vector))


def linear(s, x, channels, filters):
    return s.Add(s.weight(filters), s.MatMul(x, s.weight(channels, filters)))


@pytest.mark.parametrize("opened", [(), (0, 1)])
def test_a_perceptron_of_an_old_opset_takes_three_kernels(opened, tmp_path):
    def perceptron(s, x):
        x = linear(s, x, 6, 6)
        y = linear(s, spelt_out_norm(s, x), 6, 12)
        y = s.Mul(s.Mul(y, s.Add(s.Erf(s.Div(y, math.sqrt(2))), 1.0)), 0.5)
        return s.Add(x, linear(s, y, 12, 6))

    kernels = kernels_of(perceptron, (2, 5, 6), tmp_path, 13, opened)
    assert kernels[:4] == ["conv", "layer_norm", "conv", "conv"]


def test_a_normalisation_of_the_first_channels_is_one_kernel(tmp_path):
    def norm(s, x):
        return spelt_out_norm(s, x, 1, vector=(6, 1, 1, 1))

    assert kernels_of(norm, (2, 6, 3, 4, 5), tmp_path, 13, (0, 2, 3, 4)) == ["layer_norm"]


@pytest.mark.parametrize("options", [{"variance_axis": 1}, {"vector": (6, 1)}])
def test_what_only_resembles_a_normalisation_keeps_its_values(options, tmp_path):
    assert len(kernels_of(lambda s, x: spelt_out_norm(s, x, **options), (2, 6, 6), tmp_path, 13)) > 1


def tokens(s, x):
    """A volume with channels last, which a convolution has made."""
    return s.Transpose(s.Conv(x, s.weight(8, 1, 1, 1, 2)), perm=[0, 2, 3, 4, 1])


def rolled(s, x, shift):
    for axis in (1, 2, 3):
        x = s.Concat(s.Slice(x, [shift], [2**62], [axis]), s.Slice(x, [0], [shift], [axis]), axis=axis)
    return x


def in_windows(s, x, layer):
    """As Swin runs a layer on shifted windows, here of 3x3x3 in a volume of 4x5x6."""
    y = rolled(s, s.Pad(x, [0, 0, 0, 0, 0, 0, 2, 1, 0, 0]), 1)
    y = s.Transpose(s.Reshape(y, [-1, 2, 3, 2, 3, 2, 3, 8]), perm=[0, 1, 3, 5, 2, 4, 6, 7])
    y = layer(s.Reshape(y, [-1, 27, 8]))
    y = s.Transpose(s.Reshape(y, [-1, 2, 2, 2, 3, 3, 3, 8]), perm=[0, 1, 4, 2, 5, 3, 6, 7])
    y = rolled(s, s.Reshape(y, [-1, 6, 6, 6, 8]), -1)
    return s.Add(x, s.Slice(y, [0, 0], [4, 5], [1, 2]))


@pytest.mark.parametrize("opened", [(), (0,)])
def test_shifted_windows_take_one_copy_each_way(opened, tmp_path):
    def layers(s, y):
        y = linear(s, y, 8, 8)
        return linear(s, s.Mul(y, s.ReduceMean(y, [1])), 8, 8)

    def block(s, x):
        return in_windows(s, tokens(s, x), lambda y: layers(s, y))

    kernels = kernels_of(block, (2, 1, 4, 5, 7), tmp_path, opened=opened)
    assert kernels[:3] + kernels[-2:] == ["conv", "gather_rows", "conv", "gather_rows", "conv"]


@pytest.mark.parametrize("shift", [2, -1])
def test_a_roll_of_open_axes_takes_one_copy(shift, tmp_path):
    def roll(s, x):
        return linear(s, rolled(s, tokens(s, x), shift), 8, 8)

    assert kernels_of(roll, (2, 1, 4, 5, 7), tmp_path, opened=(0, 2, 3, 4))[:3] == ["conv", "pad", "conv"]


def test_merging_patches_takes_one_copy(tmp_path):
    def merged(s, x):
        x, corners = tokens(s, x), itertools.product((0, 1), repeat=3)
        parts = (s.Slice(x, corner, [99] * 3, [1, 2, 3], [2] * 3) for corner in corners)
        return linear(s, s.Concat(*parts, axis=-1), 64, 16)

    assert kernels_of(merged, (2, 1, 4, 2, 7), tmp_path) == ["conv", "gather_rows", "conv"]


@pytest.mark.parametrize("opened", [(), (0, 2, 3, 4)])
def test_tokens_and_volumes_share_their_memory(opened, tmp_path):
    def there_and_back(s, x):
        x = s.Conv(x, s.weight(8, 1, 2, 2, 2))
        y = s.Abs(s.Transpose(s.Reshape(x, [0, 8, -1]), perm=[0, 2, 1]))
        y = linear(s, s.LayerNormalization(y, s.weight(8)), 8, 8)
        y = s.Add(x, s.Reshape(s.Transpose(y, perm=[0, 2, 1]), s.Shape(x)))
        return s.Conv(y, s.weight(2, 8, 1, 1, 2))

    kernels = kernels_of(there_and_back, (2, 1, 3, 4, 6), tmp_path, opened=opened)
    assert kernels == ["conv", "elementwise", "layer_norm", "conv", "conv"]


def moved_at_random(s, x, shape, random):
    """With the result's shape. Most steps leave the last axis whole."""

    def reshaped(new):
        """An open batch may lie on the first axis."""
        return s.Reshape(x, [-1, *new[1:]]), new

    rank = len(shape)
    axis = random.randrange(rank if random.random() < 0.15 else rank - 1)
    size, step = shape[axis], random.choice(("pad", "slice", "roll", "split", "merge", "transpose", "tile"))
    if step == "pad" and rank <= 5:
        ends = random.choice(((0, 1), (2, 1)))
        x, size = s.Pad(x, ends, random.choice((0.0, 0.0, 1.0)), [axis]), size + sum(ends)
    elif step == "slice":
        start, stride = random.randrange(size), random.choice((1, 2, -1))
        x, size = (
            s.Slice(x, [start], [99 * stride], [axis], [stride]),
            len(range(size)[start : 99 * stride : stride]),
        )
    elif step == "roll" and size > 1:
        x = s.Concat(s.Slice(x, [1], [size], [axis]), s.Slice(x, [0], [1], [axis]), axis=axis)
    elif step == "tile":
        x, size = s.Tile(x, [1 + (each == axis) for each in range(rank)]), 2 * size
    elif step == "split" and size % 2 == 0 and rank < 7:
        shape = [*shape[:axis], *random.sample((2, size // 2), 2), *shape[axis + 1 :]]
        return reshaped(shape)
    elif step == "merge" and axis < rank - 1 and rank > 2:
        shape = [*shape[:axis], size * shape[axis + 1], *shape[axis + 2 :]]
        return reshaped(shape)
    elif step == "transpose":
        moved = max(axis + 1, rank - 1)
        order = [*random.sample(range(moved), moved), *range(moved, rank)]
        return s.Transpose(x, perm=order), [shape[each] for each in order]
    return x, [*shape[:axis], size, *shape[axis + 1 :]]


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_copies_keeps_its_values(seed, tmp_path):
    def chain(s, x):
        random, y, shape = Random(seed), linear(s, tokens(s, x), 8, 8), [2, 4, 2, 6, 8]
        for _ in range(random.randint(1, 8)):
            y, shape = moved_at_random(s, y, shape, random)
        return linear(s, y, shape[-1], 3) if len(shape) <= 5 else y

    assert kernels_of(chain, (2, 1, 4, 2, 7), tmp_path, opened=(0,) * (seed % 2))


def in_heads(s, x):
    """Queries, keys and values of two heads, from one linear layer on tokens of six channels."""
    packed = s.Transpose(s.Reshape(linear(s, x, 6, 24), [0, 0, 3, 2, 4]), perm=[2, 0, 3, 1, 4])
    return (s.Gather(packed, index) for index in range(3))


def scores_of(s, q, k):
    return s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2]))


def monai_block(s, q, k, v):
    scores = s.Mul(s.Einsum(q, k, equation="blxd,blyd->blxy"), 0.5)
    return s.Einsum(s.Softmax(scores), v, equation="bhxy,bhyd->bhxd")


def keras_block(s, q, k, v):
    scores = s.Div(s.Einsum(k, q, equation="...ed,...bd->...be"), 2.0)
    return s.Einsum(v, s.Softmax(scores), equation="aced,acbe->acbd")


def decomposed(s, q, k, v):
    """With a query that the mask leaves no key."""
    mask = s.Where(np.tri(5, k=-1, dtype=bool), 0.0, -np.inf)
    weights = s.Softmax(s.Add(mask, s.MatMul(s.Mul(q, 0.7), s.Mul(0.7, s.Transpose(k, perm=[0, 1, 3, 2])))))
    return s.MatMul(s.Where(s.IsNaN(weights), 0.0, weights), v)


def filled(s, q, k, v, keeps):
    scores, mask = s.Add(scores_of(s, q, k), s.weight(2, 5, 5)), s.weight(5, 5) > 0
    return s.MatMul(s.Softmax(s.Where(mask, *(scores, -1.0)[:: 1 if keeps else -1])), v)


def channels_first(s, *heads):
    q, k, v = (s.Transpose(x, perm=[0, 1, 3, 2]) for x in heads)
    scores = s.Einsum(s.Mul(q, 0.7), s.Mul(k, 0.7), equation="bhct,bhcs->bhts")
    weights = s.Softmax(s.Sub(scores, s.ReduceMax(scores, [-1])))
    return s.Transpose(s.MatMul(v, s.Transpose(weights, perm=[0, 1, 3, 2])), perm=[0, 1, 3, 2])


def cosine_block(s, q, k, v):
    return s.MatMul(s.Softmax(s.Add(s.Mul(scores_of(s, q, k), s.weight(2, 1, 1)), s.weight(2, 5, 5))), v)


def swin_block(s, q, k, v, tokens=5, windows=2, is_joined=False):
    labels = s.random.integers(0, 3, (windows, tokens)).astype("f")
    apart = s.Sub(s.Unsqueeze(labels, [1]), s.Unsqueeze(labels, [2]))
    mask = s.Where(s.Equal(apart, 0.0), 0.0, s.Where(s.Not(s.Equal(apart, 0.0)), -2.0, apart))
    bias = s.weight(1, 2, tokens, tokens)
    if is_joined:  # for scaled_dot_product_attention
        both = s.Reshape(
            s.Add(s.Unsqueeze(bias, [0]), s.Unsqueeze(mask, [0, 2])), [windows, 2, tokens, tokens]
        )
        return s.Attention(q, k, v, both)
    scores = s.Add(scores_of(s, s.Mul(q, 0.5), k), bias)
    scores = s.Add(s.Reshape(scores, [-1, windows, 2, tokens, tokens]), s.Unsqueeze(mask, [0, 2]))
    return s.MatMul(s.Softmax(s.Reshape(scores, [-1, 2, tokens, tokens])), v)


def around(block):
    def build(s, x):
        y = s.Transpose(block(s, *in_heads(s, x)), perm=[0, 2, 1, 3])
        return linear(s, s.Reshape(y, [0, 0, 8]), 8, 6)

    return build


BLOCKS = {
    "monai": (monai_block, (0, 1)),
    "keras": (keras_block, (0, 1)),
    "decomposed": (decomposed, (0,)),
    "kept": (functools.partial(filled, keeps=True), (0,)),
    "hidden": (functools.partial(filled, keeps=False), (0,)),
    "channels first": (channels_first, (0, 1)),
    "cosine": (cosine_block, (0,)),
    "swin": (swin_block, (0,)),
    "operator": (lambda s, *heads: s.Attention(*heads, is_causal=1), (0, 1)),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("is_open", [False, True])
def test_attention_is_one_kernel_between_its_linear_layers(name, is_open, tmp_path):
    block, opened = BLOCKS[name]
    kernels = kernels_of(around(block), (4, 5, 6), tmp_path, 23, opened * is_open)
    scaling = {"strided_copy", "elementwise"} if name == "cosine" else set()
    assert [each for each in kernels if each not in scaling] == ["conv", "attention", "conv"]


@pytest.mark.parametrize(("tokens", "is_joined"), [(5, False), (200, False), (200, True)])
def test_a_mask_of_regions_is_held_as_its_labels(tokens, is_joined, tmp_path):
    block = functools.partial(swin_block, tokens=tokens, windows=8, is_joined=is_joined)
    kernels_of(around(block), (8, tokens, 6), tmp_path, 23)
    (problem,) = (step.problem for step in read_model(tmp_path / "m.onnx").program.steps[1:-1])
    assert (problem.mask_kind, problem.fill, problem.inputs[-1].elements) == ("regions", -2, 8 * tokens)


RESEMBLING = {
    "over queries": lambda s, scores: s.Softmax(scores, axis=2),
    "scaled bias": lambda s, scores: s.Softmax(s.Mul(s.Add(scores, s.weight(5, 5)), 0.5)),
    "scale by key": lambda s, scores: s.Softmax(s.Mul(scores, s.weight(2, 1, 5))),
    "transposed": lambda s, scores: s.Transpose(s.Softmax(scores), perm=[0, 1, 3, 2]),
    "bias after a fill": lambda s, scores: s.Softmax(
        s.Add(s.Where(s.weight(5, 5) > 0, scores, -1.0), s.weight(5, 5))
    ),
    "three biases": lambda s, scores: s.Softmax(functools.reduce(s.Add, s.weight(3, 5, 5), scores)),
    "no softmax": lambda s, scores: s.Relu(scores),
}


@pytest.mark.parametrize("name", RESEMBLING)
def test_what_only_resembles_attention_takes_batched_products(name, tmp_path):
    def block(s, q, k, v):
        return s.MatMul(RESEMBLING[name](s, scores_of(s, q, k)), v)

    assert kernels_of(around(block), (3, 5, 6), tmp_path, opened=(0,)).count("batched_product") == 2


def test_multihead_attention_takes_any_batch(tmp_path):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.attention = torch.nn.Conv3d(1, 8, 2, 2), torch.nn.MultiheadAttention(8, 2)

        def forward(self, x):
            tokens = self.conv(x).flatten(2).permute(2, 0, 1)
            return self.attention(tokens, tokens, tokens)[0]

    torch.manual_seed(0)
    network, path, x = Network().eval(), tmp_path / "m.onnx", volume(3, 1, 4, 6, 8)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
        torch.onnx.export(network, (torch.zeros(2, *x.shape[1:]),), path, **options)
    model = tvm_ops.load_model(path)
    assert_close(model(x), network.double()(torch.tensor(x).double()).detach().numpy())
    assert [step.problem.op for step in read_model(path).program.steps].count("attention") == 1


def test_a_residual_block_normalises_its_shortcut_as_it_adds_it(tmp_path):
    def block(s, x):
        def normalised(*weight):
            y = s.Conv(x, s.weight(*weight), pads=[weight[-1] // 2] * 6)
            return s.InstanceNormalization(y, s.weight(6), s.weight(6))

        y = s.LeakyRelu(s.Add(normalised(6, 2, 3, 3, 3), normalised(6, 2, 1, 1, 1)))
        return s.Conv(y, s.weight(2, 6, 1, 1, 1))

    assert kernels_of(block, (2, 2, 3, 4, 5), tmp_path, opened=(0, 2)) == [
        "conv",
        "conv",
        "normalize",
        "conv",
    ]


@pytest.mark.parametrize("opened", [(), (0, 2, 3, 4)])
def test_large_patches_are_embedded_by_a_linear_layer(opened, tmp_path):
    def embedded(s, x):
        return s.Conv(x, s.weight(256, 2, 2, 8, 16), s.weight(256), strides=[2, 8, 16])

    assert kernels_of(embedded, (2, 2, 5, 17, 35), tmp_path, opened=opened) == ["strided_copy", "conv"]


@pytest.mark.parametrize(("items", "masks"), [(3, 1), (1, 3), (3, 3)])
def test_an_open_batch_broadcasts_in_attention_and_in_products(items, masks, tmp_path):
    s, arrays = Sketch(), (volume(items, 5, 6), volume(masks, 1, 5, 5))
    (q, k, v), mask = in_heads(s, s.input("x", ("n", 5, 6))), s.input("mask", ("m", 1, 5, 5))
    y = s.MatMul(mask, s.MatMul(s.Softmax(s.Add(scores_of(s, q, k), mask)), v))
    path = s.save(tmp_path / "m.onnx", y)
    assert_close(interpreted(path, *arrays)[0], expected(path, *arrays)[0])
    assert [step.problem.op for step in read_model(path).program.steps][1:3] == [
        "attention",
        "batched_product",
    ]
