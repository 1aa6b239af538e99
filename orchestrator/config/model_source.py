"""Parsing of `model.path`: a local file or directory of some framework, or a model on Hugging Face."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from orchestrator.errors import ConfigError

ModelKind = Literal["onnx", "hf", "timm", "transformers", "frozen_graph", "saved_model", "caffe"]

MODEL_CONFIG_FILE = "config.json"
_HUB_NAME_FORMATS = {
    "hf": "hf:OWNER/NAME/FILE.onnx",
    "timm": "timm:NAME.TAG or timm:OWNER/NAME",
    "transformers": "transformers:OWNER/NAME",
}
_SEGMENT = r"\w[\w.-]*"
_HUB_NAME_PATTERNS = {
    "hf": rf"(?://)?(?P<name>{_SEGMENT}/{_SEGMENT})/(?P<file>(?:{_SEGMENT}/)*{_SEGMENT}\.onnx)",
    "timm": rf"(?P<name>(?:{_SEGMENT}/)?{_SEGMENT})(?P<file>)",
    "transformers": rf"(?P<name>(?:{_SEGMENT}/)?{_SEGMENT})(?P<file>)",
}
_SAVED_MODEL_FILE = "saved_model.pb"
_GRAPH_DEF_FIRST_BYTE = b"\x0a"  # a GraphDef starts with a node, an ONNX model with its IR version


@dataclass(frozen=True)
class ModelSource:
    kind: ModelKind
    repository: str | None = None  # on Hugging Face; None for a local model
    file: str = ""
    revision: str | None = None

    @property
    def is_pytorch(self) -> bool:
        """Whether the model is exported from PyTorch, and so has its own preprocessing or tokenizer."""
        return self.kind in ("timm", "transformers")

    @property
    def has_model_config(self) -> bool:
        """Whether the model's settings are incomplete until its config.json has been read."""
        return self.kind in ("hf", "transformers")

    def __str__(self) -> str:
        location = "/".join(filter(None, [self.repository, self.file]))
        return f"{self.kind}:{location}" + (f"@{self.revision}" if self.revision else "")


def is_hub_name(path: str) -> bool:
    return path.partition(":")[0] in _HUB_NAME_FORMATS and ":" in path


def parse_model_source(path: str) -> ModelSource:
    if not is_hub_name(path):
        # Path.expanduser raises for an unknown user.
        return ModelSource(_detect_model_kind(Path(os.path.expanduser(path))))  # noqa: PTH111
    kind, _, name = path.partition(":")
    if not (match := re.fullmatch(rf"{_HUB_NAME_PATTERNS[kind]}(?:@(?P<revision>\w[\w./-]*))?", name)):
        raise ConfigError(
            f"model.path={path}: expected {_HUB_NAME_FORMATS[kind]}, with an optional @REVISION suffix. "
            f"A local file or directory needs no {kind}: prefix."
        )
    return ModelSource(cast(ModelKind, kind), match["name"], match["file"], match["revision"])


def _detect_model_kind(path: Path) -> ModelKind:
    with suppress(OSError):  # reported later, when the file is hashed
        if path.name == _SAVED_MODEL_FILE or (path / _SAVED_MODEL_FILE).is_file():
            return "saved_model"
        if (config_path := path / MODEL_CONFIG_FILE).is_file():
            return "timm" if b'"pretrained_cfg"' in config_path.read_bytes() else "transformers"
        if path.suffix.lower() == ".pb":
            with path.open("rb") as file:
                return "frozen_graph" if file.read(1) == _GRAPH_DEF_FIRST_BYTE else "onnx"
    return "caffe" if path.suffix.lower() in (".prototxt", ".caffemodel") else "onnx"


def get_naming_path(path: str) -> Path:
    """Return a path whose stem is the model's default name, and whose parents disambiguate equal names."""
    if not is_hub_name(path):
        return Path(path).parent if Path(path).name == _SAVED_MODEL_FILE else Path(path)
    source = parse_model_source(path)
    owner, _, name = str(source.repository).rpartition("/")
    return Path("/", source.kind, source.revision or "", Path(source.file).stem, owner, f"{name}.onnx")
