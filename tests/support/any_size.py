"""Random layers at random sizes, and a bundle's C functions under guard pages."""

import contextlib
import ctypes
import dataclasses

import numpy as np

from support.guarded import Guarded, in_child
from tvm_ops import reference
from tvm_ops.runtime import openmp
from tvm_ops.workloads.registry import layer_from_json

BAD_ARGUMENT = 1
_OPS = ["conv"] * 3 + ["deconv"] * 2 + ["max_pool", "avg_pool", "lp_pool", "adaptive_avg_pool"]
_OPS += ["adaptive_max_pool", "lrn", "reorder"]


def random_layer(random):
    """With one pass."""
    while True:
        op, rank = random.choice(_OPS), random.randint(1, 3)

        def each(*values, rank=rank):
            return [random.choice(values) for _ in range(rank)]

        layouts = [form.format("DHW"[-rank:]) for form in ("NC{}", "N{}C", "NC{}8c")]
        entry = {"op": op if op in ("lrn", "reorder") else f"{op}{rank}d", "layout": random.choice(layouts)}
        entry |= {"in_channels": random.choice([1, 3, 8, 16]), "size": each(9, 12, 16)}
        if op in ("lrn", "reorder"):
            entry |= {"window": 3} if op == "lrn" else {"out_layout": random.choice(layouts)}
        elif "adaptive" in op:
            entry["output_size"] = each(1, 1, 2, 3, 7)
        else:
            entry |= {"kernel": each(1, 2, 3, 3, 4), "stride": each(1, 1, 2, 2, 3)}
            entry["padding"] = random.choice([0, "same", each(0, 1), each(1, [0, 1], [2, 0])])
            if "conv" in op:
                entry |= {"out_channels": random.choice([2, 8, 16]), "dilation": each(1, 1, 1, 2)}
                entry["bias"] = random.random() < 0.5
            else:
                entry |= {"ceil_mode": random.random() < 0.5} | ({"p": 2} if op == "lp_pool" else {})
        with contextlib.suppress(ValueError):
            layer = layer_from_json(entry)
            return dataclasses.replace(layer, passes=random.choice(list(layer.problems)))


def random_size(random, layer, longest=40):
    edges = [random.randint(1, random.choice([3, 9, longest])) for _ in layer.size]
    return [random.choice([1, 1, 2, 3, 9]), *edges]


def problem_at(layer, size):
    """That of the layer's one pass, or None if it cannot take the size."""
    with contextlib.suppress(ValueError):
        return dataclasses.replace(layer, batch=size[0], size=size[1:]).problem(*layer.passes)


class CFunction:
    """One pass of a bundle for any size."""

    def __init__(self, path, name, layer):
        openmp.load()
        self.library, self.name, self.layer = ctypes.CDLL(path), name, layer
        self.roles = layer.operand_names(*layer.passes)

    def call(self, suffix, size, *arguments):
        function = self.library[self.name + suffix]
        function.restype = ctypes.c_size_t if suffix.endswith("bytes") else ctypes.c_int
        given = [ctypes.c_void_p(each.address) if isinstance(each, Guarded) else each for each in arguments]
        return function((ctypes.c_int64 * len(size))(*size), *given)

    def workspace(self, size, threads, at_end):
        nbytes = self.call("_scratch_bytes", size, threads)
        return Guarded(np.zeros(nbytes, np.uint8), at_end), ctypes.c_size_t(nbytes), threads

    def shape(self, size, role):
        shape = (ctypes.c_int64 * 6)()
        assert self.call("_shape", size, role and role.encode(), shape) == 0
        return tuple(filter(None, shape))

    def run(self, size, inputs, packed_for=None, at_end=True, threads=2):
        """The logical outputs. Every buffer has just the bytes that the bundle asks for."""
        problem, packed_for = problem_at(self.layer, size), packed_for or size
        shapes = [operand.memory_shape for operand in (*problem.inputs, *problem.outputs)]
        first_output = shapes[len(inputs)]
        assert self.shape(size, None) == first_output or problem.outputs[0].is_one_cell
        assert [np.prod(self.shape(size, role)) for role in self.roles] == list(map(np.prod, shapes))
        contents = [*map(reference.to_memory, problem.inputs, inputs), *map(reference.blank, problem.outputs)]
        buffers = {
            role: Guarded(content, at_end, writable=at >= len(inputs))
            for at, (role, content) in enumerate(zip(self.roles, contents, strict=True))
        }
        calls, weight = [], buffers.get("weight")
        if weight:
            buffers["weight"] = Guarded(np.zeros(self.call("_packed_bytes", packed_for), np.uint8), at_end)
            calls.append(
                ("_pack", packed_for, weight, buffers["weight"], *self.workspace(packed_for, threads, at_end))
            )
        ordered = [buffers[role] for role in sorted(buffers, key=lambda role: role != "grad_y")]
        calls.append(("", size, *ordered, *self.workspace(size, threads, at_end)))
        assert in_child(lambda: sum(self.call(*each) for each in calls)) == 0
        results = list(buffers.values())[len(inputs) :]
        return [reference.from_memory(a, b.array) for a, b in zip(problem.outputs, results, strict=True)]

    def assert_refuses(self, size):
        """Without touching any tensor: each lies in a page that faults."""
        trap = ctypes.c_void_p(4096)
        tensors, workspace = [trap] * len(self.roles), (None, ctypes.c_size_t(0), 1)
        assert self.call("_scratch_bytes", size, 1) == 0
        assert self.call("_shape", size, None, trap) == BAD_ARGUMENT
        assert self.call("", size, *tensors, *workspace) == BAD_ARGUMENT
        if "weight" in self.roles:
            assert self.call("_packed_bytes", size) == 0
            assert self.call("_pack", size, trap, trap, *workspace) == BAD_ARGUMENT

    def check(self, random, count):
        """Each random size is refused if Python refuses it, and else gives the reference's result."""
        for number in range(count):
            size, other = (random_size(random, self.layer) for _ in range(2))
            if not (problem := problem_at(self.layer, size)):
                self.assert_refuses(size)
                continue
            inputs, packed_for = reference.make_inputs(problem), problem_at(self.layer, other) and other
            try:
                reference.assert_matches(problem, inputs, self.run(size, inputs, packed_for, number % 2 == 0))
            except AssertionError as error:
                raise AssertionError(f"{self.layer.to_json()} at {size}: {error}") from error
