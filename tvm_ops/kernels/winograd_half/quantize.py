"""From float32 to pairs of 16-bit integers, in vector registers."""

from tvm import tirx

from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.markers import Expr

# Added to a sum of squares. It is more than all that may have underflowed, so a norm is never too small.
LEAST_SQUARES = 2.0**-100
_ROUNDER = 1.5 * 2**23  # a float32 near it has no fraction, and its low bits are those of its distance
_QUAD = 4  # lanes, within which shuffles are cheapest


def single(value: float) -> Expr:
    return tirx.const(value, "float32")


def rounded(value: Expr, inverse_scale: Expr) -> Expr:
    """An int32 whose low half is the nearest integer to the product."""
    return tirx.reinterpret("int32", value * inverse_scale + single(_ROUNDER))


def paired(low: Expr, high: Expr) -> Expr:
    """The word of two values that were `rounded`."""
    return (low & 0xFFFF) | (high << 16)


@expanded
def paired_lanes(shared: Shared, first: Expr, second: Expr) -> Expr:
    """The words of neighbouring lanes, of two vectors that were `rounded`."""
    lanes = first.ty.dtype.lanes
    halves = [tirx.reinterpret(f"int16x{2 * lanes}", vector) for vector in (first, second)]
    return tirx.reinterpret(f"int32x{lanes}", tirx.Shuffle(halves, list(range(0, 4 * lanes, 2))))


@expanded
def lane_sums(shared: Shared, *vectors: Expr) -> Expr:
    """Lane i is the sum of the lanes of vector i. Later lanes repeat earlier ones.

    Each step adds neighbours of two vectors at once: first lanes within their quads, and then quads.
    """
    lanes = vectors[0].ty.dtype.lanes
    in_quads = [quad + lane for quad in range(0, lanes, _QUAD) for lane in (0, 2, lanes, lanes + 2)]
    of_quads = [quad + lane for quad in range(0, 2 * lanes, 2 * _QUAD) for lane in range(_QUAD)]

    def add(pair: tuple[Expr, Expr], evens: list[int], distance: int) -> Expr:
        odds = [lane + distance for lane in evens]
        return shared(tirx.Shuffle(list(pair), evens) + tirx.Shuffle(list(pair), odds))

    for step in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], (*vectors[1::2], vectors[-1]), strict=False)
        vectors = tuple(add(pair, in_quads, 1) if step < 2 else add(pair, of_quads, _QUAD) for pair in pairs)
    return vectors[0]


@expanded
def sum_of_squares(_: Shared, *values: Expr) -> Expr:
    return sum((value * value for value in values[1:]), values[0] * values[0])
