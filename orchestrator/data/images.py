"""Image decoding and preprocessing, and the auxiliary inputs that accompany an image.

Decoding ends in uint8 pixels, a quarter of the size of the normalized input.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from orchestrator.config.schema import PreprocessConfig
from orchestrator.errors import DataError
from orchestrator.limits import check_pixel_count
from orchestrator.tensors import Array, TensorSpec, format_shape


@dataclass(frozen=True)
class ResizeTransform:
    """The rectangle of the resized image in the model's input, in pixels. A cropped image exceeds the input.

    Record files store the fields in this order.
    """

    left: int
    top: int
    width: int
    height: int
    input_width: int
    input_height: int
    original_width: int
    original_height: int

    @classmethod
    def from_array(cls, values: Array) -> "ResizeTransform":
        return cls(*values.tolist())

    def to_array(self) -> Array:
        return np.array(astuple(self))

    def normalize_boxes(self, boxes: Array, units: str) -> Array:
        """Convert `boxes` (left, top, right, bottom) to fractions of the image.

        `units` is "pixels" or "fractions" of the model's input, or "original" for pixels of the image file.
        """
        if units == "original":
            return boxes / ([self.original_width, self.original_height] * 2)
        pixels = boxes * ([self.input_width, self.input_height] * 2) if units == "fractions" else boxes
        return np.asarray((pixels - [self.left, self.top] * 2) / ([self.width, self.height] * 2))

    @property
    def visible_region(self) -> Array:
        """The box of the image that lies inside the input, as fractions of the image."""
        return np.asarray(self.normalize_boxes(np.array([0, 0, 1, 1]), "fractions").clip(0, 1))

    @property
    def input_region(self) -> Array:
        """The box of the input that the image covers, as fractions of the input."""
        edges = np.array([self.left, self.top, self.left + self.width, self.top + self.height])
        return np.asarray((edges / ([self.input_width, self.input_height] * 2)).clip(0, 1))


_DERIVED_INPUTS: dict[str, Callable[[ResizeTransform], list[float]]] = {
    # As in py-faster-rcnn: the image's bottom and right edges, to which boxes are clipped, and its scale.
    "im_info": lambda transform: [
        min(transform.top + transform.height, transform.input_height),
        min(transform.left + transform.width, transform.input_width),
        transform.height / transform.original_height,
    ],
    "size": lambda transform: [transform.input_height, transform.input_width],
    "original_size": lambda transform: [transform.original_height, transform.original_width],
    "scale_factor": lambda transform: [
        transform.height / transform.original_height,
        transform.width / transform.original_width,
    ],
}


def resolve_image_size(
    preprocess: PreprocessConfig, input_name: str, input_shape: tuple[int | str, ...]
) -> tuple[int, int]:
    """Return the height and width to decode to: `preprocess.size`, or else that of `input_shape`."""
    if (size := preprocess.size) is not None:
        return (size, size) if isinstance(size, int) else (size[0], size[1])
    height, width = input_shape[2:] if preprocess.layout == "nchw" else input_shape[1:3]
    if isinstance(height, str) or isinstance(width, str):
        layout = (
            "nchw" if input_shape[1] in (1, 3) else "nhwc" if input_shape[3] in (1, 3) else preprocess.layout
        )
        raise DataError(
            f"input '{input_name}' has a dynamic image size: {format_shape(input_shape)}. "
            "Set model.preprocess.size=[HEIGHT,WIDTH]."
            + (f" Set model.preprocess.layout={layout} too." if layout != preprocess.layout else "")
        )
    return height, width


@contextmanager
def open_image(path: Path | BinaryIO) -> Iterator[Image.Image]:
    """Open an image within `limits.MAX_PIXELS`. Decoding errors in the block become a DataError.

    Pillow's own limit is lower than ours and process-wide, so only the step process disables it.
    """
    name = path if isinstance(path, Path) else "a target image"
    try:
        with Image.open(path) as image:
            check_pixel_count(name, *image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise DataError(f"{name} exceeds this process's PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"{name} cannot be read as an image: {error}") from None


def decode_image(
    path: Path | BinaryIO, preprocess: PreprocessConfig, height: int, width: int
) -> tuple[Array, ResizeTransform]:
    """Return upright uint8 pixels [height, width, channels] in `preprocess.color`, and their transform."""
    check_pixel_count("the model's input", width, height)
    with open_image(path) as image:
        image.load()
        if image.mode == "F":  # convert() would map the range 0 to 1 to black
            raise ValueError("its pixels are floats of no known range. Save the model's inputs as arrays.")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grayscale, which convert() would clip rather than scale
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        mode = "L" if preprocess.color == "gray" else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        rectangle = _compute_rectangle(image, preprocess, height, width)
        transform = ResizeTransform(*rectangle, width, height, *image.size)
        check_pixel_count(f"{path}, resized,", transform.width, transform.height)
        pixels = np.atleast_3d(np.asarray(_apply_transform(image, preprocess, transform)))
    return pixels[..., ::-1] if preprocess.color == "bgr" else pixels, transform


def _compute_rectangle(
    image: Image.Image, preprocess: PreprocessConfig, input_height: int, input_width: int
) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the resized `image` in the model's input."""
    if preprocess.resize == "stretch":
        return 0, 0, input_width, input_height
    if preprocess.resize == "letterbox":  # with the rounding of Ultralytics' LetterBox
        scale = min(input_width / image.width, input_height / image.height)
        width, height = (max(1, round(side * scale)) for side in image.size)
        if preprocess.align == "top_left":
            return 0, 0, width, height
        return (input_width - width) // 2, (input_height - height) // 2, width, height
    # The rounding of torchvision's Resize and CenterCrop, so that the pixels match those used in training.
    min_width = int(input_width / preprocess.crop_fraction)
    min_height = int(input_height / preprocess.crop_fraction)
    width = max(min_width, min_height * image.width // image.height)
    height = max(min_height, min_width * image.height // image.width)
    return -round((width - input_width) / 2), -round((height - input_height) / 2), width, height


def _apply_transform(
    image: Image.Image, preprocess: PreprocessConfig, transform: ResizeTransform
) -> Image.Image:
    size, input_size = (transform.width, transform.height), (transform.input_width, transform.input_height)
    if preprocess.interpolation == "opencv":  # unlike resize(), this blends four pixels at any scale
        image = image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    else:
        image = image.resize(size, Image.Resampling[preprocess.interpolation.upper()])
    if size == input_size:
        return image
    canvas = Image.new(image.mode, input_size, (preprocess.pad_value,) * len(image.getbands()))
    canvas.paste(image, (transform.left, transform.top))
    return canvas


def to_batch_layout(pixels: Array, preprocess: PreprocessConfig) -> Array:
    """Return decoded `pixels` as a batch of one in `preprocess.layout`."""
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if preprocess.layout == "nchw" else pixels)[None]


def normalize_pixels(batch: Array, preprocess: PreprocessConfig) -> Array:
    """Return (batch / divisor - mean) / std in float32."""
    channel_shape = (-1, 1, 1) if preprocess.layout == "nchw" else (-1,)
    values = np.divide(batch, np.float32(preprocess.divisor), dtype=np.float32)
    values -= np.asarray(preprocess.mean, np.float32).reshape(channel_shape)
    values /= np.asarray(preprocess.std, np.float32).reshape(channel_shape)
    return values


def create_auxiliary_input(value: str | Array, spec: TensorSpec, transform: ResizeTransform) -> Array:
    """Return the input `spec` for one image, as a batch of one.

    `value` is a constant, or the name of a value that is derived from `transform`.
    """
    values = np.array(_DERIVED_INPUTS[value](transform)) if isinstance(value, str) else value
    sample_shape = spec.shape[1:]
    static_sizes = [size for size in sample_shape if isinstance(size, int)]
    if len(static_sizes) == len(sample_shape):
        if values.size == 1:
            return np.full((1, *static_sizes), values.item())
        if values.size == prod(static_sizes) and values.squeeze().ndim == 1:
            return values.reshape(1, *static_sizes)
    if values.ndim == len(sample_shape) and values.size >= prod(static_sizes):
        return values[None]
    if values.ndim == len(spec.shape) and len(values) == 1:
        return values
    raise DataError(
        f"model.preprocess.inputs.{spec.name} has the shape {format_shape(values.shape)}, but the model "
        f"expects {format_shape(sample_shape)} for each image."
    )
