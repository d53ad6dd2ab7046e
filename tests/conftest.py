import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Apart from the user's own records, and kept between runs so that kernels compile once.
os.environ["TVM_OPS_HOME"] = str(Path(__file__).parents[1] / "build" / "test-home")
# Test processes share the cores, so a spinning thread would hold up another's work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["TVM_OPS_PROGRESS"] = "0"  # which would depend on the clock
os.environ["TVM_OPS_TUNE_WHEN_BUSY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty TVM_OPS_HOME, for this process and those that it starts."""
    from tvm_ops import dispatch

    monkeypatch.setenv("TVM_OPS_HOME", str(tmp_path / "home"))
    dispatch.forget()
    yield tmp_path / "home"
    dispatch.forget()


@pytest.fixture
def python(tmp_path):
    """Runs a script, after `import numpy as np, tvm_ops`, in a new process that must succeed."""

    def run(script, *, prefix=(), **environment):
        path = tmp_path / "script.py"
        path.write_text("import numpy as np, tvm_ops\n" + textwrap.dedent(script))
        done = subprocess.run(
            [*prefix, sys.executable, path],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
