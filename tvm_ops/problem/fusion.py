"""What a convolution does to its source as it loads it, and to its sums as it stores them."""

from dataclasses import dataclass
from typing import Any, Literal

from tvm_ops.problem.sizes import Extent

ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


@dataclass(frozen=True)
class Activation:
    """`alpha` is the slope of "leaky_relu" below zero, or the scale of "elu" there."""

    kind: str
    alpha: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATIONS:
            raise ValueError(f"an activation is one of {', '.join(ACTIVATIONS)}, not {self.kind!r:.40}")

    @staticmethod
    def of_slope(slope: float | None) -> "Activation | None":
        """A slope of zero is ReLU, and None is no activation."""
        return None if slope is None else Activation("leaky_relu", slope) if slope else Activation("relu")

    @property
    def slope(self) -> float | None:
        """Below zero, if this is a straight line there."""
        return self.alpha if self.kind in ("relu", "leaky_relu") else None


@dataclass(frozen=True)
class Normalization:
    """(x - mean) / sqrt(variance + eps) * gamma + beta, by the moments of `groups` runs of channels.

    Each item of the batch has moments of its own if `per_item`. gamma and beta go by channel.
    """

    groups: Extent
    eps: float = 1e-5
    per_item: bool = True


@dataclass(frozen=True)
class Part:
    """One array of a source: normalised, activated, and with each cell repeated `upsampling` times."""

    channels: Extent
    normalization: Normalization | None = None
    activation: Activation | None = None
    upsampling: tuple[int, int, int] = (1, 1, 1)


@dataclass(frozen=True)
class Prologue:
    """The source is these parts, joined along the channels. With none, it is one plain array.

    Padding stays zero. Parts are float32, with channels last.
    """

    parts: tuple[Part, ...] = ()

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Prologue":
        return Prologue(
            tuple(
                Part(
                    part["channels"],
                    part["normalization"] and Normalization(**part["normalization"]),
                    part["activation"] and Activation(**part["activation"]),
                    tuple(part["upsampling"]),
                )
                for part in fields["parts"]
            )
        )


@dataclass(frozen=True)
class Epilogue:
    """result = activation(sum * scale + bias), with a residual added "before" or "after" the activation.

    scale and bias hold one value for each channel. Integer results are rounded to even and saturated.

    With `moment_groups`, the kernel also gives the mean and the biased variance of each item's runs of
    channels, as `Normalize` would. The result is then float32 with channels last, and may only have a bias.
    """

    bias_dtype: str | None = None  # the sum's type, or float32 for a scaled integer sum; None for no bias
    scaled: bool = False  # by a float32 array
    activation: Activation | None = None
    residual: Literal["before", "after"] | None = None
    moment_groups: Extent = 0

    @property
    def has_moments(self) -> bool:
        return bool(self.moment_groups != 0)

    def __post_init__(self) -> None:
        if self.has_moments and (self.scaled or self.activation or self.residual):
            raise ValueError("moments are taken of a sum and its bias alone")
