"""From the arguments of a convolution, a deconvolution or their gradients to requests for kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.machine.system import plain_arithmetic
from tvm_ops.ops.call import Arrays, Request
from tvm_ops.ops.volume import Volume
from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.runtime.arrays import Form, is_dense
from tvm_ops.workloads.conv import QUANTISED_INPUTS, ConvLayer


def forward_arrays(x: Any, weight: Any, bias: Any, scale: Any, out: Any) -> dict[str, Any]:
    if scale is not None and isinstance(scale, int | float | list | tuple):
        numbers = scale if isinstance(scale, list | tuple) else [scale]
        with plain_arithmetic():
            scale = np.array([arguments.real("scale", number) for number in numbers], np.float32)
    return {"x": x, "weight": weight, "bias": bias, "scale": scale, "out": out}


def resolve(
    arrays: Arrays, op: str, passes: tuple[str, ...], shape: Any, stride: Any, padding: Any,
    output_padding: Any, groups: Any, dilation: Any, layout: Any, weight_layout: Any, algorithm: Any,
    precision: Any, out_dtype: Any = None, activation: Any = None,
) -> list[Request]:  # fmt: skip
    """`shape` stands for whichever of x and the weight is not among the arrays."""
    rank, transposed = int(op[-2]), op.startswith("deconv")
    dtypes = _dtypes(arrays, passes[0], out_dtype)
    letters = ("IO" if transposed else "OI") + arguments.axis_letters(rank)
    letters = letters if weight_layout is None else arguments.weight_layout_of(weight_layout, rank)
    weight_name, weight = _weight_form(arrays, shape, letters, dtypes["weight"])
    extents = dict(zip(letters, weight.shape, strict=True))

    if "grad_output" in arrays:
        y = Volume.of("grad_output", arrays["grad_output"], rank, layout)
    if "x" in arrays:
        x_name, x = "x", Volume.of("x", arrays["x"], rank, layout)
    else:
        x_name, shape = "input_shape", arguments.whole_shape("input_shape", shape, len(y.form.shape), least=0)
        x = replace(Volume.of_shape(x_name, shape, "", rank, layout), order=y.order)
        x = x.ordered_like(arrays.get("out"))

    groups = arguments.integer("groups", groups)
    in_channels = extents["I"] * (1 if transposed else groups)
    out_channels = extents["O"] * (groups if transposed else 1)
    if not 0 <= x.channels - in_channels < CHANNEL_BLOCKS.get(x.layout, 1):
        raise ValueError(
            f"{x_name} has {x.channels} channels (shape {x.form.shape}); expected {in_channels}, from "
            f"{weight_name} {weight.shape} as {letters} with groups={groups}"
        )
    x = replace(x, channels=in_channels, dtype=dtypes["x"])
    layer = ConvLayer(
        op=op, **x.fields, out_channels=out_channels, groups=groups, algorithm=algorithm, precision=precision,
        kernel=tuple(extents[letter] for letter in arguments.axis_letters(rank)),
        stride=stride, padding=padding, output_padding=output_padding, dilation=dilation,
        weight_dtype=weight.dtype, out_dtype=dtypes.get("grad_output", out_dtype),
        weight_layout="".join(letters[axis] for axis in weight.order or range(len(letters))),
        bias="bias" in arrays, scale="scale" in arrays, activation=activation,
    )  # fmt: skip

    y = replace(x, channels=out_channels, size=layer.out_size, dtype=layer.result_dtype)
    if "grad_output" in arrays:
        y.check_shape("grad_output", arrays["grad_output"].shape)
    y = y.ordered_like(arrays.get("grad_output", arrays.get("out")))
    if y.order != layer.layout:
        layer = replace(layer, out_layout=y.order)

    forms = {"x": x.form, "y": y.form, "weight": weight, "bias": Form((out_channels,), weight.dtype)}
    forms |= _per_channel_forms(arrays, layer)
    return [Request.of(layer, which, forms) for which in passes]


def _dtypes(arrays: Arrays, which: str, out_dtype: Any) -> dict[str, str]:
    """The types that x, the weight and any grad_output are computed in."""
    given = {name: arrays[name].dtype for name in ("weight", "grad_output", "x") if name in arrays}
    names: dict[str, str] = {name: dtype.name for name, dtype in given.items()}
    if which == "forward" and names["weight"] == "int8":
        if names["x"] not in QUANTISED_INPUTS:
            raise TypeError(f"x has type {names['x']}; expected uint8 or int8, since weight is int8")
        return names
    leader = next(iter(names))
    for name, dtype in given.items():
        if name != leader and dtype.kind in "iub":
            names[name] = names[leader]
        elif dtype.name not in FLOATS:
            expected = ", ".join(FLOATS + (("int8",) if which == "forward" else ()))
            raise TypeError(f"{name} has type {dtype}; expected one of {expected}")
    if out_dtype is None:
        arguments.check_mixable(**names)
        result = names[leader] if len(set(names.values())) == 1 else "float32"
    else:
        result = arguments.dtype_of("out_dtype", out_dtype, FLOATS)
        arguments.check_mixable(**names, out_dtype=result)
    return {"x": result, "weight": result} | names


def _weight_form(arrays: Arrays, shape: Any, letters: str, dtype: str) -> tuple[str, Form]:
    """A weight, or the `out` of its gradient, is used in place if it is dense in any order."""
    if "weight" in arrays:
        name, array = "weight", arrays["weight"]
        shape = array.shape
        if len(shape) != len(letters) or 0 in shape:
            raise ValueError(f"weight has shape {shape}; expected {len(letters)} axes, {letters}, none empty")
    else:
        name, shape = "weight_shape", arguments.whole_shape("weight_shape", shape, len(letters))
        if "out" not in arrays or arrays["out"].shape != shape:
            return name, Form(shape, dtype)
        array = arrays["out"]
    order = tuple(np.argsort([-stride for stride in array.strides], kind="stable").tolist())
    return name, Form(
        shape, dtype, order if is_dense(array, order) and not array.flags.c_contiguous else None
    )


def _per_channel_forms(arrays: Arrays, layer: ConvLayer) -> dict[str, Form]:
    forms, shape = {}, (layer.out_channels,)
    for name, dtype, shapes in (("bias", layer.bias_dtype, [shape]), ("scale", "float32", [shape, (1,), ()])):
        if name in arrays:
            array = arrays[name]
            if array.shape not in shapes:
                raise ValueError(
                    f"{name} has shape {array.shape}; expected {shape}, one for each output channel"
                )
            if array.dtype.kind not in "iub" and (dtype == "int32" or array.dtype.name not in FLOATS):
                expected = "integers, unless there is a scale" if dtype == "int32" else "real numbers"
                raise TypeError(f"{name} has type {array.dtype}; expected {expected}")
            forms[name] = Form(shape, dtype)
    return forms
