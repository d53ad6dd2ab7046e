"""Random batched products and attention, whose operands lie in any order."""

import math
from dataclasses import replace

from tvm_ops.problem.products import MASKS, Attention, BatchedProduct

# Below, at and above a vector, a register tile, a block and a task.
_LENGTHS = (1, 2, 3, 7, 8, 9, 16, 23, 24, 25, 32, 33, 64, 127, 128, 129, 270, 530)
_WIDTHS = (1, 3, 4, 8, 8, 12, 16, 20, 33, 64)


def placement(random, shape, inner, broadcasts=()):
    """With gaps, and a stride of zero on some batch axes. `inner` is the contiguous axis, if there is one."""
    order = sorted(random.sample(range(len(shape)), len(shape)), key=lambda axis: axis - len(shape) != inner)
    strides, step = [0] * len(shape), 1 if inner else 2
    for axis in order:
        if axis - len(shape) not in broadcasts and (axis >= len(shape) - 2 or random.random() < 0.8):
            strides[axis] = step
            step = step * shape[axis] + random.choice((0, 0, 3))
    return (random.choice((0, 0, 5)), *strides)


def _factor(random, *shape):
    return placement(random, shape, random.choice((-1, -1, -1, -2, -2, None)))


def _batch(random, most):
    return tuple(random.choice((1, 2, 3)) for _ in range(random.randint(0, most)))


def batched_product(random, layout):
    batch, (rows, columns, depth) = _batch(random, 2), random.choices(_LENGTHS, k=3)
    a, b = _factor(random, *batch, rows, depth), _factor(random, *batch, depth, columns)
    return BatchedProduct(batch, rows, columns, depth, a, b)


def attention(random, layout):
    batch, heads = _batch(random, 1), _batch(random, 2)
    (queries, keys), widths = random.choices(_LENGTHS, k=2), random.choices(_WIDTHS, k=2)
    shapes = ((queries, widths[0]), (keys, widths[0]), (keys, widths[1]))

    def by_score():
        if random.random() < 0.35:
            return ()
        broadcasts = random.choice(((), (), (), (-2,), (-1,)))
        return placement(random, (*batch, *heads, queries, keys), random.choice((-1, -2)), broadcasts)

    problem = Attention(
        batch, heads, queries, keys, *widths, *(_factor(random, *batch, *heads, *each) for each in shapes),
        scale=widths[0] ** -0.5, cap=random.choice((0.0, 0.0, 0.0, 2.0)), bias=by_score(), mask=by_score(),
        mask_kind=random.choice(list(MASKS)), fill=random.choice((-math.inf, -100.0, -1.0)),
        band=random.choice(((), (), (queries, 0), (random.randint(-2, 40), random.randint(-2, 40)))),
        replaces=random.random() < 0.5, safe=random.random() < 0.5,
    )  # fmt: skip
    if problem.bias and random.random() < 0.4:
        problem = replace(problem, bias=(0, *[0] * len(batch), *problem.bias[1 + len(batch) :]))
    if problem.mask and problem.mask_kind == "regions":
        return replace(problem, mask=(*problem.mask[:-2], 1, 1))
    return problem


def of_class(random, problem, kind):
    """The problem at other sizes, with the strides that its class fixes."""
    sizes = {name: random.choice(_LENGTHS) for name in ("rows", "columns", "depth", "queries", "keys")}
    other = replace(problem, **{name: size for name, size in sizes.items() if name in vars(problem)})
    assert kind.holds(other)
    return other


GENERATORS = {BatchedProduct: batched_product, Attention: attention}
