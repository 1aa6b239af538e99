"""The converter for transformers models, which also saves their tokenizer or infers their preprocessing."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.images import decode_image, normalize_pixels, to_batch_layout
from orchestrator.errors import ModelError
from orchestrator.importing.converters import TOKENIZER_FILE, ConversionRequest, ConversionResult
from orchestrator.importing.model_config import ENCODER_HEAD, HEADS_BY_SUFFIX, HubModelConfig
from orchestrator.importing.pytorch import ExampleInputs, export_module, generate_image_examples
from orchestrator.tensors import Array, TensorDict

_INTERPOLATIONS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_MAX_MEAN_PIXEL_ERROR = 2  # in uint8 levels; a crop that is rounded the other way stays below it
_IMPLICIT_CROP_FRACTION = 0.875  # LeViT's processor applies it without exposing it


def convert_transformers_model(request: ConversionRequest, temp_directory: Path) -> ConversionResult:
    name = str(request.path or request.source.repository)

    def load_pretrained(auto_class: str, **options: Any) -> Any:
        try:
            return getattr(transformers, auto_class).from_pretrained(
                name,
                revision=request.source.revision,
                trust_remote_code=request.options.trust_remote_code,
                **options,
            )
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise ModelError(
                f"{name} needs code of its own to run. If you have read and trust it, "
                "add model.convert.trust_remote_code=true."
            ) from None

    config = load_pretrained("AutoConfig")
    head_suffix = HubModelConfig(config.architectures).head_suffix
    auto_class, output_names = HEADS_BY_SUFFIX[head_suffix] if head_suffix else ENCODER_HEAD
    model, loading_info = load_pretrained(auto_class, attn_implementation="eager", output_loading_info=True)
    # An encoder's pooler is not exported, so its weights may be absent.
    if missing := sorted(key for key in loading_info["missing_keys"] if head_suffix or "pooler" not in key):
        raise ModelError(f"{name} has no weights for {missing[0]}, which would be left random.")

    parameter_names = inspect.signature(model.forward).parameters.keys()
    result, forward_options = ConversionResult(), {}
    if model.main_input_name == "pixel_values":
        processor = load_pretrained("AutoImageProcessor")
        result, (channel_count, *default_size) = infer_preprocessing(processor, temp_directory)
        image_size = request.image_size or default_size
        if image_size != default_size and "interpolate_pos_encoding" in parameter_names:
            forward_options["interpolate_pos_encoding"] = True
        examples = generate_image_examples("pixel_values", [channel_count, *image_size])
    elif model.main_input_name == "input_ids" and not config.is_encoder_decoder:
        tokenizer = load_pretrained("AutoTokenizer")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        examples = _generate_text_examples(tokenizer, parameter_names)
        _save_tokenizer(tokenizer, request.output_path.with_name(TOKENIZER_FILE))
    else:
        raise ModelError(
            f"{name} is not an encoder of only text or only images. Export it to ONNX, and give that file."
        )

    def forward(*tensors: Any) -> tuple[Any, ...]:
        outputs = model(**dict(zip(examples.tracing, tensors, strict=True)), **forward_options)
        if head_suffix is None and outputs[output_names[0]].ndim == 4:  # a convolutional feature map
            return (outputs[output_names[0]].mean((2, 3)),)
        return tuple(outputs[output_name] for output_name in output_names)

    export_module(model, forward, examples, output_names, request.output_path, temp_directory)
    return result


def _generate_text_examples(tokenizer: Any, parameter_names: Collection[str]) -> ExampleInputs:
    def encode_texts(*texts: str) -> TensorDict:
        encoded = tokenizer(list(texts), padding=True)
        return {name: np.array(ids, np.int64) for name, ids in encoded.items() if name in parameter_names}

    # The texts differ in length, so that the trace has padding to mask.
    return ExampleInputs(
        tracing=encode_texts("a b c d e", "a"),
        validation=encode_texts("one", "one two three four five six seven eight nine", "one two"),
    )


def _save_tokenizer(tokenizer: Any, path: Path) -> None:
    """Write a tokenizer.json with its padding settings. Many repositories have only a vocabulary."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.enable_padding(
            direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
        )
        path.write_text(backend.to_str(), encoding="utf-8")


def infer_preprocessing(processor: Any, temp_directory: Path) -> tuple[ConversionResult, list[int]]:
    """Find the PreprocessConfig that reproduces the image `processor` on a test image.

    Return it in a ConversionResult, which is empty if none matches, and the shape of a processed image.
    """

    def process_image(image: Image.Image) -> Array:
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"])

    image, square_image = _generate_test_image(640, 480), _generate_test_image(480, 480)
    shape, notes = list(process_image(square_image).shape[1:]), []
    if list(process_image(image).shape[1:]) != shape:
        image = square_image
        notes = ["The model's processor lets the size follow the image. For an engine, images are stretched."]
    image.save(image_path := temp_directory / "test_image.png")
    expected = process_image(image)
    for candidate in _list_preprocess_candidates(processor, shape[1]) if shape[0] == 3 else []:
        pixels, _ = decode_image(image_path, candidate, *shape[1:])
        actual = normalize_pixels(to_batch_layout(pixels, candidate), candidate)
        if (
            np.abs(actual - expected).mean() * np.mean(candidate.std) * candidate.divisor
            < _MAX_MEAN_PIXEL_ERROR
        ):
            return ConversionResult(candidate, notes), shape
    return ConversionResult(), shape


def _generate_test_image(width: int, height: int) -> Image.Image:
    coarse_pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def _list_preprocess_candidates(processor: Any, input_height: int) -> list[PreprocessConfig]:
    def get_setting(name: str, default: Any = None) -> Any:
        return default if getattr(processor, name, None) is None else getattr(processor, name)

    is_normalized = get_setting("do_normalize", False)
    is_rescaled = get_setting("do_rescale", True)
    stretched = PreprocessConfig(
        interpolation=_INTERPOLATIONS.get(get_setting("resample"), "bilinear"),
        color="bgr" if get_setting("do_flip_channel_order") else "rgb",
        divisor=round(1 / get_setting("rescale_factor", 1 / 255), 6) if is_rescaled else 1.0,
        mean=np.ravel(get_setting("image_mean", 0.0) if is_normalized else 0.0).astype(float).tolist(),
        std=np.ravel(get_setting("image_std", 1.0) if is_normalized else 1.0).astype(float).tolist(),
    )
    size = dict(get_setting("size", {}))
    resized_height = size.get("shortest_edge") or size.get("height") or input_height
    crop_fractions = (get_setting("crop_pct", 1.0), input_height / resized_height, _IMPLICIT_CROP_FRACTION)
    cropped = [
        replace(stretched, resize="crop", crop_fraction=fraction)
        for fraction in crop_fractions
        if fraction <= 1
    ]
    return [stretched, *cropped]
