"""A model's local functions."""

import numpy as np
import onnx
import pytest
from onnx import helper

from support.onnx_models import Sketch, assert_close, branch, interpreted, volume
from tvm_ops.onnx.reading import read_model


def function(name, inputs, outputs, *nodes, **options):
    return helper.make_function(
        "local", name, inputs, outputs, nodes, [helper.make_opsetid("", 20)], **options
    )


def call(name, inputs, outputs):
    return helper.make_node(name, inputs, outputs, domain="local")


def referring(node, name, to):
    node.attribute.add(name=name, ref_attr_name=to, type=onnx.AttributeProto.FLOAT)
    return node


def saved(folder, build, functions):
    s = Sketch()
    model = s.model(build(s, s.input("x", ("n", 2, "w"))))
    model.functions.extend(functions)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def test_calls_have_their_own_names_attributes_and_branches(tmp_path):
    leaky = function(
        "Leaky", ["x", "most"], ["y", "unread"],
        referring(helper.make_node("LeakyRelu", ["x"], ["t"]), "alpha", "slope"),
        helper.make_node("Clip", ["t", "", "most"], ["y"]),
        helper.make_node("Det", ["x"], ["unread"]),
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )  # fmt: skip
    branches = {"then_branch": branch("Neg", "t"), "else_branch": branch("Abs", "y")}
    outer = function(
        "Outer", ["y", "holds"], ["x"],
        referring(call("Leaky", ["y"], ["t"]), "slope", "gain"),
        helper.make_node("If", ["holds"], ["x"], **branches),
        attributes=["gain"],
    )  # fmt: skip

    def build(s, x):
        outers = s.Outer(x, True, gain=0.25, domain="local"), s.Outer(x, False, domain="local")
        return s.Sum(s.Leaky(x, 1.0, domain="local"), *outers)

    x = volume(3, 2, 5)
    want = np.maximum(x, x / 2).clip(max=1) - np.maximum(x, x / 4) + abs(x)
    assert_close(interpreted(saved(tmp_path, build, [leaky, outer]), x)[0], want)


def twice(name, inner):
    return function(name, ["x"], ["y"], call(inner, ["x"], ["t"]), call(inner, ["t"], ["y"]))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([twice("F0", "F1"), twice("F1", "F0")], "calls itself"),
        ([twice(f"F{level}", f"F{level + 1}") for level in range(30)], "would make a graph of over"),
        ([function("F0", [], [])], "more inputs or outputs than its function"),
        ([function("F0", ["a"], ["y"], helper.make_node("Neg", ["x"], ["y"]))], "tensor 'x' is missing"),
    ],
)
def test_bad_functions_are_refused(functions, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_model(saved(tmp_path, lambda s, x: s.F0(x, domain="local"), functions))
