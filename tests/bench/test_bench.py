"""`tvm-ops bench`, on tiny inputs. No test depends on a time."""

import json
import sys

import nibabel
import numpy as np
import pytest

from tvm_ops import dnnl
from tvm_ops.bench import SUITE, engines, onednn_peer, segment
from tvm_ops.bench.multiplications import float32_flops
from tvm_ops.bench.peak import traffic_calls
from tvm_ops.bench.processes import run_timed
from tvm_ops.cli import main
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import test_inputs
from tvm_ops.workloads.files import layers_of

LAYERS = [
    {"name": "up $x_$", "family": "deconv", "op": "deconv3d", "in_channels": 16, "out_channels": 8, "size": 8,
     "kernel": 2, "stride": 2},
    {"name": "mean", "family": "pool", "op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": 2},
]  # fmt: skip


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "layers.json").write_text(json.dumps(LAYERS))
    return str(tmp_path / "layers.json")


def test_bench_reports_each_pass_beside_its_peers(workload, tmp_path, capsys):
    assert (
        main(["bench", workload, "--passes", "forward", "--plot", str(tmp_path / "chart.png"), "--json"]) == 0
    )
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert [(row["name"], row["which"]) for row in figures["rows"]] == [
        ("up $x_$", "forward"),
        ("mean", "forward"),
    ]
    for row, layer in zip(figures["rows"], layers_of(LAYERS), strict=True):
        assert row["gflops"] * row["ms"] * 1e6 == pytest.approx(layer.problem("forward").flops)
        assert row["over_onednn"] > 0 and row["over_torch"] > 0
        shares = (row[rate] / figures["peak"][rate] for rate in ("gflops", "gbytes"))
        assert row["share_of_peak"] == pytest.approx(max(shares))
        assert row["share_of_limit"] * row["ms"] == pytest.approx(row["limit_ms"])
        assert row["limit_ms"] * figures["peak"]["gflops"] >= 0.999 * row["ms"] * row["gflops"]
    assert "mean of pool forward NCDHW" in printed.err and f"oneDNN {dnnl.version()}" in printed.err
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "which", "tile", "share"),
    [
        ({}, "forward", 4, (6 / 12) ** 3),
        ({}, "weights", 2, (4 / 6) ** 3),
        ({"stride": 2}, "forward", 2, (5 / 6) ** 3),
        ({"stride": 2}, "data", 2, (5 / 6) ** 3),
        ({"dtype": "float64"}, "data", 1, 2),
    ],
)
def test_winograd_is_limited_by_the_products_in_its_domain(options, which, tile, share):
    entry = {"op": "conv3d", "in_channels": 16, "out_channels": 32, "size": 18, "kernel": 3, "padding": 1}
    problem, machine = layers_of(entry | options)[0].problem(which), MACHINES["avx2"]
    knobs = {knob: values[0] for knob, values in ALGORITHMS["winograd"].choices(problem, machine, 1).items()}
    plan = Plan.of("winograd", knobs | dict.fromkeys(("tile_d", "tile_h", "tile_w"), tile))
    assert float32_flops(problem, plan, machine) == pytest.approx(problem.flops * share)


@pytest.mark.parametrize(("read", "written"), [(1 << 20, 0), (0, 1 << 16), (3 << 16, 5 << 18), (100, 100)])
def test_the_traffic_of_a_limit_is_that_of_the_row(read, written):
    for call in traffic_calls(host_machine(), 2, read, written):
        assert read + written - 4096 <= call() <= read + written


def test_bench_counts_tasks_and_bytes_for_many_cores(tmp_path, capsys):
    dense = {"op": "conv3d", "in_channels": 32, "out_channels": 32, "size": 64, "kernel": 3, "padding": 1}
    layers = [dense | {"passes": ["forward", "weights"]}, LAYERS[1] | {"size": 2, "passes": "forward"}]
    (tmp_path / "layers.json").write_text(json.dumps(layers))
    assert main(["bench", f"{tmp_path}/layers.json", "--cores", "32", "--json"]) == 0
    forward, weights, tiny = json.loads(capsys.readouterr().out)["rows"]
    for row in (forward, weights):
        assert row["tasks"][0] >= 32 and row["busy"] > 0.8
        assert 1 < row["mbytes"] * 1e6 / (2 * 32 * 64**3 * 4) < 1.5
    assert tiny["busy"] == 1 / 32 and tiny["mbytes"] * 1e6 == pytest.approx(8 * (8 + 1) * 4)


def test_pytorch_runs_the_same_pass_of_every_layer_of_the_suite():
    import torch

    from tvm_ops.bench.layers import passes_of
    from tvm_ops.bench.torch_peer import torch_call

    layers = layers_of(SUITE)
    assert len(layers) == 35
    with torch.device("meta"):
        for layer in layers:
            for which in passes_of(layer):
                result = torch_call(layer, which, torch.get_num_threads())()
                shape = (result if which == "forward" else result[0]).shape
                assert shape == layer.problem(which).outputs[0].shape, (layer.name, which)


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize("op", ["conv3d", "deconv3d", "max_pool3d", "avg_pool3d"])
def test_onednn_is_timed_on_its_primitive_alone(op, layout, monkeypatch):
    """With channels last it needs no reorder, so the primitive alone writes the result."""
    entry = {"op": op, "in_channels": 8, "size": 6, "kernel": 2, "layout": layout}
    (layer,), made, make = (
        layers_of(entry | ({"out_channels": 16} if "conv" in op else {})),
        [],
        test_inputs.TestInputs,
    )
    monkeypatch.setattr(onednn_peer, "TestInputs", lambda problem: made.append(make(problem)) or made[-1])
    for which in {"forward", "data", "weights"} & {*layer.problems}:
        calls = onednn_peer.onednn_calls(layer.problem(which), 1)
        for call, inputs in zip(calls, made[-2:], strict=True):
            assert inputs.check(inputs.take_results()) is None
            call()
        own_format, channels_last = (inputs.check(inputs.take_results()) for inputs in made[-2:])
        if which != "weights":  # whose result always has a format of oneDNN's own
            assert channels_last is None
        if "pool" in op:
            assert "unwritten" in own_format


@pytest.fixture
def tiny(monkeypatch):
    from torch import nn

    from tvm_ops.bench.network_zoo import NETWORKS, Network

    monkeypatch.setitem(NETWORKS, "tiny", Network("torch", lambda: nn.Conv3d(1, 4, 1), (8, 8, 8), 2))


def test_a_training_step_is_checked_and_timed(tiny, capsys):
    options = ["--train", "--peers", "eager", "openvino", "--rounds", "1", "--json"]
    assert main(["bench", "networks", "tiny", *options]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    assert [row["runner"] for row in rows] == ["tvm_ops", "eager"] and rows[0]["error"] < 1e-4
    assert "it only runs inference" in printed.err


def test_first_scans_run_in_new_processes(tiny, capsys):
    assert main(["networks", "tiny", "--peers", "eager", "--rounds", "1", "--json"]) == 0
    printed = capsys.readouterr()
    for row in json.loads(printed.out):
        assert 0 < row["scans"]["first_seconds"] < row["scans"]["start_seconds"]
        assert min(row["scans"].values()) > 0
    assert "new size (s)" in printed.err


def test_a_wrong_result_is_refused_if_it_is_ours():
    expected = np.array([1.0, 2.0])
    assert engines.error_of("openvino", expected + 1, "eager", expected) == 0.5
    for wrong in (expected + 0.02, expected * np.nan):
        with pytest.raises(RuntimeError, match="onnx differs from eager"):
            engines.error_of("onnx", wrong, "eager", expected)


def test_masks_are_compared_voxel_by_voxel(tmp_path):
    for name, count in (("ours", 3), ("theirs", 9)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "plans.json").write_text("{}")
        labels = (np.arange(24) < count).astype(np.uint8).reshape(2, 3, 4)
        nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), tmp_path / name / "case.nii.gz")
    assert segment.agreement(tmp_path / "ours", tmp_path / "theirs") == 0.75


def test_a_command_that_fails_is_named_with_its_last_words():
    with pytest.raises(RuntimeError, match="status 1: no such model"):
        run_timed([sys.executable, "-Sc", "raise SystemExit('no such model')"], memory=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json"),
        (["--only", "unet.46"], "unet.64"),
        (["--cores", "0"], "--cores"),
        (["--json", "layers.json"], "is a workload file"),
        (["--plot", "missing/chart.png"], "cannot write"),
        (["--plot", "chart.doc"], ".png"),
        (["networks", "unheard"], "dynunet"),
        (["scans", "model.onnx"], "--size"),
        (["overheads", "strat"], "start"),
        (["segment", "-m", "model", "-i", "scans", "-o", "masks"], "no -o"),
    ],
)
def test_bad_input_is_one_line_that_names_it(workload, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tvm-ops: error: ") and message in line
