"""Reading of YAML text within the limits on its size, nesting and aliases."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.errors import ConfigError
from orchestrator.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODES


@dataclass
class _Extent:
    """The size of a node after the expansion of its aliases."""

    anchor: str | None = None
    node_count: int = 1
    character_count: int = 0
    depth: int = 0


def load_yaml(text: str, source: Path, loader: Any = yaml.SafeLoader) -> Any:
    """Return the document in `text`. Raises ConfigError, which names `source` and the line."""
    with translate_yaml_errors(source):
        check_yaml_limits(text, source)
        return yaml.load(text, loader)


@contextmanager
def translate_yaml_errors(source: Path) -> Iterator[None]:
    """Convert PyYAML's errors to ConfigError. Their text quotes the line, which may contain a secret."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark] or [1]
        context = f" ({error.context}, from line {lines[-1]})" if error.context else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "escape" in str(error.problem):
            hint = " Put text that contains backslashes in single quotes."
        raise ConfigError(f"{source}, line {lines[0]}: {error.problem}{context}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:  # a control character, or an invalid date or number
        raise ConfigError(f"{source}: {str(error).splitlines()[0]}") from None


def check_yaml_limits(text: str, source: Path, max_node_count: int = MAX_YAML_NODES) -> None:
    """Raise ConfigError if `text` exceeds a limit. This reads the parser's events, and expands no alias."""
    if len(text) > MAX_YAML_BYTES:
        raise ConfigError(f"{source} has more than {MAX_YAML_BYTES:,} bytes, the limit for a YAML file.")
    anchors: dict[str | None, _Extent] = {}
    open_nodes = [_Extent()]
    node_count = character_count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        location = f"{source}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionEndEvent):
            extent = open_nodes.pop()
            extent.depth += 1
        elif isinstance(event, yaml.AliasEvent):
            if any(node.anchor == event.anchor for node in open_nodes):
                raise ConfigError(f"{location}: the alias *{event.anchor} is inside its own anchor.")
            extent = anchors.get(event.anchor, _Extent())  # the loader reports an undefined alias
        elif isinstance(event, yaml.NodeEvent):
            extent = _Extent(event.anchor, character_count=len(getattr(event, "value", "")))
        else:
            continue
        if not isinstance(event, yaml.CollectionEndEvent):
            node_count += extent.node_count
            character_count += extent.character_count
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(extent)
        else:
            anchors[extent.anchor], parent = extent, open_nodes[-1]
            parent.node_count += extent.node_count
            parent.character_count += extent.character_count
            parent.depth = max(parent.depth, extent.depth)
        if len(open_nodes) - 1 + extent.depth > MAX_YAML_DEPTH:
            raise ConfigError(f"{location}: the nesting exceeds {MAX_YAML_DEPTH} levels, which is the limit.")
        if node_count > max_node_count or character_count > MAX_YAML_BYTES:
            raise ConfigError(
                f"{location}: with its aliases expanded, the file exceeds the limit of {max_node_count:,} "
                f"values or {MAX_YAML_BYTES:,} characters."
            )
