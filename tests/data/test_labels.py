import pytest

from orchestrator.data.labels import read_class_names, resolve_class_indices
from orchestrator.errors import DataError


@pytest.mark.parametrize(
    ("labels", "class_names", "expected"),
    [
        (["2", "00", "1.0", "2,0", "1.000000000000000000e+00"], None, [2, 0, 1, 2, 1]),
        (["dog", "café", "cafe\u0301", "Zebra"], None, [2, 1, 1, 0]),
        (["Big Dog", "cafe\u0301"], ["café", "cat", "big\u00a0dog"], [2, 0]),
        (["a", "A"], ["A", "a", "b"], [1, 0]),
        (["2", "0"], ["cat", "dog", "747"], [2, 0]),
        (["1", "10"], ["1", "10", "2"], [0, 1]),
        (["n00000002"], ["n00000001 fish", "n00000002 cat, house cat", "n00000003 dog"], [1]),
    ],
)
def test_valid_labels_resolve_to_indices(labels, class_names, expected):
    assert resolve_class_indices(labels, 3, class_names) == expected


@pytest.mark.parametrize(
    ("labels", "class_names", "message"),
    [
        (["1", "3"], None, "from 1 to 3, but .* from 0 to 2. They seem to count from 1"),
        (["0", "1", "n/a"], None, "'n/a' is not a class number"),
        (["0", "1.5"], None, "'1.5' is not a class number"),
        (["0", "1,000"], None, "'1,000' is not a class number"),
        (["cat", "dog"], None, "2 class names .* 3 classes. Set model.classes"),
        (["cat"], ["cat", "dog"], "names 2 classes, but the model has 3"),
        (["dogs"], ["cat", "dog", "fish"], "'dogs' is not in model.classes. Did you mean dog"),
        (["crane"], ["crane", "dog", "crane"], "2 times"),
    ],
)
def test_invalid_labels_raise_error_that_names_the_cause(labels, class_names, message):
    with pytest.raises(DataError, match=message):
        resolve_class_indices(labels, 3, class_names)


@pytest.mark.parametrize("text", ["cat\nbig dog", "\ufeffcat \r\nbig dog\r\n\r\n", "cat;big dog;\n"])
def test_class_file_may_use_lines_or_semicolons(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_class_names(tmp_path / "classes.txt") == ["cat", "big dog"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1 no\n0 big cat\n"),
        ("a.txt", "0\tbig cat\n1\tno\n"),
        ("a.csv", "Classes\n\nid;name;color\n2;no;red\n1;big cat;blue\n"),
        ("a.csv", '"big cat",0\n"no",1\n'),
        ("a.csv", 'name\n"big cat"\nno\n'),
        ("a.json", '["big cat", "no"]'),
        ("a.json", '{"no": 1, "big cat": 0}'),
        ("a.json", '{"hidden_size": 8, "id2label": {"1": "no", "0": "big cat"}}'),
        ("a.json", '{"0": ["big", "cat"], "1": ["no"]}'),
        ("a.yaml", "train: images\nnames:\n  0: big cat\n  1: no\n"),
    ],
)
def test_class_file_may_be_a_table_or_a_document(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_class_names(tmp_path / name) == ["big cat", "no"]


@pytest.mark.parametrize("names", [["label", "name"], ["1 euro", "2 euros"], ["tench, Tinca", "ray, skate"]])
def test_class_names_that_resemble_a_table_are_kept(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "a.txt") == names


@pytest.mark.parametrize(("name", "text"), [("a.csv", "0,cat\n2,dog\n"), ("a.json", '{"1": "cat"}')])
def test_class_indices_with_a_gap_are_an_error(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=r"model\.classes: .* count from 0"):
        read_class_names(tmp_path / name)
