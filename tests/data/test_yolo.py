import numpy as np
import pytest

from orchestrator.data.yolo import read_yolo_labels
from orchestrator.errors import DataError

BOX_ROW, CORNERS = "0 0.5 0.5 0.2 0.4", [0.4, 0.3, 0.6, 0.7]


def read_corners(tmp_path, text, label_format=None):
    (tmp_path / "a.txt").write_text(text)
    return read_yolo_labels([tmp_path / "a.txt"], label_format)[0][:, :4]


@pytest.mark.parametrize(
    "keypoints",
    [
        "0.45 0.4 2 " * 17,
        "0.45 0.4 1 0 0 0",
        "0.45 0.4 2.000000 0.9 0.9 1.000000",
        "0.45 0.4 0.93",
        "0 0 0 " * 4,
    ],
    ids=["coco", "flags_0_and_1", "keypoint_outside_box", "confidence", "unlabelled"],
)
def test_pose_row_with_visibility_gives_its_box(tmp_path, keypoints):
    assert read_corners(tmp_path, f"{BOX_ROW} {keypoints}\n{BOX_ROW}") == pytest.approx(
        np.array([CORNERS] * 2)
    )


def test_row_that_may_be_pose_or_polygon_needs_label_format(tmp_path):
    row = f"\n{BOX_ROW} 0.45 0.4 0.55 0.6"
    with pytest.raises(DataError, match=r"a\.txt, line 2: .* model\.detection\.label_format"):
        read_corners(tmp_path, row)
    assert read_corners(tmp_path, row, "pose")[0] == pytest.approx(CORNERS)
    assert read_corners(tmp_path, row, "polygons")[0] == pytest.approx([0.2, 0.4, 0.55, 0.6])


def test_quadrilaterals_across_the_image_are_polygons(tmp_path):
    origins = np.random.default_rng(0).uniform(0, 0.9, (40, 1, 2))
    vertices = origins + np.array([[0, 0], [0.1, 0], [0.1, 0.1], [0, 0.1]])
    text = "\n".join(" ".join(map(str, [0, *polygon.ravel()])) for polygon in vertices)
    assert read_corners(tmp_path, text) == pytest.approx(vertices[:, [0, 2]].reshape(-1, 4))


@pytest.mark.parametrize(
    "text",
    ["0 0,5 0,5 0,2 0,4", "0, 0.5, 0.5, 0.2, 0.4", "0.0\t5e-1\t.5\t0.2\t0.4 ", f"# boxes\n{BOX_ROW} # a car"],
    ids=["decimal_commas", "commas_and_spaces", "tabs_and_exponents", "comments"],
)
def test_other_spellings_of_row_give_same_box(tmp_path, text):
    assert read_corners(tmp_path, text) == pytest.approx(np.array([CORNERS]))


@pytest.mark.parametrize("row", ["0 0.5 0.5 -0.05 0.4", f"{BOX_ROW} 0.9"], ids=["negative_width", "score"])
def test_invalid_row_raises_with_line(tmp_path, row):
    with pytest.raises(DataError, match=r"a\.txt, line 1"):
        read_corners(tmp_path, row)
