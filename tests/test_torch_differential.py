"""A few of the random programs that `make soak` runs in thousands."""

import pytest
from random_programs import check

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def test_random_programs_behave_as_in_pytorch():
    assert sum(map(check, range(36))) > 36


def test_a_subclass_that_a_hook_keeps_has_its_gradient():
    assert check(2501) > 0
