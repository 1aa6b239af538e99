"""Hashes the user's files, once each, before any step reads them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config import plugins
from orchestrator.config.model_source import MODEL_CONFIG_FILE, get_naming_path, parse_model_source
from orchestrator.data.index import list_all_files, list_source_files
from orchestrator.data.text import resolve_tokenizer_file
from orchestrator.errors import DataError, ModelError, OrchestratorError
from orchestrator.graph.files import list_external_data_files, load_model
from orchestrator.graph.graph import list_custom_ops
from orchestrator.graph.layers import LAYER_OPS
from orchestrator.graph.noise import find_random_nodes
from orchestrator.graph.plain import is_plain_network
from orchestrator.steps.messages import InputLocation, compute_stat_fingerprint
from orchestrator.steps.specs import ContentDigest, PluginSpec
from orchestrator.storage.hashing import compute_digest, hash_file

_MODEL_SUFFIXES = (".onnx", ".pb", ".prototxt")

_FileLister = Callable[[Path], list[Path]]


@dataclass(frozen=True)
class ModelSummary:
    """What planning needs from a model's graph. The defaults are for a model that is yet to be converted."""

    is_plain: bool = False
    is_random: bool = False
    layer_count: int = 0


class InputHasher:
    """Computes the content digests that specs hold in place of paths.

    Digests and errors are cached. The `setting` parameter of each method names the setting in error messages.

    Attributes:
        locations: The location of every hashed input, by digest.
        custom_operators: The non-standard operators of every hashed ONNX model, by `model.path`.
        model_summaries: The summary of every hashed ONNX model, by `model.path`.
    """

    def __init__(self) -> None:
        self.locations: dict[str, InputLocation] = {}
        self.custom_operators: dict[str, list[str]] = {}
        self.model_summaries: dict[str, ModelSummary] = {}
        self._cached_digests: dict[tuple[str, str, bool], ContentDigest | OrchestratorError] = {}
        self._cached_tokenizer_files: dict[str, Path | DataError] = {}

    def hash_model(self, path: str) -> ContentDigest | None:
        """Hash the files of the model at `path`. Return None for a model on Hugging Face."""

        def list_onnx_files(file: Path) -> list[Path]:
            if file.is_dir():
                raise ModelError(
                    f"the directory {file} has neither a saved_model.pb nor a {MODEL_CONFIG_FILE}."
                )
            model = load_model(file, load_external_data=False)
            self.custom_operators[path] = list_custom_ops(model)
            is_plain = is_plain_network(model)
            self.model_summaries[path] = ModelSummary(
                is_plain,
                is_random=not is_plain and bool(find_random_nodes(model)),
                layer_count=sum(node.op_type in LAYER_OPS for node in model.graph.node),
            )
            return [file, *(file.parent / name for name in list_external_data_files(model))]

        source = parse_model_source(path)
        if source.repository is not None:
            return None
        if source.kind == "saved_model":
            return self.hash_tree("model.path", str(get_naming_path(path)))
        if source.is_pytorch:
            return self._hash_input("model.path", path, _list_top_level_files)
        if source.kind == "onnx":
            return self._hash_input("model.path", path, list_onnx_files)
        return self.hash_file("model.path", path)

    def get_model_summary(self, path: str) -> ModelSummary:
        return self.model_summaries.get(path, ModelSummary())

    def hash_data(self, setting: str, path: str, files: list[Path] | None = None) -> ContentDigest:
        """Hash the files that the data source at `path` consists of. Pass `files` if they are known."""
        return self._hash_input(setting, path, list_source_files if files is None else lambda _: files)

    def hash_listed_files(self, setting: str, path: str, files: list[Path]) -> ContentDigest:
        """Hash the label `files` that the list at `path` names."""
        return self._hash_input(f"{setting} labels", path, lambda _: files)

    def hash_file(self, setting: str, path: str) -> ContentDigest:
        return self._hash_input(setting, path, lambda file: [file])

    def hash_tree(self, setting: str, path: str) -> ContentDigest:
        """Hash the file at `path`, or every file under it if it is a directory."""
        return self._hash_input(setting, path, list_all_files)

    def hash_tokenizer(self, name: str) -> ContentDigest:
        if name not in self._cached_tokenizer_files:  # query the hub once, even if the query fails
            try:
                self._cached_tokenizer_files[name] = resolve_tokenizer_file(name)
            except DataError as error:
                self._cached_tokenizer_files[name] = error
        if isinstance(file_or_error := self._cached_tokenizer_files[name], DataError):
            raise file_or_error
        return self.hash_file("model.text.tokenizer", str(file_or_error))

    def hash_plugin(self, setting: str, config: dict[str, Any] | None) -> PluginSpec | None:
        """Hash the source code of each `_target_` in `config`, and the files that its arguments name."""

        def hash_package(package: str) -> ContentDigest:
            package_path = str(plugins.locate_package(package)[0])
            return self._hash_input(setting, package_path, lambda _: plugins.list_source_files(package))

        if config is None:
            return None
        argument_paths = map(os.path.abspath, plugins.list_file_arguments(config))
        files = [self.hash_file(setting, path) for path in argument_paths]
        code = [hash_package(package) for package in plugins.list_target_packages(config)]
        return PluginSpec(setting, config, code, files)

    def _hash_input(self, setting: str, path: str, list_files: _FileLister) -> ContentDigest:
        key = (setting, path, list_files is list_all_files)  # one path may be hashed as data and as a tree
        if key not in self._cached_digests:
            try:
                self._cached_digests[key] = self._hash_files(Path(path), list_files(Path(path)))
            except OSError as error:
                is_name = setting == "model.path" and Path(path).suffix.lower() not in _MODEL_SUFFIXES
                hint = " A model's name needs timm: or transformers: before it." if is_name else ""
                self._cached_digests[key] = DataError(f"{setting}: {error.filename}: {error.strerror}.{hint}")
            except UnicodeEncodeError as error:
                name = os.fsencode(error.object).decode(errors="backslashreplace")
                self._cached_digests[key] = DataError(f"{setting}: the name {name} is not UTF-8. Rename it.")
            except OrchestratorError as error:
                self._cached_digests[key] = type(error)(f"{setting}: {error}")
        if isinstance(digest_or_error := self._cached_digests[key], OrchestratorError):
            raise digest_or_error
        return digest_or_error

    def _hash_files(self, path: Path, files: list[Path]) -> ContentDigest:
        file_paths = [str(file) for file in files]
        fingerprint = compute_stat_fingerprint(file_paths)  # before hashing, to detect a concurrent change
        # Names inside a directory are labels. For a file, only the suffix affects how it is read.
        layout = _to_relative_paths(file_paths, path) if path.is_dir() else path.suffix.lower()
        content = ContentDigest(compute_digest(layout, [hash_file(file) for file in files]))
        self.locations.setdefault(content.digest, InputLocation(str(path), file_paths, fingerprint))
        return content


def _list_top_level_files(directory: Path) -> list[Path]:
    """List a PyTorch model's files without the subdirectories, which hold training checkpoints."""
    return [file for file in list_all_files(directory) if file.parent == directory]


def _to_relative_paths(paths: list[str], directory: Path) -> list[str]:
    # relpath is slow, and needed only for the modules that a plug-in imports from outside its directory.
    prefix = f"{directory}/"
    return [
        path[len(prefix) :] if path.startswith(prefix) else os.path.relpath(path, directory) for path in paths
    ]
