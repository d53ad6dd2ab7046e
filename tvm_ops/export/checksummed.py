"""A library that describes itself, and is checked from the file's bytes so that none of its code runs.

Its read-only data holds a marker, a SHA-256 in hexadecimal, a manifest as JSON, and a zero. The digest covers
the segments that are loaded, so it survives `strip`.
"""

import hashlib
import json
import os
from typing import Any, NamedTuple

from tvm_ops.machine import system
from tvm_ops.problem import arguments

_BLANK_DIGEST = b"0" * 64


class Kind(NamedTuple):
    """`content` is a library's bytes, or a map of them."""

    noun: str
    marker: bytes
    format: int  # the newest that this release reads

    def unsealed(self, fields: dict[str, Any]) -> bytes:
        """What to link into a library, which `seal` then completes."""
        return self.marker + _BLANK_DIGEST + json.dumps(fields).encode() + b"\0"

    def seal(self, content: bytearray) -> None:
        content[self._digest_span(content)] = self._digest(content)

    def digest_in(self, content: Any) -> bytes:
        return bytes(content[self._digest_span(content)])

    def fields(self, path: str | os.PathLike[str], content: Any) -> dict[str, Any]:
        """The manifest. Raises ValueError for any but a whole library of this kind."""
        try:
            system.loaded_spans(content)
        except EOFError:
            raise ValueError(
                f"{path} is cut short, at {len(content)} bytes: copy or export it again"
            ) from None
        if content.find(self.marker) < 0:
            raise ValueError(
                f"{path} is not a tvm-ops {self.noun}: it is a library with no manifest of a {self.noun}"
            )
        damaged = f"{path} is damaged or was altered after its export: copy or export it again"
        start = self._digest_span(content).stop
        try:
            fields = json.loads(content[start : content.find(b"\0", start)])
            version = arguments.integer("format", fields["format"])
        except (LookupError, RecursionError, TypeError, ValueError):
            raise ValueError(damaged) from None
        if version > self.format:
            raise ValueError(
                f"{path} has {self.noun} format {version}, newer than the format {self.format} that this "
                "release of tvm-ops reads: upgrade tvm-ops"
            )
        if self._digest(content) != self.digest_in(content):
            raise ValueError(damaged)
        return dict(fields)

    def _digest_span(self, content: Any) -> slice:
        start = content.find(self.marker) + len(self.marker)
        return slice(start, start + len(_BLANK_DIGEST))

    def _digest(self, content: Any) -> bytes:
        """As if its own place were blank."""
        own, digest = self._digest_span(content), hashlib.sha256()
        with memoryview(content) as view:
            for first, last in system.loaded_spans(content):
                if first <= own.start < last:
                    digest.update(view[first : own.start])
                    digest.update(_BLANK_DIGEST)
                    first = own.stop
                digest.update(view[first:last])
        return digest.hexdigest().encode()
