import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.malformed import mutations
from support.paths import FROZEN
from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.workloads.files import layers_of, to_text

SAMPLE = FROZEN / "workloads_format_1.json"
TEXT = SAMPLE.read_text()
ENTRIES = json.loads(TEXT)


def read(folder, content):
    path = folder / "layers.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return layers_of(path)


def test_format_1_keeps_its_meaning():
    stem, up, maximum, average, kernel = layers_of(SAMPLE)
    axes = (Axis(6, 6, 3, 1, 1, 1), Axis(7, 4, 3, 1, 2, 0), Axis(8, 4, 3, 2, 1, 1))
    assert stem.problems["forward"] == Conv(
        "forward",
        2,
        4,
        8,
        axes,
        2,
        "NDHWC",
        "NCDHW",
        "DHWIO",
        epilogue=Epilogue("float32", activation=Activation("leaky_relu", 0.5)),
    )
    assert (stem.name, stem.family, stem.algorithm) == ("stem", "cube", "direct")
    assert list(stem.problems) == ["forward", "data", "weights", "bias"]
    axes = (Axis(), Axis(12, 5, 3, 2), Axis(12, 5, 3, 2))
    types = {"x_dtype": "int8", "y_dtype": "uint8", "weight_dtype": "int8"}
    assert up.problems == {"forward": Conv("data", 1, 3, 8, axes, epilogue=Epilogue(scaled=True), **types)}
    assert [problem.outputs[-1].shape for problem in maximum.problems.values()] == [
        (1, 8, 3, 3, 3),
        (1, 8, 8, 8, 8),
    ]
    assert (average.problems["data"].divisor, average.problems["data"].y.shape) == (3, (1, 2, 1, 1, 5))
    assert kernel.problems["run"].outputs[0].shape == (3,)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "\r\n" + TEXT.replace("\n", "\r\n\r\n"),
        TEXT.replace('"kernel":', '"Kernel":').replace("conv3d", "Conv3D").replace("NDHWC", "ndhwc"),
        TEXT.replace('"batch": 2', '"batch": 2.0, "passes": null'),
        f'{{"format": 1, "layers": {TEXT}}}',
        to_text(layers_of(SAMPLE)),
    ],
    ids=["byte-order mark", "UTF-16", "blank CRLF lines", "letter case", "data frame", "wrapped", "saved"],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, content):
    assert read(tmp_path, content) == layers_of(SAMPLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            TEXT.replace('"stride": 2', '"strides": 2'),
            r"layer 2 \('up'\): .*'strides'; did you mean 'stride'",
        ),
        (TEXT.replace('"max_pool3d"', '"maxpool3d"'), "layer 3: op must be .*did you mean 'max_pool3d'"),
        (TEXT.replace('"op": "conv3d"', '"opp": "conv3d"'), "layer 1 .*'op' is missing.*opp"),
        (TEXT.replace('"in_channels": 5, ', ""), "max_pool3d needs the key 'in_channels'"),
        (TEXT.replace('"batch": 2', '"batch": 2, "batch": 3'), "'batch' is given twice"),
        (TEXT.replace('"batch": 2', '"batch": "2"'), "batch must be an integer, not '2'"),
        (TEXT.replace('"argmax"', '"weights"'), "passes must be one of 'forward', 'argmax'"),
        (TEXT.replace("[8, 8, 8]", "[99999, 99999, 99999]"), "the limits are"),
        (TEXT.replace('"channels": 3', '"channels": 0'), "computes does not describe a kernel"),
        (TEXT[:-20], "is not valid JSON.*line 6"),
        ("", "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        (" " * (17 << 20), "larger than a workload file may be"),
        (json.dumps(ENTRIES[0]), "must hold a list of layers"),
        ('{"format": 2, "layers": []}', "has format 2.*upgrade"),
    ],
    ids=lambda value: value[:30] if len(value) < 70 else "",
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"layers.json.*{message}"):
        read(tmp_path, content)


@settings(max_examples=400)
@given(st.sampled_from(ENTRIES).flatmap(mutations))
def test_any_entry_is_refused_clearly_or_survives_saving(entry):
    try:
        layers = layers_of([entry])
    except ValueError as error:
        assert str(error).startswith("layer 1")
    else:
        assert layers_of(json.loads(to_text(layers))) == layers
