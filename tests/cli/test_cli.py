"""`tvm-ops bench`, `info` and `cache`, and how the command reports bad input."""

import json

import pytest

from tvm_ops.bench import SUITE
from tvm_ops.cli import main
from tvm_ops.machine.detection import cpu_name
from tvm_ops.planning import records
from tvm_ops.runtime import cache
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
    assert "mean of pool" in printed.err
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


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

    from tvm_ops.bench.measure import passes_of
    from tvm_ops.bench.torch_peer import torch_call

    layers = layers_of(SUITE)
    assert len(layers) == 35
    with torch.device("meta"):
        for layer in layers:
            for which in passes_of(layer):
                result = torch_call(layer, which, torch.get_num_threads())()
                shape = (result if which == "forward" else result[0]).shape
                assert shape == layer.problem(which).outputs[0].shape, (layer.name, which)


def test_info_names_the_machine_and_folders(home, monkeypatch, capsys):
    monkeypatch.setenv("TVM_OPS_ISA", "generic")
    assert main(["info"]) == 0
    facts = {line[:17].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["CPU"], facts["ISA"], facts["kernel cache"]) == (cpu_name(), "generic", str(cache.folder()))


def test_clearing_the_cache_keeps_the_records(home, capsys):
    cache.write("key", ".so", b"code")
    records.append(records.user_file(), [])
    assert main(["cache"]) == 0 and capsys.readouterr().out.startswith("1 files")
    assert main(["cache", "clear"]) == 0
    assert cache.size() == (0, 0) and records.user_file().exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "missing.json"], "missing.json"),
        (["bench", "--only", "unet.46"], "unet.64"),
        (["bench", "--cores", "0"], "--cores"),
        (["tune", "--passes", "backward"], "weights"),
        (["tune", "--layouts", "NHWDC"], "NDHWC"),
        (["tune", "--records", "."], "directory"),
        (["bench", "--json", "layers.json"], "is a workload file"),
        (["bench", "--plot", "missing/chart.png"], "cannot write"),
        (["bench", "--plot", "chart.doc"], ".png"),
    ],
)
def test_bad_input_is_one_line_that_names_it(workload, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tvm-ops: error: ") and message in line
