"""Each input exceeds a limit. Large ones are sparse or header-only, so that creating them is fast."""

import os
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from orchestrator import limits
from orchestrator.config.schema import DetectionConfig, PreprocessConfig
from orchestrator.data.annotations import read_boxes
from orchestrator.data.arrays import read_sample_files
from orchestrator.data.images import decode_image, open_image
from orchestrator.data.index import build_index, index_samples
from orchestrator.data.labels import read_class_names
from orchestrator.data.listing import list_images
from orchestrator.errors import DataError, OrchestratorError
from orchestrator.graph.files import load_model
from orchestrator.quantization.cache import read_cache
from tests.conftest import REPOSITORY_ROOT


def write_bmp_header(path, width, height):
    Image.new("RGB", (1, 1)).save(path, "BMP")
    path.write_bytes(path.read_bytes()[:18] + struct.pack("<ii", width, height) + path.read_bytes()[26:])
    return path


def test_pixel_limit_accepts_200_megapixels_and_rejects_400(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as in a step process
    with open_image(write_bmp_header(tmp_path / "a.bmp", 16320, 12240)) as image:
        assert image.size == (16320, 12240)
    with pytest.raises(DataError, match=r"a\.bmp is 20,000 x 20,000 pixels, and the limit is 268,435,456"):
        decode_image(write_bmp_header(tmp_path / "a.bmp", 20000, 20000), PreprocessConfig(), 8, 8)


@pytest.mark.parametrize(("side", "subject"), [(100_000, "the model's input is"), (224, "a.png, resized,")])
def test_pixel_limit_applies_to_resized_image(tmp_path, side, subject):
    Image.new("RGB", (1, 50_000)).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=subject):
        decode_image(tmp_path / "a.png", PreprocessConfig(resize="crop"), side, side)


@pytest.mark.parametrize(
    "read_file",
    [
        load_model,
        list_images,
        read_cache,
        read_class_names,
        lambda path: read_boxes(path, ["a.png"], DetectionConfig(), None),
        lambda path: list(read_sample_files([path])),
    ],
)
def test_reader_rejects_file_above_size_limit(tmp_path, read_file):
    (path := tmp_path / "large").touch()
    os.truncate(path, limits.MAX_FILE_BYTES + 1)
    with pytest.raises(OrchestratorError, match="large has 2,147,483,649 bytes"):
        read_file(path)


def test_array_above_sample_limit_is_rejected(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (limits.MAX_SAMPLES + 1, 1))
    with pytest.raises(DataError, match="more than 5,000,000 samples"):
        build_index(tmp_path / "a.npy", tmp_path)


def test_image_list_and_reader_above_sample_limit_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLES", 2)
    (tmp_path / "list.txt").write_text("a.png\n" * 3)
    for name in "abc":
        (tmp_path / f"{name}.png").touch()
    for source in (tmp_path, tmp_path / "list.txt"):
        with pytest.raises(DataError, match="more than 2 samples"):
            list_images(source)
    with pytest.raises(DataError, match="more than 2 samples"):
        index_samples(tmp_path, iter(lambda: {"x": 1}, None), tmp_path)  # an infinite reader


def write_archive(path, declared_bytes, compression=zipfile.ZIP_DEFLATED):
    """Write a .npz file whose directory declares `declared_bytes`. Expanding it would fail."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("x.npy", bytes(100))
        archive.filelist[0].file_size = declared_bytes
    return path


def test_archive_above_expansion_limit_is_rejected_before_it_is_unpacked(tmp_path):
    with pytest.raises(DataError, match=r"a\.npz expands from \d+ to 1,073,741,825 bytes, and the limit"):
        build_index(write_archive(tmp_path / "a.npz", limits.MAX_ARCHIVE_BYTES + 1), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_expansion_limit_applies_to_the_sum_of_per_sample_archives(tmp_path):
    paths = [write_archive(tmp_path / f"{name}.npz", limits.MAX_ARCHIVE_BYTES // 2) for name in "abc"]
    with pytest.raises(DataError, match="to 1,610,612,736 bytes, and the limit"):
        list(read_sample_files(paths))


def test_large_archive_with_an_ordinary_ratio_is_accepted(tmp_path):
    limits.check_archive_size(tmp_path, 10**10, 10**11)


def test_archive_whose_decompression_has_no_bound_is_rejected(tmp_path):
    with pytest.raises(DataError, match="not compressed with Deflate"):
        build_index(write_archive(tmp_path / "a.npz", 100, zipfile.ZIP_BZIP2), tmp_path)


def test_sample_file_that_declares_a_huge_shape_is_rejected(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
        )
    with pytest.raises(DataError, match=r"a\.npy is not a NumPy file"):
        list(read_sample_files([tmp_path / "a.npy"]))


def test_docs_list_every_limit():
    page = (REPOSITORY_ROOT / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        assert not name.startswith("MAX_") or f"{value:,}" in page
