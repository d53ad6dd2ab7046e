"""`tvm-ops info` and `cache`, and how the command reports bad input."""

import pytest

from tvm_ops.cli import main
from tvm_ops.machine.detection import cpu_name
from tvm_ops.planning import records
from tvm_ops.runtime import cache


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
        (["tune", "--passes", "backward"], "weights"),
        (["tune", "--layouts", "NHWDC"], "NDHWC"),
        (["tune", "--records", "."], "directory"),
    ],
)
def test_bad_input_is_one_line_that_names_it(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tvm-ops: error: ") and message in line
