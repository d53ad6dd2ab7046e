"""Has nnU-Net build a checkpoint's network, and writes that as ONNX. It runs in a process of its own."""

import contextlib
import inspect
import io
import json
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from tvm_ops.predict.nnunet.plans import Plans, Recipe
from tvm_ops.torch.tracer.tracing import traced, write_onnx

_PLAIN_PACKAGES = ("torch.nn.", "dynamic_network_architectures.")  # whose modules never branch on a value
_traced: dict[str, tuple[Any, bytes]] = {}  # a network and its graph, which all folds share


def convert(plans: Plans, checkpoint: Path) -> tuple[dict[str, Any], bytes] | str:
    """What the checkpoint says of its training, and the model; or else why it cannot be converted."""
    try:
        stored = _read(checkpoint)
        training = {
            "trainer": str(stored["trainer_name"]),
            "configuration": str(stored["init_args"]["configuration"]),
            "mirror": list(map(int, stored.get("inference_allowed_mirroring_axes") or ())),
        }
        weights = dict(stored["network_weights"])
    except (AttributeError, LookupError, TypeError) as error:
        return f"{checkpoint} is not a checkpoint of nnU-Net 2: {error!r}"
    except ValueError as error:
        return f"{checkpoint} {error}"
    try:
        recipe = plans.recipe(training["configuration"], training["mirror"])  # type: ignore[arg-type]
    except ValueError as error:
        return str(error)
    try:
        if (key := json.dumps([plans.plans, plans.dataset, training])) not in _traced:
            network = _build(plans, training, recipe)
            network.load_state_dict(weights)
            _traced[key] = network, _graph(network, recipe)
        network, graph = _traced[key]
        network.load_state_dict(weights)
        return training, _with_weights(graph, network.state_dict())
    except Exception as error:  # of a trainer or a network, which may be anyone's
        reason = " ".join(str(error).split())
        return f"cannot convert {checkpoint}, of {training['trainer']}: {type(error).__name__}: {reason:.600}"


def _read(checkpoint: Path) -> Any:
    """Unpickles only tensors and plain values, among which nnU-Net's log has NumPy's."""
    makers = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    allowed = [
        *(
            (maker, f"numpy.{core}.multiarray.{name}")
            for name, maker in makers.items()
            for core in ("core", "_core")
        ),
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
        np.dtype,
        np.ndarray,
    ]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(checkpoint, map_location="cpu", weights_only=True)
    except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"holds more than weights: loading it would run {named[1]}") from None
        raise ValueError("is cut short, damaged or no checkpoint") from None


def _build(plans: Plans, training: dict[str, Any], recipe: Recipe) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        manager = PlansManager(plans.plans)
        configuration = manager.get_configuration(training["configuration"])
        _check_classes(configuration.configuration["architecture"])
        build = _trainer(training["trainer"]).build_network_architecture
        if "plans_manager" in inspect.signature(build).parameters:
            given: tuple[Any, ...] = (manager, configuration)
        else:  # a trainer for an older nnU-Net
            architecture = configuration.configuration["architecture"]
            given = tuple(
                architecture[key] for key in ("network_class_name", "arch_kwargs", "_kw_requires_import")
            )
        return build(*given, recipe.inputs, recipe.classes, enable_deep_supervision=False).eval()


def _check_classes(architecture: dict[str, Any]) -> None:
    """nnU-Net calls whatever the plans name, so they would be code as a pickle is."""
    import pydoc

    options = architecture["arch_kwargs"]
    for name in (architecture["network_class_name"], *map(options.get, architecture["_kw_requires_import"])):
        found = name and pydoc.locate(name)
        if found and not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
            raise ValueError(f"the plans name {name}, which is no torch.nn.Module")


def _trainer(name: str) -> Any:
    try:
        from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    except ModuleNotFoundError:  # an older nnU-Net
        import nnunetv2
        from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

        folder = Path(nnunetv2.__path__[0], "training", "nnUNetTrainer")
        if found := recursive_find_python_class(str(folder), name, "nnunetv2.training.nnUNetTrainer"):
            return found
        raise ValueError(f"nnU-Net has no trainer {name}") from None
    return recursive_find_trainer_class_by_name(name)


def _graph(network: Any, recipe: Recipe) -> bytes:
    """Its weights are inputs, named as in the state dict."""
    example, file = torch.zeros(1, recipe.inputs, *recipe.patch), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if not all(type(module).__module__.startswith(_PLAIN_PACKAGES) for module in network.modules()):
            traced(network, (example,))  # which takes several calls, and refuses what no one graph can do
        options = {"export_params": False, "do_constant_folding": False}
        write_onnx(network, (example,), file, input_names=["window"], **options)
    return file.getvalue()


def _with_weights(graph: bytes, weights: dict[str, Any]) -> bytes:
    model = onnx.ModelProto.FromString(graph)
    for each in model.graph.input[1:]:
        if not np.isfinite(values := weights[each.name].numpy()).all():
            raise ValueError(f"its weight {each.name} holds NaN or infinity")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, each.name))
    return model.SerializeToString()
