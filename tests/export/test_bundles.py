"""Exported bundles, from Python and from C."""

import contextlib
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import platformdirs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tvm_ops
from support.libraries import assert_needs_only_glibc_2_17, run
from support.malformed import mutations
from support.paths import ROOT
from support.torch_reference import integers, normal
from tvm_ops import cli
from tvm_ops.export import reading
from tvm_ops.export.manifest import BundleManifest
from tvm_ops.machine.detection import host_machine

HERE = Path(__file__).parent
STEM = {
    "op": "conv3d",
    "in_channels": 8,
    "out_channels": 8,
    "size": 6,
    "kernel": 3,
    "padding": 1,
    "bias": True,
}
NET = [
    STEM | {"name": 'stem */ "1"\n', "algorithm": "winograd", "passes": ["forward"]},
    {"name": "pool", "op": "max_pool1d", "in_channels": 1, "size": 4, "kernel": 2, "passes": ["data"]},
]
OTHER = [
    {
        "op": "conv1d",
        "in_channels": 1,
        "out_channels": 3,
        "size": 2,
        "kernel": 1,
        "layout": "NCW8c",
        "passes": "forward",
    }
]
FROZEN = lzma.decompress((ROOT / "tests" / "frozen" / "bundle_format_1.so.xz").read_bytes())
USE = """
import importlib.util, sys, numpy as np, tvm_ops
tvm_ops.load_bundle(sys.argv[1], strict=True)
x, weight, bias = (np.ones(shape, np.float32) for shape in [(1, 8, 6, 6, 6), (8, 8, 3, 3, 3), 8])
x[0, 0, 0, 0, 0] = np.nan
y = tvm_ops.conv3d(x, weight, bias, padding=1)
assert np.isnan(y).sum() == 8 * 8 and round(np.nanmax(y)) == 217
assert not importlib.util.find_spec("tvm")
print(tvm_ops.explain("conv3d", x, weight, bias, padding=1).source)
"""


def emulated(cpu):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    return (shutil.which("qemu-x86_64"), "-cpu", cpu)


def build_user(folder, compiler="gcc"):
    libraries = ["-I", folder, "-L", folder, "-lnet", "-lother", f"-Wl,-rpath,{folder}", "-pthread", "-lm"]
    run(compiler, "-Wall", "-Werror", HERE / "bundle_user.c", *libraries, "-o", folder / f"user-{compiler}")
    return folder / f"user-{compiler}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    (folder / "net.json").write_text(json.dumps(NET))
    assert cli.main(["export", str(folder / "net.json"), "-o", str(folder / "libnet.so")]) == 0
    tvm_ops.export(OTHER, folder / "libother.so", isa="generic")
    return folder


@pytest.fixture(scope="module")
def light_python(tmp_path_factory):
    """An environment that holds only what the light install does."""
    root = tmp_path_factory.mktemp("light")
    venv.create(root, symlinks=True)
    (packages,) = root.glob("lib/*/site-packages")
    for module in (np, ml_dtypes, platformdirs, tvm_ops):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    (packages / "numpy.libs").symlink_to(Path(np.__file__).parents[1] / "numpy.libs")
    return root / "bin" / "python"


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_from_c_and_cpp(folder, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    program = build_user(folder, compiler)
    assert run(program) == host_machine().isa
    assert run(program, env={"TVM_OPS_ISA": "generic"}) == "generic"
    assert "TVM_OPS_ISA must be" in run(program, env={"TVM_OPS_ISA": "sse9"})


@pytest.mark.parametrize(
    ("cpu", "isa"), [("Haswell", "avx2"), ("SandyBridge", "generic"), ("qemu64", "generic")]
)
def test_from_c_on_an_older_cpu(folder, cpu, isa):
    assert run(*emulated(cpu), build_user(folder), env={}) == isa


def test_an_unsupported_cpu_gets_an_error(folder, tmp_path, monkeypatch):
    for name in ("libother.so", "other.h"):
        shutil.copy(folder / name, tmp_path)
    path = tvm_ops.export(NET, tmp_path / "libnet.so", isa=["avx512"])
    assert "holds kernels for avx512, which this CPU does not run" in run(
        *emulated("Haswell"), build_user(tmp_path), env={}
    )
    monkeypatch.setenv("TVM_OPS_ISA", "avx2")
    with pytest.raises(RuntimeError, match="holds kernels for avx512, and this CPU"):
        tvm_ops.load_bundle(path)


def test_it_needs_only_the_c_and_openmp_libraries(folder):
    assert_needs_only_glibc_2_17(folder / "libnet.so")
    needed = re.findall(r"NEEDED.*\[(.+?)\.so", run("readelf", "-d", folder / "libnet.so"))
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libgomp", "libpthread", "ld-linux-x86-64"}


@pytest.mark.parametrize(("cpu", "isa"), [(None, ""), ("Haswell", "avx2"), ("Nehalem", "generic")])
def test_in_the_light_install(folder, light_python, tmp_path, cpu, isa):
    command = (*(emulated(cpu) if cpu else ()), light_python, "-c", USE, folder / "libnet.so")
    source = run(*command, env={"PATH": "", "HOME": tmp_path}, cwd=tmp_path)
    assert source.startswith(f"bundle {folder / 'libnet.so'} ({isa}")
    assert not list(tmp_path.iterdir())


def test_it_gives_the_bits_of_the_cached_kernels_and_strict_names_what_is_missing(folder):
    arrays = normal((1, 8, 6, 6, 6)), normal((8, 8, 3, 3, 3)), normal(8)
    want = tvm_ops.conv3d(*arrays, padding=1, algorithm="winograd")
    with tvm_ops.load_bundle(folder / "libnet.so", strict=True), tvm_ops.load_bundle(folder / "libother.so"):
        assert_array_equal(tvm_ops.conv3d(*arrays, padding=1), want)
        assert (
            tvm_ops.conv1d(
                np.ones((1, 1, 2, 8), np.float32), np.ones((3, 1, 1), np.float32), layout="NCW8c"
            ).sum()
            == 6
        )
        with pytest.raises(
            RuntimeError, match=r'no loaded bundle holds.*"op": "conv".*"stride": \[2, 2, 2\]'
        ):
            tvm_ops.conv3d(*arrays, stride=2)
    assert "bundle" not in tvm_ops.explain("conv3d", *arrays, padding=1, algorithm="winograd").source


def test_a_recording_exports_whole_and_replaces_an_earlier_bundle(folder, tmp_path):
    x, weight = integers((1, 2, 5)), integers((2, 3, 2), 1)

    def step():
        y = tvm_ops.deconv1d(x, weight, stride=2)
        return y, *tvm_ops.deconv1d_backward(y, x, weight, stride=2)

    with tvm_ops.record() as seen:
        want = step()
    path = shutil.copy(folder / "libother.so", tmp_path)
    tvm_ops.load_bundle(path).unload()
    with tvm_ops.load_bundle(tvm_ops.export(seen, path, isa=host_machine().isa), strict=True):
        for got, wanted in zip(step(), want, strict=True):
            assert_array_equal(got, wanted)
    assert (
        "_weights(const float *grad_y, const float *x, float *grad_weight,"
        in (tmp_path / "other.h").read_text()
    )


def test_layers_share_a_kernel_and_a_library_may_have_any_name(tmp_path):
    twins = [OTHER[0] | {"name": name} for name in ("first", "second")]
    path = tvm_ops.export(twins, tmp_path / "libbundle.so", isa="generic")
    exported = run("readelf", "--dyn-syms", "--wide", path)
    assert len(re.findall(r"tvm_ops_[0-9a-f]{32}_run", exported)) == 1
    assert {"bundle_first_forward", "bundle_second_forward", "bundle_isa"} <= set(exported.split())


def test_a_bundle_lends_its_executor_to_a_process_with_no_compiler(folder, python, home):
    script = f"""
        from tvm_ops.runtime import executor
        assert not executor.is_available()
        tvm_ops.load_bundle({str(folder / "libother.so")!r})
        assert executor.is_available()
        """
    python(script, PATH="", CC="no-such-compiler")


def test_inspect_reads_a_stripped_bundle_without_loading_it(folder, tmp_path, capsys):
    path = shutil.copy(folder / "libnet.so", tmp_path)
    run("strip", path)
    assert cli.main(["inspect", path]) == 0
    assert re.search(
        "format 3.*avx512, avx2, generic.*net_stem_1_forward.*winograd", capsys.readouterr().out, re.S
    )
    assert path not in Path("/proc/self/maps").read_text()


def test_format_1_still_loads(tmp_path):
    """The sample is NET, exported with isa="generic" by release 0.1. Never export it again."""
    (tmp_path / "libnet.so").write_bytes(FROZEN)
    x, weight, bias = (np.ones(shape, np.float32) for shape in [(1, 8, 6, 6, 6), (8, 8, 3, 3, 3), 8])
    with tvm_ops.load_bundle(tmp_path / "libnet.so", strict=True):
        assert tvm_ops.conv3d(x, weight, bias, padding=1).max() == pytest.approx(217, rel=2e-5)
        x[0, 0, 0, 0, 0] = np.nan
        assert np.isnan(tvm_ops.conv3d(x, weight, bias, padding=1)).sum() == 8 * 8
        grad = tvm_ops.max_pool1d_backward(
            x[:, 1, :1, 0, :2], x[:, 1, :1, 0, :4], 2, indices=np.array([[[1, 2]]])
        )
        assert grad.tolist() == [[[0, 1, 1, 0]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a tvm-ops bundle"),
        (json.dumps(NET).encode(), "is not a tvm-ops bundle"),
        (Path(sys.executable).read_bytes(), "is a library with no manifest"),
        (FROZEN[:30], "is cut short"),
        (FROZEN[: len(FROZEN) // 2], "is cut short"),
        (FROZEN[:-1], "is cut short"),
        (FROZEN[:12000] + b"\xcc\xcc\xcc" + FROZEN[12003:], "is damaged"),
        (FROZEN.replace(b'{"format": 1', b'{"format": 4'), "has bundle format 4, newer"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_any_other_file_is_refused(tmp_path, content, message):
    (tmp_path / "libbad.so").write_bytes(content)
    with pytest.raises(ValueError, match=f"libbad.so.* {message}"):
        tvm_ops.load_bundle(tmp_path / "libbad.so")


@settings(max_examples=300)
@given(st.integers(0, 700) | st.integers(0, len(FROZEN) - 1), st.binary(min_size=1, max_size=8))
def test_any_overwritten_bytes_are_refused_or_harmless(tmp_path, offset, noise):
    (tmp_path / "libnet.so").write_bytes(FROZEN[:offset] + noise + FROZEN[offset + len(noise) :])
    try:
        manifest = reading.read(tmp_path / "libnet.so", BundleManifest)
    except ValueError as error:
        assert "libnet.so" in str(error)
    else:
        (tmp_path / "whole.so").write_bytes(FROZEN)
        assert manifest.fields == reading.read(tmp_path / "whole.so", BundleManifest).fields


@settings(max_examples=300)
@given(mutations(json.loads(re.search(rb'\{"format": 1[^\0]*', FROZEN)[0])))
def test_any_manifest_is_refused_or_usable(fields):
    with contextlib.suppress(ValueError):
        assert all(
            function.problem.nbytes
            for function in reading.parsed("libnet.so", fields, BundleManifest).functions
        )


@pytest.mark.parametrize(
    ("layers", "name", "options", "message"),
    [
        (
            [STEM | {"name": "a.b"}, STEM | {"name": "a-b"}],
            "libx.so",
            {},
            "'a.b'.*'a-b'.*clash as the C name x_a_b_forward",
        ),
        ([], "libx.so", {}, "nothing to export"),
        (NET, "x.h", {}, "named like libNAME.so"),
        (NET, "libx.so", {"isa": "neon"}, "isa must be one of"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, layers, name, options, message):
    with pytest.raises(ValueError, match=message):
        tvm_ops.export(layers, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("os.kill(os.getpid(), 9)", -9),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", 1),  # as a full disk does, mid-file
    ],
)
def test_a_kill_or_a_full_disk_leaves_the_earlier_bundle_whole(folder, tmp_path, fault, status):
    path = Path(shutil.copy(folder / "libother.so", tmp_path / "libnet.so"))
    script = f"""
import os, resource, sys
from tvm_ops import cli
sys.addaudithook(lambda event, details: event == "open" and ".libnet.so." in str(details[0]) and {fault})
sys.exit(cli.main(["export", sys.argv[1], "-o", sys.argv[2], "--isa", "generic"]))"""
    done = subprocess.run(
        [sys.executable, "-c", script, folder / "net.json", path], capture_output=True, text=True
    )
    assert done.returncode == status and "Traceback" not in done.stderr
    assert [each.name for each in tmp_path.iterdir() if each.name[0] != "."] == ["libnet.so"]
    assert path.read_bytes() == (folder / "libother.so").read_bytes()


def test_the_example(tmp_path, home):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TUNE_SECONDS": "1",
    }
    example = ROOT / "examples" / "deploy" / "run.sh"
    printed = run(example, "--isa", host_machine().isa, cwd=tmp_path, env=environment)
    assert "from C: 0 of 65536 values differ" in printed
