"""The format of tuning records, damaged files, and which record a call gets."""

import dataclasses
import json
import signal
import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_ops.cli import main
from tvm_ops.dispatch.choice import choose_for
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import cpu_name
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning import planner, records
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.records import Record, lookup
from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.problem.plan import Plan

# As release 0.1 wrote it. Every later release must read this line; never edit it.
VERSION_1 = (
    b'{"version": 1, "name": "unet.64 forward NDHWC", "algorithm": "winograd", "knobs": {"tile_d": 4, '
    b'"tile_h": 2}, "seconds": 0.0312, "pack_seconds": 0.0004, "backend": "dnnl", "dnnl_seconds": 0.03, '
    b'"among": "winograd", "cpu": "AMD EPYC", "machine": "avx2", "threads": 2, "problem": {"op": "conv", '
    b'"contraction": "forward", "batch": 2, "channels": 64, "filters": 32, "axes": {"size": [32, 32, 32], '
    b'"out": [32, 32, 32], "kernel": [3, 3, 3], "stride": [1, 1, 1], "dilation": [1, 1, 1], '
    b'"before": [1, 1, 1]}, "x_layout": "NDHWC", "y_layout": "NDHWC"}}'
)
PROBLEM = Conv("forward", 2, 64, 32, (Axis(32, 32, 3, 1, 1, 1),) * 3, x_layout="NDHWC", y_layout="NDHWC")
OTHER_SIZE = PROBLEM.with_extents([1, 41, 37, 50, 41, 37, 50, 64])
AVX2 = MACHINES["avx2"]
PLAN = planner.default_plan(PROBLEM, AVX2, 2, "direct")


def record(**changes):
    return dataclasses.replace(Record(PROBLEM, cpu_name(), "avx2", 2, PLAN, 0.5), **changes)


@pytest.fixture
def shipped(home, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "shipped_file", lambda isa: tmp_path / f"{isa}.jsonl")
    return tmp_path / "avx2.jsonl"


def test_version_1_is_read_whole():
    plan = Plan.of("winograd", {"tile_d": 4, "tile_h": 2})
    want = Record(
        PROBLEM, "AMD EPYC", "avx2", 2, plan, 0.0312, 4e-4, "dnnl", 0.03, "winograd", "unet.64 forward NDHWC"
    )
    assert Record.from_line(VERSION_1) == want == Record.from_line(want.to_line().encode())


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + VERSION_1 + b"\r\n" + VERSION_1)
    with warnings.catch_warnings(action="error"):
        assert records.read(path) == dict.fromkeys([1, 2], Record.from_line(VERSION_1))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"", "blank"),
        (VERSION_1[:90], "cut"),
        (b"{}", "lacks 'version'"),
        (b"[" * 100_000, "not JSON"),
        (b"\xff\xfe\x00", "not JSON"),
        (VERSION_1.replace(b'"version": 1', b'"version": 3'), "version is 3"),
        (VERSION_1.replace(b'"conv"', b'"later_op"'), "does not know its problem"),
        (VERSION_1.replace(b"0.0312", b"NaN"), "expected a time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_skipped_and_kept(tmp_path, line, cause):
    path = tmp_path / "records.jsonl"
    path.write_bytes(content := b"\n".join([VERSION_1, line, VERSION_1, b""]))
    records.append(path, [record()])
    with pytest.warns(UserWarning, match=f"records.jsonl, line 2: .*{cause}"):
        assert list(records.read(path)) == [1, 3, 4]
    assert path.read_bytes().startswith(content)


def test_a_record_appended_after_a_cut_line_is_whole(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_bytes(VERSION_1[:90])
    records.append(path, [record()])
    with pytest.warns(UserWarning, match="line 1"):
        assert records.read(path) == {2: record()}


def test_writers_that_are_killed_lose_no_stored_record(tmp_path):
    path = tmp_path / "records.jsonl"
    script = (
        "import dataclasses, itertools, os, pathlib, sys; from tvm_ops.planning import records\n"
        f"record = records.Record.from_line({VERSION_1!r})\n"
        "for count in itertools.count():\n"
        "    name = f'{os.getpid()}.{count}'\n"
        "    records.append(pathlib.Path(sys.argv[1]), [dataclasses.replace(record, name=name)])\n"
        "    print(name, flush=True)"
    )
    command = [sys.executable, "-c", script, path]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    stored = {writer.stdout.readline().strip() for writer in writers for _ in range(20)}
    for writer in writers:
        writer.send_signal(signal.SIGKILL)
        writer.communicate()
    with warnings.catch_warnings(action="ignore"):
        assert len(stored) == 40 and stored <= {each.name for each in records.read(path).values()}


def test_a_full_disk_is_an_error_and_costs_no_earlier_record(tmp_path, python):
    path = tmp_path / "records.jsonl"
    path.write_bytes(VERSION_1 + b"\n")
    python(f"""
        import pathlib, resource, pytest
        from tvm_ops.planning import records
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(VERSION_1) + 50},) * 2)
        with pytest.raises(OSError):
            records.append(pathlib.Path({str(path)!r}), [records.Record.from_line({VERSION_1!r})])
    """)
    records.append(path, [record()])
    with pytest.warns(UserWarning, match="line 2"):
        assert list(records.read(path)) == [1, 3]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged_lines(draw):
    line = record().to_line().encode()
    if draw(st.booleans()):
        start = draw(st.integers(0, len(line)))
        return line[:start] + draw(st.binary(max_size=4)) + line[start + draw(st.integers(0, 9)) :]
    part = fields = json.loads(line)
    while isinstance(part[key := draw(st.sampled_from(sorted(part)))], dict) and draw(st.integers(0, 4)):
        part = part[key]
    part[key] = draw(JSON)
    return json.dumps(fields).encode()


@settings(max_examples=300)
@given(line=damaged_lines())
def test_no_damage_hides_the_other_records_or_yields_an_unsound_plan(shipped, line):
    shipped.write_bytes(record().to_line().encode() + b"\n" + line)
    lookup._index.cache_clear()
    with warnings.catch_warnings(action="ignore"):
        assert planner.suits(PROBLEM, records.find(PROBLEM, AVX2, 2).plan, AVX2, 2)


def test_the_users_record_comes_before_a_shipped_one(shipped):
    assert records.find(PROBLEM, AVX2, 2) is None
    records.append(shipped, [record(cpu="Another CPU")])
    assert records.find(PROBLEM, AVX2, 2).source == f"shipped record, {shipped} line 1"
    records.append(records.user_file(), [record()] * 2)
    assert records.find(PROBLEM, AVX2, 2).source == f"user record, {records.user_file()} line 2"


def test_the_record_of_this_cpu_and_thread_count_is_closest(shipped):
    records.append(shipped, [record(), record(threads=8), record(cpu="Another CPU")])
    assert records.find(PROBLEM, AVX2, 2).source.endswith("line 1")


def test_a_record_of_the_same_maker_is_closer_than_one_of_the_same_instructions(shipped):
    records.append(shipped, [record(cpu="Intel(R) Core"), record(cpu="AMD Ryzen", machine="avx2_vnni")])
    assert records.find(PROBLEM, MACHINES["avx2_vnni"], 2, cpu="INTEL(R) XEON").source.endswith("line 1")
    assert records.find(PROBLEM, AVX2, 2, cpu="AMD EPYC").source.endswith("line 2")


def test_a_record_serves_other_endings_but_no_other_shape_or_isa(shipped):
    records.append(records.user_file(), [record()])
    ending = dataclasses.replace(
        PROBLEM, epilogue=Epilogue("float32", activation=Activation("gelu")), weight_layout="DHWIO"
    )
    assert records.find(ending, AVX2, 2).plan == PLAN
    assert records.find(PROBLEM, MACHINES["avx2_vnni"], 2)
    assert records.find(dataclasses.replace(PROBLEM, batch=3), AVX2, 2) is None
    assert records.find(PROBLEM, MACHINES["avx512"], 2) is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"plan": Plan("retired", PLAN.settings)}, "has no algorithm 'retired'"),
        ({"plan": Plan.of(PLAN.algorithm, PLAN.knobs | {"retired": 1})}, "has the unknown knob 'retired'"),
        ({"plan": Plan.of(PLAN.algorithm, PLAN.knobs | {"rows": 99})}, "does not take rows=99"),
        ({"plan": Plan.of(PLAN.algorithm, PLAN.knobs | {"rows": 12, "columns": 4})}, "too large"),
        ({"machine": "neon"}, "knows no machine 'neon'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_cannot_be_used_gets_one_warning_that_says_why(shipped, changes, reason):
    records.append(records.user_file(), [record(**changes)])
    with pytest.warns(UserWarning, match=f"records.jsonl line 1 cannot be used, since .*{reason}") as told:
        for problem in (PROBLEM, OTHER_SIZE, dataclasses.replace(PROBLEM, epilogue=Epilogue("float32"))):
            assert choose_for(problem, AVX2, 2, "auto").source == "the cost model"
    assert len(told) == 1


def test_a_record_guides_the_other_sizes_of_its_class(shipped):
    untuned = choose_for(OTHER_SIZE, AVX2, 2, "auto")
    tuned = Plan.of(PLAN.algorithm, PLAN.knobs | {"rows": 2, "columns": 3})
    records.append(records.user_file(), [record(plan=tuned)])
    fused = dataclasses.replace(OTHER_SIZE, epilogue=Epilogue(moment_groups=32))
    for problem in (OTHER_SIZE, fused):
        choice = choose_for(problem, AVX2, 2, "auto")
        assert choice.source.endswith("line 1, made at another size") and choice.compiled_for == class_of(
            problem
        )
        assert choice.plan.algorithm == "direct" != untuned.plan.algorithm
        assert (choice.plan.knobs["rows"], choice.plan.knobs["columns"]) == (2, 3)
    assert choose_for(PROBLEM, AVX2, 2, "auto").plan == tuned
    for stranger in (
        PROBLEM.with_extents([1, *[1, 40, 40] * 2, 64]),
        dataclasses.replace(OTHER_SIZE, channels=48),
    ):
        assert choose_for(stranger, AVX2, 2, "auto").source == "the cost model"


def test_the_best_of_one_family_does_not_serve_auto(shipped):
    records.append(shipped, [record(among="direct")])
    assert ALGORITHMS[records.find(PROBLEM, AVX2, 2, "direct").plan.algorithm].family == "direct"
    assert records.find(PROBLEM, AVX2, 2) is records.find(PROBLEM, AVX2, 2, "winograd") is None


def test_a_win_of_onednn_holds_only_on_its_cpu(shipped):
    records.append(shipped, [record(backend="dnnl", dnnl_seconds=0.1)])
    assert records.find(PROBLEM, AVX2, 2).prefers_dnnl
    elsewhere = records.find(PROBLEM, AVX2, 2, cpu="Another CPU")
    assert not elsewhere.prefers_dnnl and elsewhere.plan == PLAN


def test_merge_keeps_every_machine_and_the_faster_of_two_alike(tmp_path, capsys):
    first, second, joined = (tmp_path / name for name in ("first", "second", "joined"))
    records.append(joined, [record(threads=4)])
    records.append(first, [record(seconds=0.2), record(cpu="Another CPU")])
    records.append(second, [record(seconds=0.3), record(threads=4, seconds=0.9)])
    for added in (2, 0):
        assert main(["records", "merge", str(first), str(second), "-o", str(joined)]) == 0
        assert f"Added {added} records" in capsys.readouterr().out
    assert [*records.read(joined).values()] == [
        record(threads=4),
        record(seconds=0.2),
        record(cpu="Another CPU"),
    ]
    assert main(["records", "merge", str(tmp_path / "missing"), "-o", str(joined)]) == 1
    assert "missing" in capsys.readouterr().err


def test_a_knob_that_a_record_lacks_takes_its_first_value(shipped):
    records.append(shipped, [record(plan=Plan(PLAN.algorithm, PLAN.settings[1:]))])
    knob, choices = PLAN.settings[0][0], ALGORITHMS[PLAN.algorithm].choices(PROBLEM, AVX2, 2)
    assert records.find(PROBLEM, AVX2, 2).plan.knobs == PLAN.knobs | {knob: choices[knob][0]}


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_every_shipped_record_is_chosen_for_its_problem(home, isa):
    with warnings.catch_warnings(action="error"):
        shipped = records.latest(records.shipped_file(isa)).values()
        matches = [records.find(each.problem, MACHINES[each.machine], each.threads) for each in shipped]
    assert len(shipped) > 50 and all(matches)
