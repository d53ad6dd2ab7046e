"""A model file is data: a bad one gets a quick error that names the cause."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import tvm_ops
from support.onnx_models import OPEN, Sketch, saved, unet
from support.paths import ROOT
from tvm_ops.onnx.document import read_document
from tvm_ops.onnx.parsing import parsed


def refusal(path):
    with pytest.raises(ValueError) as caught:
        tvm_ops.load_model(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = saved(unet, tmp_path)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        assert "ONNX model" in refusal(path)


def test_every_unsupported_operator_is_in_one_message(tmp_path):
    s = Sketch()
    x = s.input("x", OPEN)
    y = s.Mystery(s.Det(s.Det(x, name="first")), domain="com.example")
    y = s.BatchNormalization(y, *[[1.0]] * 4, training_mode=1)
    _, where = s.Dropout(x, outputs=2)
    s.Unique(x)  # nothing needs it
    message = refusal(s.save(tmp_path / "m.onnx", y, where, s.Conv(x, x), s.Relu(x, new=1)))
    for part in (
        "Det (node 'first' and 1 more)", "com.example::Mystery", "BatchNormalization with training_mode=1",
        "Dropout with its output number 2", "Conv with a weight that is not constant",
        "Relu with the attribute 'new'",
    ):  # fmt: skip
        assert part in message
    assert "Unique" not in message


def doubling(s, x):
    size = s.Shape(x)
    for _ in range(60):
        size = s.Mul(size, s.Add(size, [1]))
    return s.Reshape(x, size)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s, x: s.Add(x, s.Relu("add1")), "cycle through node"),
        (lambda s, x: s.Conv(x, "lost", name="a"), "tensor 'lost' is missing, and node 'a' (Conv) needs it"),
        (
            lambda s, x: s.Conv(x, s.weight(4, 3, 1, 1, 1), name='"\n*/'),
            "node '\"\\n*/' (Conv): a weight of shape",
        ),
        (lambda s, x: s.Conv(x, s.weight(4, 1, 3, 3)), "does not fit an input of 5 axes"),
        (
            lambda s, x: s.Conv(x, s.weight(4, 1, 3, 3, 3), strides=[0, 1, 1]),
            "strides must be 3 numbers from 1",
        ),
        (lambda s, x: s.Conv(x, s.weight(4, 1, 3, 3, 3), group="2"), "group has the wrong type"),
        (lambda s, x: s.Conv(x), "missing a required argument: 'weight'"),
        (lambda s, x: s.MaxPool(x, kernel_shape=[2**20] * 3), "taps"),
        (lambda s, x: s.Add(x, s.ConstantOfShape([2**20] * 3)), "too"),
        (lambda s, x: s.Reshape(x, s.Range(0, 2**50, 1)), "too large"),
        (lambda s, x: s.Reshape(x, s.Gather(s.Shape(x), [7])), "out of bounds"),
        (doubling, "so intricate"),
    ],
)
def test_a_malformed_graph_is_refused(build, message, tmp_path):
    sketch = Sketch()
    assert message in refusal(sketch.save(tmp_path / "m.onnx", build(sketch, sketch.input("x", OPEN))))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((1, 1, 2**40, 1, 1), np.float32, "at most"),
        ((1, 1, 2**20, 2**20, 2**20), np.float32, "too many elements"),
        (None, np.float32, "number of axes"),
        (OPEN, np.complex64, "complex64"),
    ],
)
def test_an_input_that_cannot_be_is_refused(shape, dtype, message, tmp_path):
    sketch = Sketch()
    found = refusal(sketch.save(tmp_path / "m.onnx", sketch.Relu(sketch.input("scan", shape, dtype))))
    assert "input 'scan'" in found and message in found


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "outside the model's folder"),
        ({"location": "{outside}"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "pipe"}, "no file 'pipe'"),
        ({"location": "inside", "offset": "8"}, "cut short"),
        ({"location": "inside", "offset": "-1"}, "an offset and a length"),
        ({"location": "inside", "length": "8"}, "takes 16 bytes, and 8 are stored"),
    ],
)
def test_external_data_comes_only_from_whole_files_in_the_models_folder(entries, message, tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    for file in (outside, folder / "inside"):
        file.write_bytes(bytes(16))
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    s = Sketch()
    model = s.model(s.Conv(s.input("x", OPEN), s.weight(4, 1, 1, 1, 1)))
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value.format(outside=outside))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    assert message in refusal(folder / "m.onnx")


def test_a_model_and_its_data_may_be_links_into_one_other_folder(tmp_path):
    """As in Hugging Face's cache."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    s = Sketch()
    model = s.model(s.Conv(s.input("x", OPEN), weight := s.weight(4, 1, 1, 1, 1)))
    onnx.save(model, snapshot / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name, blob in (("m.onnx", "12ab"), ("data", "34cd")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert (read_document(snapshot / "m.onnx").constants["stored0"] == weight).all()
    (blobs / "34cd").rename(tmp_path / "outside")
    (blobs / "34cd").symlink_to("../outside")
    assert "outside the model's folder" in refusal(snapshot / "m.onnx")


def test_mutated_models_are_refused_or_read_whole():
    done = subprocess.run(
        [sys.executable, "-m", "long.fuzz_onnx", "1000"], capture_output=True, text=True,
        cwd=ROOT / "tests", env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert 50 < int(done.stdout.split()[0]) < 950


def test_large_weights_are_read_as_protobuf_reads_them(tmp_path):
    """Or refused where it refuses: in a file that is whole, cut, or changed near the start of a field."""
    s, path, random = Sketch(), tmp_path / "m.onnx", np.random.default_rng(0)
    model = s.model(s.Sum(s.input("x", OPEN), s.weight(20_000), s.weight(3), s.weight(2, 10_000)))
    model.graph.initializer[0].doc_string = "after its data"
    whole = model.SerializeToString()
    starts = [0, *(whole.index(each.raw_data) - 25 for each in model.graph.initializer)]
    for trial in range(1000):
        content = bytearray(whole)
        if trial:
            content[random.choice(starts) + random.integers(25)] = random.integers(256)
        path.write_bytes(content := content[: random.integers(1, len(whole)) if trial % 20 == 1 else None])
        try:
            wanted = onnx.ModelProto.FromString(bytes(content))
        except DecodeError:
            with pytest.raises(ValueError, match="damaged"):
                parsed(path)
            continue
        got, raw = parsed(path)
        assert trial or list(raw) == [0, 2]
        for number, data in raw.items():
            got.graph.initializer[number].raw_data = data.tobytes()
        assert got.SerializeToString() == wanted.SerializeToString(), trial
