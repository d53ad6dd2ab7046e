"""What the user is told of a long wait. The clock is the test's own."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tvm_ops
from tvm_ops.compiler import worker
from tvm_ops.runtime import progress

WIPE = "\r\x1b[K"


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.delenv("TVM_OPS_PROGRESS")
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(progress, "_line", progress._Line())
    return now


def wait(clock, seconds, shown=True):
    def compile_one():
        with progress.waiting():
            clock.seconds += seconds
            progress.count_kernel()
            progress.refresh()

    worker.in_parallel(compile_one, [()], shown)


def test_a_pipe_gets_one_line_for_many_short_waits(clock, capsys):
    for _ in range(3):
        wait(clock, 0.6)
        clock.seconds += 5  # the user's own code
    assert capsys.readouterr() == ("", "")
    for _ in range(9):
        wait(clock, 0.6)
    output, errors = capsys.readouterr()
    (line,) = errors.splitlines(keepends=True)
    assert not output and "happens once" in line and line[:-1].isprintable() and line[-1] == "\n"


def test_a_terminal_gets_one_line_that_is_wiped_after_each_wait(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for _ in range(3):
        wait(clock, 1.5)
    said = "tvm-ops: compiling kernels, which happens once:"
    shown = ["", f"{said} 2 in 3 s", "", f"{said} 2 in 3 s", f"{said} 3 in 4 s", ""]
    assert capsys.readouterr().err.split(WIPE) == shown


def test_waits_far_apart_and_hidden_ones_say_nothing(clock, capsys, monkeypatch):
    for _ in range(3):
        wait(clock, 1.5)
        clock.seconds += 3600
    wait(clock, 60, shown=False)
    monkeypatch.setenv("TVM_OPS_PROGRESS", "0")
    wait(clock, 60)
    assert not capsys.readouterr().err


def test_a_closed_or_missing_stream_fails_no_call(clock, monkeypatch):
    (closed := io.StringIO()).close()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stderr", stream)
        wait(clock, 3)
    assert progress._line.kernels == 2


def test_an_operator_tells_of_its_wait_and_a_cached_one_has_none(clock, capsys, monkeypatch, home):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", -1)
    for lines in (1, 0):
        tvm_ops.avg_pool1d(np.zeros((1, 1, 4)), 2)
        assert capsys.readouterr().err.count("happens once") == lines
        monkeypatch.setattr(progress, "_line", progress._Line())
        tvm_ops.dispatch.forget()
