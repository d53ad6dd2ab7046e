"""The arrays that an ONNX file stores, inside it or beside it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ops.onnx.errors import Unsupported, quoted
from tvm_ops.onnx.parsing import messages, text
from tvm_ops.runtime import limits

MAX_RANK = 8
# By TensorProto.DataType: the type, and the field that holds values which are not raw bytes.
_TYPES = {
    1: ("float32", "float_data"), 2: ("uint8", "int32_data"), 3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"), 5: ("int16", "int32_data"), 6: ("int32", "int32_data"),
    7: ("int64", "int64_data"), 9: ("bool", "int32_data"), 10: ("float16", "int32_data"),
    11: ("float64", "double_data"), 12: ("uint32", "uint64_data"), 13: ("uint64", "uint64_data"),
}  # fmt: skip
_CHECKED_FROM_BYTES = 64 << 20


def dtype_of(code: int) -> str:
    if code in _TYPES:
        return _TYPES[code][0]
    names = {number: name for name, number in messages().TensorProto.DataType.items()}
    if not code or code not in names:
        raise ValueError(f"{code} is not a data type")
    raise Unsupported(f"the data type {names[code].lower()}")


class Storage:
    """Reads the tensors of one model."""

    def __init__(self, model: Path) -> None:
        self._folder = Path(os.path.realpath(model.parent))
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        self._allowed = (self._folder, Path(os.path.realpath(model)).parent)
        self._external_bytes = 0

    def array(self, tensor: Any, raw: np.ndarray | None = None) -> np.ndarray:
        """`raw` is its raw_data, if that was read apart."""
        dtype, shape = np.dtype(dtype_of(tensor.data_type)), tuple(tensor.dims)
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError(f"a tensor has at most {MAX_RANK} axes, none negative, not shape {shape!s:.80}")
        nbytes = math.prod(shape) * dtype.itemsize
        if tensor.data_location == tensor.EXTERNAL:
            stored = self._external(
                {text(each.key): text(each.value) for each in tensor.external_data}, nbytes
            )
        elif tensor.HasField("raw_data"):
            stored = np.frombuffer(tensor.raw_data, np.uint8)
        elif raw is not None:
            stored = raw
        else:
            field = _TYPES[tensor.data_type][1]
            listed = np.array(getattr(tensor, field), field.removesuffix("_data"))
            stored = listed.astype(np.uint16 if dtype == np.float16 else dtype).view(np.uint8)
        if stored.size != nbytes:
            raise ValueError(f"{dtype} of shape {shape} takes {nbytes} bytes, and {stored.size} are stored")
        return stored.view(dtype).reshape(shape)

    def _external(self, entries: dict[str, str], nbytes: int) -> np.ndarray:
        location = entries.get("location", "")
        # Links are followed first, since one inside the folder may lead out of it.
        path = Path(os.path.realpath(self._folder / location.replace("\0", "\\0")))
        if os.path.isabs(location) or not any(map(path.is_relative_to, self._allowed)):
            raise ValueError(f"its external data at {quoted(location)} lies outside the model's folder")
        if not os.path.isfile(path):
            raise ValueError(f"its external data is missing: no file {quoted(location)} in {self._folder}")
        place = (entries.get("offset", "0"), entries.get("length", str(nbytes)))
        if not all(map(str.isdecimal, place)):
            raise ValueError(f"its external data has an offset and a length of {place!s:.80}")
        offset, length = map(int, place)
        if offset + length > path.stat().st_size:
            raise ValueError(
                f"{quoted(location)} is cut short: it must have at least {offset + length} bytes"
            )
        self._external_bytes += length  # many tensors may name the same bytes
        if self._external_bytes >= _CHECKED_FROM_BYTES:
            limits.check_fits(self._external_bytes, "the model's external data")
        return np.fromfile(path, np.uint8, length, offset=offset)
