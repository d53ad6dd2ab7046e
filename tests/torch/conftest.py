import pytest
import torch

from support.torch_models import SHAPE


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(SHAPE)
