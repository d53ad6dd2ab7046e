"""The kernels of resampling and sliding windows against guard pages."""

from random import Random

import pytest

from support.guarded import check
from support.random_volumes import GENERATORS
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import default_plan


@pytest.mark.parametrize("generator", GENERATORS.values())
def test_one_kernel_serves_every_size(generator):
    """On the generic target, which the public functions' tests do not reach."""
    random, machine = Random(0), MACHINES["generic"]
    kind = class_of(generator(random, "NCDHW"))
    sizes = [kind.with_extents(generator(random, "NCDHW").extents) for _ in range(6)]
    check(kind, default_plan(kind, machine, 2), machine, sizes=sizes)
