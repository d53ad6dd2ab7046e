"""Whole models exported as one library."""

import gc
import json
import lzma
import pickle
import re
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest

import tvm_ops
from support.libraries import assert_needs_only_glibc_2_17
from support.onnx_models import (
    NETWORKS,
    SAME,
    Sketch,
    assert_close,
    attention,
    expected,
    interpreted,
    saved,
    unet,
    volume,
)
from support.paths import FROZEN
from tvm_ops.cli import main
from tvm_ops.export import reading
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import ModelManifest
from tvm_ops.export.size_classes import classes_of_steps
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.onnx.layers import layers_at
from tvm_ops.onnx.reading import read_model

HERE, ISA = Path(__file__).parent, host_machine().isa
X = volume(1, 1, 6, 8, 10)
KIND = ModelManifest.KIND


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(unet, tmp_path_factory.mktemp("unet"))


@pytest.fixture(scope="module")
def library(source):
    assert not main(["export", str(source), "-o", str(source.with_name("libnet.so")), "--isa", ISA])
    return source.with_name("libnet.so")


@pytest.mark.parametrize("shape", [X.shape, (3, 1, 2, 2, 2), (1, 1, 2, 4, 1400), (1, 1, 64, 64, 34)])
def test_a_library_takes_any_size(source, library, shape):
    """At the last, an output is large enough to serve as workspace."""
    x = volume(*shape)
    for got, want in zip(tvm_ops.load_model(library)(x), interpreted(source, x), strict=True):
        assert_close(got, want)


def test_a_library_describes_itself_and_refuses_as_its_source_does(source, library):
    model, original = tvm_ops.load_model(library), tvm_ops.load_model(source)
    assert (model.inputs, model.outputs) == (original.inputs, original.outputs)
    model(x=X)
    assert [row[:2] for row in model.report()] == list(read_model(source).labels)
    assert model.report()[0].shape == (1, 4, 6, 8, 10) and model.report()[0].ms > 0
    for bad in (X[0], X[:, :, 1:], X[:, :, :1]):
        with pytest.raises(ValueError) as wanted:
            original(bad)
        with pytest.raises(ValueError) as raised:
            model(bad)
        assert str(raised.value) == str(wanted.value)


def test_c_gives_pythons_bits_from_any_thread_and_names_each_misuse(library, tmp_path):
    x = volume(1, 1, 64, 64, 64)
    x.tofile(tmp_path / "x.bin")
    folder = library.parent
    flags = [f"-I{folder}", f"-L{folder}", "-lnet", f"-Wl,-rpath,{folder}", "-pthread", "-Wall", "-Werror"]
    subprocess.run(["gcc", HERE / "model_user.c", *flags], cwd=tmp_path, check=True)
    done = subprocess.run("./a.out", cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "y.bin").read_bytes() == tvm_ops.load_model(library)(x)[0].tobytes()
    causes = [
        "shapes is NULL", "input 'x': float32[n, 1, d, h, w] cannot have 4 axes",
        "cannot have shape (1, 2, 4, 4, 4)", "too many elements", "node 'join'", "threads must be",
        "workspace has 8 bytes", "is NULL", "overlaps input x", "input x is not aligned",
    ]  # fmt: skip
    for line, cause in zip(done.stdout.splitlines(), causes, strict=True):
        assert cause in line


def test_running_a_library_needs_only_numpy(library, python):
    python(
        f"""
        import sys
        sys.modules.update(dict.fromkeys(["tvm", "onnx", "torch", "google", "platformdirs", "tqdm"]))
        assert tvm_ops.load_model({str(library)!r})(np.ones((1, 1, 4, 4, 4), "f"))[0].shape == (1, 2, 4, 4, 4)
        """,
        PATH="",
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_every_size_meets_a_variant(name, tmp_path):
    source, random = read_model(saved(NETWORKS[name], tmp_path)), np.random.default_rng(0)
    kinds, taken = [each[MACHINES["avx2"]] for each in classes_of_steps(source, [MACHINES["avx2"]])], 0
    for _ in range(150):
        sizes = iter(
            (2 ** random.uniform(0, [5, 12, 12, 12]) * random.choice([1, 2])).astype(int) // 2 * 2 + 2
        )
        shape = [each if isinstance(each, int) else int(next(sizes)) for each in source.inputs[0].shape]
        shape[-2] -= int(random.integers(2))
        try:
            program, _ = source.at([shape])
        except ValueError:
            continue
        taken += 1
        for step, found in zip(program.steps, kinds, strict=True):
            assert any(each.kind.holds(step.problem) for each in found if not each.least), (
                shape,
                step.problem,
            )
    assert taken > 30


def test_attention_reads_its_operands_in_each_call(tmp_path):
    path = saved(attention, tmp_path)
    for source in (path, tvm_ops.export(path, tmp_path / "libnet.so", isa=ISA)):
        model = tvm_ops.load_model(source)
        for x in (volume(1, 3, 4, 4, 4, seed=seed) for seed in (1, 2)):
            assert_close(model(x), expected(path, x)[0])


def test_names_stay_text_and_a_nan_stays_in_its_place(tmp_path):
    name, s = 'a"*/ \\\n??/ %s%n $name é' + KIND.marker[1:].decode(), Sketch()
    x = s.input(name, ("n", 16, name, 8, 8))
    path = s.save(
        tmp_path / "m.onnx", s.Conv(x, s.weight(16, 16, 3, 3, 3), pads=[0, *SAME["pads"][1:]], name=name)
    )
    model = tvm_ops.load_model(tvm_ops.export(path, tmp_path / "libodd.so", isa=ISA))
    subprocess.run(["gcc", "-fsyntax-only", "-Werror", "-Wall", tmp_path / "odd.h"], check=True)
    x = volume(1, 16, 8, 8, 8)
    x[0, 0, 4, 4, 4] = np.nan
    assert_close(model(**{name: x}), expected(path, x)[0])
    assert model.report()[0][:1] + model.report()[0][3:4] == (name, "winograd")
    with pytest.raises(ValueError, match=r"%s%n.*an axis would be empty"):
        model(x[:, :, :1])


def test_a_failed_export_leaves_the_old_library(source, library, tmp_path, monkeypatch):
    target = Path(shutil.copy(library, tmp_path))
    (tmp_path / "cut.onnx").write_bytes(source.read_bytes()[:500])
    with pytest.raises(ValueError, match="cannot load"):
        tvm_ops.export(tmp_path / "cut.onnx", target)
    monkeypatch.setenv("CC", "false")
    with pytest.raises(RuntimeError, match="false failed"):
        tvm_ops.export(source, target, isa=ISA)
    assert target.read_bytes() == library.read_bytes()
    assert {each.name for each in tmp_path.iterdir()} == {"cut.onnx", "libnet.so"}


def test_a_bad_library_is_refused(library, tmp_path):
    whole, path = library.read_bytes(), tmp_path / "libbad.so"
    newer = whole.replace(f'"format": {KIND.format}'.encode(), f'"format": {KIND.format + 1}'.encode())
    for content, cause in [
        (whole[:9], "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:], "damaged"),
        (newer, "upgrade tvm-ops"),
        (
            lzma.decompress((FROZEN / "bundle_format_1.so.xz").read_bytes()),
            "not a tvm-ops model library",
        ),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            tvm_ops.load_model(path)
    with pytest.raises(ValueError, match="not a tvm-ops bundle"):
        tvm_ops.load_bundle(library)


def test_format_1_still_runs_and_a_replaced_file_is_seen(source, library, tmp_path):
    """The sample is `unet`, for the generic instruction set."""
    path = tmp_path / "libnet.so"
    path.write_bytes(lzma.decompress((FROZEN / "model_format_1.so.xz").read_bytes()))
    old = tvm_ops.load_model(path)
    Path(shutil.copy(library, tmp_path / "next")).replace(path)
    assert (old.manifest.isas, tvm_ops.load_model(path).manifest.isas) == (("generic",), (ISA,))
    for got, want in zip(old(X), expected(source, X), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("number", [1, 2])
def test_each_format_runs_and_tells_its_kernels(source, tmp_path, capsys, number):
    """The samples are `unet` for the generic instruction set, where no layer takes Winograd's algorithm."""
    path = tmp_path / "libnet.so"
    path.write_bytes(lzma.decompress((FROZEN / f"model_format_{number}.so.xz").read_bytes()))
    for got, want in zip(tvm_ops.load_model(path, algorithm="direct")(X), expected(source, X), strict=True):
        assert_close(got, want)
    assert not main(["inspect", str(path)])
    assert re.search(f"model library format {number}.*generic +.*direct", capsys.readouterr().out, re.S)


def test_a_winograd_kernel_of_format_1_is_known_by_its_name(tmp_path):
    (tmp_path / "libnet.so").write_bytes(lzma.decompress((FROZEN / "model_format_1.so.xz").read_bytes()))
    fields = reading.read(tmp_path / "libnet.so", ModelManifest).fields
    fields["steps"][0]["kernels"][0]["algorithm"] = "winograd_phases"
    assert ModelManifest(fields).families == {"direct", "winograd"}


def test_a_library_that_is_overwritten_in_place_still_runs(library, tmp_path, python):
    (tmp_path / "libold.so").write_bytes(lzma.decompress((FROZEN / "model_format_1.so.xz").read_bytes()))
    python(
        f"""
        import shutil
        x, old = np.ones({X.shape}, "f"), tvm_ops.load_model("libold.so")
        want = old(x)[0]
        shutil.copyfile({str(library)!r}, "libold.so")
        new = tvm_ops.load_model("libold.so")
        open("libold.so", "wb").close()
        assert (old.manifest.isas, new.manifest.isas) == (("generic",), ({ISA!r},))
        assert (old(x)[0] == want).all() and np.allclose(new(x)[0], want, atol=1e-4)
        """
    )


def test_a_dropped_model_frees_its_workspace_at_once(source, library):
    for path in (source, library):
        (model := tvm_ops.load_model(path))(X)
        gc.disable()
        try:
            model(X), model.report()
            workspace = weakref.ref(model._workspaces._idle[0])
            del model
            assert workspace() is None
        finally:
            gc.enable()


def test_a_pickled_library_is_loaded_again_unless_it_has_changed(library, tmp_path):
    model = tvm_ops.load_model(path := Path(shutil.copy(library, tmp_path)))
    want, pickled = model(X)[0], pickle.dumps(model)
    assert (pickle.loads(pickled)(X)[0] == want).all()
    path.write_bytes(lzma.decompress((FROZEN / "model_format_1.so.xz").read_bytes()))
    with pytest.raises(ValueError, match="no longer the file"):
        pickle.loads(pickled)


def test_an_export_replaces_only_a_header_that_an_export_wrote(source, library, tmp_path):
    Library(library, ISA, 1)
    (header := tmp_path / "net.h").write_text("int mine;\n")
    for exported in (source, [{"op": "max_pool1d", "in_channels": 1, "size": 4, "kernel": 2}]):
        with pytest.raises(FileExistsError, match=r"no export wrote.*net\.h"):
            tvm_ops.export(exported, tmp_path / "libnet.so", isa=ISA)
    assert list(tmp_path.iterdir()) == [header] and header.read_text() == "int mine;\n"


def test_a_library_needs_only_glibc_2_17(library):
    assert_needs_only_glibc_2_17(library)


def test_a_cpu_that_runs_none_of_its_kernels_is_told(library, python):
    script = f"""
        import pytest
        with pytest.raises(RuntimeError, match="holds kernels for {ISA}.*TVM_OPS_ISA"):
            tvm_ops.load_model({str(library)!r})
        """
    python(script, TVM_OPS_ISA="generic")


def test_the_commands_take_a_model(source, library, capsys):
    for path in (source, library):
        assert not main(["inspect", str(path)])
        assert "Input 'x': float32[n, 1, d, h, w]" in capsys.readouterr().out
        assert not main(["inspect", str(path), "--json"])
        assert json.loads(capsys.readouterr().out)["steps"][0]["name"] == "stem"
    assert layers_at(source, (6, 8, 10))[0].problem("run").outputs[0].shape == (1, 4, 6, 8, 10)
    for command, cause in [
        (["bench", source], "needs a size of 3 numbers"),
        (["tune", source, "--size", 5, 8, 8], "node 'join'"),
        (["bench", library], "give the ONNX file"),
        (["bench", "--size", 8], "--size goes with a model"),
    ]:
        assert main(list(map(str, command))) == 1
        assert cause in capsys.readouterr().err
