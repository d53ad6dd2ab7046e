"""Every kind of layer, by its operator."""

import dataclasses
from typing import Any

from tvm_ops.problem import arguments
from tvm_ops.workloads.channelwise import LrnLayer, ReorderLayer
from tvm_ops.workloads.conv import ConvLayer
from tvm_ops.workloads.layer import KernelLayer, Layer
from tvm_ops.workloads.pool import AdaptivePoolLayer, AvgPoolLayer, LpPoolLayer, MaxPoolLayer

_POOLS = (MaxPoolLayer, AvgPoolLayer, LpPoolLayer, AdaptivePoolLayer)
_KINDS: tuple[type[Layer], ...] = (ConvLayer, *_POOLS, LrnLayer, ReorderLayer, KernelLayer)
LAYERS: dict[str, Any] = {op: kind for kind in _KINDS for op in kind.ops}


def layer_from_json(entry: Any) -> Layer:
    """Raises ValueError or TypeError, naming the key at fault. Keys may be in any letter case."""
    if not isinstance(entry, dict):
        raise TypeError(f"a layer must be an object with an 'op', not {arguments.shown(entry)}")
    values = {str(key).strip().lower(): value for key, value in entry.items()}
    if len(values) < len(entry):
        raise ValueError(f"a key is given twice among {', '.join(map(repr, entry))}")
    if "op" not in values:
        raise ValueError(f"the key 'op' is missing from {arguments.shown(list(entry))}")
    values["op"] = arguments.one_of("op", values["op"], LAYERS)
    kind = LAYERS[values["op"]]
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for key in values:
        if key not in defaults:
            raise ValueError(f"{values['op']} has no key {key!r}{arguments.suggestion(key, defaults)}")
    values = {key: value for key, value in values.items() if value is not None}
    for key, default in defaults.items():
        if default is dataclasses.MISSING and key not in values:
            raise ValueError(f"{values['op']} needs the key {key!r}")
    return kind(**values)
