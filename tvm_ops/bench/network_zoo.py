"""The networks of the benchmark. All but deepbet's have seeded random weights."""

import importlib.metadata
from collections.abc import Callable

import torch
from torch import Tensor, nn


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 2, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320])


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=32)


def _vnet() -> nn.Module:
    from monai.networks.nets import VNet

    return VNet(out_channels=2)


def _deepbet() -> nn.Module:
    return torch.jit.load(str(importlib.metadata.distribution("deepbet").locate_file("data/models/model.pt")))


def _normalised_conv(channels: int, filters: int, *window: int | tuple[int, ...]) -> list[nn.Module]:
    return [nn.Conv3d(channels, filters, *window, bias=False), nn.BatchNorm3d(filters)]


class _Residual(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        first, second = (
            _normalised_conv(channels, filters, 3, stride, 1),
            _normalised_conv(filters, filters, 3, 1, 1),
        )
        self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        self.shortcut = nn.Sequential(*(_normalised_conv(channels, filters, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def _r3d() -> nn.Module:
    """R3D-18, the video classifier."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = _normalised_conv(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3))
    head = (nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(512, 400))
    return nn.Sequential(*stem, nn.ReLU(inplace=True), *map(_Residual, widths, widths[1:]), *head)


# The package that each needs, its maker, and its input's shape.
NETWORKS: dict[str, tuple[str, Callable[[], nn.Module], tuple[int, ...]]] = {
    "dynunet": ("monai", _dynunet, (1, 1, 64, 64, 64)),
    "deepbet": ("deepbet", _deepbet, (1, 1, 256, 256, 256)),
    "segresnet": ("monai", _segresnet, (1, 1, 64, 64, 64)),
    "vnet": ("monai", _vnet, (1, 1, 64, 64, 64)),
    "r3d": ("torch", _r3d, (1, 3, 16, 112, 112)),
}


def build(name: str, training: bool) -> tuple[nn.Module, Tensor]:
    _, make, shape = NETWORKS[name]
    torch.manual_seed(0)
    return make().train(training), torch.rand(shape)
