import numpy as np
import pytest

from orchestrator.data.loader import BatchLoader
from orchestrator.errors import DataError, ModelError

SAMPLES = [{"x": np.array([[index]])} for index in range(10)]
SAMPLE_INDICES = [9, 8, 7, 6, 5, 4, 3]


def list_values(inputs):
    return inputs["x"].ravel().tolist()


def run_model(inputs):
    return {"doubled": 2 * inputs["x"], "unbatched": np.arange(11)}


@pytest.mark.parametrize("parallel_reads", [False, True])
@pytest.mark.parametrize(
    ("padding", "expected"), [("repeat_last", [4, 3, 3, 3, 3]), ("cycle", [4, 3, 4, 3, 4]), ("none", [4, 3])]
)
def test_loader_pads_only_the_short_batch(padding, expected, parallel_reads):
    loader = BatchLoader(SAMPLES, SAMPLE_INDICES, 5, padding, parallel_reads)
    first, last = loader
    assert (list_values(first.inputs), first.padding_count) == ([9, 8, 7, 6, 5], 0)
    assert (list_values(last.inputs), last.padding_count) == (expected, len(expected) - 2)
    assert (len(loader), last.sample_indices, list_values(loader[1].inputs)) == (2, [4, 3], expected)


def test_take_batches_truncates_sample_indices():
    loader = BatchLoader(SAMPLES, SAMPLE_INDICES, 3)
    assert len(loader) == 3
    assert loader.take_batches(2).batch_indices == [[9, 8, 7], [6, 5, 4]]
    assert loader.take_batches(100).sample_indices == SAMPLE_INDICES


def test_load_example_repeats_the_first_sample():
    assert list_values(BatchLoader(SAMPLES, SAMPLE_INDICES, 3).load_example()) == [9, 9, 9]


def test_load_batch_rejects_samples_of_different_shapes():
    samples = [{"x": np.ones((1, length, 2))} for length in (3, 5)]
    with pytest.raises(DataError, match=r"'x' is \[3, 2\] in one and \[5, 2\] in another"):
        BatchLoader(samples, [0, 1], 2).load_batch([0, 1])


@pytest.mark.parametrize("padding", ["repeat_last", "cycle", "none"])
@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_run_by_sample_drops_padding_and_repeats_unbatched_outputs(batch_size, padding):
    outputs = list(BatchLoader(SAMPLES, SAMPLE_INDICES, batch_size, padding).run_by_sample(run_model))
    assert [sample["doubled"].tolist() for sample in outputs] == [[[2 * index]] for index in SAMPLE_INDICES]
    assert {sample["unbatched"].shape for sample in outputs} == {(11,)}


def test_strict_run_by_sample_rejects_unbatched_output_unless_batch_size_is_one():
    assert len(list(BatchLoader(SAMPLES, SAMPLE_INDICES).run_by_sample(run_model, strict=True))) == 7
    with pytest.raises(ModelError, match=r"'unbatched' has the shape \[11\] for a batch of 2.*batch_size=1"):
        list(BatchLoader(SAMPLES, SAMPLE_INDICES, 2).run_by_sample(run_model, strict=True))
