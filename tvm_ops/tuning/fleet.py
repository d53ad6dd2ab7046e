"""Measuring on other machines, which TVM's RPC tracker hands out.

A worker is TVM's RPC server with one more function, which passes a question to a local runner. The
runner is a process of its own there too, since TVM's server stops for good when a session crashes.
"""

import contextlib
import functools
import json
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm import rpc
from tvm.rpc.server import _serve_loop

from tvm_ops.tuning.runner import CandidateError, LocalRunner, RunnerLost
from tvm_ops.tuning.stand import DNNL

_FUNCTION = "tvm_ops.ask"
_PATIENCE = 30.0  # seconds allowed for the network, beyond the work itself
_SILENCE = 60  # seconds after which a worker takes its tuner's machine to have vanished
_PORTS_TRIED = 100
_EVERY_ADDRESS = ("", "0.0.0.0", "::")


def address_of(tracker: str) -> tuple[str, int]:
    host, _, port = tracker.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"the tracker's address must be HOST:PORT, not {tracker!r}")
    return host.strip("[]"), int(port)


def serve(tracker: str, key: str, host: str, port: int, silence: int = _SILENCE) -> rpc.Server:
    """Starts a worker, which runs whatever its clients send it."""
    _reach(tracker)

    def take_over_sessions() -> None:
        # TVM has no hook in a session's process, and what is registered here reaches that only by fork.
        rpc.server._serve_loop = functools.partial(_run_session, silence)

    return rpc.Server(
        host,
        port,
        port + _PORTS_TRIED,
        tracker_addr=address_of(tracker),
        key=key,
        # Or the tracker would hand out the address that this machine reached it from.
        custom_addr=None if host in _EVERY_ADDRESS else host,
        server_init_callback=take_over_sessions,
    )


def _run_session(silence: int, connection: socket.socket, *settings: Any) -> None:
    """Serves one tuner until it leaves, or its machine has answered no probe for `silence` seconds."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for between_probes in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, between_probes, max(1, silence // 6))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, silence * 1000)
    with contextlib.closing(LocalRunner()) as runner:
        _register(runner)
        try:
            _serve_loop(connection, *settings)
        except RuntimeError as error:  # TVM's server would stop for good
            print(f"The tuner has gone: {str(error).strip().splitlines()[-1]}", file=sys.stderr)


def _register(runner: LocalRunner) -> None:
    @tvm_ffi.register_global_func(_FUNCTION)
    def answer(text: str) -> str:
        request = json.loads(text)
        if (theirs := request.pop("version")) != (ours := version("tvm-ops")):
            return json.dumps({"refusal": f"it runs tvm-ops {ours}, and the tuner {theirs}"})
        request["kernels"] = [name if name == DNNL else os.path.abspath(name) for name in request["kernels"]]
        try:
            return json.dumps({"answer": runner.ask(**request)})
        except CandidateError as error:
            return json.dumps({"error": str(error)})


def claim(tracker: str, key: str) -> list["RemoteRunner"]:
    """A runner for each worker that is free under this key."""
    _reach(tracker)
    queues = _within(_PATIENCE, lambda: rpc.connect_tracker(*address_of(tracker)).summary()["queue_info"])
    if not (free := queues.get(key, {}).get("free")):
        others = ", ".join(repr(other) for other in queues if queues[other]["free"]) or "none"
        raise ConnectionError(
            f"the tracker at {tracker} has no free worker with key {key!r} (free keys: {others})"
        )
    return [RemoteRunner(tracker, key) for _ in range(free)]


def _reach(tracker: str) -> None:
    """TVM would retry a wrong address for a minute."""
    try:
        socket.create_connection(address_of(tracker), _PATIENCE).close()
    except OSError as error:
        raise ConnectionError(f"cannot reach the RPC tracker at {tracker}: {error}") from None


def _within(seconds: float, work: Callable[[], Any], outcomes: "queue.SimpleQueue[Any] | None" = None) -> Any:
    """TVM's sockets wait for ever on a machine that has vanished, so they are used from a spare thread."""
    outcomes = outcomes or queue.SimpleQueue()

    def attempt() -> None:
        try:
            outcomes.put(work())
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        outcome = TimeoutError(f"no answer in {seconds:.0f} s")
    if isinstance(outcome, Exception):
        raise RunnerLost(f"the RPC connection failed: {outcome}") from outcome
    return outcome


class RemoteRunner:
    """Holds one worker from its first question until it is closed."""

    def __init__(self, tracker: str, key: str) -> None:
        self._tracker, self._key = tracker, key
        self._session: rpc.RPCSession | None = None
        self._closed = False
        self._uploaded: set[str] = set()
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask(self, question: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        if self._closed:
            raise RunnerLost("tuning has stopped")
        names = [Path(kernel).name for kernel in kernels]
        request = {"version": version("tvm-ops"), "question": question, "timeout": timeout, "kernels": names}

        def exchange() -> str:
            self._session = self._session or rpc.connect_tracker(*address_of(self._tracker)).request(
                self._key
            )
            for kernel in set(kernels) - self._uploaded - {DNNL}:
                self._session.upload(kernel)
                self._uploaded.add(kernel)
            return self._session.get_function(_FUNCTION)(json.dumps(request | details))

        reply = json.loads(_within(timeout + _PATIENCE, exchange, self._outcomes))
        if "refusal" in reply:
            raise RunnerLost(f"a worker cannot be used: {reply['refusal']}")
        if "error" in reply:
            raise CandidateError(reply["error"])
        return reply["answer"]

    def close(self) -> None:
        self._outcomes.put(ConnectionError("tuning has stopped"))
        self._session, self._closed = None, True
