"""A launch is lowered from its text alone, by a process that need not have written it."""

import subprocess
import sys


def test_a_new_process_can_expand_every_operator():
    script = (
        "from tvm_ops.kernels.stages.elementary import expansion_of\n"
        "for name in ('exp', 'max', 'square', 'gelu_slope'):\n"
        "    assert expansion_of('tvm_ops.kernels.stages.operators.' + name), name"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
