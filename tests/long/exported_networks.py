"""Real networks through both of PyTorch's exporters: python -m long.exported_networks [--kernels] [NAME ...]

It needs monai, einops, onnxscript and deepbet. Each file is kept in build/networks, and is run at a batch
and a size other than its example's where the network allows: by the problems' references, or with --kernels
by load_model.
"""

import argparse
import contextlib
import copy
import io
import logging
import sys
import warnings

import numpy as np
import onnx.version_converter

import tvm_ops
from long.small_networks import NETWORKS
from support.onnx_models import assert_close, interpreted
from support.paths import ROOT

FOLDER = ROOT / "build" / "networks"
EXPORTS = ["script-13", "script-20", "dynamo-20", "dynamo-23", f"converted-{onnx.defs.onnx_opset_version()}"]


def built(network):
    """As a module whose results are a flat tuple of tensors."""
    import torch

    class Flat(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            results = torch.utils._pytree.tree_leaves(network.call(self.model, *inputs))
            return tuple(result for result in results if result is not None)

    torch.manual_seed(0)
    model = network.build().eval()
    if isinstance(model, torch.jit.ScriptModule):
        return model
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():  # or every normalisation would be the identity
            tensor.uniform_(0.5, 1.5) if key.endswith(("weight", "var")) else tensor.normal_(0, 0.3)
        elif key.endswith("weight") and tensor.abs().max() < 1e-3:  # as a flow's last layer starts
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return Flat(model).eval()


def write_results(network, inputs, path):
    """In float64, unless the network makes float32 tensors of its own."""
    import torch

    model, tensors = built(network), [*map(torch.from_numpy, inputs)]
    with torch.no_grad():
        try:
            results = copy.deepcopy(model).double()(
                *(x.double() if x.is_floating_point() else x for x in tensors)
            )
        except RuntimeError:
            results = model(*tensors)
    np.savez(path, *torch.utils._pytree.tree_leaves(results))


def write_model(name, export, path):
    import torch

    network, (exporter, opset) = NETWORKS[name], export.split("-")
    if exporter == "converted":
        original = onnx.load(FOLDER / f"{name}-script-20.onnx")
        onnx.save(onnx.version_converter.convert_version(original, int(opset)), path)
        return
    example = tuple(
        map(torch.from_numpy, network.inputs(2 if network.batch else 1, network.example or network.size))
    )
    names = [f"x{number}" for number in range(len(example))]
    axes = [[0] * bool(network.batch) + [2, 3, 4] * bool(network.example and x.ndim == 5) for x in example]
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes)
        options = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        named = [{axis: f"axis{axis}" for axis in each} for each in axes]
        options = {"dynamo": False, "dynamic_axes": dict(zip(names, named, strict=True))}
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            built(network), example, path, input_names=names, opset_version=int(opset), **options
        )


def exported(name, export):
    """The file, or None. A failure is kept too, since an export can take a minute."""
    path = FOLDER / f"{name}-{export}.onnx"
    failure = path.with_suffix(".failed")
    if not path.exists() and not failure.exists():
        try:
            write_model(name, export, path)
        except Exception as error:  # the exporters raise every type
            failure.write_text(f"{error.__cause__ or error!r}")
    if failure.exists():
        print(f"{path.name}: PyTorch cannot write it: {failure.read_text():.150}", flush=True)
        return None
    return path


def all_right(name, exports, kernels):
    network, results, right = NETWORKS[name], FOLDER / f"{name}.npz", True
    inputs = network.inputs(network.batch or 1, network.size)
    try:
        if not results.exists():
            write_results(network, inputs, results)
    except ImportError as error:  # DAF3D needs torchvision, and Hyena nvsubquadratic
        print(f"{name}: not checked: {error!s:.150}", flush=True)
        return True
    for path in filter(None, (exported(name, export) for export in exports)):
        try:
            outputs = tvm_ops.load_model(path)(*inputs) if kernels else tuple(interpreted(path, *inputs))
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            for got, want in zip(outputs, np.load(results).values(), strict=True):
                assert_close(got, want, network.bound)
            print(f"{path.name}: right", flush=True)
        except (AssertionError, ValueError) as error:
            right &= bool(network.refused) and network.refused in str(error)
            print(f"{path.name}: {error}", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NETWORKS)
    parser.add_argument("--exports", nargs="+", default=EXPORTS, choices=EXPORTS)
    parser.add_argument("--kernels", action="store_true")
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable()
    results = [all_right(name, args.exports, args.kernels) for name in args.names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
