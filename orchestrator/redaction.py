"""What counts as a secret, and its removal from all text that is printed, saved or sent to a step.

Credentials in URIs are recognized by their syntax. Other secrets are recognized by value: those of the
environment variables that are named like secrets, and those that `use_secrets` registers for a sweep.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, TypeAlias
from urllib.parse import quote, quote_plus, unquote

from orchestrator.errors import OrchestratorError

# Maps a secret's value to the name of the environment variable that holds it, or to "" if none does.
Secrets: TypeAlias = dict[str, str]

MASK = "***"
SECRETS_VARIABLE = "ORCHESTRATOR_SECRETS"  # carries a request's secrets to the process that runs it
# A shorter value also occurs inside unrelated words, so it is matched only as a whole word.
MIN_DISTINCTIVE_LENGTH = 8

_SCHEME = r"[A-Za-z][\w+.-]{0,63}://"
_ARGUMENT = rf"(?:[\w.+-]+=)?['\"]?{_SCHEME}"
# Passwords can contain spaces, so a space ends a URI in prose, but not in a whole value or argument.
_URI = re.compile(rf"^{_ARGUMENT}.*|(?<='){_ARGUMENT}(?:.*(?=')|.*)|{_SCHEME}\S*")
# Matches up to the last @, as passwords often contain one. An @ after a slash with no colon is in the path.
_USER_INFO = re.compile(r"://([^/:]*:.*|[^/]*)@")
_QUERY_PARAMETER = re.compile(r"[?&](?:([\w.-]*)=)?([^&]+)")
# An allowlist, because a secret parameter can have any name.
_PUBLIC_PARAMETERS = {
    "charset", "connect_timeout", "driver", "host", "mode", "port", "sslmode", "timeout", "uri",
    "batch_size", "branch", "config", "count", "dataset", "download", "fold", "format", "lang", "language",
    "length", "limit", "locale", "offset", "page", "page_size", "partition", "per_page", "region", "revision",
    "sample_rate", "shard", "shuffle", "size", "sort", "split", "subset", "version",
}  # fmt: skip
_INTERPOLATION = r"\$\{(?:oc\.env:)?[\w.]+\}"
_INTERPOLATED_CREDENTIALS = re.compile(rf"(?:(?:[\w.@-]+|{_INTERPOLATION}):)?{_INTERPOLATION}['\"\]}},]*")
_INTERPOLATED_FIELD = re.compile(rf"(?:[A-Z][a-z]+ )?{_INTERPOLATION}['\"\]}},]*")  # as in "Bearer ${token}"

# These match a name in snake case. In pad_token, max_tokens, TOKENIZER or MODEL_KEY, nothing is secret.
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|(^|_)(secrets?|credentials?|authorization|cookie|jwt|dsn|apikey)(_|$)"
    r"|(api|access|private|account|license|signing|encryption)_key|(^|_)(pass|pw|pwd|auth)$"
    r"|(?<!pad_)(?<!unk_)(?<![be]os_)(?<!cls_)(?<!sep_)(?<!mask_)(?<!blank_)(?<!max_)token(_?\d+)?$"
)
_PUBLIC_NAME = re.compile(
    r"_(dir|directory|file|path|root|home|sock|type|length|name|user|username|issuer|region|project|host)$"
)
# Hugging Face, GitHub, GitLab, Slack, OpenAI, AWS, Databricks, and JSON Web Tokens.
_TOKEN_FORMAT = re.compile(
    r"(hf_|gh[opsu]_|github_pat_|glpat-|xox[bp]-|sk-|A[KS]IA|dapi|eyJ)[\w.-]*?[A-Za-z0-9]{16}[\w.-]*"
)
_EMBEDDED_TOKEN = re.compile(rf"(?<![\w.-]){_TOKEN_FORMAT.pattern}")
# A field of a connection string (JDBC, ODBC, libpq), of a JSON object, or an HTTP header.
_FIELD_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\s*=|['"]\s*:|:\s)\s*""")
# An unquoted value can contain a separator, so it ends only where the next field starts.
_FIELD_VALUE = re.compile(
    r"""'((?:\\.|''|[^'\\])*)'|"((?:\\.|""|[^"\\])*)"|\{((?:\}\}|[^}])*)\}"""
    r"""|(.*?)(?=;[\w .-]{1,64}=|[\s&]\s{0,8}[\w.-]{1,64} ?=|;?['"]?$)""",
    re.MULTILINE,
)
_PLACEHOLDER = re.compile(rb"<orchestrator-secret:(\d+)>")
_MAX_LINE_BYTES = 1 << 20

_registered_secrets: dict[object, Secrets] = {}


def is_secret_name(name: str) -> bool:
    """Return whether an environment variable, a plug-in's argument or a config key is named like a secret."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(snake_case)) and not _PUBLIC_NAME.search(snake_case)


def is_secret_key(key: str) -> bool:
    """Return whether any component of the dotted `key` is named like a secret, as in `credentials.key`.

    The last component can exempt it, as in `credentials.region`.
    """
    *groups, name = key.split(".")
    is_public = name == "_target_" or _PUBLIC_NAME.search(f"_{name.lower()}")
    return is_secret_name(name) or (not is_public and any(map(is_secret_name, groups)))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable is a secret wherever it is used."""
    if name in ("PWD", SECRETS_VARIABLE):
        return False
    is_long_key = re.search(r"(^|_)(KEY$|TOKEN_)", name.upper()) and re.fullmatch(r"[\w+=-]{20,}\s*", value)
    return bool(is_secret_name(name) or is_long_key or _TOKEN_FORMAT.fullmatch(value.strip()))


def _find_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for uri in _URI.finditer(text) if "://" in text else ():
        start, end = text.index("://", uri.start()), uri.end()
        spans = [user_info.span(1)] if (user_info := _USER_INFO.match(text, start, end)) else []
        if (query_start := text.find("?", start, end)) >= 0:
            parameters = _QUERY_PARAMETER.finditer(text, query_start, end)
            spans += [parameter.span(2) for parameter in parameters if parameter[1] not in _PUBLIC_PARAMETERS]
        yield from (span for span in spans if not _INTERPOLATED_CREDENTIALS.fullmatch(text, *span))


def list_uri_credentials(text: str) -> list[str]:
    """Return the `user:password` parts and the query values of the URIs in `text`."""
    return [text[start:end] for start, end in _find_secret_spans(text) if text[start:end] != MASK]


def list_uri_secrets(text: str) -> list[str]:
    """Return `list_uri_credentials(text)`, and each password alone, as a library's error may quote it."""
    credentials = list_uri_credentials(text)
    passwords = [value.partition(":")[2] for value in credentials]
    return [value for value in credentials + passwords if value]


def redact_uris(text: str) -> str:
    """Mask the user name, password and query values of every URI in `text`, unless they are interpolated."""
    return _mask_spans(text, _find_secret_spans(text))


def _find_embedded_spans(text: str) -> Iterator[tuple[int, int]]:
    if not os.path.lexists(text):
        yield from (token.span() for token in _EMBEDDED_TOKEN.finditer(text))
    for name in _FIELD_NAME.finditer(text):
        if is_secret_key(name[1]) and (match := _FIELD_VALUE.match(text, name.end())):
            value = match[group := match.lastindex or 0]
            is_file = "/" in value and os.path.lexists(value)
            is_keyword = value.lower() in ("", MASK, "true", "false", "none", "null")
            if not (is_file or is_keyword or _INTERPOLATED_FIELD.fullmatch(value)):
                yield match.span(group)


def list_embedded_secrets(text: str) -> list[str]:
    """Return the tokens of a well-known format in `text`, and the values of fields such as `password=X`."""
    return [text[start:end] for start, end in _find_embedded_spans(text)]


def redact_credentials(text: str) -> str:
    """Like `redact_uris`, but also mask `list_embedded_secrets(text)`. For a plug-in's argument."""
    return _mask_spans(text, [*_find_secret_spans(text), *_find_embedded_spans(text)])


def _mask_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace each union of overlapping or adjacent `spans` with one MASK."""
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


@contextmanager
def use_secrets(secrets: Secrets) -> Iterator[None]:
    """Redact `secrets` on every thread until exit."""
    _registered_secrets[token := object()] = secrets
    try:
        yield
    finally:
        del _registered_secrets[token]


def register_secrets(secrets: Secrets) -> None:
    """Redact `secrets` until the process exits. Only an entry point calls this."""
    _registered_secrets[json.dumps(secrets)] = secrets


def find_environment_secrets() -> Secrets:
    """Return the secrets in os.environ, which a plug-in or a library can read without any setting."""
    return _select_environment_secrets(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _select_environment_secrets(variables: tuple[tuple[str, str], ...]) -> Secrets:
    secrets = {value: "" for _, text in variables for value in list_uri_secrets(text)}
    secrets |= {
        value: name
        for name, value in variables
        if is_secret_variable(name, value) and not (value.startswith("/") and os.path.lexists(value))
    }
    return {value: name for value, name in secrets.items() if len(value.strip()) >= MIN_DISTINCTIVE_LENGTH}


def get_secrets() -> Secrets:
    """Return the registered secrets. Without any registration, return those of the environment."""
    registered = list(_registered_secrets.values())  # a copy: other threads register too
    return {
        value: name
        for secrets in registered or [find_environment_secrets()]
        for value, name in secrets.items()
    }


@lru_cache(maxsize=16)
def _compile_pattern(values: tuple[str, ...]) -> re.Pattern[str]:
    alternatives = [
        re.escape(value)
        if len(value) >= MIN_DISTINCTIVE_LENGTH
        else rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
        for value in sorted(filter(str.strip, values), key=len, reverse=True)
    ]
    return re.compile(f"({'|'.join(alternatives) or '(?!)'})")


def split_at_secrets(text: str, secrets: Secrets) -> list[str]:
    """Split `text` into parts, of which those at odd indices are keys of `secrets`."""
    return _compile_pattern(tuple(secrets)).split(text)


@lru_cache(maxsize=16)
def _list_spellings(values: tuple[str, ...]) -> tuple[str, ...]:
    """Return `values` as programs print them: stripped, line by line, escaped, or percent-encoded."""
    spellings: set[str] = set()
    for value in values:
        if list_uri_credentials(value):
            continue  # its credentials are secrets of their own, and its host stays legible
        lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= MIN_DISTINCTIVE_LENGTH]
        for text in (value.strip(), *lines):
            encoded = os.fsencode(text)
            spellings |= {text, unquote(text), quote(encoded), quote(encoded, safe=""), quote_plus(encoded)}
            spellings |= {repr(text)[1:-1], repr(encoded)[2:-1], json.dumps(text)[1:-1]}
    return tuple(spellings)


def _get_spelling_pattern() -> re.Pattern[str]:
    return _compile_pattern(_list_spellings(tuple(get_secrets() | find_environment_secrets())))


def _mask_secrets(text: str, pattern: re.Pattern[str]) -> str:
    # Both searches read the original text: masking either kind first can truncate a secret of the other.
    spans, position = list(_find_secret_spans(text)), 0
    while match := pattern.search(text, position):  # unlike finditer, this finds secrets that overlap
        spans.append(match.span())
        position = match.start() + 1
    return _mask_spans(text, spans)


def redact_text(text: str) -> str:
    """Mask every secret in `text`. All free text passes through this before it is printed or saved."""
    return _mask_secrets(text, _get_spelling_pattern())


def redact_error(message: str, uri: str) -> str:
    """Like `redact_text`, but also mask every fragment of the credentials of `uri`.

    A library can quote a fragment without the rest of the URI, such as a password that it parsed as a port.
    """
    message = redact_text(message)
    encodings = [
        encoding
        for secret in list_uri_credentials(uri)
        for encoding in (secret, unquote(secret), quote(secret))
    ]
    fragments = {part.lower() for text in encodings for part in re.split(r"[\s:/@?#&=;]", text) if part}
    for fragment in sorted(fragments, key=len, reverse=True):
        # A short fragment occurs inside many unrelated words, so it must match a whole word.
        pattern = re.escape(fragment) if len(fragment) > 5 else rf"(?<!\w){re.escape(fragment)}(?!\w)"
        message = re.sub(pattern, MASK, message, flags=re.IGNORECASE)
    return message


def copy_redacted_lines(source: IO[bytes], destination: IO[bytes]) -> None:
    """Copy a process's output to its log until EOF. A failed write does not end the copy."""
    pattern = _get_spelling_pattern()
    while line := source.readline(_MAX_LINE_BYTES):
        text = _mask_secrets(line.decode(errors="surrogateescape"), pattern)
        with suppress(OSError, ValueError):  # a full disk, or a log that was closed
            destination.write(text.encode(errors="surrogateescape"))


def _list_encodings(secrets: Secrets) -> list[bytes]:
    """Return the bytes of `secrets` in a pickle and in JSON, longest first."""
    texts = {text for value in secrets for text in (value, json.dumps(value, ensure_ascii=False)[1:-1])}
    return sorted(map(os.fsencode, filter(None, texts)), key=lambda data: (-len(data), data))


def extract_secrets(data: bytes) -> tuple[bytes, dict[str, str]]:
    """Replace the secrets in the JSON or pickle `data` with placeholders, so that it can be saved.

    Returns the new data, and the environment variables with which `restore_secrets` inverts the change.
    """
    secrets = {
        value: name
        for value, name in get_secrets().items()
        if any(encoding in data for encoding in _list_encodings({value: name}))
    }
    if not secrets:
        return data, {}
    encodings = _list_encodings(secrets)
    pattern = re.compile(b"|".join(map(re.escape, encodings)))
    public_data = pattern.sub(lambda match: b"<orchestrator-secret:%d>" % encodings.index(match[0]), data)
    return public_data, {SECRETS_VARIABLE: json.dumps(secrets)}


def restore_secrets(data: bytes, environment: Mapping[str, str] = os.environ) -> bytes:
    """Invert `extract_secrets` in the process that received `data`, and register the secrets there."""
    if not _PLACEHOLDER.search(data):
        return data
    if SECRETS_VARIABLE not in environment:
        raise OrchestratorError(
            f"the step's settings contain secrets, but the environment variable {SECRETS_VARIABLE} did not "
            "reach its process. A cluster job must inherit the sweep's environment."
        )
    register_secrets(secrets := json.loads(environment[SECRETS_VARIABLE]))
    encodings = _list_encodings(secrets)
    return _PLACEHOLDER.sub(lambda match: encodings[int(match[1])], data)
