"""The meaning of a table's columns, from their headings or from the settings."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from orchestrator.data.tables import Table
from orchestrator.errors import DataError

# Normalized headings of a label column, by priority: only the columns of the first matching set compete.
_LABEL_HEADINGS = (
    {"label", "labels"},
    {"goldlabel", "truelabel", "groundtruth", "gtlabel", "gold", "gt"},
    {"class", "classid", "classidx", "classindex", "classname", "classlabel", "labelid", "labelidx",
     "labelindex", "labelname", "target", "category", "categoryid", "sentiment", "polarity", "emotion",
     "intent", "isduplicate", "y", "tags", "nertags", "postags", "chunktags", "transcript", "transcription"},
)  # fmt: skip
_IDENTIFIER_HEADINGS = {"", "id", "idx", "index", "no", "row", "unnamed0"}
# Columns that are never taken for the label, nor reported as a possible one.
_METADATA_HEADINGS = {
    "guid", "uuid", "uid", "qid", "qid1", "qid2", "pairid", "imageid", "sampleid", "textid", "url", "date",
    "time", "timestamp", "width", "height", "split", "note", "notes", "remark", "remarks",
}  # fmt: skip


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def get_label_priority(heading: str) -> int:
    """Return 0 unless `heading` is a conventional name of a label column. Higher is more certain."""
    name = normalize_heading(heading)
    priorities = (
        len(_LABEL_HEADINGS) - index for index, names in enumerate(_LABEL_HEADINGS) if name in names
    )
    return next(priorities, 0)


def is_metadata_heading(heading: str) -> bool:
    return normalize_heading(heading) in _METADATA_HEADINGS


def is_identifier_column(table: Table, column: int) -> bool:
    return column < len(table.header) and normalize_heading(table.header[column]) in _IDENTIFIER_HEADINGS


def is_row_number_sequence(cells: list[str]) -> bool:
    """Return whether `cells` are consecutive integers. A single cell must be 0 or 1."""
    if not all(re.fullmatch(r"\d{1,18}", cell) for cell in cells):
        return False
    offsets = {int(cell) - index for index, cell in enumerate(cells)}
    return len(offsets) == 1 and (len(cells) > 1 or offsets <= {0, 1})


def find_column(table: Table, name: str | int, setting: str, column_count: int) -> int:
    """Return the index of the column that `setting` names by its heading or its 1-based number."""
    for compute_key in (str, normalize_heading):
        matches = [
            column
            for column, heading in enumerate(table.header)
            if compute_key(heading) == compute_key(str(name))
        ]
        if len(matches) > 1:
            raise DataError(f"{table.path} has {len(matches)} columns {name!r}. Give a number in {setting}.")
        if matches and isinstance(name, str):
            return matches[0]
    if str(name).isdecimal() and 1 <= int(name) <= column_count:
        return int(name) - 1
    columns = f"the columns {table.header}" if table.header else f"{column_count} columns and no header"
    raise DataError(f"{setting} names the column {name!r}, but {table.path} has {columns}.")


def find_label_column(
    table: Table,
    input_columns: Collection[int],
    other_columns: Iterable[int],
    column_count: int,
    *,
    accepts_unknown_heading: bool,
) -> int | None:
    """Return the index of the label column, or None if no column could hold labels.

    Args:
        table: Its header and `config.label_column` are used.
        input_columns: The columns of the text or the path.
        other_columns: The columns that have values, except row numbers. One could be the label.
        column_count: The number of cells in the widest row.
        accepts_unknown_heading: Whether the only one of `other_columns` is the label, whatever its heading.
    """
    if table.config.label_column is not None:
        column = find_column(table, table.config.label_column, "model.table.label_column", column_count)
        if column in input_columns:
            raise DataError(
                f"model.table.label_column names column {table.describe_column(column)} of {table.path}, "
                "which holds the model's input."
            )
        return column
    priorities = {
        column: get_label_priority(heading)
        for column, heading in enumerate(table.header)
        if column not in input_columns
    }
    top_priority = max(priorities.values(), default=0)
    if top_priority:
        candidates = [column for column, priority in priorities.items() if priority == top_priority]
    else:
        metadata = {column for column, heading in enumerate(table.header) if is_metadata_heading(heading)}
        candidates = sorted({*other_columns} - {*input_columns} - metadata)
    if not candidates:
        return None
    if len(candidates) == 1 and (top_priority or accepts_unknown_heading):
        return candidates[0]
    names = [table.describe_column(column) for column in candidates]
    problem = f"columns {' and '.join(names)} could each" if len(names) > 1 else f"column {names[0]} could"
    raise DataError(
        f"{table.path}: {problem} be the label. Set model.table.label_column to its heading or its number."
    )


def describe_missing_label(
    table: Table, column: int, line_number: int, subject: str, *, is_empty: bool
) -> str:
    """Return the error for the first row without a label. `is_empty`: no row has one."""
    name = table.describe_column(column)
    if is_empty:
        return f"{table.path}: the label column {name} is empty. model.table.label_column selects another."
    return (
        f"{table.path}, line {line_number}: {subject} has no label in column {name}, but other rows have one."
    )


def parse_label(cell: Any) -> str | list[Any]:
    """Return a label cell as text, or as a list if JSON holds one."""
    if isinstance(cell, list):
        return cell
    return str(int(cell) if isinstance(cell, bool) else cell).strip()
