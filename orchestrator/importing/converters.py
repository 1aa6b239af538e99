"""The converter registry.

A converter is one function, `convert(request: ConversionRequest, temp_directory: Path) -> ConversionResult`,
which writes `request.output_path`, and one entry in `CONVERTERS` under its `ModelKind`.
"""

import pkgutil
import traceback
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.config.model_source import ModelKind, ModelSource
from orchestrator.config.schema import ConversionConfig, PreprocessConfig
from orchestrator.errors import ModelError, OrchestratorError

OPSET = 17  # the newest that TensorRT 8.5 parses
TOKENIZER_FILE = "tokenizer.json"  # a converter may write it beside the model

_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tf-nightly")}
_REPORTED_PREPROCESS_FIELDS = ("resize", "crop_fraction", "interpolation", "color", "divisor", "mean", "std")


@dataclass(frozen=True)
class ConversionRequest:
    source: ModelSource  # for a model on Hugging Face, its revision is a commit
    path: Path | None  # the model's file or directory, unless it is on Hugging Face
    weights_path: Path | None  # the .caffemodel of a Caffe network
    options: ConversionConfig
    image_size: list[int] | None  # height and width, in place of the model's own
    output_path: Path  # the ONNX file to write


@dataclass(frozen=True)
class ConversionResult:
    """The stored value of a conversion."""

    preprocess: PreprocessConfig | None = None  # the model's own, if PreprocessConfig can express it
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Converter:
    function: str  # "module:function"; imported only on use, since the module imports its framework
    extra: str = ""  # our optional dependency group that installs `required_packages`
    required_packages: tuple[str, ...] = ()
    versioned_packages: tuple[str, ...] = ()  # their versions, where installed, are part of the store key


_TENSORFLOW_CONVERTER = Converter(
    "orchestrator.importing.from_tensorflow:convert_tensorflow_model",
    extra="tensorflow",
    required_packages=("tf2onnx", "tensorflow"),
    versioned_packages=("tf2onnx", "tensorflow"),
)
CONVERTERS: dict[ModelKind, Converter] = {
    # No versioned packages: a download is the same whichever version fetched it.
    "hf": Converter(
        "orchestrator.importing.hub:download_onnx_model", extra="hub", required_packages=("huggingface_hub",)
    ),
    "timm": Converter(
        "orchestrator.importing.from_timm:convert_timm_model",
        extra="timm",
        required_packages=("timm", "torch"),
        versioned_packages=("timm", "torch"),
    ),
    "transformers": Converter(
        "orchestrator.importing.from_transformers:convert_transformers_model",
        extra="transformers",
        required_packages=("transformers", "torch"),
        versioned_packages=("transformers", "torch", "timm"),  # timm supplies some models' backbones
    ),
    "frozen_graph": _TENSORFLOW_CONVERTER,
    "saved_model": _TENSORFLOW_CONVERTER,
    "caffe": Converter("orchestrator.importing.caffe.converter:convert_caffe_model"),
}


@cache
def get_package_version(package: str) -> str | None:
    """Return the installed version of `package`, under any of its distribution names, or None."""
    names = _DISTRIBUTIONS.get(package, (package,))
    versions = (distribution.version for name in names for distribution in metadata.distributions(name=name))
    return next(versions, None)


def get_converter_versions(kind: ModelKind) -> dict[str, str]:
    """Return the package versions that determine a conversion. Raise ModelError if a package is missing."""
    converter = CONVERTERS[kind]
    if missing := [name for name in converter.required_packages if get_package_version(name) is None]:
        raise ModelError(
            f'this model needs {" and ".join(missing)}. Install the "{converter.extra}" extra, '
            f"or: pip install {' '.join(missing)}"
        )
    return {name: version for name in converter.versioned_packages if (version := get_package_version(name))}


def convert_model(request: ConversionRequest) -> ConversionResult:
    """Run the converter of `request.source.kind`. A framework's exception is raised as a ModelError."""
    try:
        convert = pkgutil.resolve_name(CONVERTERS[request.source.kind].function)
        with TemporaryDirectory() as temp_directory:
            result: ConversionResult = convert(request, Path(temp_directory))
    except OrchestratorError:
        raise
    except Exception as error:
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"the model cannot be converted: {type(error).__name__}: {cause}") from None
    if result.preprocess is None:
        return result
    # Reported because the deployed engine needs the same preprocessing.
    settings = " ".join(
        f"{name}={str(getattr(result.preprocess, name)).replace(' ', '')}"
        for name in _REPORTED_PREPROCESS_FIELDS
    )
    return replace(result, notes=[f"The model's own preprocessing is {settings}.", *result.notes])
