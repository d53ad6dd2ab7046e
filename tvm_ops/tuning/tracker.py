"""A client of TVM's RPC tracker, which only lists workers and hands out their addresses.

TVM's own client waits for ever on a machine that has vanished, and opens a session that proves nothing.
"""

import socket
import struct
from typing import Any

from tvm.rpc import base
from tvm.rpc.base import TrackerCode

NETWORK_TIMEOUT = 30.0  # seconds allowed for the network, beyond the work itself
_MAGIC = struct.pack("<i", base.RPC_TRACKER_MAGIC)


def address_of(tracker: str) -> tuple[str, int]:
    host, _, port = tracker.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"the tracker's address must be HOST:PORT, not {tracker!r}")
    return host.strip("[]"), int(port)


class Tracker:
    """One connection. Closing it withdraws what was offered through it."""

    def __init__(self, tracker: str) -> None:
        try:
            self._connection = socket.create_connection(address_of(tracker), NETWORK_TIMEOUT)
            self._connection.sendall(_MAGIC)
            if base.recvall(self._connection, len(_MAGIC)) != _MAGIC:
                raise ConnectionError("something else answers there")
        except OSError as error:
            raise ConnectionError(f"cannot reach the RPC tracker at {tracker}: {error}") from None

    def close(self) -> None:
        self._connection.close()

    def free_workers(self) -> dict[str, int]:
        """By key."""
        return {key: queue["free"] for key, queue in self._call(TrackerCode.SUMMARY)[1]["queue_info"].items()}

    def take_worker(self, key: str) -> tuple[str, int]:
        host, port, _ = self._call(TrackerCode.REQUEST, key, "", 1)[1]
        return host, port

    def offer(self, key: str, host: str | None, port: int) -> None:
        """With no host, the tracker hands out the address that this connection comes from."""
        self._call(TrackerCode.UPDATE_INFO, {"key": f"server:{key}", "addr": (host, port)})
        self._call(TrackerCode.PUT, key, (port, base.random_key(key)), host)

    def has_offer(self) -> bool:
        return bool(self._call(TrackerCode.GET_PENDING_MATCHKEYS))

    def _call(self, *request: Any) -> Any:
        base.sendjson(self._connection, request)
        return base.recvjson(self._connection)
