"""Validation of settings that are valid individually, but can conflict."""

from importlib import util
from typing import get_args

from orchestrator.config.model_source import parse_model_source
from orchestrator.config.plugins import TARGET_KEY, list_target_packages, locate_package
from orchestrator.config.schema import (
    NATIVE_ALGORITHMS,
    PLUGIN_SETTINGS,
    BoxLayout,
    ModelConfig,
    PreprocessConfig,
    ShapeRange,
    SweepConfig,
    TrialConfig,
)
from orchestrator.errors import ConfigError

_NATIVE_ONLY_ALGORITHMS = ("entropy", "legacy")
_TASKS_BY_SETTING = {"tags": "token_classification", "blank_index": "ctc", "regression": "regression"}
_TASK_PACKAGES = {
    "ctc": ("CTC recognition", "jiwer", "ctc"),
    "token_classification": ("Token classification", "seqeval", "tokens"),
}
_MODEL_KINDS_BY_CONVERSION_OPTION = {
    "weights": ["caffe"],
    "inputs": ["frozen_graph", "saved_model"],
    "outputs": ["frozen_graph", "saved_model", "caffe"],
    "signature": ["saved_model"],
    "trust_remote_code": ["transformers"],
}
_MODEL_KIND_DESCRIPTIONS = {
    "caffe": "a Caffe .prototxt",
    "frozen_graph": "a TensorFlow frozen graph",
    "saved_model": "a SavedModel",
    "transformers": "a transformers model",
}


def validate_sweep(config: SweepConfig) -> None:
    """Validate each trial, and check that trials of one model are scored on the same samples."""
    if not config.trials:
        raise ConfigError("SweepConfig.trials is empty. Create the config with load_config.")
    holdouts: dict[tuple[str | None, str], tuple[str | None, float]] = {}
    for trial in config.trials:
        _validate_trial(trial)
        model = trial.model
        holdout = (model.calib_data, model.holdout)
        if model.eval_data is None and holdouts.setdefault((model.name, model.path), holdout) != holdout:
            raise ConfigError(
                "Sweeping model.calib_data or model.holdout would hold out different samples for each trial, "
                "so their scores would not be comparable. Add model.eval_data."
            )


def _validate_trial(trial: TrialConfig) -> None:
    model = trial.model
    if model.calib_data is None and trial.calib.cache is None:
        raise ConfigError("model.calib_data is not set. Add model.calib_data=PATH, or calib.cache=FILE.")
    if model.calib_data is None and (trial.repair == "always" or trial.rank_layers):
        raise ConfigError("repair=always and rank_layers=true need model.calib_data.")
    _validate_calibration(trial)
    if model.preprocess is not None:
        _validate_preprocess(model.preprocess)
    for name, shape_range in model.shapes.items():
        _validate_shape_range(f"model.shapes.{name}", shape_range, trial.batch_size)
    _validate_conversion(model)
    if not parse_model_source(model.path).has_model_config:  # otherwise the planner does, after reading it
        _validate_task(model)
    _validate_input_pipeline(model)
    for name in PLUGIN_SETTINGS:
        if (plugin_config := getattr(model, name)) is not None:
            _validate_plugin(f"model.{name}", plugin_config)


def validate_model_task(model: ModelConfig) -> None:
    """Validate a model whose settings have been completed from its config.json."""
    _validate_task(model)
    _validate_input_pipeline(model)


def _validate_calibration(trial: TrialConfig) -> None:
    calib = trial.calib
    if calib.native and calib.cache is not None:
        raise ConfigError("calib.cache replaces calibration, so it conflicts with calib.native=true.")
    if calib.algo in _NATIVE_ONLY_ALGORITHMS and not calib.native:
        raise ConfigError(
            f"calib.algo={calib.algo} exists only in TensorRT. Add calib.native=true, or use entropy2."
        )
    if calib.algo not in NATIVE_ALGORITHMS and calib.native:
        raise ConfigError(f"TensorRT has no {calib.algo} calibrator. Use calib.native=false with it.")
    for key, percent in (("calib.percentile", calib.percentile), ("min_agreement", trial.min_agreement)):
        if 0 < percent <= 1:
            raise ConfigError(
                f"{key} is a percentage, not a fraction. For {percent:g}, write {100 * percent:g}."
            )


def _validate_preprocess(preprocess: PreprocessConfig) -> None:
    channel_count = 1 if preprocess.color == "gray" else 3
    for name, values in (("mean", preprocess.mean), ("std", preprocess.std)):
        if isinstance(values, list) and len(values) not in (1, channel_count):
            raise ConfigError(
                f"model.preprocess.{name} has {len(values)} values, but color={preprocess.color} "
                f"needs {channel_count}."
            )


def _validate_conversion(model: ModelConfig) -> None:
    for option, kinds in _MODEL_KINDS_BY_CONVERSION_OPTION.items():
        if getattr(model.convert, option, None) and parse_model_source(model.path).kind not in kinds:
            expected = " or ".join(_MODEL_KIND_DESCRIPTIONS[kind] for kind in kinds)
            raise ConfigError(f"model.convert.{option} is for {expected}, which {model.path} is not.")


def _validate_task(model: ModelConfig) -> None:
    if model.is_detector:
        if bool(model.detection and model.detection.layout) == bool(model.decoder):
            raise ConfigError(
                f"Detection needs either model.detection.layout ({', '.join(get_args(BoxLayout))}) "
                "or your own model.decoder."
            )
        _require_package("Detection", "pycocotools", "detection")
    elif model.detection or model.decoder:
        raise ConfigError(f"model.detection and model.decoder conflict with model.task={model.task}.")
    elif model.annotations and model.task not in ("segmentation", "regression"):
        raise ConfigError("model.annotations needs model.task=detection, segmentation or regression.")
    for name, task in _TASKS_BY_SETTING.items():
        if getattr(model, name) not in (None, []) and model.task != task:
            raise ConfigError(f"model.{name} needs model.task={task}.")
    if model.regression and (bounds := model.regression.output_range) and bounds[0] >= bounds[1]:
        raise ConfigError(f"model.regression.output_range={bounds}: expected [LOW,HIGH] with LOW < HIGH.")
    if model.task in _TASK_PACKAGES:
        _require_package(*_TASK_PACKAGES[model.task])
    if model.metric and (model.is_detector or model.task not in ("auto", "classification", "outputs")):
        raise ConfigError("model.metric replaces a task's own metric. Remove model.task and its settings.")
    if model.outputs and model.task == "outputs" and not model.metric:
        raise ConfigError("model.outputs conflicts with model.task=outputs, which evaluates every output.")


def _validate_input_pipeline(model: ModelConfig) -> None:
    keys = [f"model.{name}" for name in ("preprocess", "text", "reader") if getattr(model, name)]
    if len(keys) > 1:
        raise ConfigError(f"{keys[0]} and {keys[1]} both define the model's inputs. Keep one.")
    if model.text is not None:
        if model.text.tokenizer is None and not parse_model_source(model.path).has_model_config:
            raise ConfigError(
                "model.text.tokenizer is not set. Set it to a tokenizer.json or a Hugging Face name."
            )
        _require_package("Text", "tokenizers", "text")


def _require_package(feature: str, package: str, extra: str) -> None:
    if util.find_spec(package) is None:
        raise ConfigError(
            f'{feature} needs {package}. Install the "{extra}" extra, or: pip install {package}'
        )


def _validate_plugin(key: str, plugin_config: dict[str, object]) -> None:
    if "." not in str(plugin_config.get(TARGET_KEY)):
        raise ConfigError(f"{key} needs {key}._target_=MODULE.NAME.")
    for package in list_target_packages(plugin_config):
        if not locate_package(package):
            raise ConfigError(f"{key}: there is no module {package} in this directory or on PYTHONPATH.")


def _validate_shape_range(key: str, shape_range: ShapeRange, batch_size: int | None) -> None:
    minimum, maximum = shape_range.min, shape_range.max
    shapes = [minimum, shape_range.opt or minimum, maximum]
    if not minimum or len({len(shape) for shape in shapes}) > 1:
        raise ConfigError(f"{key}: min, opt and max need the same number of axes, with the batch axis first.")
    if any(list(sizes) != sorted(sizes) for sizes in zip(*shapes, strict=True)):
        raise ConfigError(f"{key}: each axis needs min <= opt <= max.")
    if batch_size is not None and not minimum[0] <= batch_size <= maximum[0]:
        raise ConfigError(f"batch_size={batch_size} is outside {key}, {minimum[0]} to {maximum[0]}.")
