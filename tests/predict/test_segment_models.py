"""A model folder's conversion, its cache and its export. A few lines stand in for nnU-Net, which CI lacks."""

import json
import lzma
import os
import shutil
import subprocess
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tvm_ops
from support.nnunet_features import FROZEN, Case, read
from tvm_ops.cli import main
from tvm_ops.dispatch.choice import bundles
from tvm_ops.graph.options import Options
from tvm_ops.predict.nnunet import cache, conversion, folder
from tvm_ops.predict.nnunet.library import FolderManifest
from tvm_ops.problem.conv import is_half

NNUNET = {
    "utilities/plans_handling/plans_handler.py": """
from types import SimpleNamespace
class PlansManager:
    def __init__(self, plans): self.all = plans["configurations"]
    def get_configuration(self, name):
        return SimpleNamespace(configuration=self.all["parent"] | self.all[name])
""",
    "utilities/find_objects.py": """
import torch
class Plain:
    def build_network_architecture(plans_manager, configuration, inputs, classes, enable_deep_supervision):
        return torch.nn.Conv3d(inputs, classes, (1, 1, 3), padding=(0, 0, 1))
class Branching(torch.nn.Conv3d):
    def build_network_architecture(name, options, imported, inputs, classes, enable_deep_supervision):
        return Branching(inputs, classes, (1, 1, 3), padding=(0, 0, 1))
    def forward(self, x): return super().forward(x if x.max() > 1 else -x)
recursive_find_trainer_class_by_name = globals().__getitem__
""",
    "__init__.py": "",
}


def weights(fold):
    random = np.random.RandomState(fold)
    shapes = {"weight": (3, 1, 1, 1, 3), "bias": (3,)}
    return {name: torch.tensor(random.standard_normal(shape)).float() for name, shape in shapes.items()}


def save_fold(model, fold, **changes):
    checkpoint = {
        "network_weights": weights(fold),
        "trainer_name": "Plain",
        "init_args": {"configuration": "own", "device": torch.device("cuda")},
        "inference_allowed_mirroring_axes": (2,),
        "logging": {"losses": [np.float32(0.5), np.float64(0.4), np.array(0.3)]},
    }
    (model / f"fold_{fold}").mkdir(exist_ok=True)
    torch.save(checkpoint | changes, path := model / f"fold_{fold}" / "checkpoint_final.pth")
    return path


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Of two folds, with the converted models' cache in its folder."""
    made = Case(tmp_path_factory.mktemp("case"))
    for name, source in NNUNET.items():
        (path := made.folder / "nnunetv2" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    for fold in range(2):
        save_fold(made.model, fold)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(made.folder)
        patch.setattr(cache, "folder", lambda: made.folder / "converted")
        yield made


def probabilities(case, model, **options):
    tvm_ops.segment(model, case.scans, case.folder / "masks", save_probabilities=True, **options)
    return np.load(case.folder / "masks/case.npz")["probabilities"]


def expected(case, folds):
    """With each network in float64 PyTorch. test_segment.py checks all around it."""

    def network(fold):
        weight, bias = (each.double() for each in weights(fold).values())
        return lambda x: torch.conv3d(torch.tensor(x).double(), weight, bias, 1, (0, 0, 1)).float().numpy()

    with pytest.MonkeyPatch.context() as patch:
        loaded = list(map(network, folds))
        patch.setattr(folder.ModelFolder, "load", lambda own, *_: (own.plans.recipe("own", [2]), loaded))
        return probabilities(case, case.model)


def test_a_folder_is_converted_once_and_found_by_its_content(case, tmp_path, python, monkeypatch, capsys):
    assert_allclose(probabilities(case, case.model), expected(case, [0, 1]), atol=1e-5)
    copy = shutil.copytree(case.model, tmp_path / "copy")
    python(f"""
        import pathlib, sys
        from tvm_ops.predict.nnunet import cache, folder
        cache.folder, folder.Process = lambda: pathlib.Path({str(cache.folder())!r}), None
        tvm_ops.segment("copy", {str(case.scans)!r}, "again")
        assert not {{"torch", "nnunetv2", "tvm"}} & sys.modules.keys()
    """)
    assert_array_equal(read(tmp_path / "again/case.nii.gz")[0], read(case.folder / "masks/case.nii.gz")[0])

    converted = []

    class InThisProcess:
        def call(self, function, plans, path):
            converted.append(path.parent.name)
            return conversion.convert(plans, path), None

        def stop(self):
            pass

    monkeypatch.setattr(folder, "Process", InThisProcess)
    save_fold(copy, 1, network_weights=weights(7))
    assert_allclose(probabilities(case, copy), expected(case, [0, 7]), atol=1e-5)
    assert converted == ["fold_1"] and cache.size()[0] == 6
    for path in cache.folder().glob("*.onnx"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    monkeypatch.setenv("TVM_OPS_MODEL_CACHE_MB", "0")
    assert_allclose(probabilities(case, case.model), expected(case, [0, 1]), atol=1e-5)
    assert converted == ["fold_1", "fold_0", "fold_1"] and cache.size()[0] == 4
    assert main(["cache"]) == 0 and "4 files, 0.0 MB of at most 0 MB" in capsys.readouterr().out


def test_a_folder_takes_half_precision(case):
    with tvm_ops.record() as seen:
        assert_allclose(probabilities(case, case.model, precision="half"), expected(case, [0, 1]), atol=1e-2)
    assert any(is_half(problem) for problem in seen.calls())


def test_a_conversion_that_dies_is_reported(case, tmp_path, monkeypatch):
    class Killed(folder.Process):
        def call(self, *given):
            self.kill()
            return super().call(*given)

    monkeypatch.setattr(folder, "Process", Killed)
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    with pytest.raises(RuntimeError, match="ended with status -9"):
        probabilities(case, case.model)


class Touches:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logging": Touches()}, "holds more than weights: loading it would run posix.mkdir"),
        ({"init_args": {}}, "is not a checkpoint of nnU-Net 2"),
        ({"trainer_name": "Mine"}, "of Mine"),
        ({"trainer_name": "Branching"}, "values"),
        ({"network_weights": {}}, "Missing key"),
        ({"network_weights": weights(0) | {"bias": torch.full([3], torch.nan)}}, "bias holds NaN"),
        (None, "is cut short"),
    ],
)
def test_a_bad_checkpoint_is_named(case, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    path = save_fold(tmp_path, 0, **changes or {})
    if not changes:
        os.truncate(path, 700)
    refusal = conversion.convert(folder.ModelFolder(case.model, None, None, Options()).plans, path)
    assert str(path) in refusal and message in refusal and not Path("ran").exists()


def test_plans_may_name_only_modules(case):
    plans = folder.ModelFolder(case.model, None, None, Options()).plans
    plans.plans["configurations"]["parent"]["architecture"]["network_class_name"] = "builtins.dict"
    refusal = conversion.convert(plans, case.model / "fold_0/checkpoint_final.pth")
    assert "builtins.dict, which is no torch.nn.Module" in refusal


@pytest.fixture(scope="module")
def library(case):
    path = case.folder / "libcase.so"
    assert main(["export", str(case.model), "-o", str(path), "--isa", "generic"]) == 0
    return path


def test_a_library_holds_each_fold(case, library, capsys):
    assert_allclose(probabilities(case, library), expected(case, [0, 1]), atol=1e-5)
    assert_allclose(probabilities(case, library, folds=1), expected(case, [1]), atol=1e-5)
    assert not bundles
    assert main(["inspect", str(library), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["folds"].values()
    assert first["steps"] == second["steps"]
    assert main(["inspect", str(library)]) == 0 and "Folds: 0, 1" in capsys.readouterr().out


def test_a_library_runs_in_the_light_install(case, library, tmp_path):
    venv.create(tmp_path / "light", symlinks=True)
    (packages,) = tmp_path.glob("light/lib/*/site-packages")
    names = (
        "numpy*",
        "ml_dtypes",
        "platformdirs",
        "nibabel",
        "packaging",
        "typing_extensions.py",
        "SimpleITK",
    )
    for path in (
        path for name in (*names, "importlib_resources") for path in Path(np.__file__).parents[1].glob(name)
    ):
        (packages / path.name).symlink_to(path)
    (packages / "tvm_ops").symlink_to(Path(tvm_ops.__file__).parent)
    given = f"{str(library)!r}, {str(case.scans)!r}, '.', preview=True, save_probabilities=True"
    program = f"import tvm_ops; tvm_ops.segment({given})"
    subprocess.run(
        [tmp_path / "light/bin/python", "-c", program],
        env={"PATH": "", "HOME": tmp_path},
        cwd=tmp_path,
        check=True,
    )
    assert_allclose(np.load(tmp_path / "case.npz")["probabilities"], expected(case, [0, 1]), atol=1e-5)


def test_a_library_of_format_1_still_runs_on_its_own_kernels(case, tmp_path, monkeypatch):
    path = tmp_path / "libfrozen.so"
    path.write_bytes(lzma.decompress(FROZEN.with_name("segmentation_format_1.so.xz").read_bytes()))
    wanted = expected(case, [0, 1])
    monkeypatch.delattr("tvm_ops.dispatch.choice.choose_for")
    assert_allclose(probabilities(case, path), wanted, atol=1e-5)


def test_a_bad_library_is_refused(case, library, tmp_path):
    content, path = library.read_bytes(), tmp_path / "libbad.so"
    newer = content.replace(b'{"format": %d' % FolderManifest.KIND.format, b'{"format": 9')
    for message, bad in {
        "cut short": content[:5000],
        "altered": content.replace(b"CTNormalization", b"NoNormalization"),
        "upgrade tvm-ops": newer,
        "not a tvm-ops segmentation library": content.replace(b"segmentation manifest:", bytes(22)),
        "neither an nnU-Net model folder": b"words",
    }.items():
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=message):
            probabilities(case, path)
    with pytest.raises(ValueError, match="exported from checkpoint_final"):
        probabilities(case, library, checkpoint="checkpoint_best.pth")
