"""A connection between a tuner and a worker that hold the same secret.

Each proves the secret over a number that the other has just drawn, and never sends it. Every later message
is signed too, so that whoever stands between them can add nothing once the proofs have passed.
`multiprocessing.connection` authenticates only the handshake, and `ssl` needs Python 3.13 for a shared key.
"""

import contextlib
import hmac
import itertools
import json
import os
import secrets
import socket
import struct
import tempfile
from pathlib import Path
from typing import Any

from tvm_ops.runtime.folders import data_folder

_GREETING = b"tvmops/1"  # with the protocol's version
_TUNER, _WORKER = b"t", b"w"
_BYTES = 32  # of a secret, a nonce and a signature
_LENGTH = struct.Struct("<Q")


class AuthenticationError(ConnectionError):
    """The other end did not prove the secret."""


def secret_file() -> Path:
    return data_folder() / "worker.secret"


def read_secret() -> bytes:
    """The first to call makes it."""
    if not (path := secret_file()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as made, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(_BYTES), file=made, flush=True)
            os.link(made.name, path)  # whole and of mode 0600, unless another process came first
    with path.open("rb") as file:
        status, secret = os.fstat(file.fileno()), file.read().strip()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(
            f"{path} must belong to you and have mode 0600, since whoever knows it can run code on your "
            "workers. Delete it to get a new one"
        )
    if len(secret) < _BYTES:
        raise ValueError(f"{path} must hold at least {_BYTES} characters. Delete it to get a new one")
    return secret


class Channel:
    """Carries JSON. Nothing that arrives is parsed before its signature has been checked."""

    def __init__(
        self, connection: socket.socket, secret: bytes, nonces: bytes, own: bytes, other: bytes
    ) -> None:
        self.connection, self._key = connection, hmac.digest(secret, nonces, "sha256")
        self._own, self._other = own, other
        self._counts = {own: itertools.count(), other: itertools.count()}
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @staticmethod
    def to_worker(connection: socket.socket, secret: bytes) -> "Channel":
        connection.sendall(_GREETING + (nonce := secrets.token_bytes(_BYTES)))
        try:
            channel = Channel(connection, secret, nonce + _read(connection, _BYTES), _TUNER, _WORKER)
            channel.send(None)
            channel.receive()
        except ConnectionError:
            raise AuthenticationError(
                f"it holds another secret than {secret_file()}, or runs an older tvm-ops. Copy that file to "
                "the worker's machine with its mode, and start the worker again"
            ) from None
        return channel

    @staticmethod
    def to_tuner(connection: socket.socket, secret: bytes) -> "Channel":
        if _read(connection, len(_GREETING)) != _GREETING:
            raise AuthenticationError("it is not a tuner of this release")
        theirs = _read(connection, _BYTES)
        connection.sendall(nonce := secrets.token_bytes(_BYTES))
        channel = Channel(connection, secret, theirs + nonce, _WORKER, _TUNER)
        channel.receive()
        channel.send(None)
        return channel

    def send(self, message: Any) -> None:
        """The length is signed by itself, so that a stranger cannot make us wait for gigabytes."""
        text = json.dumps(message).encode()
        parts = (_LENGTH.pack(len(text)), text)
        self.connection.sendall(b"".join(part + self._signature(self._own, part) for part in parts))

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._signed(_LENGTH.size))
        return json.loads(self._signed(length))

    def _signed(self, nbytes: int) -> bytes:
        part, signature = _read(self.connection, nbytes), _read(self.connection, _BYTES)
        if not hmac.compare_digest(signature, self._signature(self._other, part)):
            raise AuthenticationError("it did not prove the secret")
        return part

    def _signature(self, sender: bytes, part: bytes) -> bytes:
        """It holds for one sender and one place in one connection."""
        return hmac.digest(self._key, sender + _LENGTH.pack(next(self._counts[sender])) + part, "sha256")


def _read(connection: socket.socket, nbytes: int) -> bytes:
    found = bytearray()
    while len(found) < nbytes:
        if not (more := connection.recv(nbytes - len(found))):
            raise ConnectionResetError("the other end has closed the connection")
        found += more
    return bytes(found)
