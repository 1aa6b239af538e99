"""The separator check for a number that reaches its setting through an interpolation.

A variable has no type, so its text is kept until a reference reveals which setting reads it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.config.numbers import NumberText, check_separators
from orchestrator.config.settings import SETTING_TYPES, to_canonical_key
from orchestrator.errors import ConfigError

# A whole value that is one reference, directly or through OmegaConf's resolvers.
_REFERENCE = re.compile(
    r"""(?:\$\{oc\.decode:\s*['"]?)?\$\{\s*(?:oc\.(env|select):\s*)?\.*([\w.-]+)\s*(?:,.*)?\}(?:['"]?\})?"""
)


class NumberReferenceChecker:
    """Checks the trials of one sweep. `file_texts` and `environment` grow as the sweep is composed."""

    def __init__(
        self, arguments: list[str], file_texts: Iterable[NumberText], environment: Mapping[str, str]
    ) -> None:
        parts = (argument.lstrip("+").partition("=") for argument in arguments)
        self._argument_texts = {to_canonical_key(name): text for name, _, text in parts}
        self._file_texts, self._environment = file_texts, environment

    def check_settings(self, settings: Mapping[str, Any], resolved_settings: Mapping[str, Any]) -> None:
        """Raise ConfigError if an interpolation in `settings` reads a number that may have separators."""
        for key, template in settings.items():
            if not (isinstance(template, str) and "${" in template and key in SETTING_TYPES):
                continue
            for source in self._iterate_sources(template, settings):
                try:
                    check_separators(key, source.text, in_brackets=source.in_brackets)
                except ConfigError as error:
                    raise ConfigError(f"{source.location}: {key} reads {source.key}, and {error}") from None
            if isinstance(value := resolved_settings.get(key), str):
                check_separators(key, value)

    def _iterate_sources(self, template: Any, settings: Mapping[str, Any]) -> Iterator[NumberText]:
        """Follow the references from `template`, and yield each variable's text as it was typed."""
        visited_names = set()
        while isinstance(template, str) and (match := _REFERENCE.fullmatch(template)):
            resolver, name = match.groups()
            if resolver == "env":
                yield NumberText(name, self._environment.get(name, ""), "The environment")
                return
            if name in visited_names:
                return
            visited_names.add(name)
            template = settings.get(name)
            if name in SETTING_TYPES:  # its own text was checked against its own type
                continue
            if name in self._argument_texts:
                yield NumberText(name, self._argument_texts[name], "The command line")
            else:  # a file does not state which group it is composed into
                yield from (text for text in self._file_texts if f".{name}".endswith(f".{text.key}"))
