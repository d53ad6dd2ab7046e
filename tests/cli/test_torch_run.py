"""tvm-ops run."""

import os
import re
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from tvm_ops.cli.run import _STARTUP
from tvm_ops.runtime.run_report import ProcessTotals, summary

PREDICT = """
import multiprocessing, sys, torch

class Net(torch.nn.Conv3d):
    def forward(self, x):
        return super().forward(x).cumsum(1)

def predict(_):
    model = Net(4, 4, 3, padding=1)
    with torch.no_grad():
        model(torch.randn(2, 4, 4, 6, 6))
    return [bool(row.kernel) for row in sys.modules["tvm_ops.torch"].report(model)]

if __name__ == "__main__":
    torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(2))
    print(predict(0))
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:  # which ends its workers by a signal
            print(*pool.map(predict, [0]))
"""
RUN = [sys.executable, "-m", "tvm_ops.cli", "run"]


def run(*command, **options):
    return subprocess.run([*RUN, *command], capture_output=True, text=True, **options)


def test_an_unedited_script_and_its_workers_run_on_our_kernels(tmp_path):
    (tmp_path / "predict.py").write_text(PREDICT)
    done = run("--report", sys.executable, tmp_path / "predict.py")
    assert done.stdout == "[True, False]\n" * 3, done.stderr
    assert re.sub(r"[\d.]+ m?s\b", "TIME", done.stderr).endswith(
        "tvm-ops: 1 of 2 models ran on our kernels\n"
        "  Net: 3 calls in 3 processes, TIME, TIME in our kernels\n"
        "    PyTorch ran cumsum for TIME: we have no such kernel\n"
        "  Sequential: 1 call, TIME, all in PyTorch\n"
        "    PyTorch ran the model for TIME: it has no 3D convolution\n"
    ), done.stderr


def test_the_report_says_why_nothing_was_accelerated(tmp_path):
    assert "nothing was accelerated: no Python process loaded" in run("--report", "true").stderr
    totals = ProcessTotals(str(tmp_path))
    assert summary(tmp_path).endswith("nothing was accelerated: torch was imported, but no model was called")
    left = [SimpleNamespace(operation="op", reason=f"r{n}", seconds=n, algorithms=[]) for n in range(8)]
    totals.add("Net", 30, left)
    assert summary(tmp_path).splitlines() == [
        "tvm-ops: nothing was accelerated",
        "  Net: 1 call, 30.0 s, all in PyTorch",
        *(f"    PyTorch ran op for {n}.0 s: r{n}" for n in range(7, 1, -1)),
        "    and more, for 2 other reasons",
    ]


def test_the_report_gives_the_time_in_half_precision(tmp_path):
    ran = [SimpleNamespace(seconds=2, algorithms=[name]) for name in ("winograd_half", "direct")]
    ProcessTotals(str(tmp_path)).add("Net", 5, ran)
    assert summary(tmp_path).endswith("5.0 s, 4.0 s in our kernels, 2.0 s of that in half precision")


def test_a_signal_reaches_a_command_that_is_reported_on():
    script = "trap 'exit 5' TERM; echo ready; while sleep 0.05; do :; done"
    with subprocess.Popen([*RUN, "--report", "sh", "-c", script], stdout=PIPE, stderr=PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 5 and b"nothing was accelerated" in process.stderr.read()


@pytest.mark.parametrize("arguments", [["--help"], ["run", "true"]])
def test_starting_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tvm_ops.cli", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "argparse" in imported and not re.search("numpy|importlib.metadata|tvm_ops.problem", imported)


def test_a_process_without_torch_notices_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the user'")
    script = "import sys, sitecustomize; print(sitecustomize.OWNER, sys.path, sorted(sys.modules))"
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    plain = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
    assert run(sys.executable, "-c", script, **options).stdout == plain.stdout != ""


def test_under_another_installs_run(tmp_path):
    """Stand-ins for torch and for our side of it keep this quick."""
    outer = shutil.copytree(_STARTUP, tmp_path / "outer")
    (tmp_path / "torch.py").write_text("")
    script = """
import sys, types
sys.modules["tvm_ops.torch.all_models"] = types.SimpleNamespace(enable=lambda precision: print(precision))
import torch
print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__, "Torch" in str(sys.meta_path))"""
    done = run(
        "--precision=half",
        sys.executable,
        "-c",
        script,
        env=os.environ | {"PYTHONPATH": f"{outer}:{tmp_path}:{_STARTUP.parents[2]}"},
    )
    assert done.stdout.endswith("half\nSourceFileLoader SourceFileLoader False\n"), done.stderr


@pytest.mark.parametrize("options", [[], ["--report"]])
def test_streams_status_and_signals_pass_through(options):
    done = run(*options, "--", "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--help", input="scan")
    first, *report = done.stderr.splitlines()
    assert (done.stdout, first, len(report), done.returncode) == ("scan", "--help", len(options), 7)
    for each in (signal.SIGPIPE, signal.SIGTERM, signal.SIGKILL):
        assert run(*options, "sh", "-c", f"kill -{each:d} $$").returncode == -each


@pytest.mark.parametrize("options", [[], ["--report"]])
def test_a_missing_command_is_named(options):
    done = run(*options, "no-such-tool")
    assert done.returncode == 127 and "cannot run 'no-such-tool'" in done.stderr
    assert "needs a command" in run(*options).stderr
