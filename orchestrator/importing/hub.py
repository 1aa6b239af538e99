"""Hugging Face: pinning a model name to a commit, and downloading ONNX models."""

import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from orchestrator.config.model_source import MODEL_CONFIG_FILE, ModelSource
from orchestrator.errors import ModelError
from orchestrator.graph.files import list_external_data_files, load_model, save_model
from orchestrator.importing.converters import TOKENIZER_FILE, ConversionRequest, ConversionResult
from orchestrator.importing.model_config import HubModelConfig, read_hub_config
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.store import write_atomically

_TIMM_REPOSITORY_SCRIPT = "import sys, timm; print(timm.get_pretrained_cfg(sys.argv[1]).hf_hub_id or '')"


@dataclass(frozen=True)
class PinnedModel:
    """The content of a file in output_dir/commits, so the field names are fixed."""

    origin: ModelSource  # its revision is a commit
    card: HubModelConfig


def pin_revision(source: ModelSource, commits_directory: Path) -> PinnedModel:
    """Resolve `source` to a commit, and record the result in `commits_directory`.

    If the hub is unreachable, fall back to the last recorded result, and then to the hub's local cache.
    """
    try:
        pinned = _resolve_revision(source, online=True)
    except ModelError as error:
        with suppress(OSError, msgspec.DecodeError):
            recorded = (commits_directory / compute_digest(source)).read_bytes()
            return msgspec.json.decode(recorded, type=PinnedModel)
        try:
            pinned = _resolve_revision(source, online=False)
        except ModelError:
            raise error from None
    commits_directory.mkdir(parents=True, exist_ok=True)
    for key in (source, pinned.origin):
        write_atomically(commits_directory / compute_digest(key), msgspec.json.encode(pinned))
    return pinned


def download_onnx_model(request: ConversionRequest, temp_directory: Path) -> ConversionResult:
    """The converter for `hf:` names: download the ONNX file, its external data and any tokenizer."""
    source, model_file = request.source, Path(request.source.file)
    # Copied into one directory, since ONNX does not follow the symlinks of the hub's cache.
    model_path = temp_directory / model_file.name
    shutil.copyfile(_download_file(source, source.file), model_path)
    for name in list_external_data_files(load_model(model_path, load_external_data=False)):
        if Path(name).name != name:
            raise ModelError(f"{source.file} keeps its weights in {name}, which is not a file beside it.")
        shutil.copyfile(_download_file(source, str(model_file.with_name(name))), temp_directory / name)
    save_model(load_model(model_path), request.output_path)
    if tokenizer_path := _download_optional_file(source, TOKENIZER_FILE):
        shutil.copyfile(tokenizer_path, request.output_path.with_name(TOKENIZER_FILE))
    return ConversionResult()


def _resolve_revision(source: ModelSource, *, online: bool) -> PinnedModel:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    repository = str(source.repository)
    if source.kind == "timm" and "/" not in repository:
        repository = f"timm/{repository}" if "." in repository else _find_default_timm_repository(repository)
    source, file_name = replace(source, repository=repository), source.file or MODEL_CONFIG_FILE
    if online:
        try:
            url = hf_hub_url(repository, file_name, revision=source.revision)
            commit = get_hf_file_metadata(url).commit_hash
        except Exception as error:  # huggingface_hub's errors have no common base class
            raise _create_download_error(source, file_name, error) from None
    else:  # the cache stores a file under snapshots/COMMIT/
        commit = _download_file(source, file_name, online=False).parents[file_name.count("/")].name
    if not commit:
        raise ModelError(f"Hugging Face named no commit for {repository}.")
    pinned_source = replace(source, revision=commit)
    download_config = _download_optional_file if source.file else _download_file
    config_path = download_config(pinned_source, MODEL_CONFIG_FILE, online=online)
    return PinnedModel(pinned_source, read_hub_config(config_path) if config_path else HubModelConfig())


def _find_default_timm_repository(architecture: str) -> str:
    # In a subprocess, to keep PyTorch out of the sweep's process.
    process = subprocess.run(
        [sys.executable, "-c", _TIMM_REPOSITORY_SCRIPT, architecture], capture_output=True, text=True
    )
    if process.returncode or not process.stdout.strip():
        raise ModelError(
            f"timm has no pretrained weights for {architecture}. timm.list_pretrained() gives its names."
        )
    return process.stdout.split()[-1]


def _download_file(source: ModelSource, file_name: str, *, online: bool = True) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(
            str(source.repository), file_name, revision=source.revision, local_files_only=not online
        )
    except Exception as error:
        raise _create_download_error(source, file_name, error) from error
    return Path(path)


def _download_optional_file(source: ModelSource, file_name: str, *, online: bool = True) -> Path | None:
    """Return None only if the repository lacks the file: an outage must not be stored as its absence."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return _download_file(source, file_name, online=online)
    except ModelError as error:
        is_outage = online and isinstance(error.__cause__, LocalEntryNotFoundError)
        if isinstance(error.__cause__, EntryNotFoundError) and not is_outage:
            return None
        raise


def _create_download_error(source: ModelSource, file_name: str, error: Exception) -> ModelError:
    cause = str(error).strip().partition("\n")[0]
    return ModelError(f"Hugging Face gave no {file_name} of {source.repository}: {cause}")
