"""Einsum, against NumPy's."""

import numpy as np
import pytest

from support.onnx_models import Sketch, assert_close, interpret, plans, volume
from tvm_ops.onnx.reading import read_model

SIZES = {"b": 2, "c": 8, "d": 3, "h": 4, "w": 5, "k": 6, "r": 7}
OPEN_LETTERS = "bdhw"


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    "equation",
    [
        "bcdhw->bdc",
        "bcdhw->",
        "wc",
        "bdcd->cbd",
        "bcc,bdd->b",
        "bcdhw,kc->bk",
        "bcdhw,krc->bkw",
        "bcdhw,cr,rk->bkdhw",
        "kr,cr,bcdhw->bkdhw",
        "bcdh,bcw,bhw,ck->bkd",
        "bd,bh,bw->bdhw",
        "b...c,ck,kk",
    ],
)
def test_any_number_of_factors(equation, opened, tmp_path):
    """A factor with no open letter is a constant."""
    s, terms = Sketch(), equation.partition("->")[0].replace("...", "dh").split(",")
    arrays = [volume(*map(SIZES.get, term), seed=seed) for seed, term in enumerate(terms)]
    factors, inputs = [], []
    for term, x in zip(terms, arrays, strict=True):
        if {*term} & {*OPEN_LETTERS}:
            inputs.append(x)
            x = s.input(f"x{len(inputs)}", [n if opened and n in OPEN_LETTERS else SIZES[n] for n in term])
        factors.append(x)
    source = read_model(s.save(tmp_path / "m.onnx", s.Einsum(*factors, equation=equation)))
    assert plans(source, [x.shape for x in inputs])
    assert_close(interpret(source, *inputs)[0], np.einsum(equation, *arrays, dtype=np.float64))


@pytest.mark.parametrize("equation", ["ab,bc", "abc", "ab->aa", "ab->c", "a.b", "ab->a->a", "a,b"])
def test_an_equation_must_fit(equation, tmp_path):
    s = Sketch()
    with pytest.raises(ValueError, match="does not fit its inputs"):
        read_model(s.save(tmp_path / "m.onnx", s.Einsum(s.input("x", (2, 2)), equation=equation)))
