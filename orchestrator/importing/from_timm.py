"""The converter for timm models, which also returns their evaluation preprocessing."""

from pathlib import Path
from typing import Any

import timm

from orchestrator.config.schema import PreprocessConfig
from orchestrator.importing.converters import ConversionRequest, ConversionResult
from orchestrator.importing.pytorch import export_module, generate_image_examples


def convert_timm_model(request: ConversionRequest, temp_directory: Path) -> ConversionResult:
    source = request.source
    name = f"local-dir:{request.path}" if request.path else f"hf-hub:{source.repository}@{source.revision}"
    model = timm.create_model(name, pretrained=True, exportable=True)
    pretrained_config = model.pretrained_cfg
    channel_count, *default_size = pretrained_config["input_size"]
    image_size = request.image_size or default_size
    if image_size != default_size and pretrained_config.get("fixed_input_size"):
        # img_size makes timm resample the position embeddings.
        model = timm.create_model(name, pretrained=True, exportable=True, img_size=tuple(image_size))
    examples = generate_image_examples("input", [channel_count, *image_size])
    export_module(
        model, lambda images: (model(images),), examples, ["logits"], request.output_path, temp_directory
    )
    return ConversionResult(_infer_preprocessing(pretrained_config))


def _infer_preprocessing(pretrained_config: dict[str, Any]) -> PreprocessConfig | None:
    """Return the equivalent of timm's evaluation transform, or None if PreprocessConfig has none."""
    crop_mode = pretrained_config.get("crop_mode") or "center"
    crop_fraction = pretrained_config.get("crop_pct") or 0.875
    channel_count = pretrained_config["input_size"][0]
    is_supported = (
        crop_fraction <= 1 if crop_mode == "center" else (crop_mode, crop_fraction) == ("squash", 1)
    )
    if not is_supported or channel_count not in (1, 3):
        return None
    return PreprocessConfig(
        resize="crop" if crop_mode == "center" else "stretch",
        crop_fraction=crop_fraction,
        interpolation=pretrained_config.get("interpolation") or "bicubic",
        color="gray" if channel_count == 1 else "rgb",
        divisor=255.0,
        mean=list(pretrained_config["mean"]),
        std=list(pretrained_config["std"]),
    )
