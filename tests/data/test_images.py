import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from orchestrator.config.compose import compose_sweep
from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.images import decode_image, normalize_pixels, open_image, to_batch_layout
from orchestrator.errors import DataError
from tests.conftest import REPOSITORY_ROOT


def generate_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def load_input(path, preprocess, size):
    pixels, _ = decode_image(path, preprocess, size, size)
    return normalize_pixels(to_batch_layout(pixels, preprocess), preprocess)


RGB_IMAGE = generate_image(6, 4).quantize(8).convert("RGB")
GRAY_IMAGE = RGB_IMAGE.convert("L")


@pytest.mark.parametrize(
    ("image", "image_format", "expected"),
    [
        (RGB_IMAGE, "PNG", RGB_IMAGE),
        (RGB_IMAGE.convert("RGBA"), "PNG", RGB_IMAGE),
        (generate_image(6, 4).quantize(8), "GIF", RGB_IMAGE),
        (RGB_IMAGE.convert("CMYK"), "TIFF", RGB_IMAGE),
        (GRAY_IMAGE, "PNG", GRAY_IMAGE),
        (GRAY_IMAGE.convert("LA"), "PNG", GRAY_IMAGE),
        (Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257), "PNG", GRAY_IMAGE),
        (Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257), "TIFF", GRAY_IMAGE),
    ],
)
def test_decode_image_detects_format_from_content(tmp_path, image, image_format, expected):
    image.save(tmp_path / "a.JPEG", image_format)
    assert np.array_equal(
        decode_image(tmp_path / "a.JPEG", PreprocessConfig(), 4, 6)[0], expected.convert("RGB")
    )


def test_decode_image_rejects_float_pixels(tmp_path):
    Image.fromarray(np.full((4, 6), 0.4, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=r"a\.tif .* floats"):
        decode_image(tmp_path / "a.tif", PreprocessConfig(), 4, 6)


def test_decode_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise
    RGB_IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(decode_image(tmp_path / "a.png", PreprocessConfig(), 4, 6)[0], RGB_IMAGE)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_truncated_image_error_names_the_file(tmp_path, name, size_fraction):
    generate_image(64, 64).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(DataError, match=f"{name} cannot be read as an image"):
        decode_image(path, PreprocessConfig(), 4, 6)


def test_mean_and_std_apply_in_model_channel_order(tmp_path):
    Image.new("RGB", (2, 2), (10, 20, 30)).save(tmp_path / "a.png")
    preprocess = PreprocessConfig(color="bgr", divisor=2, mean=[1, 2, 3], std=[1, 2, 4], layout="nhwc")
    assert load_input(tmp_path / "a.png", preprocess, 1).tolist() == [[[[14, 4, 0.5]]]]


@pytest.mark.parametrize(
    ("width", "height"), [(500, 375), (333, 500), (227, 227), (259, 256), (256, 257), (90, 31)]
)
def test_imagenet_preset_equals_torchvision_resize_256_and_center_crop_224(tmp_path, width, height):
    image = generate_image(width, height)
    image.save(tmp_path / "a.bmp")
    long_side = int(256 * max(width, height) / min(width, height))
    resized = np.asarray(
        image.resize((256, long_side) if width <= height else (long_side, 256), Image.Resampling.BILINEAR)
    )
    top, left = (round((side - 224) / 2.0) for side in resized.shape[:2])
    cropped = resized[top : top + 224, left : left + 224]
    expected = (cropped / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    preprocess = compose_sweep(["preprocess=imagenet"]).trials[0].model.preprocess
    actual = load_input(tmp_path / "a.bmp", preprocess, 224)
    np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=1e-5)


def test_importing_data_package_leaves_pillow_limit_unchanged():
    script = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; import orchestrator.data.dataset; "
        "assert Image.MAX_IMAGE_PIXELS == limit is not None"
    )
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)


def test_open_image_reports_pillow_limit_as_data_error(tmp_path, monkeypatch):
    RGB_IMAGE.save(path := tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    with pytest.raises(DataError, match=r"a\.png exceeds .*PIL\.Image\.MAX_IMAGE_PIXELS"), open_image(path):
        pass
