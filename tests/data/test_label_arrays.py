import json

import numpy as np
import pytest
from PIL import Image

from orchestrator.config.schema import PreprocessConfig, TokenizerConfig
from orchestrator.data.dataset import open_dataset
from orchestrator.data.index import build_index, index_samples, index_texts
from orchestrator.data.label_arrays import (
    LabelArrays,
    decode_image_target,
    load_label_arrays,
    read_target_directory,
    resolve_token_labels,
)
from orchestrator.data.text import TextEncoder
from orchestrator.errors import DataError
from orchestrator.tensors import TensorSpec
from tests.data.words import WORDS

TARGETS = [[0.5, 2.0], [1.0, 3.0, 4.0]]


@pytest.fixture
def index_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("index")


def index_reader(tmp_path, labels, directory, **options):
    samples = ({"x": [index], "labels": label} for index, label in enumerate(labels))
    return index_samples(tmp_path, samples, directory, **options)


@pytest.mark.parametrize("source_kind", ["reader", "directory", "list", "jsonl"])
def test_array_labels_of_any_length_are_kept(tmp_path, index_directory, source_kind):
    for index, target in enumerate(TARGETS):
        if source_kind == "directory":
            np.savez(tmp_path / f"{index}.npz", x=[index], labels=target)
            continue
        (tmp_path / f"{index}.png").touch()
        np.save(tmp_path / f"{index}.npy", target)
        with (tmp_path / "a.list").open("a") as list_file, (tmp_path / "a.jsonl").open("a") as json_file:
            print(f"{index}.png {index}.npy", file=list_file)
            print(json.dumps({"image": f"{index}.png", "target": target}), file=json_file)
    if source_kind == "reader":
        index = index_reader(tmp_path, TARGETS, index_directory, keeps_label_arrays=True)
    else:
        source = tmp_path if source_kind == "directory" else tmp_path / f"a.{source_kind}"
        index = build_index(source, index_directory, keeps_label_arrays=True)
    assert (index.label_arrays, index.labels) == (True, None)
    assert [array.tolist() for array in load_label_arrays(index_directory)] == TARGETS


def test_array_labels_are_an_error_only_for_their_user(tmp_path, index_directory):
    index = index_reader(tmp_path, TARGETS, index_directory)
    assert "needs one class a sample" in index.labels_fault
    assert load_label_arrays(index_directory) is None


def test_transcripts_stay_text(tmp_path, index_directory):
    transcripts = ["Hello, world", "007", "", "é".encode()]
    index = index_reader(tmp_path, transcripts, index_directory, keeps_label_arrays=True)
    assert (index.labels, index.label_arrays) == (["Hello, world", "007", "", "é"], False)


def test_word_tags_go_to_the_first_token_of_each_word(tmp_path, index_directory):
    pytest.importorskip("tokenizers")
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS, "##s"]))
    records = [
        {"tokens": ["films", "\u200b", "good"], "ner_tags": ["B", "O", "I"]},
        {"tokens": ["a", "films", "a", "films", "bad"], "ner_tags": ["O", "B", "O", "I", "B"]},  # truncated
    ]
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    index = index_texts(source, [], index_directory, keeps_label_arrays=True)
    input_specs = [TensorSpec("input_ids", "int64", (1, 7))]
    encoder = TextEncoder(tmp_path / "vocab.txt", TokenizerConfig(), input_specs)
    dataset = open_dataset("data", source, index, index_directory, input_specs, text_encoder=encoder)
    tags = load_label_arrays(index_directory)
    aligned = LabelArrays(2, lambda sample_index: dataset.align_tags(tags[sample_index], sample_index))
    assert dataset[0]["input_ids"].tolist() == [[2, 6, 8, 4, 3, 1, 1]]
    assert np.array(resolve_token_labels(aligned, 3, ["O", "B", "I"])).tolist() == [
        [-100, 1, -100, 2, -100, -100, -100],
        [-100, 0, 1, -100, 0, 2, -100],
    ]
    with pytest.raises(DataError, match=r"tags are names .* model\.tags"):
        resolve_token_labels(aligned, 3, None)


def test_token_label_outside_the_classes_is_an_error():
    with pytest.raises(DataError, match=r"sample 0 has the token label 3, but .* from 0 to 2"):
        resolve_token_labels(LabelArrays(1, lambda _: np.array([-100, 3])), 3, None)


def test_image_target_is_preprocessed_like_the_input_at_the_size_of_the_output(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    targets = read_target_directory(tmp_path, ["low/a.jpg"])
    actual = decode_image_target(targets[0], PreprocessConfig(size=2, color="bgr", divisor=255), (3, 8, 8))
    np.testing.assert_allclose(actual, pixels.transpose(2, 0, 1)[::-1] / 255, rtol=1e-6)
    with pytest.raises(DataError, match=r"no target for b\.jpg"):
        read_target_directory(tmp_path, ["a.jpg", "b.jpg"])
