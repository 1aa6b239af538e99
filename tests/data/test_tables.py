"""The table reader, through its two users: tables of texts and lists of images."""

import contextlib
import csv
import io
import json
import random

import pytest

from orchestrator.config.schema import TableConfig
from orchestrator.data.listing import list_images, read_image_list
from orchestrator.data.text_tables import TextTable
from orchestrator.errors import DataError

SAMPLES = [(["good"], "1"), (["bad"], "0")]


@pytest.fixture
def open_table(tmp_path):
    def write_and_open(name, text, columns=(), **settings):
        (tmp_path / name).write_bytes(text.encode())
        return TextTable(tmp_path / name, columns, TableConfig(**settings))

    return write_and_open


@pytest.fixture
def read_list(tmp_path):
    for name in ("a.jpg", "b c.jpg", "#1.jpg"):
        (tmp_path / name).touch()

    def write_and_read(text, name="list.txt", **settings):
        (tmp_path / name).write_bytes(text.encode())
        return list_images(tmp_path / name, TableConfig(**settings))

    return write_and_read


@pytest.mark.parametrize("heading", ["sentiment", "gold_label", "class_id", "Class ID", "LABEL"])
def test_conventional_label_column_is_used(open_table, heading):
    table = open_table("a.csv", f"source,text,{heading}\nweb,good,1\nweb,bad,0\n")
    assert list(table.read_samples()) == SAMPLES
    assert table.label_source == f"column {heading!r}"


@pytest.mark.parametrize("heading", ["category", "target"])
def test_label_heading_wins_over_a_column_to_its_left(open_table, read_list, heading):
    assert list(open_table("a.csv", f"{heading},text,label\n7,good,1\n8,bad,0\n").read_samples()) == SAMPLES
    assert read_list(f"{heading},path,label\n7,a.jpg,1\n") == [("a.jpg", "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,stars\ngood,1\n", "column 'stars' could be the label. Set model.table.label_column"),
        ("text,class,target\ngood,1,0\n", "columns 'class' and 'target' could each be the label"),
        ("text,label\ngood,\nbad,\n", "the label column 'label' is empty"),
        ("text,label\n\ngood,1\nbad\n", "line 4: the sample has no label in column 'label'"),
    ],
)
def test_unreadable_labels_are_reported_and_texts_are_kept(open_table, text, message):
    table = open_table("a.csv", text)
    assert message in table.label_error
    assert next(table.read_samples()) == (["good"], None)


@pytest.mark.parametrize("label_column", ["stars", "Stars", 3, "3"])
def test_label_column_setting_selects_by_heading_or_number(open_table, label_column):
    table = open_table("a.csv", "text,label,stars\ngood,7,1\nbad,7,0\n", label_column=label_column)
    assert list(table.read_samples()) == SAMPLES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('text,label\ngood,1\n"bad,0\nfine,1\n', "line 3: a quote that opens a cell is not closed"),
        ('text,label\n"bad,0\nfine,1\n"a, b",1\n', "line 2: a quote that opens a cell is not closed"),
        ('text,label\n"bad,0\nfine,1\na 12",1\n', "line 2: a quote opens here and closes on line 4"),
        ('text,label\n"bad,neg\na 12",pos\n', "line 2: a quote opens here and closes on line 3"),
    ],
)
def test_unclosed_quote_is_an_error_with_its_line_and_setting(open_table, text, message):
    with pytest.raises(DataError, match=f"{message}.*model.table.quoting=none"):
        open_table("a.csv", text)


def test_quoting_setting_resolves_rows_that_could_be_one_cell(open_table):
    text = 'text,label\n"bad,0\na 12",1\n'
    assert list(open_table("a.csv", text, quoting="none").read_samples()) == [
        (['"bad'], "0"),
        (['a 12"'], "1"),
    ]
    assert list(open_table("a.csv", text, quoting="csv").read_samples()) == [(["bad,0\na 12"], "1")]


def test_row_with_an_unquoted_delimiter_is_an_error_with_its_line(open_table):
    with pytest.raises(DataError, match="line 3: the row has 3 cells, but the header has 2"):
        open_table("a.csv", "text,label\nbad,0\ngood, warm,1\n")


def test_total_row_is_skipped_and_recorded_where_it_cannot_be_a_sample(open_table, read_list):
    table = open_table("a.csv", "id,text,label\n1,good,1\n2,bad,0\nTotal,,1\n")
    assert (list(table.read_samples()), table.skipped_lines) == (SAMPLES, [4])
    assert read_list("a.jpg,1\nTotal,1\n") == [("a.jpg", "1")]


def test_total_row_is_recognized_with_a_remark_in_parentheses(open_table):
    with pytest.raises(DataError, match=r"line 4: .*model\.table\.total_row=true"):
        open_table("a.csv", "text,label\ngood,1\nbad,0\nTotal (2 rows),1\n")


def test_total_row_that_could_be_a_sample_needs_the_setting(open_table):
    text = "text,label\ngood,1\nbad,0\nTotal,1\n"
    with pytest.raises(DataError, match=r"line 4: .*model\.table\.total_row=true"):
        open_table("a.csv", text)
    assert list(open_table("a.csv", text, total_row=True).read_samples()) == SAMPLES
    assert list(open_table("a.csv", text, total_row=False).read_samples()) == [*SAMPLES, (["Total"], "1")]
    assert len(list(open_table("a.csv", "text,label\ntotal,1\nbad,0\n").read_samples())) == 2


@pytest.mark.parametrize("delimiter", "\t,;|")
def test_table_saved_as_txt_is_read_as_a_table(open_table, delimiter):
    text = "sentence,label\ngood,1\nbad,0\n".replace(",", delimiter)
    assert list(open_table("a.txt", text).read_samples()) == SAMPLES


@pytest.mark.parametrize("text", ["good\t1\nbad\t0\n", "good,1\nbad,0\n"])
def test_txt_table_without_header_needs_a_setting(open_table, text):
    with pytest.raises(DataError, match=r"line 1: the file looks like a table.*model\.table\.whole_lines"):
        open_table("a.txt", text)
    assert list(open_table("a.txt", text, [1], label_column=2).read_samples()) == SAMPLES
    samples = open_table("a.txt", text, whole_lines=True).read_samples()
    assert list(samples) == [([line], None) for line in text.splitlines()]


def test_prose_in_txt_is_one_text_on_each_line(open_table):
    lines = ["Any other question, text, or call", '"Yes", she said', "# 1, really", "In 1990, sadly", "Total"]
    assert list(open_table("a.txt", "\n".join(lines)).read_samples()) == [([line], None) for line in lines]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("cell", ['"good, warm"', "good, warm"])
def test_table_of_one_column_is_read_whatever_its_delimiter(open_table, name, cell):
    samples = open_table(name, f"text\n{cell}\nbad\n").read_samples()
    assert list(samples) == [(["good, warm"], None), (["bad"], None)]
    with pytest.raises(DataError, match="line 2: the row has 2 cells, but the header has 1"):
        open_table(name, "text\ngood,1\nbad,0\n")


@pytest.mark.parametrize("label", ["0", "neg"])
def test_data_row_that_contains_a_heading_is_not_the_header(open_table, label):
    with pytest.raises(DataError, match=r"line 1: .*model\.text\.columns"):
        open_table("a.csv", f"good,1\nquestion,{label}\nbad,0\n")


@pytest.mark.parametrize(
    "headings",
    [("premise", "hypothesis"), ("question", "passage"), ("sentence1", "sentence2"), ("query", "passage")],
)
def test_text_pair_is_ordered_by_meaning(open_table, headings):
    record = {headings[1]: "second", "label": 1, headings[0]: "first"}
    for name, text in (("a.jsonl", json.dumps(record)), ("a.csv", f"{','.join(record)}\nsecond,1,first\n")):
        assert list(open_table(name, text).read_samples()) == [(["first", "second"], "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b",}\n', "line 3: expected one JSON object on each line"),
        ('[{"text": "a"}]\n', "line 1: .* it holds a list"),
        ('{"text": "a"}\n{"text": null}\n', "line 2: expected a text in column 'text'"),
        ("[" * 100_000, "line 1: expected one JSON object"),
    ],
    ids=["comma", "array", "null", "nested"],
)
def test_invalid_json_line_is_an_error_with_its_line(open_table, text, message):
    with pytest.raises(DataError, match=message):
        open_table("a.jsonl", text)


def test_json_label_key_that_the_first_object_lacks_is_not_dropped(open_table):
    assert "line 1" in open_table("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}\n').label_error


@pytest.mark.parametrize("delimiter", "\t, ")
def test_image_whose_name_starts_with_hash_is_not_a_comment(read_list, delimiter):
    text = "# a comment\n#1.jpg,0\n#a.jpg,1\n# gone.jpg,1\na.jpg,2\n".replace(",", delimiter)
    assert read_list(text) == [("#1.jpg", "0"), ("a.jpg", "2")]


def test_concatenated_lists_may_repeat_their_header(read_list):
    assert read_list("path\na.jpg\npath\nb c.jpg\n") == [("a.jpg", None), ("b c.jpg", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,1\n#2.jpg,0\n", "line 2: there is no file .*#2.jpg"),
        ("7,a.jpg\n#8,b c.jpg\n", "line 2: #8 could start a row or a comment"),
        ("path,label\na.jpg,\n", "the label column 'label' is empty"),
        ("path,label\na.jpg\n", "the label column 'label' is empty"),
        ('path,label\na.jpg,"1\nb c.jpg,0\n', "line 2: a quote that opens a cell is not closed"),
        ("path,label\na.jpg,1,5\n", "line 2: the row has 3 cells"),
    ],
)
def test_ambiguous_list_is_an_error(read_list, text, message):
    with pytest.raises(DataError, match=message):
        read_list(text)


@pytest.mark.parametrize(
    ("text", "name", "label"),
    [
        ('b c.jpg He said "no, 007"\n', "list.txt", 'He said "no, 007"'),
        ('b c.jpg\t"No", he said\n', "list.tsv", '"No", he said'),
        ("id path label\n7 a.jpg 1\n8 a.jpg 1\n".replace("a.jpg", '"b c.jpg"'), "list.txt", "1"),
        ("# path,width,label\nb c.jpg,640,1\n", "list.csv", "1"),
        ("label name, path\n1, b c.jpg\n1, a.jpg\n", "list.csv", "1"),
        ("label,input\na.jpg,b c.jpg\n", "list.csv", "a.jpg"),
        ('{"label": 1, "file_name": "b c.jpg"}\n', "metadata.jsonl", "1"),
    ],
)
def test_list_label_is_read_verbatim(read_list, text, name, label):
    assert read_list(text, name)[0] == ("b c.jpg", label)


@pytest.mark.parametrize("heading", ["id", "index"])
def test_identifier_column_holds_row_numbers_only_if_consecutive(read_list, heading):
    assert read_list(f"image,{heading}\na.jpg,207\nb c.jpg,12\n") == [("a.jpg", "207"), ("b c.jpg", "12")]
    assert read_list(f"image,{heading}\na.jpg,207\n") == [("a.jpg", "207")]
    assert read_list(f"image,{heading}\na.jpg,1\nb c.jpg,2\n") == [("a.jpg", None), ("b c.jpg", None)]
    with pytest.raises(
        DataError, match=f"column '{heading}' could be the label. Set model.table.label_column"
    ):
        read_list(f"{heading},image\n207,a.jpg\n12,b c.jpg\n")


def test_key_column_and_pandas_index_are_not_labels(read_list):
    assert read_list("id,image,breed\n207,a.jpg,pug\n12,b c.jpg,lab\n")[0] == ("a.jpg", "pug")
    assert read_list(",image\n207,a.jpg\n12,b c.jpg\n")[0] == ("a.jpg", None)


def test_repeated_identifier_after_the_text_could_be_the_label(open_table):
    assert "column 'id' could be" in open_table("a.csv", "text,id\na,1\nb,0\nc,1\n").label_error
    assert open_table("a.csv", "text,id\na,17\nb,5\n").label_error is None


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("gone.heic,3\na.jpg,0\n", 1),
        ("gone.jpgg,cat\na.jpg,dog\n", 1),
        ("gone 3\na.jpg 0\n", 1),
        ("3,gone\n0,a.jpg\n", 1),
        ("gone,cat\na.jpg,dog\nb c.jpg,cat\n", 1),
        ("my photo.heic\na.jpg\n", 1),
        ("path,label\ngone,cat\na.jpg,dog\n", 2),
    ],
)
def test_missing_first_file_is_not_a_header_or_title(read_list, text, line_number):
    with pytest.raises(DataError, match=f"line {line_number}: there is no file"):
        read_list(text)


@pytest.mark.parametrize(
    "preamble",
    ["0,1", "image.path,breed", "photo,breed", "val.csv", "Made by export.py", "Export,2025\npath,label"],
)
def test_header_or_title_is_not_a_missing_file(read_list, preamble):
    assert read_list(f"{preamble}\na.jpg,1\n") == [("a.jpg", "1")]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("question,context,label", ["first", "second"]),
        ("question,answer,label", ["first", "second"]),
        ("query,document,label", ["first", "second"]),
        ("context,question,label", ["second", "first"]),
    ],
)
def test_question_is_paired_with_its_second_text(open_table, header, expected):
    table = open_table("a.csv", f"{header}\nfirst,second,1\n")
    assert list(table.read_samples()) == [(expected, "1")]
    assert not table.is_plain


def test_answer_column_may_be_the_label(open_table):
    table = open_table("a.csv", "question,answer\nis it,yes\n", label_column="answer")
    assert list(table.read_samples()) == [(["is it"], "yes")]
    table = open_table("a.csv", "question,passage,answer\nis it,it is,yes\n", label_column="answer")
    assert list(table.read_samples()) == [(["is it", "it is"], "yes")]


@pytest.mark.parametrize(
    ("heading", "cell"), [("title", "Stocks fall again"), ("reply", "这部电影非常好看"), ("context", "film")]
)
def test_second_column_of_prose_needs_the_columns_setting(open_table, heading, cell):
    text = f"{heading},text,label\n{cell},good,1\n{cell}!,bad,0\n"
    with pytest.raises(DataError, match=rf"line 1: columns 'text' and '{heading}'.*model\.text\.columns"):
        open_table("a.csv", text)
    assert list(open_table("a.csv", text, ["text"]).read_samples()) == SAMPLES


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("label_text", ["a very good one", "a very bad one"]),
        ("outlet", ["New York Times", "New York Times"]),
        ("reviewer", ["Ann Lee", "Bo Chen"]),
        ("created_at", ["Mon Apr 06 22:19:45 PDT 2009", "Tue Apr 07 10:00:00 PDT 2009"]),
    ],
)
def test_attribute_column_is_not_a_second_text(open_table, heading, cells):
    table = open_table("a.csv", f"text,label,{heading}\ngood,1,{cells[0]}\nbad,0,{cells[1]}\n")
    assert list(table.read_samples()) == SAMPLES


@pytest.mark.parametrize(
    "text",
    [
        'label,text\n1,"good\n0,bad, really\n1,screen 5"\n0,ok\n',
        'label,text\npos,"good, yes\nneg,bad, really\npos,screen 5"\n',
        'text,label\n"good,1\nbad, really,0\nscreen 5",1\n',
        'id,text,label\n1,"good,pos\n2,bad, really, bad,neg\n3,screen 5",pos\n',
    ],
)
def test_delimiter_in_prose_does_not_hide_merged_rows(open_table, text):
    with pytest.raises(DataError, match=r"line 2: a quote opens here and closes on line 4.*table\.quoting"):
        open_table("a.csv", text)


@pytest.mark.parametrize("label", ["1", "pos"])
@pytest.mark.parametrize("row_template", ['{label},"{text}"', '"{text}",{label}'])
def test_multiline_prose_with_commas_is_one_cell(open_table, row_template, label):
    text = "Well, yes, it is good\nSadly, though, it is long"
    header, row = row_template.format(label="label", text="text"), row_template.format(label=label, text=text)
    assert list(open_table("a.csv", f"{header}\n{row}\n").read_samples()) == [([text], label)]


@pytest.mark.parametrize("labels", [("1", "0"), ("+1", "-1"), ("pos", "neg"), ("__label__a", "__label__b")])
@pytest.mark.parametrize(("template", "label_column"), [("{label} {text}\n", 1), ("{text} {label}\n", 2)])
def test_space_separated_labels_in_txt_need_a_setting(open_table, template, label_column, labels):
    expected = [(["good movie"], labels[0]), (["bad, really"], labels[1])]
    text = "".join(template.format(label=label, text=texts[0]) for texts, label in expected)
    with pytest.raises(DataError, match=f"line 1: .*model.table.label_column={label_column}.*whole_lines"):
        open_table("a.txt", text)
    table = open_table("a.txt", text, [3 - label_column], label_column=label_column)
    assert list(table.read_samples()) == expected
    header = template.format(label="label", text="text")
    assert list(open_table("a.txt", header + text).read_samples()) == expected


def test_space_separated_row_without_a_label_is_reported(open_table):
    table = open_table("a.txt", "1 good\n0 bad\nso so\n1 fine\n", [2], label_column=1)
    assert "line 3: the sample has no label" in table.label_error


@pytest.mark.parametrize(
    "lines", [["1. Mix it", "2. Bake it"], ["1990 was cold", "2001 was warm"], ["12 angry men", "A film"]]
)
def test_prose_that_starts_with_a_number_is_not_a_table(open_table, lines):
    assert list(open_table("a.txt", "\n".join(lines)).read_samples()) == [([line], None) for line in lines]


WORDS = [
    "good",
    "bad",
    "é",
    "喉",
    "a,b",
    "c, d",
    "e;f",
    "|",
    'say "hi"',
    '12"',
    "#1",
    "x\ny",
    "question",
    "007",
]


def generate_table(rng, input_heading, inputs):
    """Return the text that a spreadsheet would save for `inputs`, the file's suffix, and the labels."""
    labels = [rng.choice(["0", "1", "12"]) for _ in inputs]
    columns = {input_heading: inputs, rng.choice(["label", "Label", "gold_label", "class_id"]): labels}
    if rng.random() < 0.5:
        columns["id"] = list(map(str, range(len(inputs))))
    if rng.random() < 0.5:
        columns["source"] = [rng.choice(["web", "a, b", ""]) for _ in inputs]
    headings = rng.sample(list(columns), len(columns))
    rows = [headings, *zip(*(columns[heading] for heading in headings), strict=True)]
    for _ in range(rng.randrange(3)):
        rows.insert(rng.randrange(1, len(rows) + 1), rng.choice([[], [""] * len(headings)]))
    delimiter, buffer = rng.choice("\t,;|"), io.StringIO()
    csv.writer(
        buffer,
        delimiter=delimiter,
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(rng.choice([[], [["Export 2025"], []]]) + rows)
    return rng.choice(["", "\ufeff"]) + buffer.getvalue(), rng.choice([".csv", ".tsv", ".txt"]), labels


def generate_texts(rng, words):
    return [" ".join(["a", *rng.choices(words, k=rng.randint(1, 4))]) for _ in range(rng.randint(1, 6))]


def test_random_table_of_texts_is_read_exactly(open_table):
    error_count = 0
    for seed in range(400):
        texts = generate_texts(rng := random.Random(seed), WORDS)
        text, suffix, labels = generate_table(rng, rng.choice(["text", "Sentence"]), texts)
        try:
            table = open_table(f"a{suffix}", text)
        except DataError as error:  # each line of a cell could be a row
            error_count += 1
            table = open_table(f"a{suffix}", text, quoting="csv" if "quoting=csv" in str(error) else None)
        assert list(table.read_samples()) == [([t], label) for t, label in zip(texts, labels, strict=True)], (
            seed
        )
    assert error_count <= 4


def test_random_list_is_read_exactly(tmp_path):
    names = ["a.jpg", "b c.png", "#1.jpg", "d,e.jpg", "f;g.jpg", "é.JPG", "12 cats.jpg", "Total.jpg"]
    for name in names:
        (tmp_path / name).touch()
    for seed in range(200):
        paths = (rng := random.Random(seed)).choices(names, k=rng.randint(1, 6))
        text, suffix, labels = generate_table(rng, rng.choice(["path", "File name"]), paths)
        (path := tmp_path / f"list{suffix}").write_bytes(text.encode())
        assert list_images(path) == list(zip(paths, labels, strict=True)), seed


def test_stray_quote_never_changes_the_rows_or_labels(open_table):
    for seed in range(400):
        texts = generate_texts(rng := random.Random(seed), [word for word in WORDS if "\n" not in word])
        text, suffix, labels = generate_table(rng, "text", texts)
        offset = rng.randrange(text.index("\n", text.index("text")) + 1, len(text))
        try:
            table = open_table(f"a{suffix}", f'{text[:offset]}"{text[offset:]}')
        except DataError as error:
            assert ", line " in str(error), seed  # noqa: PT017
            continue
        actual = [str(label).replace('"', "") for _, label in table.read_samples()]
        assert table.label_error or actual == labels, seed


def test_random_bytes_give_samples_or_a_data_error(tmp_path):
    pieces = [*(word.encode() for word in WORDS), b"text", b"label", b"a.jpg", b"\xff", b"\0", b"Total"]
    pieces += [bytes([character]) for character in b'\n\n\n\r\t\t,,;" {}[]:1']
    (tmp_path / "a.jpg").touch()
    for seed in range(400):
        rng = random.Random(seed)
        path = tmp_path / f"a{rng.choice(['.csv', '.tsv', '.txt', '.jsonl'])}"
        path.write_bytes(
            rng.choice([b"", b"text,label\n"]) + b"".join(rng.choices(pieces, k=rng.randrange(30)))
        )
        for read_file in (read_image_list, lambda path: list(TextTable(path, []).read_samples())):
            with contextlib.suppress(DataError):
                assert read_file(path) is not None
