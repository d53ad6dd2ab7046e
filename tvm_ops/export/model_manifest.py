"""What a model library says about itself. Its keys and the interface in model.template.h are the format."""

import mmap
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, TypeVar

from tvm_ops.export import checksummed
from tvm_ops.graph.open_program import Port
from tvm_ops.problem import arguments

T = TypeVar("T")

FORMAT = 1
# No name in a model can hold the first byte, and the weights come after the manifest.
KIND = checksummed.Kind("model library", b"\xfftvm-ops model manifest:", FORMAT)


@dataclass(frozen=True)
class Manifest:
    name: str  # that its C functions begin with
    made_by: str
    threads: int  # that the plans were chosen for
    isas: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weight_bytes: int
    steps: tuple[dict[str, Any], ...]  # each with its node's `name`, its `operation` and its `kernels`
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        ports = {role: [port._asdict() for port in getattr(self, role)] for role in ("inputs", "outputs")}
        return asdict(self) | ports

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Manifest":
        name, made_by = (arguments.text(key, fields[key]) for key in ("name", "made_by"))
        inputs, outputs = (
            tuple(Port(each["name"], each["dtype"], tuple(each["shape"])) for each in fields[role])
            for role in ("inputs", "outputs")
        )
        about = (fields["threads"], tuple(fields["isas"]), inputs, outputs, fields["weight_bytes"])
        return Manifest(name, made_by, *about, tuple(fields["steps"]), fields["format"])


def is_library(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(len(checksummed.ELF_X86_64)) == checksummed.ELF_X86_64


def holds(kind: checksummed.Kind, library: str | os.PathLike[str]) -> bool:
    with open(library, "rb") as file, _mapped(file) as content:
        return content.find(kind.marker) >= 0


def read(
    path: str | os.PathLike[str], file: BinaryIO, kind: checksummed.Kind, parse: Callable[[dict[str, Any]], T]
) -> tuple[T, bytes]:
    """The parsed manifest, and the digest. Raises ValueError for any but a whole library of that kind."""
    with _mapped(file) as content:
        fields, digest = kind.fields(path, content), kind.digest_in(content)
    try:
        return parse(fields), digest
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} has a manifest that this release cannot read; upgrade tvm-ops: {error!r}"
        ) from None


def _mapped(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
