"""Workload files. A plain JSON list of layers is format 1; later ones are {"format": N, "layers": [...]}."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tvm_ops.problem import arguments
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.registry import layer_from_json

FORMAT = 1
MAX_FILE_BYTES = 16 << 20

Workloads = str | os.PathLike[str] | Iterable[Layer | Mapping[str, Any]]


def layers_of(workloads: Workloads) -> list[Layer]:
    """From a file's path, or from its entries, layers or what `record` collected. Raises ValueError."""
    if isinstance(workloads, str | os.PathLike):
        return _parse(_read_entries(Path(workloads)), f"{workloads}: ")
    if isinstance(workloads, Mapping):
        return _parse([workloads], "")
    if not isinstance(workloads, Iterable):
        raise TypeError(f"workloads must be a path or a list of layers, not {arguments.shown(workloads)}")
    return _parse(workloads, "")


def to_text(layers: Iterable[Layer]) -> str:
    """One layer a line."""
    return "[\n" + ",\n".join(json.dumps(layer.to_json()) for layer in layers) + "\n]\n"


def _read_entries(path: Path) -> list[Any]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if _is_binary(data):
        raise ValueError(
            f"{path} is not a text file. Expected a workload file, a JSON list of layers: to make one from a "
            "model, run it inside `with tvm_ops.record() as seen` and call `seen.save(path)`"
        )
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than a workload file may be ({MAX_FILE_BYTES >> 20} MiB)")
    try:
        found = json.loads(data, object_pairs_hook=_without_repeats, parse_float=_number)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        place = f"near {near!r}" if error.doc.strip() else "and the file is empty"
        raise ValueError(f"{path} is not valid JSON: {error}, {place}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if isinstance(found, dict) and "format" in found:
        if found["format"] != FORMAT:
            raise ValueError(
                f"{path} has format {arguments.shown(found['format'])}, and this release of tvm-ops "
                f"reads format {FORMAT}: upgrade tvm-ops"
            )
        found = found.get("layers")
    if not isinstance(found, list):
        raise ValueError(f"{path} must hold a list of layers, [{{...}}, ...], not {arguments.shown(found)}")
    return found


def _is_binary(data: bytes) -> bool:
    """By control characters, which text in any encoding lacks."""
    start = data[:4096].decode(json.detect_encoding(data), errors="replace")
    return re.search(r"[\x00-\x08\x0e-\x1f]", start) is not None


def _number(digits: str) -> float | int:
    """Spreadsheets and data frames write 3 as 3.0."""
    value = float(digits)
    return int(value) if value.is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice in one object")
    return dict(pairs)


def _parse(entries: Iterable[Any], source: str) -> list[Layer]:
    layers = []
    for number, entry in enumerate(entries, 1):
        try:
            layers.append(entry if isinstance(entry, Layer) else layer_from_json(entry))
        except (TypeError, ValueError) as error:
            name = entry.get("name") if isinstance(entry, dict) else None
            label = f" ({arguments.shown(name)})" if name else ""
            raise ValueError(f"{source}layer {number}{label}: {error}") from None
    return layers
