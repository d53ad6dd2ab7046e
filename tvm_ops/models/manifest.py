"""What a model library says about itself. Its keys and the interface in header.template.h are the format."""

import mmap
import os
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from tvm_ops.deploy import sealed
from tvm_ops.graph.open_program import Port
from tvm_ops.problem import arguments

FORMAT = 1
# No name in a model can hold the first byte, and the weights come after the manifest.
KIND = sealed.Kind("model library", b"\xfftvm-ops model manifest:", FORMAT)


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


def is_library(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(len(sealed.ELF_X86_64)) == sealed.ELF_X86_64


def holds_model(library: str | os.PathLike[str]) -> bool:
    with open(library, "rb") as file, _mapped(file) as content:
        return content.find(KIND.marker) >= 0


def read(path: str | os.PathLike[str], file: BinaryIO) -> tuple[Manifest, bytes]:
    """And the library's digest. Raises ValueError for any but a whole model library."""
    with _mapped(file) as content:
        fields, digest = KIND.fields(path, content), KIND.digest_in(content)
    try:
        name, made_by = (arguments.text(key, fields[key]) for key in ("name", "made_by"))
        inputs, outputs = (
            tuple(Port(each["name"], each["dtype"], tuple(each["shape"])) for each in fields[role])
            for role in ("inputs", "outputs")
        )
        about = (fields["threads"], tuple(fields["isas"]), inputs, outputs, fields["weight_bytes"])
        return Manifest(name, made_by, *about, tuple(fields["steps"]), fields["format"]), digest
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} has a manifest that this release cannot read; upgrade tvm-ops: {error!r}"
        ) from None


def _mapped(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
