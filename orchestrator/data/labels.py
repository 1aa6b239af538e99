"""Reading class names, and resolving labels (numbers or names) to the model's class indices."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

from orchestrator.config.schema import TableConfig
from orchestrator.config.settings import suggest_name
from orchestrator.data import tables
from orchestrator.data.columns import normalize_heading
from orchestrator.errors import ConfigError, DataError
from orchestrator.limits import check_file_size

# Includes formatted floats (3.0, 3,0 or 3.0e+00), but not 1,000 or 1.000, which could be one or a thousand.
_NUMBER_PATTERN = re.compile(r"(?![1-9]\d{0,2}[.,]\d{3}$)[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_INDEXED_NAME_PATTERN = re.compile(r"(\d{1,9})(?::\s*|\s+)(.+)")
_NAME_HEADINGS = ("name", "classname", "labelname", "displayname", "label", "class", "category",
                  "names", "labels", "classes")  # fmt: skip
_NAMES_KEYS = ("names", "id2label", "classes", "labels")  # Ultralytics' and Hugging Face's come first


def read_class_names(path: Path) -> list[str]:
    """Read class names in output order from a list, a table with class indices, or a JSON or YAML file."""
    try:
        lines = [line.text.strip() for line in tables.read_lines(check_file_size(path)) if line.text.strip()]
        if path.suffix.lower() in (".json", ".yaml", ".yml"):
            return _parse_class_document(path)
        table = _open_class_table(path)
        return _read_class_table(table) if table else _parse_class_lines(lines)
    except DataError as error:
        raise DataError(f"model.classes: {error}") from None


def _parse_class_lines(lines: list[str]) -> list[str]:
    """Parse one name on each line, or names separated by semicolons on one line as in DeepStream."""
    if len(lines) == 1:
        return [name.strip() for name in lines[0].split(";") if name.strip()]
    # "0 cat" or "0: cat". The numbers must count from 0, since "1 euro" and "2 euros" are names.
    matches = [match for line in lines if (match := _INDEXED_NAME_PATTERN.fullmatch(line))]
    if len(matches) == len(lines) and sorted(int(match[1]) for match in matches) == list(range(len(lines))):
        return [match[2] for match in sorted(matches, key=lambda match: int(match[1]))]
    return lines


def _open_class_table(path: Path) -> tables.Table | None:
    """Open a table with a header or a column of class indices. Return None for a plain list of names."""
    lines = tables.read_first_lines(path)
    dialect = tables.Dialect(tables.find_delimiter(path, lines), skip_initial_space=True)
    rows = [dialect.split_line(line.text) for line in lines]
    # In a .txt file, a line of one cell is a name even if it reads "label".
    min_cell_count = 1 if path.suffix.lower() in (".csv", ".tsv") else 2
    for line_index, cells in enumerate(rows[: len(rows) // 2]):  # the lines above it are titles
        has_index = sum(map(bool, cells)) > 1 and any(map(str.isdecimal, cells))
        is_header = not has_index and any(normalize_heading(cell) in _NAME_HEADINGS for cell in cells)
        is_header = is_header and (max(map(len, rows)) == 1 or sum(map(bool, cells)) > 1)
        if (has_index or is_header) and all(len(row) >= min_cell_count for row in rows[line_index:]):
            header, first_line = cells if is_header else [], lines[line_index]
            return tables.DelimitedTable(path, TableConfig(), header, dialect=dialect, first_line=first_line)
    return None


def _read_class_table(table: tables.Table) -> list[str]:
    """Return the names of `table`, ordered by its column of indices if it has one."""
    rows = list(table.read_rows())
    if rows and tables.find_total_column(rows[-1]) == 0 and tables.is_number(rows[0].cells[0]):
        rows.pop()
    columns = [
        [str(cell or "").strip() for cell in cells] for cells in zip_longest(*(row.cells for row in rows))
    ]
    headings = [*map(normalize_heading, table.header), *[""] * len(columns)]
    name_columns = [column for column, cells in enumerate(columns) if any(cells) and not _is_numeric(cells)]
    named = [column for name in _NAME_HEADINGS for column in name_columns if headings[column] == name]
    numbers = [list(map(_parse_integer, cells)) for cells in columns if _is_numeric(cells)]
    orders = [order for order in numbers if _is_index_range(order)]
    if len(name_columns := named[:1] or name_columns) != 1 or (numbers and not orders):
        raise DataError(
            f"{table.path}: expected one column of names, headed 'name' if there are others, and class "
            "indices that count from 0 or 1 without gaps."
        )
    names = columns[name_columns[0]]
    if "" in names:
        raise tables.create_line_error(
            table.path, rows[names.index("")].line_number, "the class has no name."
        )
    # The last such column, since the first may be the row numbers that pandas writes.
    return [name for _, name in sorted(zip(orders[-1], names, strict=True))] if orders else names


def _is_numeric(cells: list[str]) -> bool:
    """Return whether most `cells` are numbers, so that indices with an empty cell are not names."""
    return sum(_parse_integer(cell) is not None for cell in cells) > len(cells) / 2


def _is_index_range(numbers: list[Any]) -> bool:
    return any(set(numbers) == set(range(start, start + len(numbers))) for start in (0, 1))


def _parse_class_document(path: Path) -> list[str]:
    """Parse a list of names, or a mapping between names and indices, at the top or under _NAMES_KEYS."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        if path.suffix.lower() == ".json":
            document = json.loads(text)
        else:
            import yaml

            from orchestrator.config.yaml_files import load_yaml

            document = load_yaml(text, path, loader=yaml.BaseLoader)  # "no" and "null" are class names
    except ConfigError as error:
        raise DataError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    if isinstance(document, dict):
        nested = (document[key] for key in _NAMES_KEYS if isinstance(document.get(key), dict | list))
        document = next(nested, document)
    if isinstance(document, dict):
        for pairs in (list(document.items()), [(index, name) for name, index in document.items()]):
            name_by_index = {_parse_integer(str(index)): name for index, name in pairs}
            if set(name_by_index) == set(range(len(pairs))):
                document = [name_by_index[index] for index in range(len(pairs))]
                break
    if isinstance(document, list) and document:
        # Keras lists each class as [WordNet id, name].
        entries = [entry if isinstance(entry, list) else [entry] for entry in document]
        if all(isinstance(part, str | int) for entry in entries for part in entry):
            return [" ".join(map(str, entry)) for entry in entries]
    raise DataError(
        f"{path}: expected a list of names, or a mapping between names and indices that count from 0, at "
        f"the top or under one of the keys {', '.join(_NAMES_KEYS)}."
    )


def resolve_class_indices(labels: list[str], class_count: int, class_names: list[str] | None) -> list[int]:
    """Return the index of each label among the model's `class_count` classes."""
    labels = [unicodedata.normalize("NFC", label) for label in labels]  # macOS stores names in NFD
    distinct_labels = sorted(set(labels))
    numbers = {label: number for label in distinct_labels if (number := _parse_integer(label)) is not None}
    is_numeric = len(numbers) == len(distinct_labels)
    if class_names is not None and len(class_names) != class_count:
        raise DataError(f"model.classes names {len(class_names)} classes, but the model has {class_count}.")
    # Numbers are names if all of class_names are numbers too, as for directories that count from 1.
    if class_names is not None and (not is_numeric or None not in map(_parse_integer, class_names)):
        index_by_label = match_class_names(distinct_labels, class_names)
    elif is_numeric:
        _check_label_range(min(numbers.values()), max(numbers.values()), class_count)
        index_by_label = numbers
    elif numbers and len(numbers) >= len(distinct_labels) / 2:
        raise DataError(
            f"the label {min(set(distinct_labels) - set(numbers))!r} is not a class number as the rest are. "
            "If they are all names, list them in model.classes."
        )
    elif len(distinct_labels) == class_count:
        # In sorted order, as in torchvision and Keras.
        index_by_label = {label: index for index, label in enumerate(distinct_labels)}
    else:
        examples = ", ".join(map(repr, distinct_labels[:3]))
        raise DataError(
            f"there are {len(distinct_labels)} class names ({examples}, ...) "
            f"for the model's {class_count} classes. Set model.classes to a file with one name a line in the "
            "model's order, or model.labels=false if these are not classes."
        )
    return [index_by_label[label] for label in labels]


def count_classes(labels: list[str]) -> int:
    """Return the number of distinct classes in `labels`, where 1 and 1.0 are the same."""
    names = {unicodedata.normalize("NFC", label) for label in set(labels)}
    return len({name if (number := _parse_integer(name)) is None else number for name in names})


def match_class_names(labels: list[str], class_names: list[str]) -> dict[str, int]:
    """Return each label's index in `class_names`: by exact name, normalized name, or WordNet id."""

    def group_indices(compute_key: Callable[[str], str]) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(class_names):
            indices[compute_key(name)].append(index)
        return indices

    by_name, by_normalized_name, by_wordnet_id = map(group_indices, (str, _normalize_name, _get_wordnet_id))
    index_by_label = {}
    for label in labels:
        matches = by_name[label] or by_normalized_name[_normalize_name(label)] or by_wordnet_id[label]
        if not matches and (match := _INDEXED_NAME_PATTERN.fullmatch(label)):  # as a line of the class file
            matches = [index for index in by_name[match[2]] if index == int(match[1])]
        if not matches:
            raise DataError(f"the label {label!r} is not in model.classes.{suggest_name(label, class_names)}")
        if len(matches) > 1:
            raise DataError(f"the label {label!r} occurs {len(matches)} times in model.classes, not once.")
        index_by_label[label] = matches[0]
    return index_by_label


def _check_label_range(min_label: int, max_label: int, class_count: int) -> None:
    if min_label < 0 or max_label >= class_count:
        hint = (
            "They seem to count from 1: subtract 1 from each, or list them in model.classes."
            if min_label > 0 and max_label == class_count
            else "If they are not classes, set model.labels=false."
        )
        raise DataError(
            f"the labels run from {min_label} to {max_label}, but the model's classes run from 0 to "
            f"{class_count - 1}. {hint}"
        )


def _parse_integer(label: str) -> int | None:
    if _NUMBER_PATTERN.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        return int(number)
    return None


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _get_wordnet_id(class_name: str) -> str:
    """Return the id of a name such as "n01440764 tench", or an empty string."""
    return class_name.split()[0] if re.match(r"n\d{8}\s", class_name) else ""
