"""tvm-ops run."""

import os
import shutil
import signal
import subprocess
import sys

from tvm_ops.cli.run import _STARTUP

PREDICT = """
import multiprocessing, sys, torch

def predict(_):
    model = torch.nn.Conv3d(4, 4, 3, padding=1)
    with torch.no_grad():
        model(torch.randn(2, 4, 4, 6, 6))
    return [bool(row.kernel) for row in sys.modules["tvm_ops.torch"].report(model)]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(predict(0), *pool.map(predict, [0]))
"""


def run(*command, **options):
    return subprocess.run(
        [sys.executable, "-m", "tvm_ops.cli", "run", *command], capture_output=True, text=True, **options
    )


def test_an_unedited_script_and_its_workers_run_on_our_kernels(tmp_path):
    (tmp_path / "predict.py").write_text(PREDICT)
    done = run(sys.executable, tmp_path / "predict.py")
    assert done.stdout == "[True] [True]\n", done.stderr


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
sys.modules["tvm_ops.torch.all_models"] = types.SimpleNamespace(enable=lambda: print("enabled"))
import torch
print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__, "Torch" in str(sys.meta_path))"""
    done = run(
        sys.executable,
        "-c",
        script,
        env=os.environ | {"PYTHONPATH": f"{outer}:{tmp_path}:{_STARTUP.parents[2]}"},
    )
    assert done.stdout.endswith("enabled\nSourceFileLoader SourceFileLoader False\n"), done.stderr


def test_streams_status_and_signals_pass_through():
    done = run("--", "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--help", input="scan")
    assert (done.stdout, done.stderr, done.returncode) == ("scan", "--help\n", 7)
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_a_missing_command_is_named():
    done = run("no-such-tool")
    assert done.returncode == 127 and "cannot run 'no-such-tool'" in done.stderr
    assert "needs a command" in run().stderr
