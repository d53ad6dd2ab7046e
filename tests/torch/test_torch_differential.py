"""A few of the random programs that `make soak` runs in thousands."""

import pytest

from support.random_programs import check

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def test_random_programs_behave_as_in_pytorch():
    assert sum(map(check, range(36))) > 36


@pytest.mark.parametrize("seed", [2501, 4351], ids=["read by a layer", "written through a view"])
def test_a_subclass_that_a_hook_keeps_has_pytorchs_gradient(seed):
    assert check(seed) > 0
