"""Runs one plan of one problem with every buffer against a page that faults."""

import ctypes
import json
import mmap
import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from support import uneven
from tvm_ops import reference
from tvm_ops.compiler.build import launch_object, outline_of_launches
from tvm_ops.compiler.linking import link
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime.kernel import code_at

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_GUARD_BYTES = 1 << 20  # wide, so that a stray row or plane lands in it too
_FILL = 0xFF  # NaN in every floating-point type


def runnable_machines():
    """Those that this CPU can run. Without AVX-512, its schedules are compiled to narrower instructions."""
    host = host_machine()
    found = {name: each for name, each in MACHINES.items() if each.cpu_flags <= host.cpu_flags}
    found.setdefault("avx512", replace(MACHINES["avx512"], llvm_cpu=host.llvm_cpu))
    return found


class Guarded:
    """Bytes that start right after a guard, or end right before one. A forked child shares them."""

    def __init__(self, content, at_end, writable=True):
        pages = round_up(content.nbytes, mmap.PAGESIZE)
        whole = np.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD_BYTES), np.uint8)
        inner = whole[_GUARD_BYTES : _GUARD_BYTES + pages]
        inner[:] = _FILL
        start = pages - content.nbytes if at_end else 0
        self.slack = inner[:start] if at_end else inner[content.nbytes :]
        self.array = inner[start : start + content.nbytes].view(content.dtype).reshape(content.shape)
        self.array[...] = content
        self.address = whole.ctypes.data + _GUARD_BYTES + start
        assert _mprotect(whole.ctypes.data, whole.nbytes, 0) == 0
        allowed = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        assert _mprotect(whole.ctypes.data + _GUARD_BYTES, pages, allowed) == 0

    @staticmethod
    def aligned(nbytes, at_end):
        return Guarded(np.full(round_up(nbytes, 64), _FILL, np.uint8), at_end)


def in_child(function):
    """Its small integer result. A fault there fails this check and leaves the others to run."""
    if not (child := os.fork()):
        status = 255
        try:
            for fatal in (signal.SIGALRM, signal.SIGSEGV):
                signal.signal(fatal, signal.SIG_DFL)
            signal.alarm(60)
            status = function()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status >= 0, f"the kernel died of {signal.Signals(-status).name}"
    return status


def build_launches(problem, launches, machine, path):
    """All in this process, and past the cache."""
    kernel, texts = outline_of_launches(problem, launches, machine)
    link(kernel.with_objects({name: launch_object(text, machine) for name, text in texts.items()}), path)


def compiled(problem, plan, machine):
    launches = ALGORITHMS[plan.algorithm].build(problem, machine, plan.knobs)
    with tempfile.TemporaryDirectory() as folder:
        build_launches(problem, launches, machine, path := Path(folder, "kernel.so"))
        return code_at(path)


def run_guarded(code, problem, inputs, at_end, threads):
    """The kernel's status and its logical outputs."""
    kernel = code.at(problem.extents)
    packed_bytes, shared_bytes, thread_bytes = kernel.sizes
    scratch = Guarded.aligned(shared_bytes + threads * thread_bytes, at_end)
    packed = Guarded.aligned(packed_bytes, at_end)
    given = {
        operand.name: Guarded(reference.to_memory(operand, array), at_end, writable=False)
        for operand, array in zip(problem.inputs, inputs, strict=True)
    }
    results = [Guarded(reference.blank(operand), at_end) for operand in problem.outputs]

    def run():
        addresses = [each.address for each in (*given.values(), *results)]
        if "weight" not in given:
            return kernel.run(scratch.address, threads, *addresses)
        status = kernel.pack(scratch.address, threads, given["weight"].address, packed.address)
        return status | kernel.run(scratch.address, threads, *addresses, packed.address)

    status = in_child(run)
    assert all((each.slack == _FILL).all() for each in (scratch, packed, *results)), "it wrote past a buffer"
    outputs = []
    for operand, result in zip(problem.outputs, results, strict=True):
        outputs.append(reference.from_memory(operand, result.array))
        untouched = reference.to_memory(operand, outputs[-1])
        assert untouched.tobytes() == result.array.tobytes(), f"it wrote the fill lanes of {operand.name}"
    return status, outputs


def check_uneven(code, problem, edit, seed=0):
    inputs = uneven.edited(problem, edit, seed)
    status, outputs = run_guarded(code, problem, inputs, seed % 2, 2)
    assert status == 0
    try:
        uneven.assert_right(problem, edit, inputs, outputs)
    except AssertionError as error:
        raise AssertionError(f"with {edit.__name__}: {error}") from None


def check(problem, plan, machine, inputs=None, sizes=None, is_uneven=False):
    """Raises AssertionError, with what reproduces it, unless the plan is right and stays in its buffers.

    An open problem is compiled once, and checked on each of its `sizes`. With `is_uneven`, a convolution is
    also checked on inputs that it must sum term by term.
    """
    sized = problem
    try:
        code = compiled(problem, plan, machine)
        for sized in sizes or [problem]:
            given = reference.make_inputs(sized) if inputs is None else inputs
            # One thread has the end of the scratch to itself, so that it cannot stray into another's part.
            for at_end, threads in ((True, 1), (False, 3)):
                status, outputs = run_guarded(code, sized, given, at_end, threads)
                assert status == 0, f"it returned status {status} for sound inputs"
                reference.assert_matches(sized, given, outputs)
            for seed, edit in enumerate(
                uneven.edits_for(sized) if is_uneven and isinstance(sized, Conv) else ()
            ):
                check_uneven(code, sized, edit, seed + sum(sized.extents))
    except Exception as error:
        cause = str(error).split(f", in {type(problem).__name__}(")[0].strip().splitlines()[-1:]
        sized = sizes[0] if sizes and sized is problem else sized
        case = f"{json.dumps(sized.to_json())} {plan.algorithm} {json.dumps(plan.knobs)} {machine.name}"
        of_class = f" in the class of {sizes[0].extents}" if sizes else ""
        raise AssertionError(f"{type(error).__name__}: {''.join(cause)}\n    {case}{of_class}") from error
