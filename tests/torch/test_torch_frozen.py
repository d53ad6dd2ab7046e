"""Models and a bundle that release 0.1.0 saved. The bundle is for one input of shape (1, 4, 4, 6, 6)."""

import lzma

import pytest
import torch
from torch import nn

import tvm_ops
from support.paths import FROZEN
from support.torch_models import agrees, kernels
from tvm_ops.runtime.kernel import SizedCode

FROM_THE_BUNDLE = f"""
import sys, warnings, pytest, torch
from tvm_ops.torch import report
fast = torch.load({str(FROZEN / "optimized_module.pt")!r}, weights_only=False)
plain, x = torch.nn.Sequential(*fast), torch.randn(2, 4, 4, 6, 6)
close = lambda x: torch.testing.assert_close(fast(x), plain(x), rtol=1e-4, atol=1e-4)
ours = lambda: [row.operation for row in report(fast) if row.kernel]

for strict in (True, False):
    with tvm_ops.load_bundle("libmodel.so", strict=strict), warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with torch.no_grad():
            close(x[:1])
        assert ours() == ["conv3d", "instance_norm + leaky_relu", "conv3d + batch_norm + relu"], report(fast)
        if strict:
            with torch.no_grad(), pytest.raises(RuntimeError, match="strict=True forbids"):
                fast(x)
            continue
        with torch.no_grad():
            close(x)
        assert not ours()
        close(x[:1])
        assert len(told) == 1 and "compiler" in str(told[0].message), [each.message for each in told]
"""


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize("name", ["optimized_module.pt", "optimized_script.pt"])
def test_a_pickled_model_opens_and_runs(name):
    fast = torch.load(FROZEN / name, weights_only=False)
    plain = nn.Sequential(*torch.load(FROZEN / "optimized_module.pt", weights_only=False))
    agrees(fast, plain, torch.randn(2, 4, 4, 6, 6))
    assert " + ".join(kernels(fast)).count("conv") == 2


@pytest.fixture
def bundle(tmp_path):
    path = tmp_path / "libmodel.so"
    path.write_bytes(lzma.decompress((FROZEN / "optimized_model_bundle.so.xz").read_bytes()))
    return path


def test_a_bundle_runs_its_model_with_no_compiler_and_pytorch_does_the_rest(python, home, bundle):
    python(FROM_THE_BUNDLE, CC="no-such-compiler")


@pytest.mark.filterwarnings("ignore:PyTorch runs the layers")
def test_a_bundles_packed_weights_are_reused_and_never_stale(bundle, monkeypatch):
    fast = torch.load(FROZEN / "optimized_module.pt", weights_only=False)
    plain, x = nn.Sequential(*fast), torch.randn(1, 4, 4, 6, 6)
    packings, pack = [], SizedCode.pack
    monkeypatch.setattr(SizedCode, "pack", lambda *arguments: packings.append(1) or pack(*arguments))
    with tvm_ops.load_bundle(bundle, strict=True):
        for _ in range(2):
            agrees(fast, plain, x)
        packings.clear()
        agrees(fast, plain, x)
        assert not packings
        fast[0].weight.data[-1, -1].add_(1)
        for _ in range(2):
            agrees(fast, plain, x)
        assert len(packings) == 1
