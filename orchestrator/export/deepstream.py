"""Export of a simulated sweep's recommended trial to DeepStream: its model, cache and nvinfer config.

nvinfer preprocesses a frame as net-scale-factor * (x - offsets).
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from orchestrator.config.model_source import parse_model_source
from orchestrator.config.schema import PreprocessConfig, TrialConfig
from orchestrator.config.settings import parse_trial
from orchestrator.data.images import resolve_image_size
from orchestrator.data.index import has_model_inputs
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.graph.files import list_external_data_files, load_model
from orchestrator.graph.graph import Graph
from orchestrator.quantization.cache import is_cache_supported, read_cache
from orchestrator.results.schema import Run, SweepResults
from orchestrator.storage.files import copy_file, verify_file
from orchestrator.storage.hashing import hash_file

SWEEP_BACKEND = "simulate"
MODEL_FILE, CACHE_FILE, CONFIG_FILE = "model.onnx", "calibration.cache", "nvinfer.txt"

# The values of nvinfer's enumerations.
_NETWORK_MODE_INT8 = 1
_COMPUTE_HARDWARE_GPU = 1
_COLOR_FORMATS = {"rgb": 0, "bgr": 1, "gray": 2}
_SCALING_FILTERS = {"nearest": 0, "bilinear": 1, "opencv": 1, "bicubic": 2, "lanczos": 4}


@dataclass(frozen=True)
class DeepStreamExport:
    directory: Path  # contains MODEL_FILE, CACHE_FILE and CONFIG_FILE
    config_text: str


@dataclass(frozen=True)
class ModelFiles:
    """An ONNX file and its external data files, with the digests that they had when the sweep used them."""

    path: Path
    digests: dict[str, str]  # by path relative to the directory of `path`


def hash_model_files(model_path: str) -> ModelFiles:
    """Call this before the sweep. `digests` is empty for a model that the sweep converts or rejects."""
    path, digests = Path(model_path), {}
    if parse_model_source(model_path).kind == "onnx":
        with suppress(OSError, OrchestratorError):
            names = [path.name, *list_external_data_files(load_model(path, load_external_data=False))]
            digests = {name: hash_file(path.parent / name) for name in names}
    return ModelFiles(path, digests)


def validate_trials(trials: list[TrialConfig]) -> None:
    """Raise ConfigError unless each of `trials` could be exported to DeepStream."""
    if len({(trial.model.name, trial.model.path, trial.batch_size) for trial in trials}) > 1:
        raise ConfigError("An nvinfer config is for one model and one batch_size. Specify one of each.")
    for trial in trials:
        model, version = trial.model, trial.calib.cache_version
        if trial.backend != SWEEP_BACKEND or trial.calib.native:
            raise ConfigError("deepstream calibrates without a GPU: remove backend and calib.native.")
        if model.inherited_preprocess_fields:
            raise ConfigError(
                "nvinfer may not match a model's own preprocessing. Name a preset, such as "
                "preprocess=imagenet, with the model's preprocess.mean and preprocess.std."
            )
        sources = [Path(source) for source in (model.calib_data, model.eval_data) if source]
        if model.preprocess is None or all(map(has_model_inputs, sources)):
            raise ConfigError(
                "deepstream needs images and their preprocessing, such as "
                "model.path=net.onnx model.calib_data=images/ preprocess=unit."
            )
        _validate_preprocess(model.preprocess)
        if version is not None and not is_cache_supported(version):
            raise ConfigError(
                f"TensorRT {version} reads no caches. Run a regular sweep with backend=simulate, "
                "and set nvinfer's onnx-file to the recommended Q/DQ model."
            )


def _validate_preprocess(preprocess: PreprocessConfig) -> None:
    if preprocess.inputs:
        raise ConfigError(
            f"An nvinfer config feeds only the image, not {', '.join(preprocess.inputs)}. Run a sweep "
            "with backend=simulate for the cache, and set those inputs in NvDsInferInitializeInputLayers."
        )
    limitations, overrides = [], []
    if len(set(deviations := _expand_to_channels(preprocess.std, preprocess))) > 1:
        limitations.append("has one scale factor for all channels, so it cannot divide each by its own std")
        overrides.append(f"preprocess.std={fmean(deviations):.4g}")
    if preprocess.resize == "crop":
        limitations.append("scales the whole frame, so it cannot crop")
        overrides.append("preprocess.resize=stretch")
    if preprocess.resize == "letterbox" and preprocess.pad_value:
        limitations.append("pads with black")
        overrides.append("preprocess.pad_value=0")
    if limitations:
        raise ConfigError(
            f"DeepStream's nvinfer {'; it '.join(limitations)}. Add {' '.join(overrides)}, "
            "so that the model is calibrated and scored on the inputs that DeepStream will produce."
        )


def _expand_to_channels(value: float | list[float], preprocess: PreprocessConfig) -> list[float]:
    values = value if isinstance(value, list) else [value]
    return values * 3 if len(values) == 1 and preprocess.color != "gray" else values


def to_nvinfer_properties(preprocess: PreprocessConfig, height: int, width: int) -> dict[str, object]:
    """Return the nvinfer properties that reproduce `preprocess` for an input of `height` by `width`."""
    _validate_preprocess(preprocess)
    offsets = [mean * preprocess.divisor for mean in _expand_to_channels(preprocess.mean, preprocess)]
    scale_factor = 1 / (preprocess.divisor * _expand_to_channels(preprocess.std, preprocess)[0])
    properties: dict[str, object] = {
        "net-scale-factor": f"{scale_factor:.9g}",
        "offsets": ";".join(f"{offset:.9g}" for offset in offsets),
        "model-color-format": _COLOR_FORMATS[preprocess.color],
        "network-input-order": int(preprocess.layout == "nhwc"),
        "infer-dims": f"{len(offsets)};{height};{width}",  # in this order for both layouts
        "maintain-aspect-ratio": int(preprocess.resize == "letterbox"),
        "scaling-filter": _SCALING_FILTERS[preprocess.interpolation],
    }
    if preprocess.resize == "letterbox":
        properties["symmetric-padding"] = int(preprocess.align == "center")
    if preprocess.interpolation in ("bicubic", "lanczos"):  # on Jetson's VIC these values are other filters
        properties["scaling-compute-hw"] = _COMPUTE_HARDWARE_GPU
    return properties


def export_trial(results: SweepResults, trial: Run, original_model: ModelFiles) -> DeepStreamExport:
    """Write the files that nvinfer needs for `trial` into the sweep's `deepstream` directory.

    Raises OrchestratorError, and writes nothing, if `trial` is not deployable or a file has changed.
    """
    if not trial.is_deployable:
        raise OrchestratorError(f"{trial.name} cannot be exported: its verdict is '{trial.verdict}'.")
    results.verify_artifacts(trial)
    with TemporaryDirectory(prefix=".deepstream-", dir=results.directory) as temp_directory:
        (directory := Path(temp_directory, "deepstream")).mkdir()
        graph = _copy_model(_find_float_model(results, trial) or original_model, directory)
        # nvinfer reads the cache through an Entropy2 calibrator, whichever algorithm computed the ranges.
        cache = read_cache(results.get_artifact_path(trial, "cache"))
        cache.to_version(trial.params["calib.cache_version"], "entropy2").write_file(directory / CACHE_FILE)
        (directory / CONFIG_FILE).write_text(config_text := _format_config(trial, graph))
        return DeepStreamExport(directory.rename(results.directory / directory.name), config_text)


def _copy_model(model: ModelFiles, directory: Path) -> Graph:
    def copy_verified_file(name: str, destination: Path) -> None:
        verify_file(model.path.parent / name, model.digests.get(name, ""))
        destination.parent.mkdir(parents=True, exist_ok=True)
        copy_file(model.path.parent / name, destination)
        verify_file(destination, model.digests[name])

    copy_verified_file(model.path.name, directory / MODEL_FILE)
    graph = Graph(load_model(directory / MODEL_FILE, load_external_data=False))
    for name in list_external_data_files(graph.model):
        copy_verified_file(name, directory / name)
    return graph


def _format_config(trial: Run, graph: Graph) -> str:
    model_settings = {key: value for key, value in trial.params.items() if key.startswith("model.")}
    preprocess = parse_trial(model_settings).model.preprocess
    assert preprocess is not None
    input_name = next(name for name in graph.inputs if name not in graph.initializers)
    height, width = resolve_image_size(preprocess, input_name, graph.get_shape(input_name))
    properties = {
        "onnx-file": MODEL_FILE,
        "int8-calib-file": CACHE_FILE,
        "network-mode": _NETWORK_MODE_INT8,
        "batch-size": trial.params["batch_size"],
        **to_nvinfer_properties(preprocess, height, width),
    }
    return "[property]\n" + "".join(f"{key}={value}\n" for key, value in properties.items())


def _find_float_model(results: SweepResults, trial: Run) -> ModelFiles | None:
    """Return the repaired or converted model that the cache of `trial` matches, or None for the original."""
    for run in (trial, results.get_run(str(trial.baseline))):
        if "model" in run.artifacts:
            return ModelFiles(results.get_artifact_path(run, "model"), run.digests)
    return None
