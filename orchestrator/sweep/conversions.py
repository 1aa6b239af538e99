"""Planning for models that are not local ONNX files: their commit, their task and their converter."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orchestrator.config.model_source import MODEL_CONFIG_FILE, parse_model_source
from orchestrator.config.schema import ConversionConfig, ModelConfig, TrialConfig
from orchestrator.config.validation import validate_model_task
from orchestrator.errors import ModelError
from orchestrator.importing.converters import get_converter_versions
from orchestrator.importing.hub import pin_revision
from orchestrator.importing.model_config import HubModelConfig, apply_hub_config, read_hub_config
from orchestrator.steps.specs import ConvertSpec
from orchestrator.sweep.inputs import InputHasher

_TrialConfigT = TypeVar("_TrialConfigT", bound=TrialConfig)


class ConversionPlanner:
    """Plans conversions to ONNX. It records the commit of each Hugging Face name under `output_directory`."""

    def __init__(self, hasher: InputHasher, output_directory: Path) -> None:
        self._hasher = hasher
        self._commits_directory = output_directory / "commits"
        self._cached_lookups: dict[str, tuple[str, HubModelConfig] | ModelError] = {}

    def complete_config(self, config: _TrialConfigT) -> _TrialConfigT:
        """Pin a Hugging Face name in `model.path` to its commit, and apply the model's config.json."""
        model, source = config.model, parse_model_source(config.model.path)
        if source.repository is None and not source.is_pytorch:
            return config
        if model.path not in self._cached_lookups:  # query the hub once, even if the query fails
            try:
                pinned_path, hub_config = self._look_up_model(model.path)
                self._cached_lookups[model.path] = self._cached_lookups[pinned_path] = pinned_path, hub_config
            except ModelError as error:
                self._cached_lookups[model.path] = ModelError(f"model.path: {error}")
        if isinstance(lookup := self._cached_lookups[model.path], ModelError):
            raise lookup
        pinned_path, hub_config = lookup
        model = apply_hub_config(replace(model, path=pinned_path), hub_config, source.kind)
        validate_model_task(model)
        return replace(config, model=model)

    def _look_up_model(self, path: str) -> tuple[str, HubModelConfig]:
        source = parse_model_source(path)
        get_converter_versions(source.kind)  # report a missing package before any download
        if source.repository is None:
            return path, read_hub_config(Path(path, MODEL_CONFIG_FILE))
        pinned_model = pin_revision(source, self._commits_directory)
        return str(pinned_model.origin), pinned_model.card

    def create_spec(self, model: ModelConfig) -> ConvertSpec | None:
        """Return the spec of the step that converts `model`, or None if it is a local ONNX file."""
        source = parse_model_source(model.path)
        if source.kind == "onnx":
            return None
        is_caffe = source.kind == "caffe"
        file = self._hasher.hash_model(model.path)
        weights = self._hasher.hash_file("model.convert.weights", _find_weights(model)) if is_caffe else None
        size = model.preprocess.size if model.preprocess and (source.is_pytorch or is_caffe) else None
        return ConvertSpec(
            source=source,
            file=file,
            weights=weights,
            options=replace(model.convert or ConversionConfig(), weights=None),
            image_size=[size, size] if isinstance(size, int) else size,
            packages=get_converter_versions(source.kind),
        )


def _find_weights(model: ModelConfig) -> str:
    """Return the path of a Caffe model's weights: `model.convert.weights`, or else the sibling file."""
    path = Path(model.path)
    if path.suffix.lower() == ".caffemodel":
        raise ModelError(f"write model.path=DEPLOY.prototxt, with model.convert.weights={path}.")
    if model.convert and model.convert.weights:
        return model.convert.weights
    if not (sibling_path := path.with_suffix(".caffemodel")).is_file():
        raise ModelError(f"{sibling_path} does not exist. Add model.convert.weights=FILE.caffemodel.")
    return str(sibling_path)
