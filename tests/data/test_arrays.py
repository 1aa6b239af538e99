import numpy as np
import pytest

from orchestrator.data.dataset import open_dataset
from orchestrator.data.index import build_index, has_model_inputs
from orchestrator.data.loader import BatchLoader
from orchestrator.errors import DataError
from orchestrator.tensors import TensorSpec

VALUES = np.arange(24, dtype="<f4").reshape(2, 3, 2, 2)
BATCH_FILE_BYTES = np.array(VALUES.shape, "<i4").tobytes() + VALUES.tobytes()


def open_source(source, *sample_shape):
    input_specs = [TensorSpec("x", "float32", ("n", *sample_shape))]
    return open_dataset("data", source, build_index(source, source.parent), source.parent, input_specs)


def load_first_two(dataset):
    return BatchLoader(dataset, [0, 1], 2)[0].inputs


@pytest.mark.parametrize(
    ("label_bytes", "labels"), [(b"", None), (np.array([7, 1], "<f4").tobytes(), ["7.0", "1.0"])]
)
def test_batch_file_is_read_with_or_without_labels(tmp_path, label_bytes, labels):
    (tmp_path / "calib0.batch").write_bytes(BATCH_FILE_BYTES + label_bytes)
    dataset = open_source(tmp_path / "calib0.batch", 3, 2, 2)
    assert np.array_equal(load_first_two(dataset)["x"], VALUES)
    assert dataset.index.labels == labels
    assert has_model_inputs(tmp_path)


@pytest.mark.parametrize("content", [b"", BATCH_FILE_BYTES[:-4], BATCH_FILE_BYTES + b"x", b"\xff" * 32])
def test_corrupt_batch_file_error_names_the_file(tmp_path, content):
    (tmp_path / "batch0").write_bytes(content)
    with pytest.raises(DataError, match="batch0 is not a complete batch file"):
        open_source(tmp_path / "batch0", 3, 2, 2)


def test_array_directory_allows_variable_lengths_but_not_in_one_batch(tmp_path):
    (directory := tmp_path / "clips").mkdir()
    for length in (3, 5):
        np.savez(directory / f"{length}.npz", x=np.ones((length, 2)), labels=length)
    dataset = open_source(directory, "time", 2)
    assert [dataset[sample_index]["x"].shape for sample_index in (0, 1)] == [(1, 3, 2), (1, 5, 2)]
    assert dataset.index.labels == ["3", "5"]
    with pytest.raises(DataError, match=r"'x' is \[3, 2\] in one and \[5, 2\] in another"):
        load_first_two(dataset)
