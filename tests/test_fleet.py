"""Tuning through a real RPC tracker and two workers, all on 127.0.0.1."""

import contextlib
import ctypes
import os
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest
from tvm import rpc

import tvm_ops
from tvm_ops.planning import records
from tvm_ops.tuning import fleet

LAYERS = [
    {"op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": k, "passes": "forward"} for k in (2, 3, 4)
]


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def wait_until_free(tracker, key, count):
    session, deadline = rpc.connect_tracker(*fleet.address_of(tracker)), time.monotonic() + 120
    while session.summary()["queue_info"].get(key, {}).get("free") != count:
        assert time.monotonic() < deadline
        time.sleep(0.2)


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
    children = [child for worker in workers for child in psutil.Process(worker.pid).children()]
    listening = [
        each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"] * 2

    ask, asked, lost = fleet.RemoteRunner.ask, set(), []

    def ask_and_kill_one(runner, question, *args, **details):
        if question == "measure" and len(asked) == 2 and workers[0].poll() is None:
            kill_tree(workers[0])
        try:
            answer = ask(runner, question, *args, **details)
        except fleet.RunnerLost:
            lost.append(runner)
            raise
        asked.add(runner)
        return answer

    monkeypatch.setattr(fleet.RemoteRunner, "ask", ask_and_kill_one)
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


def test_a_worker_is_found_at_its_own_address_and_outlives_a_vanished_tuner(tracker):
    """It reaches the tracker from 127.0.0.1, where it does not listen."""
    server = fleet.serve(tracker, "second", "127.0.0.2", 19500, silence=2)
    try:
        wait_until_free(tracker, "second", 1)
        vanishing = rpc.connect_tracker(*fleet.address_of(tracker)).request("second", max_retry=1)
        assert vanishing.get_function("tvm_ops.ask")
        fall_silent(("127.0.0.2", server.port))
        wait_until_free(tracker, "second", 1)
        (runner,) = fleet.claim(tracker, "second")
        assert runner.ask("describe", 120, [])["threads"] >= 1
        runner.close()
    finally:
        server.terminate()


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
