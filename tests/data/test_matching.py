import pytest

from orchestrator.data.matching import match_annotations
from orchestrator.errors import DataError


@pytest.mark.parametrize(
    ("images", "annotations", "expected"),
    [
        ("cam1/images/0.jpg cam2/images/0.jpg", "cam2/labels/0.txt cam1/labels/0.txt classes.txt", [1, 0]),
        ("/data/cam1/rgb/0.jpg ../cam2/rgb/0.jpg", "cam1/0.txt cam2/0.txt", [0, 1]),
        ("images/cam1/0.jpg images/cam2/0.jpg", r"labels\cam1\0.txt labels\cam2\0.txt", [0, 1]),
        ("/cam1/run/cam2/0.jpg", "cam1/0.txt cam2/0.txt", [1]),
        ("val/cam1/0.jpg", "train/cam1/0.txt val/cam1/0.txt val/cam2/0.txt", [1]),
        ("cam1/0.jpg cam1/1.jpg", "cam2/0.txt cam1/1.txt cam2/1.txt", [None, 1]),
        ("0.jpg cam1/0.jpg", "cam1/0.txt 0.txt", [1, 0]),
        ("left/a.jpg right/b.jpg", "first/a.txt second/b.txt", [0, 1]),
        ("val/a.jpg val/b.jpg val/a.jpg", "val/a.txt b.txt", [0, 1, 0]),
        ("caf\u00e9.jpg nai\u0308ve.jpg", "cafe\u0301.txt na\u00efve.txt", [0, 1]),
        ("s\u00fcd/0.jpg nord/0.jpg", "su\u0308d/0.txt Nord/0.txt", [0, 1]),
        ("IMG_1.JPG a.jpg A.jpg", "img_1.txt A.txt", [0, None, 1]),
        ("a.jpg a.png b.1.jpg", "a.png.txt a.jpg.txt b.1.txt", [1, 0, 2]),
        ("a.jpg a.png", "a.png a.jpg", [1, 0]),
    ],
    ids=[
        "sibling_trees",
        "extra_directories",
        "backslashes",
        "both_names_in_path",
        "two_levels",
        "other_camera_is_not_evaluated",
        "root_and_subdirectory",
        "unrelated_directories",
        "partly_flat",
        "unicode_file_names",
        "unicode_directories",
        "letter_case",
        "image_suffix_in_stem",
        "two_image_formats",
    ],
)
def test_each_image_gets_its_own_annotation(images, annotations, expected):
    assert match_annotations(images.split(), annotations.split()) == expected


@pytest.mark.parametrize(
    ("images", "annotations", "message"),
    [
        ("cam1/0.jpg cam2/0.jpg", "0.txt", "0.txt could belong to cam1/0.jpg or to cam2/0.jpg"),
        ("0.jpg", "cam1/0.txt cam2/0.txt", "2 annotations could each belong to 0.jpg"),
        ("left/0.jpg right/0.jpg", "cam1/0.txt cam2/0.txt", "2 annotations could each belong to left/0.jpg"),
        ("cam1/0.jpg cam1/1.jpg", "cam2/0.txt cam1/1.txt", "cam2/0.txt is named like the image cam1/0.jpg"),
        ("cam3/0.jpg cam1/1.jpg", "cam1/0.txt cam1/1.txt cam2/0.txt", "cam2/0.txt is named like"),
    ],
)
def test_ambiguous_names_raise_with_the_files(images, annotations, message):
    with pytest.raises(DataError, match=message):
        match_annotations(images.split(), annotations.split())
