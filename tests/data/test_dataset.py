import numpy as np
import pytest
from PIL import Image

from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.dataset import DecodedDataset, MemoryDataset, open_dataset, write_decoded_samples
from orchestrator.data.images import ResizeTransform
from orchestrator.data.index import build_index, index_texts
from orchestrator.data.records import RecordFile
from orchestrator.errors import DataError
from orchestrator.tensors import TensorSpec

X_SPEC = TensorSpec("x", "float32", ("batch", 3, 4, 6))
IDS_SPEC = TensorSpec("ids", "int32", ("batch", 2))
VALUES = np.random.default_rng(0).normal(size=(5, 3, 4, 6)).astype(np.float32)


@pytest.fixture
def create_dataset(tmp_path):
    """Open an existing path, or an array or a dictionary of arrays after saving it."""

    def save_and_open(data, input_specs=(X_SPEC,), preprocess=None):
        source = data
        if isinstance(data, dict):
            np.savez_compressed(source := tmp_path / "data.npz", **data)
        elif isinstance(data, np.ndarray):
            np.save(source := tmp_path / "data.npy", data)
        index = build_index(source, tmp_path)
        return open_dataset("model.calib_data", source, index, tmp_path, list(input_specs), preprocess)

    return save_and_open


def test_array_dataset_binds_inputs_by_name(create_dataset):
    input_specs = [X_SPEC, TensorSpec("im_info", "float32", ("batch", 2)), IDS_SPEC]
    ids = np.arange(10).reshape(5, 2)
    inputs = create_dataset({"ids": ids, "labels": range(5), "im_info": -ids, "x": VALUES}, input_specs)[2]
    assert [(name, values.dtype) for name, values in inputs.items()] == [
        (spec.name, spec.dtype) for spec in input_specs
    ]
    assert (inputs["ids"].tolist(), inputs["im_info"].tolist()) == ([[4, 5]], [[-4, -5]])


def test_array_dataset_lists_arrays_that_are_neither_inputs_nor_labels(create_dataset):
    assert create_dataset({"x": VALUES, "y": range(5), "Labels": range(5)}).unused_arrays == ["y"]


@pytest.mark.parametrize(
    "data",
    [
        VALUES.astype(np.float64),
        np.asfortranarray(VALUES),
        VALUES.astype(">f4"),
        VALUES[:, None],
        {"any": VALUES},
    ],
)
def test_array_dataset_has_same_values_and_ids_for_any_encoding(create_dataset, data):
    expected_ids = create_dataset(VALUES).index.ids
    dataset = create_dataset(data)
    actual = dataset[3]["x"]
    assert (actual.dtype, actual.flags.c_contiguous) == (np.float32, True)
    assert actual.tolist() == VALUES[3:4].tolist()
    assert dataset.index.ids == expected_ids


@pytest.mark.parametrize("labels", [[1, 0, 2, 2, 1], [[1], [0], [2], [2], [1]], np.eye(3)[[1, 0, 2, 2, 1]]])
def test_npz_labels_may_be_scalars_columns_or_one_hot(create_dataset, labels):
    assert create_dataset({"x": VALUES, "labels": labels}).index.labels == list("10221")


def corrupt_sample_3(value):
    values = VALUES.astype(np.float64)
    values[3, 1, 1, 1] = value
    return values


@pytest.mark.parametrize(
    ("data", "input_specs", "message"),
    [
        (
            VALUES.transpose(0, 2, 3, 1),
            [X_SPEC],
            r"'x' the shape \[4, 6, 3\], .* \[3, 4, 6\].*transpose\(0, 3, 1, 2\)",
        ),
        (corrupt_sample_3(np.nan), [X_SPEC], "sample 3 of .*data.npy has a NaN or an infinity in input 'x'"),
        (corrupt_sample_3(-np.inf), [X_SPEC], "sample 3 of"),
        (corrupt_sample_3(1e300), [X_SPEC], "sample 3 of"),
        (np.full((5, 2), 2**40), [IDS_SPEC], "cannot hold as int32"),
        (np.full((5, 2), "a"), [IDS_SPEC], "not numbers"),
        ({"x": VALUES, "id": VALUES}, [X_SPEC, IDS_SPEC], "no array for the input 'ids'"),
        ({"x": VALUES, "labels": [1]}, [X_SPEC], "lengths are {'x': 5, 'labels': 1}"),
        ({"x": VALUES, "labels": 1}, [X_SPEC], "'labels' is a scalar"),
        ({"x": np.array([[1], [1, 2]], object)}, [X_SPEC], "not a NumPy array of numbers"),
        (VALUES[:0], [X_SPEC], "0 samples"),
        ({}, [X_SPEC], "0 samples"),
    ],
)
def test_invalid_arrays_raise_error_that_names_the_cause(create_dataset, data, input_specs, message):
    with pytest.raises(DataError, match=message):
        create_dataset(data, input_specs)[3]


@pytest.mark.parametrize("data", [VALUES, {"x": VALUES}])
def test_truncated_array_file_error_names_the_file(create_dataset, data):
    source = create_dataset(data).source
    source.write_bytes(source.read_bytes()[:300])
    with pytest.raises(DataError, match=source.name):
        create_dataset(source)


@pytest.mark.parametrize(
    ("shape", "preprocess", "message"),
    [
        ((3, 4, 6), None, "need preprocessing"),
        ((3, "height", "width"), PreprocessConfig(), r"height, width\]. Set model.preprocess.size="),
        ((3, 9, 9), PreprocessConfig(size=8), r"a.png gives input 'x' .* Set model.preprocess.size=9"),
        ((1, 4, 6), PreprocessConfig(), "Set model.preprocess.color=gray"),
        ((4, 6, 3), PreprocessConfig(), "Set model.preprocess.layout=nhwc"),
        (("height", "width", 3), PreprocessConfig(), "Set model.preprocess.layout=nhwc"),
        ((3, 4, 6), PreprocessConfig(layout="nhwc"), "Set model.preprocess.layout=nchw"),
        ((72,), PreprocessConfig(), "Use a .npz file"),
    ],
)
def test_image_shape_mismatch_names_the_setting_to_change(
    create_dataset, tmp_path, shape, preprocess, message
):
    Image.new("RGB", (5, 5)).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=message):
        create_dataset(tmp_path, [TensorSpec("x", "float32", (1, *shape))], preprocess)[0]


@pytest.mark.parametrize("data", [VALUES.astype(np.float64), {"x": VALUES, "labels": np.arange(5)}])
def test_memory_dataset_equals_dataset_of_the_saved_file(create_dataset, data):
    actual, expected = MemoryDataset("calib_data", data, [X_SPEC]), create_dataset(data)
    assert (len(actual), actual.index) == (5, expected.index)
    np.testing.assert_array_equal(actual[4]["x"], expected[4]["x"], strict=True)


def test_memory_dataset_error_names_the_argument_and_sample():
    with pytest.raises(DataError, match="calib_data: sample 3 of <memory> has a NaN"):
        MemoryDataset("calib_data", corrupt_sample_3(np.nan), [X_SPEC])[3]


@pytest.mark.parametrize("data", [[VALUES[0], VALUES[1, :2]], iter(VALUES), {"x": None}])
def test_memory_dataset_rejects_values_that_are_not_arrays(data):
    with pytest.raises(DataError, match="calib_data: expected a path, an array or a mapping"):
        MemoryDataset("calib_data", data, [X_SPEC])


def test_memory_dataset_preserves_edits_to_copy_on_write_memmap(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    array = np.load(tmp_path / "a.npy", mmap_mode="c")
    array[:] = 7
    assert (MemoryDataset("calib_data", array, [X_SPEC])[2]["x"] == 7).all()
    assert (array == 7).all()


def test_text_dataset_passes_text_pair_to_encoder(tmp_path):
    (source := tmp_path / "a.csv").write_text("premise,hypothesis\né,abc\n", encoding="utf-8")
    dataset = open_dataset(
        "data",
        source,
        index_texts(source, [], tmp_path),
        tmp_path,
        [IDS_SPEC],
        text_encoder=lambda texts: {"ids": np.array([[len(text) for text in texts]])},
    )
    np.testing.assert_array_equal(dataset[0]["ids"], np.int32([[1, 3]]), strict=True)


def test_decoded_dataset_stores_uint8_pixels_and_transform(create_dataset, tmp_path):
    Image.new("RGB", (12, 4), (10, 20, 30)).save(tmp_path / "a.png")
    preprocess = PreprocessConfig(resize="letterbox", divisor=255, inputs={"ids": "original_size"})
    original = create_dataset(tmp_path, [IDS_SPEC, X_SPEC], preprocess)
    write_decoded_samples(path := tmp_path / "samples.bin", original, [0])
    assert [array.dtype for array in RecordFile(path)[0]] == [np.int32, np.uint8, np.int64]
    decoded = DecodedDataset(path, original.input_specs, original.preprocess)
    assert decoded.load_sample(0).transform == ResizeTransform(0, 1, 6, 2, 6, 4, 12, 4)
    assert list(decoded[0]) == ["ids", "x"]
    for name, expected in original[0].items():
        np.testing.assert_array_equal(decoded[0][name], expected, strict=True)


def test_decoded_dataset_of_arrays_keeps_selected_samples_without_transform(create_dataset, tmp_path):
    original = create_dataset(VALUES, preprocess=PreprocessConfig(divisor=255))
    write_decoded_samples(path := tmp_path / "samples.bin", original, [4, 1])
    decoded = DecodedDataset(path, original.input_specs, original.preprocess)
    assert (len(decoded), decoded.load_sample(0).transform) == (2, None)
    np.testing.assert_array_equal(decoded[1]["x"], VALUES[1:2], strict=True)
