"""The networks of the benchmark. All but deepbet's have seeded random weights."""

import importlib.metadata
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ops.bench.engines import ENGINES, Setup, why_not
from tvm_ops.problem import arguments

if not find_spec("torch"):
    raise ImportError("the benchmark's networks need PyTorch: pip install 'tvm-ops[torch]'")

import torch
from torch import Tensor, nn


class Network(NamedTuple):
    packages: str  # that it needs
    make: Callable[[], nn.Module]
    size: tuple[int, int, int]
    step: int  # between the sizes that it takes, or 0 if it takes only one
    channels: int = 1
    exports_open: bool = True  # whether its ONNX file takes other sizes than the one that was traced

    @property
    def missing(self) -> str:
        return " ".join(each for each in self.packages.split() if not find_spec(each))

    def shapes_at(self, size: Sequence[int]) -> list[list[int]]:
        return [[1, self.channels, *(arguments.integer("--size", each) for each in size)]]

    def save(
        self, folder: Path, setup: Setup, engines: Iterable[str], size: Sequence[int], any_size: bool
    ) -> Setup:
        """Writes the files that these engines read."""
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            model = self.make().train(setup.training)
            scripted = isinstance(model, torch.jit.ScriptModule)
            setup = setup._replace(
                module=f"{folder}/network.pt", onnx=f"{folder}/network.onnx", scripted=scripted
            )
            (torch.jit.save if scripted else torch.save)(model, setup.module)
            if any(ENGINES[name].file != "module" and not why_not(name, setup) for name in engines):
                x, axes = (
                    torch.zeros(*self.shapes_at(size)),
                    {"x": {2: "D", 3: "H", 4: "W"}} if any_size else None,
                )
                # Only the older exporter takes TorchScript.
                torch.onnx.export(model, (x,), setup.onnx, input_names=["x"], dynamic_axes=axes, dynamo=False)
        return setup


def _monai(name: str, *given: Any, **options: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(importlib.import_module("monai.networks.nets"), name)(*given, **options)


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


_DYNUNET = _monai("DynUNet", 3, 1, 2, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320])
_MEDNEXT = _monai("MedNeXt", 3, 16, 1, 2, kernel_size=3, blocks_down=(1, 1, 1), blocks_up=(1, 1, 1))
_SWINUNETR = _monai("SwinUNETR", 1, 3, feature_size=24)
NETWORKS = {
    "dynunet": Network("monai", _DYNUNET, (64, 64, 64), 16),
    "deepbet": Network("deepbet", _deepbet, (256, 256, 256), 32),
    "unet": Network("torch", _unet, (128, 128, 128), 8),
    "mednext": Network("monai", _MEDNEXT, (96, 96, 96), 8),
    "segresnet": Network("monai", _monai("SegResNet", init_filters=32), (64, 64, 64), 8),
    "vnet": Network("monai", _monai("VNet", out_channels=2), (64, 64, 64), 16),
    "densenet": Network("monai", _monai("DenseNet121", 3, 1, 2), (96, 96, 96), 8),
    "swinunetr": Network("monai einops", _SWINUNETR, (96, 96, 96), 32, exports_open=False),
    "unetr": Network("monai einops", _monai("UNETR", 1, 3, (96, 96, 96)), (96, 96, 96), 0),
    "r3d": Network("torch", _r3d, (16, 112, 112), 8, channels=3),
}


def find(name: str) -> Network:
    network = NETWORKS[arguments.one_of("NETWORK", name, NETWORKS)]
    if network.missing:
        raise ImportError(f"{name} needs a package: pip install {network.missing}")
    return network
