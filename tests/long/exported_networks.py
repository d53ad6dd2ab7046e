"""Real networks through both of PyTorch's exporters: python -m long.exported_networks [--kernels] [NAME ...]

It needs monai, onnxscript and deepbet. Each file is kept in build/networks, and is run at a batch and a size
other than its example's: by the problems' references, or with --kernels by load_model.
"""

import argparse
import contextlib
import io
import sys
import warnings

import numpy as np
import onnx.version_converter

import tvm_ops
from support.onnx_models import assert_close, interpreted, volume
from support.paths import ROOT

FOLDER = ROOT / "build" / "networks"
EXPORTS = [("script", 13), ("script", 20), ("dynamo", 18), ("dynamo", 23)]


def monai(name, *arguments, **options):
    def build():
        from monai.networks import nets

        return getattr(nets, name)(*arguments, **options)

    return build


def zoo(name):
    def build():
        from tvm_ops.bench.network_zoo import NETWORKS

        return NETWORKS[name].make()

    return build


_HIGH_RES = [
    {"name": "conv_0", "n_features": 4, "kernel_size": 3},
    {"name": "res_1", "n_features": 4, "kernels": (3, 3), "repeat": 1},
    {"name": "res_2", "n_features": 8, "kernels": (3, 3), "repeat": 1},
    {"name": "conv_1", "n_features": 8, "kernel_size": 1},
    {"name": "conv_2", "kernel_size": 1},
]
_MEDNEXT = {"kernel_size": 3, "blocks_down": (1,), "blocks_up": (1,), "blocks_bottleneck": 1}
# Narrow and shallow, with every kind of layer of the full network. Then the size to run.
NETWORKS = {
    "unet": (monai("UNet", 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), (8, 12, 16)),
    "basic_unet": (monai("BasicUNet", 3, 1, 2, (4, 4, 4, 8, 8, 4)), (32, 16, 48)),
    "dynunet": (
        monai("DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], res_block=True),
        (8, 12, 16),
    ),
    "attention_unet": (monai("AttentionUnet", 3, 1, 2, (4, 8, 16), (2, 2)), (8, 12, 16)),
    "nearest_unet": (zoo("unet"), (8, 16, 8)),
    "segresnet": (monai("SegResNet", 3, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)), (8, 12, 6)),
    "vnet": (monai("VNet", 3, 1, 2), (16, 16, 16)),
    "highresnet": (monai("HighResNet", 3, 1, 2, layer_params=_HIGH_RES), (7, 9, 12)),
    "resnet": (monai("ResNet", "basic", [1] * 4, [4, 8, 8, 16], n_input_channels=1), (17, 24, 35)),
    "densenet": (monai("DenseNet", 3, 1, 2, 8, 4, (2, 2)), (17, 24, 35)),
    "mednext": (monai("MedNeXt", 3, 4, 1, 2, **_MEDNEXT, use_residual_connection=True), (8, 12, 6)),
    "mednext_grn": (
        monai("MedNeXt", 3, 4, 1, 2, **_MEDNEXT, global_resp_norm=True),
        (8, 12, 6),
    ),
    "deepbet": (zoo("deepbet"), (64, 32, 96)),
}


def export(name, x):
    """Writes each export, one converted to the newest opset, and PyTorch's result in float64."""
    import torch

    torch.manual_seed(0)
    model = NETWORKS[name][0]().eval()
    scripted = isinstance(model, torch.jit.ScriptModule)  # which only the older exporter takes
    for key, tensor in {} if scripted else model.state_dict().items():
        if tensor.ndim == 1:  # or every normalisation would be the identity
            tensor.uniform_(0.5, 1.5) if key.endswith(("weight", "var")) else tensor.normal_(0, 0.3)
    example, axes = (torch.zeros(2, 1, *[64 if scripted else 32] * 3),), (0, 2, 3, 4)
    for exporter, opset in EXPORTS[: 2 if scripted else None]:
        options = {"dynamo": False, "dynamic_axes": {"x": {axis: f"axis{axis}" for axis in axes}}}
        if exporter == "dynamo":
            options = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.AUTO),), "verbose": False}
        path = FOLDER / f"{name}-{exporter}{opset}.onnx"
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
                torch.onnx.export(model, example, path, input_names=["x"], opset_version=opset, **options)
        except RuntimeError as error:
            print(f"{path.name}: PyTorch cannot write it: {error!s:.150}")
    newest = onnx.defs.onnx_opset_version()
    converted = onnx.version_converter.convert_version(onnx.load(FOLDER / f"{name}-script20.onnx"), newest)
    onnx.save(converted, FOLDER / f"{name}-converted{newest}.onnx")
    with torch.no_grad():
        np.save(FOLDER / f"{name}.npy", model.double()(torch.from_numpy(x).double()).numpy())


def all_right(name, x, kernels):
    right = True
    for path in sorted(FOLDER.glob(f"{name}-*.onnx")):
        try:
            got = tvm_ops.load_model(path)(x) if kernels else interpreted(path, x)[0]
            assert_close(got, np.load(FOLDER / f"{name}.npy"), 2e-3 if name == "deepbet" else 1e-4)
            print(f"{path.name}: right", flush=True)
        except (AssertionError, ValueError) as error:
            right = False
            print(f"{path.name}: {error}", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NETWORKS)
    parser.add_argument("--kernels", action="store_true")
    args, results = parser.parse_args(), []
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        x = volume(1 if name in ("deepbet", "vnet") else 3, 1, *NETWORKS[name][1])
        if not (FOLDER / f"{name}.npy").exists():
            export(name, x)
        results.append(all_right(name, x, args.kernels))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
