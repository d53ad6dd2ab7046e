"""The networks of the benchmark. All but deepbet's have seeded random weights."""

import importlib.metadata
from collections.abc import Callable

import torch
from torch import Tensor, nn

TOLERANCE = 5e-3  # of the largest output; on deepbet, even PyTorch's two layouts differ by 2e-4


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 1, 2, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320])


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=32)


def _vnet() -> nn.Module:
    from monai.networks.nets import VNet

    return VNet(out_channels=2)


def _mednext() -> nn.Module:
    from monai.networks.nets import MedNeXt

    return MedNeXt(3, 16, 1, 2, kernel_size=3, blocks_down=(1, 1, 1), blocks_up=(1, 1, 1))


class _UNetLevel(nn.Module):
    """A U-Net with no normalisation and nearest upsampling, of the kind that strips skulls."""

    def __init__(self, channels: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.down = self._block(channels, width)
        self.below = _UNetLevel(width, *deeper) if deeper else None
        self.up = self._block(deeper[0] + width, width) if deeper else None

    @staticmethod
    def _block(channels: int, width: int) -> nn.Module:
        layers = ((nn.Conv3d(each, width, 3, padding=1), nn.LeakyReLU(0.2)) for each in (channels, width))
        return nn.Sequential(*(layer for pair in layers for layer in pair))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        if self.below is None or self.up is None:
            return skip
        below = self.below(nn.functional.max_pool3d(skip, 2))
        return self.up(torch.cat([nn.functional.interpolate(below, scale_factor=2), skip], 1))


def _unet() -> nn.Module:
    return nn.Sequential(_UNetLevel(1, 16, 32, 64, 64), nn.Conv3d(16, 1, 3, padding=1))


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
    "unet": ("torch", _unet, (1, 1, 128, 128, 128)),
    "mednext": ("monai", _mednext, (1, 1, 96, 96, 96)),
    "segresnet": ("monai", _segresnet, (1, 1, 64, 64, 64)),
    "vnet": ("monai", _vnet, (1, 1, 64, 64, 64)),
    "r3d": ("torch", _r3d, (1, 3, 16, 112, 112)),
}


def build(name: str, training: bool) -> tuple[nn.Module, Tensor]:
    _, make, shape = NETWORKS[name]
    torch.manual_seed(0)
    return make().train(training), torch.rand(shape)
