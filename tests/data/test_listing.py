import unicodedata

import pytest

from orchestrator.data.listing import list_images
from orchestrator.errors import DataError

ENTRIES = [("img/a.jpg", "0"), ("img/b c.png", "12"), ("img/é.png", "3")]


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def read_list(tmp_path):
    create_files(tmp_path, *(name for name, _ in ENTRIES))

    def write_and_read(text):
        (tmp_path / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return list_images(tmp_path / "list.txt")

    return write_and_read


@pytest.mark.parametrize(
    ("preamble", "line_template"),
    [
        ("", "{name}\t{label}\n"),
        ("", "{name} {label}\n"),
        ("", "{label} {name}\n"),
        ("\ufeff", "{name},{label}\r\n"),
        ("\ufeffpath;label\r\n", "{name};{label};;\r\n"),
        ("Validation set\n\nfile,class\n", '"{name}", "{label}"\n\n,,\n'),
        (",file,camera,label\n", "7,{name},north,{label}\n"),
        ("# made by a script\n", "  {name}   {label}  \n"),
        ("", "{windows}\t{label}\n"),
        ("", "{macos}\t{label}\n"),
    ],
)
def test_list_file_gives_same_entries_in_any_dialect(read_list, preamble, line_template):
    lines = [
        line_template.format(
            name=name, label=label, windows=name.replace("/", "\\"), macos=unicodedata.normalize("NFD", name)
        )
        for name, label in ENTRIES
    ]
    assert read_list(preamble + "".join(lines)) == ENTRIES


def test_list_file_without_labels_gives_unlabelled_entries(read_list, tmp_path):
    assert read_list(f"img/b c.png\n{tmp_path}/img/a.jpg") == [
        ("img/b c.png", None),
        (f"{tmp_path}/img/a.jpg", None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds 0 images, and at least 1"),
        ("img/a.jpg 0\nimg/gone.jpg 1", "line 2: there is no file .*img/gone.jpg"),
        ("a.jpg 0", "line 1: .* relative to the list's own directory"),
        ("img/a.jpg,0\nimg/é.png,", "line 2: img/é.png has no label"),
        ("img/a.jpg,0,1", "columns 2 and 3 could each be the label"),
        ("img/a.jpg 0".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_list_file_error_names_the_cause(read_list, text, message):
    with pytest.raises(DataError, match=message):
        read_list(text)


def test_directory_scan_labels_by_subdirectory_and_skips_hidden_files(tmp_path):
    create_files(
        tmp_path,
        "dog/x/b.JPEG",
        "cat/a.png",
        "cat/._a.png",
        ".DS_Store",
        ".git/c.png",
        "__MACOSX/d.png",
        "e.txt",
    )
    assert list_images(tmp_path) == [("cat/a.png", "cat"), ("dog/x/b.JPEG", "dog")]
    assert list_images(tmp_path / "dog") == [("x/b.JPEG", None)]


def test_list_images_rejects_empty_directory_and_single_image(tmp_path):
    with pytest.raises(DataError, match="holds 0 images, and at least 1"):
        list_images(tmp_path)
    create_files(tmp_path, "a.png")
    with pytest.raises(DataError, match="is one image"):
        list_images(tmp_path / "a.png")


def test_directory_scan_follows_symlinks_but_not_cycles(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a.png").touch()
    (tmp_path / "set/cats").symlink_to("../elsewhere")
    (tmp_path / "set/again").symlink_to(".")
    assert list_images(tmp_path / "set") == [("cats/a.png", None)]
