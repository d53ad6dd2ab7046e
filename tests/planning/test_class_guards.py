"""Sizes that pass one another's guards have one class, so that plans do not depend on earlier calls."""

from random import Random

import pytest

from support.random_problems import GENERATORS
from tvm_ops.planning.class_guards import guards
from tvm_ops.planning.classes import class_of
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import argument, evaluator


def nearby(random, problem):
    """Other extents, in which a window's input mostly follows its result."""
    extents = list(problem.extents)
    slot = random.randrange(7 if isinstance(problem, Conv) else len(extents))
    change = random.choice((-1, 1, 2, 7, 16, 64, 1 - extents[slot], 15 * extents[slot]))
    extents[slot] += change
    if 4 <= slot < 7 and random.random() < 0.8:
        extents[slot - 3] += change * (problem.axes[slot - 4].stride if hasattr(problem, "axes") else 1)
    return extents


@pytest.mark.parametrize("kind", GENERATORS, ids=lambda kind: kind.__name__)
def test_guarded_sizes_share_their_class(kind):
    random, shared = Random(0), 0
    for _ in range(15):
        problem = GENERATORS[kind](random, random.choice(("NCDHW", "NDHWC")))
        own, count = class_of(problem), 7 if isinstance(problem, Conv) else len(problem.extents)
        slots = enumerate(problem.extents[:count])
        opened = problem.with_extents(
            [*(argument(at, 9, -(2**40), 2**40) for at, _ in slots), *problem.extents[count:]]
        )
        conditions = list(guards(opened, own, evaluator(problem.extents)))
        assert min(map(evaluator(problem.extents), conditions)) >= 0
        for extents in (nearby(random, problem) for _ in range(20)):
            if min(map(evaluator(extents), conditions)) >= 0:
                shared += 1
                assert class_of(problem.with_extents(extents)) == own
    assert shared
