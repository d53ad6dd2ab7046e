"""What earlier releases stored. The samples are as those releases wrote them: never make one again.

Release 0.1 saved layers.json, tuned it on AVX2, and exported it for the generic target with every.h.
The samples of later formats are the first of theirs.
"""

import dataclasses
import json
import lzma
import warnings
from random import Random

import pytest

from support.any_size import CFunction
from support.paths import FROZEN
from tvm_ops.dispatch.choice import choose_for
from tvm_ops.export import bundles, reading
from tvm_ops.export.manifest import BundleManifest
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning import records
from tvm_ops.workloads.files import layers_of, to_text

EVERY = FROZEN / "every_algorithm"
PROBLEMS = [problem for layer in layers_of(EVERY / "layers.json") for problem in layer.problems.values()]
WITH_NO_COMPILER = """
    import itertools, sys
    from tvm_ops import reference
    from tvm_ops.dispatch.solver import run_problem
    from tvm_ops.workloads.files import layers_of

    tvm_ops.load_bundle("libfrozen.so", strict=True)
    for layer in layers_of("layers.json"):
        for problem, poisoned in itertools.product(layer.problems.values(), (None, 0, 1)):
            inputs = reference.make_inputs(problem)
            if poisoned is not None:  # which the bundle holds second kernels for
                if problem.op != "conv" or problem.sum_dtype == "int32":
                    continue
                inputs[poisoned].flat[0] = np.inf
            results = run_problem(problem, list(map(reference.to_memory, problem.inputs, inputs)))
            outputs = list(map(reference.from_memory, problem.outputs, results))
            reference.assert_matches(problem, inputs, outputs)
    assert "tvm" not in sys.modules
"""


def unpacked(sample, folder):
    (folder / "libfrozen.so").write_bytes(lzma.decompress(sample.read_bytes()))
    return folder / "libfrozen.so"


@pytest.mark.parametrize("sample", sorted(EVERY.glob("records_*")), ids=lambda path: path.stem)
def test_each_record_is_chosen_with_its_knobs(home, sample):
    home.mkdir()
    records.user_file().write_bytes(sample.read_bytes())
    lines = map(json.loads, sample.read_text().splitlines())
    for number, (problem, line) in enumerate(zip(PROBLEMS, lines, strict=True), 1):
        with warnings.catch_warnings(action="error"):
            choice = choose_for(problem, MACHINES["avx2"], 2, "auto")
        assert choice.source == f"user record, {records.user_file()} line {number}"
        renamed = {"stream": "streamed", "chunks": "filter_tasks"}
        knobs = {renamed.get(knob, knob): value for knob, value in line["knobs"].items()}
        assert choice.plan.algorithm == line["algorithm"] and knobs.items() <= choice.plan.knobs.items()


def test_a_bundle_of_format_1_runs_its_workload_file_with_no_compiler(python, home, tmp_path):
    unpacked(EVERY / "bundle_format_1.so.xz", tmp_path)
    (tmp_path / "layers.json").write_bytes((EVERY / "layers.json").read_bytes())
    python(WITH_NO_COMPILER, PATH="", CC="no-such-compiler")


def test_a_bundle_of_fixed_sizes_keeps_its_header():
    functions = bundles.functions_of("every", layers_of(EVERY / "layers.json"), any_size=False)
    assert bundles.header("every", functions) == (EVERY / "every.h").read_text()


@pytest.mark.parametrize("number", [2, 3])
def test_a_bundle_of_a_later_format_takes_any_size_with_no_compiler(python, home, tmp_path, number):
    path = unpacked(FROZEN / f"any_size_format_{number}.so.xz", tmp_path)
    functions = {each.name: layers_of(each.layer)[0] for each in reading.read(path, BundleManifest).functions}
    assert len(functions) == 3
    resized = [
        dataclasses.replace(layer, batch=batch, size=edge)
        for layer in functions.values()
        for batch, edge in ((1, 3), (3, 22))
    ]
    (tmp_path / "layers.json").write_text(to_text(resized))
    python(WITH_NO_COMPILER, PATH="", CC="no-such-compiler")
    for name, layer in functions.items():
        CFunction(path, name, layer).check(Random(1), 3)
