"""Relax modules partitioned for oneDNN, against the same modules compiled by TVM alone."""

import platform
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.op import nn

from support.paths import ROOT
from tvm_ops import dnnl, reference
from tvm_ops.dnnl import library

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the oneDNN wheel is for x86-64")

SHAPE = (2, 4, 6, 7, 8)


def weight(*shape, dtype="float32"):
    return relax.const(np.random.default_rng(shape).standard_normal(shape).astype(dtype))


def module(body, shape=SHAPE, dtype="float32"):
    """With no dataflow block, as a module written by hand may be."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, dtype))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(body(x)))
    return builder.get()


def left_to_tvm(mod):
    """The operators that remain in the main function."""
    calls = [binding.value for block in mod["main"].body.blocks for binding in block.bindings]
    ops = [call.op for call in calls if isinstance(getattr(call, "op", None), tvm.ir.Op)]
    return sorted(op.name.split(".")[-1] for op in ops)


def evaluate(mod, x):
    machine = relax.VirtualMachine(tvm.compile(mod, target="llvm"), tvm.cpu())
    return [result.numpy() for result in machine["main"](tvm.runtime.tensor(x))]


def many_operators(x):
    uneven = {"strides": (1, 2, 1), "padding": (1, 0, 2, 0, 1, 1)}
    last = relax.op.permute_dims(x, (0, 2, 3, 4, 1))
    bias = relax.op.reshape(weight(6), (1, 6, 1, 1, 1))  # as the PyTorch importer writes it
    deconv = nn.conv3d_transpose(x, weight(4, 3, 3, 2, 3), output_padding=(0, 1, 0), groups=2, **uneven)
    return relax.Tuple(
        [
            nn.relu(nn.conv3d(x, weight(6, 2, 3, 2, 3), dilation=(2, 1, 1), groups=2, **uneven) + bias),
            nn.leakyrelu(weight(6, 1, 1, 1) + deconv, 0.1),
            nn.relu(nn.conv3d_transpose(x, weight(4, 5, 2, 2, 2), strides=2)),
            nn.conv3d(last, weight(2, 3, 1, 4, 5), data_layout="NDHWC", kernel_layout="DHWIO") + weight(5),
            nn.conv3d(x, x),
            nn.max_pool3d(x, 3, ceil_mode=True, **uneven),
            nn.max_pool3d(last, 2, dilation=2, layout="NDHWC"),
            nn.avg_pool3d(x, 3, count_include_pad=True, **uneven),
            nn.avg_pool3d(x, 3, count_include_pad=False, **uneven),
        ]
    )


def test_offloaded_operators_give_tvms_results():
    mod = module(many_operators)
    partitioned = dnnl.partition(mod)
    assert left_to_tvm(partitioned) == ["permute_dims", "reshape"]
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    for got, want in zip(
        evaluate(relax.transform.RunCodegen()(partitioned), x), evaluate(mod, x), strict=True
    ):
        assert reference.mismatch(got, want, 2e-5) is None


def used_twice(x):
    y = relax.BlockBuilder.current().emit(nn.conv3d(x, weight(4, 4, 1, 1, 1)))
    return relax.Tuple([nn.relu(y), y])


@pytest.mark.parametrize(
    ("body", "shape", "dtype", "left"),
    [
        (lambda x: nn.relu(nn.conv3d(x, weight(4, 4, 1, 1, 1)) + x), SHAPE, "float32", ["add", "relu"]),
        (lambda x: nn.conv3d(x, weight(8, 4, 1, 1, 1)) + weight(8), SHAPE, "float32", ["add"]),  # along W
        (used_twice, SHAPE, "float32", ["relu"]),
        (lambda x: nn.avg_pool3d(x, 3, 2, ceil_mode=True), SHAPE, "float32", ["avg_pool3d"]),
        (lambda x: nn.max_pool3d(x, 2), SHAPE, "float64", ["max_pool3d"]),
        (lambda x: nn.conv3d(x, weight(4, 4, 1, 1, 1, dtype="int8")), SHAPE, "int8", ["conv3d"]),
        (lambda x: nn.max_pool3d(x, 2), (tvm.tirx.Var("n", "int64"), *SHAPE[1:]), "float32", ["max_pool3d"]),
        (lambda x: nn.max_pool3d(x, 2, layout="NCDHW4c"), (*SHAPE, 4), "float32", ["max_pool3d"]),
    ],
)
def test_the_rest_stays_with_tvm(body, shape, dtype, left):
    assert left_to_tvm(dnnl.partition(module(body, shape, dtype))) == left


def test_an_export_finds_onednn_or_says_that_it_cannot(tmp_path, monkeypatch, python):
    """The path that it remembers has characters that would end a C string."""
    awkward = tmp_path / 'lib"dnnl\\ é.so'
    awkward.symlink_to(library.path())
    library.load()
    monkeypatch.setattr(library, "path", lambda: str(awkward))
    mod = relax.transform.RunCodegen()(dnnl.partition(module(lambda x: nn.avg_pool3d(x, 2))))
    tvm.compile(mod, target="llvm").export_library(str(tmp_path / "pool.so"))
    python(
        f"""
        import os, pytest, tvm
        from tvm import relax
        main = relax.VirtualMachine(tvm.runtime.load_module("pool.so"), tvm.cpu())["main"]
        x = tvm.runtime.tensor(np.ones({SHAPE}, np.float32))
        for wrong, cause in (("absent.so", "absent.so.*TVM_OPS_DNNL_LIBRARY"), ("libm.so.6", "lacks dnnl_")):
            os.environ["TVM_OPS_DNNL_LIBRARY"] = wrong
            with pytest.raises(RuntimeError, match=cause):
                main(x)
        del os.environ["TVM_OPS_DNNL_LIBRARY"]
        assert (main(x).numpy() == 1).all()
        """
    )


def test_the_example_runs_its_export_in_a_new_process():
    example = ROOT / "examples" / "onednn_byoc.py"
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert printed.count("call_dps_packed") == 3 and "R.sigmoid" in printed and "agrees" in printed
