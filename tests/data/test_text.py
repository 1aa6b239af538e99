import csv

import pytest

from orchestrator.config.schema import TokenizerConfig
from orchestrator.data.text import TextEncoder, resolve_tokenizer_file
from orchestrator.data.text_tables import TextTable
from orchestrator.errors import DataError
from orchestrator.tensors import TensorSpec
from tests.data.words import WORDS, save_tokenizer

pytest.importorskip("tokenizers")


def read_texts(path, columns):
    return TextTable(path, columns).read_samples()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", '\ufeffidx\tsentence\tlabel\r\n0\t"é, b\t1\r\n\r\n'),
        ("a.csv", 'Label,Text\n1,"""é, b"\n'),
        ("a.jsonl", '{"text": "\\"é, b", "label": 1}\n\n'),
    ],
)
def test_read_texts_gives_same_sample_in_any_format(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_texts(tmp_path / name, [])) == [(['"é, b'], "1")]


def test_read_texts_requires_columns_for_unknown_headings(tmp_path):
    (path := tmp_path / "a.tsv").write_text("title\tbody\nx\ty\n")
    with pytest.raises(DataError, match=r"\['title', 'body'\].*model\.text\.columns"):
        list(read_texts(path, []))
    assert list(read_texts(path, ["body", "title"])) == [(["y", "x"], None)]


def encode_texts(directory, texts, length, names=("input_ids",), **settings):
    input_specs = [TensorSpec(name, "int64", ("batch", length)) for name in names]
    encoder = TextEncoder(
        save_tokenizer(directory / "tokenizer.json"), TokenizerConfig(**settings), input_specs
    )
    return [values[0].tolist() for values in encoder(texts).values()]


def test_encoder_pads_text_pair_to_static_length(tmp_path):
    assert encode_texts(tmp_path, ["good", "bad"], 6, ["segment_ids", "input_mask", "input_ids"]) == [
        [0, 0, 0, 1, 1, 0],
        [1, 1, 1, 1, 1, 0],
        [2, 4, 3, 5, 3, 1],
    ]


def test_encoder_truncates_before_last_special_token(tmp_path):
    assert encode_texts(tmp_path, ["a good good film"], "tokens", max_length=4) == [[2, 7, 4, 3]]
    assert encode_texts(tmp_path, ["a"], "tokens", pad=False) == [[2, 7, 3]]


@pytest.mark.parametrize(("extra_tokens", "first_id"), [([], 4), (["Good"], 9)], ids=["uncased", "cased"])
def test_encoder_accepts_bert_vocabulary(tmp_path, extra_tokens, first_id):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*WORDS, "##s", *extra_tokens, ""]).encode())
    input_specs = [TensorSpec(name, "int64", ("batch", 9)) for name in ("input_ids", "segment_ids")]
    inputs = TextEncoder(resolve_tokenizer_file(str(tmp_path)), TokenizerConfig(), input_specs)(
        ["Good films", "bad!"]
    )
    assert inputs["input_ids"].tolist() == [[2, first_id, 6, 8, 3, 5, 0, 3, 1]]
    assert inputs["segment_ids"].tolist() == [[0, 0, 0, 0, 0, 1, 1, 1, 0]]


def test_read_texts_accepts_long_cell_and_restores_csv_limit(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text(f"text\n{'a' * 10**6}")
    assert list(read_texts(tmp_path / "a.csv", [])) == [(["a" * 10**6], None)]
    assert csv.field_size_limit() == limit


def test_encoder_rejects_input_that_tokenizer_cannot_produce(tmp_path):
    with pytest.raises(DataError, match="takes 'position_ids'"):
        encode_texts(tmp_path, ["a"], 4, ["input_ids", "position_ids"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "sentence;label\ngood, warm;1\n"),
        ("a.csv", 'Reviews\n\nsentence,label\n   \n"good, warm",1\n,\n'),
        ("a.tsv", '"sentence"\t"label"\n"good, warm"\t"1"\n'),
    ],
)
def test_read_texts_detects_spreadsheet_dialects(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert list(read_texts(tmp_path / name, [])) == [(["good, warm"], "1")]


@pytest.mark.parametrize("texts", [['he said "great"', "plain", 'a 12" record'], ["two\nlines", "a\ttab"]])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_tsv_with_csv_quoting_is_unquoted(tmp_path, texts, line_ending):
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator=line_ending).writerows(
            [["text", "label"], *([text, 1] for text in texts)]
        )
    assert list(read_texts(path, [])) == [([text], "1") for text in texts]


@pytest.mark.parametrize("texts", [['"whole"'], ['"opened', 'closed"'], ['"a ""b"" c"', 'he said "so"']])
def test_tsv_without_csv_quoting_keeps_literal_quotes(tmp_path, texts):
    (path := tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert list(read_texts(path, [])) == [([text], "1") for text in texts]


def test_tsv_with_carriage_return_line_ends_is_unquoted(tmp_path):
    (path := tmp_path / "a.tsv").write_bytes(b'text\tlabel\r"a ""b"""\t1\r')
    assert list(read_texts(path, [])) == [(['a "b"'], "1")]


def test_bert_vocabulary_keeps_special_tokens_and_ids_after_duplicate_line(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("\n".join([*WORDS, "good", "[MASK]", "plot"]))
    encoder = TextEncoder(path, TokenizerConfig(pad=False), [TensorSpec("input_ids", "int64", (1, "tokens"))])
    assert encoder(["good [MASK] plöt"])["input_ids"].tolist() == [[2, 8, 9, 10, 3]]


def test_encoder_rejects_vocabulary_without_bert_special_tokens(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("good\nbad\n")
    with pytest.raises(DataError, match=r"vocab\.txt: it has no line \[CLS\]"):
        TextEncoder(path, TokenizerConfig(), [TensorSpec("input_ids", "int64", (1, 4))])
