"""`precision=` on PyTorch's models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tvm_ops
from support.torch_models import Custom, conv
from tvm_ops.graph.options import Options
from tvm_ops.machine import cpu
from tvm_ops.problem.conv import Conv
from tvm_ops.torch import disable, enable, optimize, precision
from tvm_ops.torch.exporting import _options_of


def precisions(run):
    """Of the convolutions that it runs, by their contraction."""
    with tvm_ops.record() as seen:
        run()
    problems = [problem for layer in seen for problem in layer.problems.values()]
    return {(each.contraction, each.precision) for each in problems if isinstance(each, Conv)}


def inferring(model, x):
    with torch.no_grad():
        return {name for _, name in precisions(lambda: model(x))}


def test_copies_keep_it_and_a_later_option_takes_its_place(x):
    half = optimize(conv(), precision="half")
    for twin in (copy.copy(half), copy.deepcopy(half), pickle.loads(pickle.dumps(half)), optimize(half)):
        assert inferring(twin, x) == {"half"}
    assert inferring(optimize(half, precision="single"), x) == inferring(optimize(conv()), x) == {"single"}
    assert optimize(half, algorithm="direct")._tvm_ops_options == Options("direct", "half")


def test_the_innermost_setting_holds(x):
    def partly(model, x):
        with precision("single"):
            return model.a(x)

    assert inferring(optimize(Custom(partly), precision="half"), x) == {"single"}
    with precision("half"):
        assert inferring(optimize(conv()), x) == {"half"}
        assert inferring(optimize(conv(), precision="single"), x) == {"single"}
    enable(precision="half")
    try:
        assert inferring(conv(), x) == {"half"}
        with precision("single"):
            assert inferring(conv(), x) == {"single"}
    finally:
        disable()


def test_training_keeps_weight_gradients_single(x):
    fast = optimize(conv(), precision="half")
    found = precisions(lambda: fast(x.requires_grad_()).sum().backward())
    assert found == {("forward", "half"), ("data", "half"), ("weights", "single")}


@pytest.mark.skipif("amx_bf16" in cpu.flags(), reason="PyTorch runs autocast's layers")
def test_autocast_takes_it_by_itself(x):
    with torch.autocast("cpu"):
        assert inferring(optimize(conv()), x) == {"half"}
        assert inferring(optimize(conv(), precision="single"), x) == {"single"}


def test_a_library_is_half_only_if_all_of_its_model_may_be():
    half, single = (optimize(conv(), precision=name) for name in ("half", "single"))
    assert _options_of(half, Options()).precision == "half"
    assert _options_of(half, Options(precision="single")).precision == "single"
    assert _options_of(nn.Sequential(half, conv()), Options()).precision is None
    assert _options_of(optimize(nn.Sequential(single), precision="half"), Options()).precision == "single"


def test_a_bad_value_is_named(x, tmp_path):
    for call in (
        lambda: optimize(conv(), precision="fp16"),
        lambda: enable(precision="fp16"),
        lambda: precision("fp16").__enter__(),
        lambda: tvm_ops.torch.export(conv(), x, tmp_path / "libm.so", precision="fp16"),
    ):
        with pytest.raises(ValueError, match="precision must be one of 'single', 'half', not 'fp16'"):
            call()
