"""The files that the `cache convert` and `cache to-qdq` commands write."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from orchestrator.config.serialization import PROGRAM
from orchestrator.errors import ConfigError
from orchestrator.quantization.cache import CalibrationCache, is_cache_supported, read_cache
from orchestrator.storage.store import write_atomically

if TYPE_CHECKING:
    import onnx


def check_output_path(output_path: Path, *input_paths: Path) -> None:
    """Raise ConfigError if `output_path` cannot be a file, or is one of `input_paths`."""
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise ConfigError(f"--output: {output_path} must be a file in an existing directory.")
    if output_path.exists() and any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise ConfigError(f"--output would overwrite the input {output_path}. Choose another name.")


def convert_cache_file(
    cache_path: Path, output_path: Path, version: str | None, calibrator: str | None
) -> tuple[CalibrationCache, CalibrationCache]:
    """Write a cache with the header for TensorRT `version` and `calibrator`. None keeps the current value.

    Returns the original cache and the converted one.
    """
    check_output_path(output_path)
    if version is None and calibrator is None:
        raise ConfigError("Specify what to convert to: --tensorrt VERSION, --calibrator NAME, or both.")
    cache = read_cache(cache_path)
    if (version := version or cache.version) is None:
        raise ConfigError(f"{cache_path} names no TensorRT version. Add --tensorrt VERSION.")
    if not is_cache_supported(version):
        raise ConfigError(f"TensorRT {version} reads no caches. Use {PROGRAM} cache to-qdq.")
    converted_cache = cache.to_version(version, calibrator)
    write_atomically(output_path, converted_cache.to_text().encode())
    return cache, converted_cache


def save_model_atomically(model: "onnx.ModelProto", output_path: Path) -> None:
    from orchestrator.graph.files import save_model  # lazy: the other cache commands do not need ONNX

    with TemporaryDirectory(dir=output_path.parent) as directory:
        save_model(model, Path(directory, output_path.name))
        for file in sorted(Path(directory).iterdir(), reverse=True):  # external data first, the model last
            file.replace(output_path.parent / file.name)
