"""The part of the public API that calibrates and quantizes one model in the calling process."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from orchestrator.config.compose import compose_sweep
from orchestrator.config.schema import Algorithm, PreprocessConfig, SweepConfig, TrialConfig
from orchestrator.config.settings import PREPROCESS_KEY, flatten_settings, parse_trial
from orchestrator.config.validation import validate_sweep
from orchestrator.errors import ConfigError, DataError, ModelError
from orchestrator.graph.graph import Graph
from orchestrator.quantization.cache import CalibrationCache
from orchestrator.tensors import Array

if TYPE_CHECKING:
    from orchestrator.quantization.quantize import QuantizedModel
    from orchestrator.quantization.statistics import CalibrationStatistics

PathLike: TypeAlias = str | os.PathLike[str]
CalibrationData: TypeAlias = PathLike | Array | Mapping[str, Array]


def calibrate_model(
    model: PathLike | onnx.ModelProto,
    data: CalibrationData,
    *,
    preprocess: str | PreprocessConfig | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> CalibrationStatistics:
    """Collect a histogram of every activation of one model, on the CPU and in this process.

    The result is independent of the calibration algorithm, so one call serves many of `quantize_model`.

    Args:
        model: An FP32 ONNX model or its path. It is not modified.
        data: An array with the sample axis first, a mapping of such arrays by input name, or the path of
            arrays or images as for `model.calib_data`. No sample is held out.
        preprocess: For images: a built-in preset's name, such as "imagenet", or a PreprocessConfig.
        size: The number of samples to use, as `calib.size`. The default is up to 512.
        batch_size: The number of samples per inference, as `calib.batch_size`.
        seed: Selects the samples, as `calib.seed`.

    Raises:
        ConfigError: An argument is invalid.
        ModelError: The model cannot be read or run.
        DataError: The data is unreadable, does not match the model, or has fewer than `size` samples.
    """
    from orchestrator.data.index import DEFAULT_CALIBRATION_SIZE
    from orchestrator.quantization.inputs import load_prepared_model, open_calibration_data
    from orchestrator.quantization.statistics import collect_statistics  # lazy: loads numba
    from orchestrator.runners.batch_axis import check_batch_axis
    from orchestrator.steps.data import shuffle_calibration_pool

    trial = _parse_arguments(
        {"calib.size": size, "calib.batch_size": batch_size, "calib.seed": seed}, preprocess
    )
    calib, prepared_model = trial.calib, load_prepared_model(model)
    with open_calibration_data(data, prepared_model, trial.model.preprocess) as dataset:
        if calib.size is not None and calib.size > len(dataset):
            raise DataError(f"size={calib.size}, but {dataset.source} has only {len(dataset)} samples.")
        indices = shuffle_calibration_pool(dataset, calib.seed)[: calib.size or DEFAULT_CALIBRATION_SIZE]
        check_batch_axis(prepared_model, dataset)
        (statistics,) = collect_statistics(prepared_model, dataset, indices, batch_size=calib.batch_size)
    return statistics


def quantize_model(
    model: PathLike | onnx.ModelProto,
    calibration: CalibrationStatistics | CalibrationCache | CalibrationData,
    *,
    preprocess: str | PreprocessConfig | None = None,
    algo: Algorithm = "minmax",
    percentile: float = 99.99,
    keep_float: Sequence[str] = (),
    cache_version: str | None = None,
    fp16: bool = False,
) -> QuantizedModel:
    """Return the INT8 Q/DQ model and the calibration cache of one model, computed in this process.

    Nothing is written, built or evaluated. `QuantizedModel.save_artifacts` writes the files.

    Args:
        model: An FP32 ONNX model or its path. It is not modified.
        calibration: The result of `calibrate_model` for `model`, or the `data` to call it with, or a cache
            from `read_cache`, whose scales are used as they are.
        preprocess: As for `calibrate_model`, if `calibration` is the path of images.
        algo: How each dynamic range is computed: "minmax", "entropy2", "percentile" or "mse".
        percentile: The percentage of values within the range, for `algo="percentile"`.
        keep_float: Patterns of the layers that are not quantized, as `model.keep_float`.
        cache_version: The TensorRT version in the cache's header, such as "10.3.0". The default is 8.5.3.
        fp16: Convert the rest of the Q/DQ model to FP16, except for nodes that would overflow.

    Raises:
        ConfigError: An argument is invalid.
        ModelError: The model cannot be read or quantized, or the statistics are those of another model.
        CacheError: The cache lacks a tensor that must be quantized.
        DataError: As for `calibrate_model`.
    """
    from orchestrator.quantization import quantize
    from orchestrator.quantization.fp16 import convert_to_fp16, find_fp32_nodes
    from orchestrator.quantization.inputs import load_prepared_model
    from orchestrator.quantization.plan import resolve_precision_plan

    settings = {"calib.algo": algo, "calib.percentile": percentile, "calib.cache_version": cache_version}
    trial = _parse_arguments(settings | {"model.keep_float": keep_float})
    graph = Graph(load_prepared_model(model))
    plan = resolve_precision_plan(graph, trial.model.keep_float)
    if isinstance(calibration, CalibrationCache):
        # Unlike the ranges that are used for quantization, these include the infinite ones.
        fp32_nodes = find_fp32_nodes(graph, calibration.ranges)
        result = quantize.quantize_model(graph, plan, {}, trial.calib, calibration)
        result = replace(result, summary=replace(result.summary, keep_fp32=fp32_nodes))
    else:
        from orchestrator.quantization.statistics import CalibrationStatistics

        if not isinstance(calibration, CalibrationStatistics):
            calibration = calibrate_model(model, calibration, preprocess=preprocess)
        if unknown := sorted(calibration.histograms.keys() - {*graph.inputs, *graph.producers}):
            raise ModelError(f"the statistics are those of another model: this one has no '{unknown[0]}'.")
        result = quantize.quantize_model(graph, plan, calibration.histograms, trial.calib)
    if fp16:
        return replace(result, qdq_model=convert_to_fp16(result.qdq_model, result.summary.keep_fp32))
    return result


def _parse_arguments(
    settings: dict[str, Any], preprocess: str | PreprocessConfig | None = None
) -> TrialConfig:
    """Validate arguments as the `settings` of a trial whose model and data are placeholders."""
    if isinstance(preprocess, str):
        preprocess = compose_sweep({"preprocess": preprocess}, multirun=False).trials[0].model.preprocess
    if preprocess is not None:
        if not isinstance(preprocess, PreprocessConfig):
            raise ConfigError(
                f"preprocess: expected a preset's name or a PreprocessConfig, got {preprocess!r}."
            )
        settings = settings | flatten_settings({PREPROCESS_KEY: asdict(preprocess)})
    trial = parse_trial({"model.path": "model.onnx", "model.calib_data": "data", **settings})
    validate_sweep(SweepConfig([trial]))
    return trial
