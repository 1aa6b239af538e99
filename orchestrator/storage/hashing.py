"""Content digests, used for store keys and sample identities."""

from pathlib import Path

import msgspec
import xxhash


def compute_digest(*values: object) -> str:
    """Hash JSON-serializable `values` and dataclasses, independently of the order of their keys."""
    return hash_bytes(msgspec.json.encode(values, order="sorted"))


def hash_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
