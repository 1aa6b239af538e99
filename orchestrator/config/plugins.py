"""Plug-ins: user code named by Hydra's `_target_`. Finds its source files, and instantiates it."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

from orchestrator.errors import ConfigError

TARGET_KEY = "_target_"
_MAX_FILE_NAME_BYTES = 255


def _iterate_leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _iterate_leaves(child, name)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_leaves(child)
    else:
        yield key, value


def _list_targets(plugin_config: dict[str, Any]) -> list[str]:
    return [str(value) for key, value in _iterate_leaves(plugin_config) if key == TARGET_KEY]


def list_target_packages(plugin_config: dict[str, Any]) -> list[str]:
    """Return the top-level module or package of each `_target_`, including nested ones."""
    return [target.partition(".")[0] for target in _list_targets(plugin_config)]


def list_file_arguments(plugin_config: dict[str, Any]) -> list[str]:
    """Return the arguments that are paths of existing files."""
    return [
        value
        for key, value in _iterate_leaves(plugin_config)
        if key != TARGET_KEY
        and isinstance(value, str)
        and len(Path(value).name.encode()) <= _MAX_FILE_NAME_BYTES
        and Path(value).is_file()
    ]


def locate_package(package: str) -> list[Path]:
    """Return a top-level module's file or a package's directories, without importing it."""
    spec = util.find_spec(package) if package.isidentifier() and package != "__main__" else None
    if spec is None:
        return []
    module_file = [spec.origin] if spec.origin and spec.has_location else []
    return [Path(location) for location in spec.submodule_search_locations or module_file]


def list_source_files(package: str) -> list[Path]:
    """Return the source files of `package` and of its transitive imports, except installed libraries."""
    library_paths = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    files: dict[str, list[Path]] = {}
    pending = [package]
    while pending:
        name = pending.pop()
        if name in files or name == "orchestrator":
            continue
        files[name] = []
        for path in locate_package(name):
            if name == package or not any(map(path.is_relative_to, library_paths)):
                files[name] += sorted(path.rglob("*.py")) if path.is_dir() else [path]
        pending += [module for file in files[name] if file.suffix == ".py" for module in _find_imports(file)]
    return [file for name in sorted(files) for file in files[name]]


def _find_imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # Python reports it if the file is ever imported
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def instantiate_plugin(
    setting: str, plugin_config: dict[str, Any], package_paths: list[Path], **arguments: Any
) -> Any:
    """Call the `_target_` of `plugin_config` with its configured arguments and `arguments`.

    `package_paths` are the results of `locate_package` in the sweep's process, whose sys.path can differ.
    """
    from hydra import errors, utils  # lazy: steps without plug-ins do not need Hydra

    sys.path += [directory for path in package_paths if (directory := str(path.parent)) not in sys.path]
    if hasattr(utils, "execution_whitelist"):  # Hydra 1.4. The user's own config is trusted.
        arguments["_execution_whitelist_"] = _list_targets(plugin_config)
    try:
        return utils.instantiate(plugin_config, _convert_="all", **arguments)
    except Exception as error:  # Hydra 1.3 wraps the target's exception, and 1.4 does not
        cause = error.__cause__ if isinstance(error, errors.InstantiationException) else None
        raise ConfigError(f"{setting}: {plugin_config[TARGET_KEY]} failed: {cause or error}") from None
