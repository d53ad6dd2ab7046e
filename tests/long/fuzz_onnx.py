"""Loads mutated models under caps on memory and time: python -m long.fuzz_onnx [COUNT [FIRST_SEED]]

Each must be refused with a ValueError, or else give a program that is consistent at some size, and
has a kernel for each step.
"""

import math
import resource
import signal
import sys
import tempfile
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support.onnx_models import NETWORKS, Sketch, attention, labelled
from tvm_ops.kernels.registry import algorithms_for
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model
from tvm_ops.onnx.registry import ON_KNOWN, ON_TENSORS
from tvm_ops.problem.sizes import evaluator

MOST_BYTES, MOST_SECONDS = 3 << 30, 5
INTEGERS = (
    0,
    1,
    -1,
    2,
    -2,
    3,
    4,
    5,
    -5,
    7,
    255,
    2**16,
    2**24,
    2**31 - 1,
    2**31,
    -(2**31),
    2**63 - 1,
    -(2**63),
)
FLOATS = (0.0, -1.0, 0.5, 2.0, 1e-30, 1e30, math.inf, math.nan)
OPERATORS = sorted({*ON_KNOWN, *ON_TENSORS})


def some_list(random):
    return [
        random.choice(INTEGERS[: random.choice((6, 99))])
        for _ in range(random.choice((0, 1, 1, 2, 3, 5, 6, 10)))
    ]


def mutate(random, model):
    graph = model.graph
    inner = [node for outer in graph.node for each in outer.attribute for node in each.g.node]
    node, tensor = random.choice([*graph.node, *inner]), random.choice(graph.initializer)
    names = ["", *(name for each in graph.node for name in (*each.input, *each.output))]
    attributes = [attribute for each in graph.node for attribute in each.attribute]
    match random.randrange(11):
        case 0:
            node.op_type = random.choice(OPERATORS)
            if random.random() < 0.8:
                del node.attribute[:]
        case 1 if node.input:
            node.input[random.randrange(len(node.input))] = random.choice(names)
        case 2:
            node.input.pop() if node.input and random.random() < 0.5 else node.input.append(
                random.choice(names)
            )
        case 3:
            node.output.append("extra") if random.random() < 0.5 else node.attribute.append(
                random.choice(attributes)
            )
        case 4:
            attribute = random.choice(attributes)
            value = random.choice(
                [random.choice(INTEGERS), random.choice(FLOATS), some_list(random) or "\"'"]
            )
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))
        case 5:
            if ints := random.choice(attributes).ints:
                ints[random.randrange(len(ints))] = random.choice(INTEGERS)
        case 6:
            array = np.array(some_list(random), np.int64).astype(random.choice("qqqfe?"))
            tensor.CopyFrom(numpy_helper.from_array(array[0] if array.size == 1 else array, tensor.name))
        case 7:
            size = {onnx.TensorProto.INT64: 8, onnx.TensorProto.FLOAT: 4}.get(tensor.data_type)
            if size and len(tensor.raw_data) >= size:
                array = np.frombuffer(tensor.raw_data, "q" if size == 8 else "f").copy()
                array[random.randrange(array.size)] = random.choice(INTEGERS if size == 8 else FLOATS)
                tensor.raw_data = array.tobytes()
        case 8:
            dims = list(tensor.dims)
            tensor.dims[:] = random.choice(
                [dims[::-1], [1, *dims], [math.prod(dims) % 2**63], some_list(random)]
            )
            tensor.data_type = random.choice([tensor.data_type] * 3 + [random.randrange(30)])
        case 9:
            if dims := random.choice(graph.input).type.tensor_type.shape.dim:
                random.choice(dims).dim_value = random.choice(INTEGERS)
                del dims[len(dims) - (random.random() < 0.2) :]
        case 10:
            graph.output[0].name = random.choice(names)
            model.opset_import[0].version = random.choice((11, 13, 18, 21, 99))


def mutant(seed, models):
    random, model = Random(seed), onnx.ModelProto()
    model.CopyFrom(random.choice(models))
    if random.random() < 0.85:
        for _ in range(random.choice((1, 1, 2, 3))):
            mutate(random, model)
        return model.SerializeToString()
    content = bytearray(model.SerializeToString())
    for _ in range(random.randrange(1, 4)):
        content[random.randrange(len(content))] = random.randrange(256)
    return content[: random.randrange(len(content))] if random.random() < 0.2 else content


def examine(path):
    """Returns whether it loaded. A kernel would overrun a buffer that is smaller than its operand."""
    try:
        source = read_model(path)
        shapes = [[size if isinstance(size, int) else 8 for size in port.shape] for port in source.inputs]
        program, output_shapes = source.at(shapes)
    except ValueError as error:
        assert 0 < len(str(error)) < 5000
        return False
    source.tables()
    sized = evaluator([size for shape in shapes for size in shape])
    for value, buffer in program.inputs.items():
        assert sized(buffer.operand.elements) == (
            source.constants[value].size if value >= len(shapes) else math.prod(shapes[value])
        )
    assert [sized(each.operand.elements) for each in program.outputs] == list(map(math.prod, output_shapes))
    for step in program.steps:
        operands = (*step.problem.inputs, *step.problem.outputs)
        for operand, buffer in zip(operands, (*step.reads, *step.writes), strict=True):
            spare = sized(buffer.operand.nbytes) - operand.nbytes
            # A product's input ends with the last element that it reads.
            assert spare == 0 or (spare > 0 and buffer in step.reads and hasattr(step.problem, "placements"))
        assert min(step.problem.outputs[0].shape, default=1) > 0
        assert not all(each.declines(step.problem, host_machine()) for each in algorithms_for(step.problem))
    return True


def main(count=10_000, first=0):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    models, loaded = (
        [(sketch := Sketch()).model(*build(sketch)) for build in (*NETWORKS.values(), attention, labelled)],
        0,
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.onnx")
        for seed in range(first, first + count):
            path.write_bytes(mutant(seed, models))
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                loaded += examine(path)
            except BaseException as error:
                raise SystemError(f"seed {seed}") from error
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{loaded} of {count} loaded")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
