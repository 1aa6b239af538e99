"""Distinguishing a list's titles and header from leading rows whose files are missing."""

import re
from pathlib import Path

from orchestrator.data import columns, tables
from orchestrator.data.tables import Dialect, Line

_PATH_HEADING = re.compile(r"((image|img|file|input)[\W_]?)*(s|path|name|id|ur[il])?", re.IGNORECASE)
_UNSUPPORTED_IMAGE_NAME = re.compile(
    r".+\.(hei[cf]|jp2|jxl|dcm|dng|cr[23]|nef|arw|raw|exr|svg)", re.IGNORECASE
)
# A title may be the name of the table's own file.
_FILE_NAME = re.compile(r".+\.(?!(csv|tsv|txt|xlsx?)$)[a-z][a-z\d]{1,4}", re.IGNORECASE)


def check_preamble(
    path: Path,
    lines: list[Line],
    first_line: Line,
    header_line: Line | None,
    *,
    dialect: Dialect,
    path_column: int,
) -> None:
    """Raise DataError if a line above `first_line`, the first that names an existing file, could be a row.

    Args:
        path: The list file.
        lines: Its first lines, without comments.
        first_line: The first row.
        header_line: The line that would be the header, if any.
        dialect: The dialect of the rows.
        path_column: The index of the column of paths.
    """
    rows = [dialect.split_line(line.text) for line in lines if line.number >= first_line.number]
    header = dialect.split_line(header_line.text) if header_line else []
    # The lines down to a header with a conventional label heading are not rows.
    known_header_number = (
        header_line.number if header_line and any(map(columns.get_label_priority, header)) else 0
    )
    for line in lines[: lines.index(first_line)]:
        cells = dialect.split_line(line.text)
        name = cells[path_column] if path_column < len(cells) else ""
        if not name or _PATH_HEADING.fullmatch(name.rpartition(".")[2]):
            continue
        if line.number <= known_header_number and not _UNSUPPORTED_IMAGE_NAME.fullmatch(name):
            continue
        is_below_header = header_line is not None and line.number > header_line.number and cells != header
        if _could_be_row(cells, rows, dialect, path_column, is_below_header=is_below_header):
            raise tables.create_line_error(
                path,
                line.number,
                f"there is no file {path.parent / name}. If this line is a title, start it with '# '. If it "
                "is the header, use the headings 'path' and 'label'.",
            )


def _could_be_row(
    cells: list[str], rows: list[list[str]], dialect: Dialect, path_column: int, *, is_below_header: bool
) -> bool:
    """Return whether `cells` has a file name in `path_column`, or other values like those of `rows`."""
    name, first_row = cells[path_column], rows[0]
    other_columns = [column for column, cell in enumerate(cells) if cell and column != path_column]
    has_row_width = bool(other_columns) and len(cells) == len(first_row)
    if _UNSUPPORTED_IMAGE_NAME.fullmatch(name):
        return True
    if dialect.delimiter == " " or not has_row_width:
        if any(" " in cell for cell in cells):
            return False  # a title of several words
    elif is_below_header:
        return True
    directory = re.match(r".*?[/\\]", first_row[path_column])
    if _FILE_NAME.fullmatch(name) or (directory and name.startswith(directory[0])):
        return True
    if not has_row_width or cells == list(map(str, range(len(cells)))):  # pandas' default headings
        return False
    return all(
        (tables.is_number(cells[column]) and tables.is_number(first_row[column]))
        or any(row != cells and row[column : column + 1] == [cells[column]] for row in rows)
        for column in other_columns
    )
