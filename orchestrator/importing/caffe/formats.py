"""Parsers for .prototxt and .caffemodel files. They use no schema, since every fork of Caffe changed it."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from orchestrator.errors import ModelError
from orchestrator.tensors import Array

Value = TypeVar("Value")

_TOKEN_PATTERN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
# For each field number of a net's layers, the field numbers of a layer's name and blobs. 2 predates 2015.
_LAYER_FIELD_NUMBERS = {100: (1, 7), 2: (4, 6)}
_BLOB_DTYPES_BY_FIELD_NUMBER = {5: "<f4", 8: "<f8"}
_LENGTH_DELIMITED_WIRE_TYPE = 2


def parse_bool(text: str) -> bool:
    return {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}[text.lower()]


def parse_float(text: str) -> float:
    return float(text.removesuffix("f"))


class PrototxtBlock:
    """A message in protobuf's text format. It tracks which of its fields have been read."""

    def __init__(self, fields: dict[str, list[Any]] | None = None) -> None:
        self.fields: dict[str, list[Any]] = defaultdict(list, fields or {})
        self._read_fields: set[str] = set()

    @property
    def unread_fields(self) -> list[str]:
        return [name for name in self.fields if name not in self._read_fields]

    def get_values(self, name: str, parse: Callable[[str], Value]) -> list[Value]:
        """Return all scalar values of the field `name`."""
        self._read_fields.add(name)
        values = self.fields.get(name, [])
        try:
            if not any(isinstance(value, PrototxtBlock) for value in values):
                return [parse(value) for value in values]
        except (ValueError, KeyError):
            pass
        descriptions = (value if isinstance(value, str) else "a block" for value in values)
        raise ModelError(f"{name} cannot be {', '.join(descriptions)}.")

    def get_value(self, name: str, parse: Callable[[str], Value], default: Value) -> Value:
        """Return the last scalar value of the field `name`, or `default`."""
        return [default, *self.get_values(name, parse)][-1]

    def get_blocks(self, name: str) -> list["PrototxtBlock"]:
        self._read_fields.add(name)
        if not all(isinstance(value, PrototxtBlock) for value in self.fields.get(name, [])):
            raise ModelError(f"{name} needs a block in braces.")
        return self.fields.get(name, [])


def read_prototxt(path: Path) -> PrototxtBlock:
    text = path.read_text(encoding="utf-8-sig", errors="replace")  # comments can be in any encoding
    block_stack, field_name, is_in_list = [PrototxtBlock()], None, False
    for match in _TOKEN_PATTERN.finditer(text):
        token = match[0]
        is_scalar = bool(re.match(r"""[\w.+-]|["'].""", token))
        if token.startswith("#") or token in (":", ",", ";"):
            continue
        if field_name is None and token == "}" and len(block_stack) > 1:
            block_stack.pop()
        elif field_name is None and token.isidentifier():
            field_name = token
        elif field_name is not None and token == "{" and not is_in_list:
            block_stack[-1].fields[field_name].append(block := PrototxtBlock())
            block_stack, field_name = [*block_stack, block], None
        elif field_name is not None and token == ("]" if is_in_list else "["):
            field_name, is_in_list = (None, False) if is_in_list else (field_name, True)
        elif field_name is not None and is_scalar:
            block_stack[-1].fields[field_name].append(
                re.sub(r"\\(['\"])", r"\1", token[1:-1]) if token[0] in "'\"" else token
            )
            field_name = field_name if is_in_list else None
        else:
            line_number = text.count("\n", 0, match.start()) + 1
            raise ModelError(f"{path}, line {line_number}: unexpected token {token[:40]!r} in a prototxt.")
    if field_name is not None or len(block_stack) > 1:
        raise ModelError(f"{path} ends in the middle of a block.")
    return block_stack[0]


def read_caffemodel(path: Path) -> dict[str, list[Array]]:
    """Return the weight blobs of each layer, flattened: the prototxt determines their shapes."""
    weights = {}
    try:
        for layer_field, layer_data in _parse_fields(path.read_bytes()):
            if layer_field in _LAYER_FIELD_NUMBERS:
                name_field, blob_field = _LAYER_FIELD_NUMBERS[layer_field]
                fields = _parse_fields(layer_data)
                layer_name = dict(fields).get(name_field, b"").decode()
                weights[layer_name] = [_parse_blob(data) for number, data in fields if number == blob_field]
    except (DecodeError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as a caffemodel: {error}") from None
    return weights


def _parse_fields(message: bytes) -> list[tuple[int, bytes]]:
    """Return the field number and the data of each string, packed array and submessage in `message`."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [
        (field.field_number, field.data) for field in fields if field.wire_type == _LENGTH_DELIMITED_WIRE_TYPE
    ]


def _parse_blob(message: bytes) -> Array:
    chunks = [
        np.frombuffer(data, _BLOB_DTYPES_BY_FIELD_NUMBER[number])
        for number, data in _parse_fields(message)
        if number in _BLOB_DTYPES_BY_FIELD_NUMBER
    ]
    return np.concatenate([np.zeros(0, np.float32), *chunks]).astype(np.float32, copy=False)
