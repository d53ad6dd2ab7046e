"""Tuning through a real RPC tracker and two workers, all on loopback."""

import contextlib
import ctypes
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
import time

import psutil
import pytest
from tvm import rpc

import tvm_ops
from tvm_ops.planning import records
from tvm_ops.runtime.toolchain import build_library
from tvm_ops.tuning import channel, fleet
from tvm_ops.tuning.tracker import address_of
from tvm_ops.workloads.files import layers_of

LAYERS = [
    {"op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": k, "passes": "forward"} for k in (2, 3, 4)
]


def kill_tree(process):
    if process.poll() is not None:  # its number may be another's by now
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def wait_until_free(tracker, key, count):
    session, deadline = rpc.connect_tracker(*address_of(tracker)), time.monotonic() + 120
    while session.summary()["queue_info"].get(key, {}).get("free") != count:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def listening(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return [each.laddr for member in family for each in member.net_connections() if each.status == "LISTEN"]


def fall_silent(address):
    """Our own connection to this address drops every packet from now on, as if this machine had vanished."""
    (ours,) = (each for each in psutil.Process().net_connections() if each.raddr == address)
    return_zero, attach_filter = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0)), 26
    with socket.socket(fileno=os.dup(ours.fd)) as connection:
        program = struct.pack("HP", 1, ctypes.addressof(return_zero))
        connection.setsockopt(socket.SOL_SOCKET, attach_filter, program)


@pytest.fixture(scope="module")
def tracker():
    from tvm.rpc.tracker import Tracker

    tracker = Tracker("127.0.0.1", 19190, 19290, silent=True)
    yield f"127.0.0.1:{tracker.port}"
    tracker.terminate()


@pytest.fixture
def workers(tracker):
    """Two machines that differ from the tuner's: no AVX, and one thread."""
    command = [sys.executable, "-m", "tvm_ops.cli", "worker", "--rpc", tracker, "--key", "old", "--port"]
    environment = os.environ | {"TVM_OPS_ISA": "generic", "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([*command, port], env=environment) for port in ("19300", "19400")]
    try:
        wait_until_free(tracker, "old", 2)
        yield processes
    finally:
        for process in processes:
            kill_tree(process)


def test_a_fleet_tunes_for_its_own_cpu_and_outlives_a_worker(tracker, workers, tmp_path, monkeypatch):
    assert [address.ip for worker in workers for address in listening(worker)] == ["127.0.0.1"] * 2

    call, called, lost = fleet.RemoteRunner.call, set(), []

    def call_and_kill_one(runner, function, *args, **details):
        if function == "measure" and len(called) == 2 and workers[0].poll() is None:
            kill_tree(workers[0])
        try:
            result = call(runner, function, *args, **details)
        except fleet.RunnerLost:
            lost.append(runner)
            raise
        called.add(runner)
        return result

    monkeypatch.setattr(fleet.RemoteRunner, "call", call_and_kill_one)
    options = {
        "trials": 1,
        "dnnl": False,
        "records": tmp_path / "records.jsonl",
        "rpc": tracker,
        "key": "old",
    }
    results = tvm_ops.tune(LAYERS, **options)
    assert len(lost) == 1 and [result.failures for result in results] == [()] * 3
    stored = records.read(options["records"]).values()
    assert [(record.machine, record.threads) for record in stored] == [("generic", 1)] * 3


@pytest.fixture(scope="module")
def worker(tracker):
    """Its address. It reaches the tracker from 127.0.0.1, where it does not listen."""
    script = f"""
from tvm_ops.tuning import server
server._KEEPALIVE_SECONDS, server._OFFER_TIMEOUT = 2, 1
server.Worker({tracker!r}, "second", "127.0.0.2", 0).run()"""
    process = subprocess.Popen([sys.executable, "-c", script])
    try:
        wait_until_free(tracker, "second", 1)
        (address,) = listening(process)
        yield tuple(address)
        assert listening(process) == [address]
    finally:
        kill_tree(process)


def runner_of(tracker):
    wait_until_free(tracker, "second", 1)
    (runner,) = fleet.free_workers(tracker, "second")
    return contextlib.closing(runner)


def wait_until_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1024):
            pass


def test_a_worker_is_found_at_its_own_address_and_outlives_a_vanished_tuner(tracker, worker):
    with runner_of(tracker) as vanishing:
        assert vanishing.call("describe", 120, [])["threads"] >= 1
        fall_silent(worker)
        with runner_of(tracker) as runner:
            assert runner.call("describe", 120, [])["threads"] >= 1


def test_a_worker_loads_a_kernel_only_for_a_tuner_that_holds_its_secret(
    tracker, worker, tmp_path, monkeypatch
):
    loaded, kernel = tmp_path / "loaded", tmp_path / "kernel.so"
    (tmp_path / "kernel.c").write_text(
        f'#include <stdio.h>\n__attribute__((constructor)) void mark(void) {{ fopen("{loaded}", "w"); }}'
    )
    build_library([tmp_path / "kernel.c"], kernel)
    problem = layers_of(LAYERS[0])[0].problem("forward").to_json()

    with monkeypatch.context() as another_user:
        another_user.setenv("TVM_OPS_HOME", str(tmp_path / "other"))
        with (
            runner_of(tracker) as runner,
            pytest.raises(fleet.RunnerLost, match=r"another secret.*worker\.secret"),
        ):
            runner.call("check", 120, [str(kernel)], problem=problem, threads=1)
    with pytest.raises(RuntimeError):
        rpc.connect(*worker, "second")
    for content in (pickle.dumps(None, 0) * 9, channel._GREETING + bytes(200)):
        with socket.create_connection(worker, 10) as connection:
            connection.sendall(content)
            wait_until_closed(connection)
    assert not loaded.exists()

    # A connection that says nothing does not hold up the owner.
    with socket.create_connection(worker), runner_of(tracker) as runner:
        with pytest.raises(fleet.CandidateError, match="tvm_ops_measure"):
            runner.call("check", 120, [str(kernel)], problem=problem, threads=1)
        assert loaded.exists()


@pytest.mark.parametrize("fault", ["altered", "repeated", "reflected"])
def test_a_message_counts_only_as_and_where_it_was_sent(fault):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 10) as near,
    ):
        far, ends = server.accept()[0], []
        with far:
            greeter = threading.Thread(target=lambda: ends.append(channel.Channel.to_tuner(far, b"secret")))
            greeter.start()
            tuner = channel.Channel.to_worker(near, b"secret")
            greeter.join()
            tuner.send("kernel")
            sent = far.recv(1024, socket.MSG_PEEK if fault == "repeated" else 0)
            if fault == "repeated":
                assert ends[0].receive() == "kernel"
            sender, receiver = (far, tuner) if fault == "reflected" else (near, ends[0])
            sender.sendall(sent.replace(b"kernel", b"others") if fault == "altered" else sent)
            with pytest.raises(channel.AuthenticationError):
                receiver.receive()


def test_the_secret_is_made_once_and_must_stay_private(home):
    secret, path = channel.read_secret(), channel.secret_file()
    assert channel.read_secret() == secret and len(secret) == 64
    assert list(home.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
    path.write_text("")
    with pytest.raises(ValueError, match="at least 32 characters"):
        channel.read_secret()
    path.chmod(0o640)
    with pytest.raises(PermissionError, match="mode 0600"):
        channel.read_secret()


def test_a_wrong_key_or_address_is_named(tracker, tmp_path):
    options = {"records": tmp_path / "records.jsonl", "key": "missing"}
    with pytest.raises(ConnectionError, match="no free worker with key 'missing'"):
        tvm_ops.tune(LAYERS, rpc=tracker, **options)
    with pytest.raises(ValueError, match="HOST:PORT"):
        tvm_ops.tune(LAYERS, rpc="127.0.0.1", **options)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="cannot reach"):
            tvm_ops.tune(LAYERS, rpc=f"127.0.0.1:{silent.getsockname()[1]}", **options)
