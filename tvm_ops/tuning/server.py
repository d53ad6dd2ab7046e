"""`tvm-ops worker`: serves one tuner at a time, once that has proved the secret.

A local runner does the work, so a candidate that crashes does not end the worker.
"""

import base64
import contextlib
import errno
import socket
import socketserver
import sys
import tempfile
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tvm_ops.problem import arguments
from tvm_ops.tuning.channel import Channel, read_secret
from tvm_ops.tuning.measurement_server import DNNL
from tvm_ops.tuning.runner import CandidateError, LocalRunner
from tvm_ops.tuning.tracker import NETWORK_TIMEOUT, Tracker

_KEEPALIVE_SECONDS = 60  # seconds after which a worker takes its tuner's machine to have vanished
_PORTS_TRIED, _LAST_PORT = 100, 2**16 - 1
_EVERY_ADDRESS = ("", "0.0.0.0", "::")
_POLL_SECONDS, _OFFER_TIMEOUT = 0.5, 4.0  # seconds, for an offer that somebody has taken from the tracker


class Worker(socketserver.ThreadingTCPServer):
    """Each connection has a thread, so that one which proves nothing holds up no other."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, tracker: str, key: str, host: str, port: int) -> None:
        self._tracker, self._key, self._secret = tracker, key, read_secret()
        self._host = None if host in _EVERY_ADDRESS else host
        self._busy, self._offer_at = threading.Lock(), 0.0
        ports = range(arguments.integer("port", port, 0, _LAST_PORT), _LAST_PORT + 1)[:_PORTS_TRIED]
        Tracker(tracker).close()
        self.address_family = socket.getaddrinfo(host or "0.0.0.0", port)[0][0]
        for tried in ports:
            try:
                return super().__init__((host, tried), socketserver.BaseRequestHandler)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or tried == ports[-1]:
                    raise OSError(error.errno, f"cannot listen on {host}:{tried}: {error.strerror}") from None

    def run(self) -> None:
        """Until it is interrupted. It outlives its tracker, and registers with the next."""
        threading.Thread(target=self.serve_forever, daemon=True).start()
        while True:
            with contextlib.suppress(OSError), contextlib.closing(Tracker(self._tracker)) as tracker:
                self._offer_at = 0.0
                while True:
                    self._keep_on_offer(tracker)
                    time.sleep(_POLL_SECONDS)
            time.sleep(_OFFER_TIMEOUT)

    def _keep_on_offer(self, tracker: Tracker) -> None:
        with self._busy:
            if not tracker.has_offer():
                if time.monotonic() < self._offer_at:
                    return  # its taker may be on the way
                tracker.offer(self._key, self._host, self.server_address[1])
            self._offer_at = time.monotonic() + _OFFER_TIMEOUT

    def finish_request(self, connection: Any, address: Any) -> None:
        connection.settimeout(NETWORK_TIMEOUT)
        try:
            channel = Channel.to_tuner(connection, self._secret)
        except OSError as error:
            return print(f"Refused {address[0]}: {error}", file=sys.stderr)
        _wait_while_alive(connection)
        with self._busy:
            self._offer_at = 0.0
            _serve(channel)


def _wait_while_alive(connection: socket.socket) -> None:
    """A tuner may compile for long, so only its machine's silence ends the wait."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for between_probes in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, between_probes, max(1, _KEEPALIVE_SECONDS // 6))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _KEEPALIVE_SECONDS * 1000)


def _serve(channel: Channel) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder,
        contextlib.closing(LocalRunner()) as runner,
    ):
        try:
            while True:
                channel.send(_reply(channel.receive(), runner, Path(folder)))
        except OSError as error:
            print(f"The tuner has gone: {error}", file=sys.stderr)


def _reply(request: dict[str, Any], runner: LocalRunner, folder: Path) -> dict[str, Any]:
    if (theirs := request.pop("version")) != (ours := version("tvm-ops")):
        return {"refusal": f"it runs tvm-ops {ours}, and the tuner {theirs}"}
    for name, content in request.pop("uploads").items():
        (folder / name).write_bytes(base64.b64decode(content))
    request["kernels"] = [name if name == DNNL else str(folder / name) for name in request["kernels"]]
    try:
        return {"result": runner.call(**request)}
    except CandidateError as error:
        return {"error": str(error)}
