"""`segment` around a network: each feature of the plans against nnU-Net's results, and scans good and bad."""

import gzip
import json
import os
import pickle
import shutil
import struct
import threading
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tvm_ops
from support.nnunet_features import CASCADE, FEATURES, FROZEN, SAMPLED, Case, network, read, resamplers, save
from tvm_ops.cli import main
from tvm_ops.graph.options import Options
from tvm_ops.predict import pipeline
from tvm_ops.predict.nnunet import preprocessing
from tvm_ops.predict.nnunet.folder import ModelFolder
from tvm_ops.predict.nnunet.labels import resampled_labels
from tvm_ops.predict.nnunet.plans import Resampler

NNUNET = np.load(FROZEN)


@pytest.fixture
def make(tmp_path, monkeypatch):
    """A Case whose folds are functions, as they were when nnU-Net made the frozen results."""

    def made(**options):
        case = Case(tmp_path, **options)
        for fold in range(case.folds):
            (case.model / f"fold_{fold}").mkdir()
            (case.model / f"fold_{fold}" / "checkpoint_final.pth").touch()

        def load(model, probabilities, progress):
            return model.plans.recipe("own", case.mirror or ()), [network(int(fold)) for fold in model.folds]

        monkeypatch.setattr(ModelFolder, "load", load)
        monkeypatch.chdir(tmp_path)
        return case

    return made


def command(*flags, scans="scans", masks="masks"):
    return main(["segment", "-m", "model", "-i", scans, "-o", masks, *flags])


def check_mask(path, feature="ct"):
    assert (read(path)[0] != NNUNET[f"{feature}: mask"]).sum() <= 1  # a near tie


@pytest.mark.parametrize("feature", FEATURES)
def test_gives_nnunets_result(make, monkeypatch, feature):
    case = make(**FEATURES[feature])
    monkeypatch.setattr("tvm_ops.predict.volume.SLAB_BYTES", 16000)
    options = {"step_size": case.step, "prev_stage_predictions": case.previous, "save_probabilities": True}
    (mask,) = tvm_ops.segment("model", "scans", "masks", **options)
    assert mask == Path("masks", f"case{case.ending}")
    check_mask(mask, feature)
    assert_allclose(read(mask)[1], read(case.files[0])[1], atol=1e-5)
    probabilities = np.load("masks/case.npz")["probabilities"]
    assert_allclose(probabilities.ravel()[::SAMPLED], NNUNET[f"{feature}: probabilities"], atol=2e-4)
    assert pickle.loads(Path("masks/case.pkl").read_bytes())["spacing"]
    assert json.loads(Path("masks/plans.json").read_text()) == case.plans


@settings(max_examples=60)
@given(st.tuples(*[st.integers(1, 7)] * 3), st.floats(0, 1), st.integers(0, 2**16))
def test_the_body_is_what_scipy_fills(shape, share, seed):
    scan = np.random.default_rng(seed).random(shape) < share
    filled, box = ndimage.binary_fill_holes(scan), preprocessing._nonzero_box([scan])
    assert [box] == ndimage.find_objects((filled | (not filled.any())).astype(int))
    assert_array_equal(preprocessing._inside([scan[box]]), filled[box])


@settings(max_examples=60)
@given(*[st.tuples(*[st.integers(1, 12)] * 3)] * 2, st.integers(0, 2**16))
def test_a_previous_mask_is_resampled_with_scipys_ties(shape, size, seed):
    labels = np.random.default_rng(seed).integers(0, 3, shape)

    def zoomed(values, order):
        factors = np.divide(size, shape)
        return ndimage.zoom(values.astype(float), factors, order=order, mode="nearest", grid_mode=True)

    shares, nearest = (
        np.stack([zoomed(labels == each, 1) for each in range(3)]),
        zoomed(labels, 0).astype(int),
    )
    wanted = np.where(np.choose(nearest, shares) == shares.max(0), nearest, shares.argmax(0))
    assert_array_equal(resampled_labels(labels, size, Resampler(1, 0, None, 3, False), None), wanted)


@pytest.mark.parametrize("transpose", [[0, 1, 2], [1, 0, 2]])
def test_only_the_scan_and_its_mask_grow_with_its_length(make, monkeypatch, transpose):
    labels = {"background": 0} | {f"organ {label}": label for label in range(1, 100)}
    case = make(
        plans={"transpose_forward": transpose, "transpose_backward": transpose}, dataset={"labels": labels}
    )
    recipe, logits = (
        ModelFolder(case.model, None, None, Options()).plans.recipe("own", ()),
        np.ones((1, 100, 8, 16, 12), "f4"),
    )
    monkeypatch.setattr(ModelFolder, "load", lambda *_: (recipe, [lambda window: logits]))
    peaks = []
    for length in (40, 40, 400):  # the first loads the kernels
        save(np.ones((20, 20, length), np.int16), case.files[0], spacing=(1, 1, 1))
        tracemalloc.start()
        tvm_ops.segment("model", "scans", "masks")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 20 * (20 * 20 * 360)  # the logits alone would be 170 bytes a voxel


def test_flags_choose_the_folds_and_the_mirroring(make, capsys):
    case = make(folds=2)
    assert command("-f", "0", "-device", "cpu", "-npp", "2", "-nps", "2") == 0
    check_mask("masks/case.nii.gz")
    assert "window/s" in capsys.readouterr().err
    assert command("-f", "0", "-step_size", "0.8", "--disable_tta", "--disable_progress_bar") == 0
    check_mask("masks/case.nii.gz", "step size")
    assert not capsys.readouterr().err and os.listdir("masks") == ["case.nii.gz"]
    for flags, message in [
        (["-f", "4"], "has no fold '4', only 0, 1"),
        (["-chk", "best.pth"], "holds no fold_N/best.pth"),
        (["-step_size", "1.5"], "at most 1"),
        (["-prev_stage_predictions", "masks", "-o", "more"], "no cascade"),
        (["-m", str(case.folder)], f"did you mean {case.model}"),
        (["-o", "model/plans.json"], "it is a file"),
        (["-i", "model"], "holds no scan"),
    ]:
        assert command(*flags) == 1 and message in capsys.readouterr().err


def test_names_as_people_save_them(make):
    (scan,) = make().files
    packed, plain = scan.read_bytes(), gzip.decompress(scan.read_bytes())
    names = {"a.nii": plain, "B.NII.GZ": packed, "c d é.Nii.Gz": packed, "e_2024.nii.gz": plain}
    for name, content in (names | {"._a.nii": b"junk", "notes.txt": b"junk"}).items():
        scan.with_name(name).write_bytes(content)
    sitk.WriteImage(sitk.ReadImage(scan), "scans/f.nrrd")
    image = nibabel.load(scan)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata()[..., None], image.affine), "scans/g.nii")
    masks = tvm_ops.segment("model", "scans", "masks")
    assert [mask.name for mask in masks] == [
        f"{stem}.nii.gz" for stem in ("B", "a", "c d é", "case", "e_2024", "f", "g")
    ]
    for mask in [*masks, *tvm_ops.segment("model", "scans/a.nii", "one/mask.mha")]:
        check_mask(mask)
        assert_allclose(read(mask)[1], read(scan)[1], atol=1e-5)


def test_bad_scans_are_named_and_the_others_run(make, capsys):
    (scan,) = make().files
    packed, plain = scan.read_bytes(), gzip.decompress(scan.read_bytes())
    ones, huge = np.ones((9, 9, 9), np.float32), plain[:42] + struct.pack("<3h", *[30000] * 3) + plain[48:]
    for name, content in {
        "cut.nii.gz": packed[:-900],
        "short.nii": plain[:-2],
        "flipped.nii.gz": packed[:-6] + bytes([packed[-6] ^ 1]) + packed[-5:],
        "empty.nii": b"",
        "text.nii": b"words " * 99,
        "words.mha": b"words " * 99,
        "huge.nii.gz": gzip.compress(huge),
        "vast.nrrd": b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n00",
        "extra_0000.nii": plain,
        "extra_0001.nii": plain,
        "twice.nii": plain,
        "twice_0000.nii": plain,
    }.items():
        scan.with_name(name).write_bytes(content)
    for name in ("nan.nii", "infinite.mha"):
        save(np.where(np.eye(9), np.nan if "nan" in name else np.inf, ones), scan.with_name(name))
    save(ones, scan.with_name("half.nrrd"))
    os.truncate("scans/half.nrrd", os.path.getsize("scans/half.nrrd") - 20)
    save(ones, scan.with_name("metres.nii"), spacing=[1e-3] * 3)
    save(ones, scan.with_name("microns.nii"), spacing=[1e4] * 3)
    nibabel.save(nibabel.Nifti1Image(np.stack([ones, ones], -1), np.eye(4)), "scans/series.nii")
    save(ones[0], scan.with_name("flat.mha"))
    scan.with_name("link.nii").symlink_to("nowhere")
    causes = {
        "cut.nii.gz": "cut short",
        "short.nii": "cut short",
        "flipped.nii.gz": "damaged",
        "empty.nii": "empty",
        "text.nii": "no NIfTI header",
        "words.mha": "header cannot be read",
        "huge.nii.gz": "30000x30000x30000",
        "vast.nrrd": "9000x9000x9000",
        "extra_0000.nii": "takes only 1",
        "twice.nii": "both channel 0",
        "nan.nii": "NaN or infinity, in 81",
        "infinite.mha": "NaN or infinity",
        "half.nrrd": "cut short",
        "metres.nii": "units",
        "microns.nii": "spacing of 10000",
        "series.nii": "4D",
        "link.nii": "nowhere",
        "flat.mha": "2D",
    }
    assert command("--disable_progress_bar") == 1
    *lines, summary = capsys.readouterr().err.splitlines()
    told = dict(line.removeprefix("tvm-ops: error: scans/").split(": ", 1) for line in lines)
    assert told.keys() == causes.keys() and "18 of 19 scans" in summary
    assert [name for name, cause in causes.items() if cause not in told[name]] == []
    assert os.listdir("masks") == ["case.nii.gz"]
    check_mask("masks/case.nii.gz")


def test_channels_must_be_whole_and_alike(make):
    case = make(**FEATURES["each normalisation"])
    for name in ("missing", "shape", "spacing"):
        for path in case.files[:3]:
            shutil.copy(path, path.with_name(path.name.replace("case", name)))
    save(np.ones((5, 6, 7), np.uint8), case.scans / "shape_0003.nii")
    save(np.ones((21, 24, 19), np.uint8), case.scans / "spacing_0003.nii", spacing=(1, 1, 1))
    with pytest.raises(ValueError, match="3 of 4 scans") as raised:
        tvm_ops.segment("model", "scans", "masks")
    missing, shape, spacing = raised.value.failures
    assert "no missing_0003" in missing and "shape_0003.nii: its shape is 5x6x7" in shape
    assert "spacing_0003.nii: its spacing is 1x1x1" in spacing
    for mask in (*raised.value.masks, *tvm_ops.segment("model", case.files[1], "one")):
        check_mask(mask, "each normalisation")


def test_an_input_is_never_overwritten(make, capsys):
    case = make(own=CASCADE)
    assert command() == 1 and "needs prev_stage_predictions" in capsys.readouterr().err
    case.files[0].rename("scans/case.nii.gz")
    Path("link").symlink_to("scans")
    before = {path: path.read_bytes() for path in Path().glob("*/case.nii.gz")}
    for masks in ("scans", "link", "previous", "scans/case.nii.gz"):
        assert command("-prev_stage_predictions", "previous", masks=masks) == 1
        assert "would overwrite the input" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in before}


def test_an_interrupted_run_leaves_whole_masks_and_is_continued(make, monkeypatch):
    (scan,), replace = make().files, Path.replace
    shutil.copy(scan, "scans/later.nii.gz")

    def interrupted(path, target):
        if target.name == "later.nii.gz":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        assert command() == 130
    assert os.listdir("masks") == ["case.nii.gz"]
    first = os.stat("masks/case.nii.gz").st_ino
    assert command("--continue_prediction") == 0 and os.stat("masks/case.nii.gz").st_ino == first
    check_mask("masks/later.nii.gz")


def test_the_next_scan_is_read_while_one_runs(make, monkeypatch):
    shutil.copy(make().files[0], "scans/later.nii.gz")
    read_scan, run, reached = pipeline.read_scan, pipeline.Pipeline.run, threading.Event()

    def reading(case, reader):
        if case.mask.name == "later.nii.gz":
            reached.set()
        return read_scan(case, reader)

    monkeypatch.setattr(pipeline, "read_scan", reading)
    monkeypatch.setattr(
        pipeline.Pipeline, "run", lambda *given: run(*given) if reached.wait(60) else "it was not read"
    )
    assert command() == 0


def test_a_preview_is_the_same_however_the_scan_is_stored(make):
    (scan,) = make(**FEATURES["nibabel reoriented"]).files
    nibabel.save(nibabel.as_closest_canonical(nibabel.load(scan)), "scans/turned.nii")
    assert command("--preview") == 0
    first, second = (
        sitk.GetArrayFromImage(sitk.ReadImage(f"masks/{name}.png")) for name in ("case", "turned")
    )
    assert_array_equal(first, second)
    coloured = first.max(-1) != first.min(-1)
    assert all(0.05 < third.mean() < 0.95 for third in np.array_split(coloured, 3, axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"own": {"preprocessor_name": "Mine"}}, "preprocessor 'Mine' is not supported"),
        ({"own": {"resampling_fn_data": "mine"}}, "resampler 'mine' is not supported"),
        ({"own": resamplers(probabilities={"order": 3})}, "probabilities resampler's order 3"),
        ({"own": resamplers(data={"blur": 1})}, "'blur' is not supported"),
        ({"own": {"normalization_schemes": ["Mine"]}}, "normalisation 'Mine'"),
        ({"own": {"inherits_from": "own"}}, "inherits from itself"),
        ({"own": {"inherits_from": "gone"}}, "lacks the entry 'gone'"),
        ({"own": {"spacing": [1, 0, 1]}}, "3 positive numbers"),
        ({"plans": {"image_reader_writer": "Tiff3DIO"}}, "reader 'Tiff3DIO'"),
        ({"plans": {"label_manager": "Mine"}}, "label manager 'Mine'"),
        ({"dataset": {"labels": 3}}, "malformed"),
    ],
)
def test_what_we_cannot_match_is_refused_by_name(make, options, message):
    make(**options)
    with pytest.raises(ValueError, match=f"^model: .*{message}"):
        tvm_ops.segment("model", "scans", "masks")


def test_on_a_cluster(make, capsys):
    from distributed import LocalCluster

    shutil.copy(make().files[0], "scans/later.nii.gz")
    Path("scans/bad.nii").touch()
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        assert command("--scheduler", cluster.scheduler_address) == 1
        assert all(worker.state.executed_count for worker in cluster.workers.values())
    assert "bad.nii: the file is empty" in capsys.readouterr().err
    for name in ("case", "later"):
        check_mask(f"masks/{name}.nii.gz")
