"""Measuring on other machines, which TVM's RPC tracker hands out. server.py is what they run."""

import base64
import contextlib
import socket
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tvm_ops.tuning.channel import AuthenticationError, Channel, read_secret
from tvm_ops.tuning.measurement_server import DNNL
from tvm_ops.tuning.runner import CandidateError, RunnerLost
from tvm_ops.tuning.tracker import NETWORK_TIMEOUT, Tracker


def free_workers(tracker: str, key: str) -> list["RemoteRunner"]:
    """A runner for each worker that is free under this key."""
    with contextlib.closing(Tracker(tracker)) as connected:
        free = connected.free_workers()
    if not free.get(key):
        others = ", ".join(repr(other) for other in free if free[other]) or "none"
        raise ConnectionError(
            f"the tracker at {tracker} has no free worker with key {key!r} (free keys: {others})"
        )
    secret = read_secret()
    return [RemoteRunner(tracker, key, secret) for _ in range(free[key])]


class RemoteRunner:
    """Holds one worker from its first call until it is closed."""

    def __init__(self, tracker: str, key: str, secret: bytes) -> None:
        self._tracker, self._key, self._secret = tracker, key, secret
        self._channel: Channel | None = None
        self._closed = False
        self._names = {DNNL: DNNL}  # that kernels have on the worker

    def call(self, function: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        uploads = {}
        for kernel in kernels:
            if kernel not in self._names:
                name = self._names[kernel] = f"{len(self._names)}.so"
                uploads[name] = base64.b64encode(Path(kernel).read_bytes()).decode()
        request = {"version": version("tvm-ops"), "function": function, "timeout": timeout}
        request |= {"uploads": uploads, "kernels": [self._names[kernel] for kernel in kernels]}
        try:
            reply = self._exchange(request | details, timeout + NETWORK_TIMEOUT)
        except OSError as error:
            self.close()
            cause = (
                "a worker cannot be used"
                if isinstance(error, AuthenticationError)
                else "the RPC connection failed"
            )
            raise RunnerLost(f"{cause}: {error}") from error
        if "refusal" in reply:
            raise RunnerLost(f"a worker cannot be used: {reply['refusal']}")
        if "error" in reply:
            raise CandidateError(reply["error"])
        return reply["result"]

    def _exchange(self, request: dict[str, Any], seconds: float) -> Any:
        if not (self._channel or self._closed):
            with contextlib.closing(Tracker(self._tracker)) as tracker:
                address = tracker.take_worker(self._key)
            self._channel = Channel.to_worker(
                socket.create_connection(address, NETWORK_TIMEOUT), self._secret
            )
        if not (channel := self._channel) or self._closed:
            raise ConnectionError("tuning has stopped")
        channel.connection.settimeout(seconds)
        channel.send(request)
        return channel.receive()

    def close(self) -> None:
        self._closed = True
        if channel := self._channel:
            with contextlib.suppress(OSError), channel.connection:
                channel.connection.shutdown(socket.SHUT_RDWR)  # which wakes a thread that is in `call`
