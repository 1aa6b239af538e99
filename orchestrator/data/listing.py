"""Listing the images of a directory or a list file, with their labels."""

import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.schema import TableConfig
from orchestrator.data import columns, tables
from orchestrator.data.preamble import check_preamble
from orchestrator.data.tables import Dialect, Line, Row, Table
from orchestrator.errors import DataError
from orchestrator.limits import check_file_size, check_sample_count

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm",
                  ".tif", ".tiff", ".webp")  # fmt: skip

_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_SPACE_SEPARATED = Dialect(" ", skip_initial_space=True)
_LIST_DIALECTS = [
    *(Dialect(delimiter, skip_initial_space=True) for delimiter in tables.DELIMITERS),
    # Two cells, of which the first, the second or both contain spaces.
    Dialect(" ", pattern=re.compile(r"(.*\S)\s+(\S+)")),
    Dialect(" ", pattern=re.compile(r"(\S+)\s+(.*)")),
    Dialect(" ", pattern=re.compile(rf'(.*?(?:{_SUFFIX_PATTERN})"?)\s+(.*)', re.IGNORECASE)),
    _SPACE_SEPARATED,
]


class ImageEntry(NamedTuple):
    name: str  # relative to get_image_root(source), unless a list file has an absolute path
    label: str | list[Any] | None  # a list only from JSON Lines


@dataclass(frozen=True)
class ImageList:
    """The images of a source.

    Attributes:
        label_source: Where the labels are, for the summary.
        label_error: Why the labels of a list cannot be read. It is an error only if labels are used.
        is_plain: Whether store format 1 read the same from this source.
    """

    images: list[ImageEntry]
    label_source: str | None = None
    label_error: str | None = None
    skipped_lines: list[int] = field(default_factory=list)
    is_plain: bool = True


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def get_image_root(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def list_images(source: Path, config: TableConfig | None = None) -> list[ImageEntry]:
    """Return the images of `source`, a directory or a list file. Unreadable labels raise DataError."""
    image_list = read_image_list(source, config)
    if image_list.label_error is not None:
        raise DataError(image_list.label_error)
    return image_list.images


def read_image_list(source: Path, config: TableConfig | None = None) -> ImageList:
    """Read `source`, a directory or a list file. `config` is model.table."""
    if has_image_suffix(source.name) and source.is_file():
        raise DataError(f"{source} is one image. Give its directory, or a list of images.")
    if source.suffix.lower() == ".json" and source.is_file():
        raise DataError(
            f"{source} is not a list of images. A COCO file goes in model.annotations, with its images' "
            "directory here. Texts need model.text.tokenizer."
        )
    image_list = (
        _scan_directory(source) if source.is_dir() else _read_list_file(source, config or TableConfig())
    )
    if not image_list.images:
        raise DataError(f"{source} holds 0 images, and at least 1 is needed ({', '.join(IMAGE_SUFFIXES)}).")
    return image_list


def list_visible_files(directory: Path) -> list[str]:
    """Return the non-hidden files at any depth, relative to `directory`. They are strings, for speed."""
    names: list[str] = []

    def visit_directory(prefix: str, ancestor_inodes: frozenset[tuple[int, int]]) -> None:
        status = (directory / prefix).stat()
        if (inode := (status.st_dev, status.st_ino)) in ancestor_inodes:
            return  # a symlink cycle, which would repeat every file
        with os.scandir(directory / prefix) as entries:
            children = sorted((entry.name, entry.is_dir()) for entry in entries if entry.name[0] != ".")
        for name, is_directory in children:
            if not is_directory:
                names.append(prefix + name)
            elif not name.startswith("__MACOSX"):
                visit_directory(f"{prefix}{name}/", ancestor_inodes | {inode})
        check_sample_count(directory, len(names))

    visit_directory("", frozenset())
    return names


def _scan_directory(directory: Path) -> ImageList:
    """Label images by their top-level subdirectory, if all are in one and there are at least two."""
    names = sorted(filter(has_image_suffix, list_visible_files(directory)))
    labels = [name.partition("/")[0] for name in names]
    if all("/" in name for name in names) and len(set(labels)) > 1:
        return ImageList(list(map(ImageEntry, names, labels)), "directory names")
    return ImageList([ImageEntry(name, None) for name in names])


def resolve_file_name(list_path: Path, cell: str) -> str | None:
    """Return the name of the existing file that `cell` refers to, or None. macOS stores names in NFD."""
    written = _to_posix_path(cell)
    for name in (written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)):
        # Path.is_file raises on overlong names, and constructing a Path takes longer than the system call.
        if os.path.isfile(os.path.join(os.path.dirname(list_path), name)):  # noqa: PTH113, PTH118, PTH120
            is_list_itself = name.endswith(list_path.name) and list_path.parent / name == list_path
            return None if is_list_itself else name
    if "\xa0" in cell:  # a no-break space, from a web page
        return resolve_file_name(list_path, cell.replace("\xa0", " "))
    return None


def _to_posix_path(cell: str) -> str:
    return cell.replace("\\", "/")


def _get_cell(cells: list[Any], column: int) -> str:
    return "" if column >= len(cells) or cells[column] is None else str(cells[column]).strip()


def _is_comment(list_path: Path, line: Line, dialects: list[Dialect]) -> bool:
    """Return whether `line` is a comment or a disabled row, rather than the row of a file such as #1.jpg."""
    if not line.text.lstrip().startswith("#"):
        return False
    rows = {dialect: list(filter(None, dialect.split_line(line.text))) for dialect in dialects}
    cells = {row[0] for row in rows.values()}
    if any(resolve_file_name(list_path, cell) for cell in cells):
        return False
    for dialect, (first_cell, *other_cells) in rows.items():
        is_value = dialect.delimiter != " " and re.fullmatch(r"#\w+", first_cell)
        if is_value and any(resolve_file_name(list_path, cell) for cell in other_cells):
            raise tables.create_line_error(
                list_path,
                line.number,
                f"{first_cell} could start a row or a comment. Quote it, or start a comment with '# '.",
            )
    # Neither #1.jpg nor 1.jpg exists: this may be a missing file, which must be reported.
    names = [cell for cell in cells if has_image_suffix(cell) and re.fullmatch(r"#[^\s#/\\]+", cell)]
    return all(resolve_file_name(list_path, name[1:]) for name in names)


class _ListTable(tables.DelimitedTable):
    preamble: Collection[str] = ()  # the lines above the first row, which concatenated lists repeat

    def is_comment(self, line: Line) -> bool:
        return line.text.strip() in self.preamble or _is_comment(self.path, line, [self.dialect])


def _read_list_file(path: Path, config: TableConfig) -> ImageList:
    try:
        lines = tables.read_first_lines(check_file_size(path))
    except tables.EncodingError:
        raise DataError(
            f"{path} is not a directory, a .npy or .npz file, or a list saved as UTF-8."
        ) from None
    is_json = path.suffix.lower() in tables.JSON_LINES_SUFFIXES
    if all(_is_comment(path, line, _LIST_DIALECTS) for line in lines):
        return ImageList([])
    table, path_column = (
        _open_json_list(path, config) if is_json else _open_delimited_list(path, config, lines)
    )
    rows, names = [], []
    for row in table.read_rows():
        cell = _get_cell(row.cells, path_column)
        if name := resolve_file_name(path, cell) or resolve_file_name(path, cell.strip('"')):
            rows.append(row)
            names.append(name)
        elif config.total_row is not False and tables.find_total_column(row) is not None:
            table.skip_line(row.line_number)
        else:
            problem = (
                f"there is no file {path.parent / _to_posix_path(cell)}." if cell else "the row has no path."
            )
            hint = " Start a comment with '# '." if cell.startswith("#") else ""
            raise tables.create_line_error(path, row.line_number, problem + hint)
    try:
        label_column = _find_label_column(table, rows, path_column)
        labels = (
            [None] * len(rows) if label_column is None else _read_labels(table, rows, names, label_column)
        )
    except DataError as error:
        images = [ImageEntry(name, None) for name in names]
        return ImageList(images, None, str(error), sorted(table.skipped_lines), is_plain=False)
    return ImageList(
        list(map(ImageEntry, names, labels)),
        None if label_column is None else f"column {table.describe_column(label_column)}",
        skipped_lines=sorted(table.skipped_lines),
        is_plain=table.is_plain and _is_plain(table, rows, path_column, label_column),
    )


def _create_no_file_error(path: Path) -> DataError:
    return DataError(
        f"{path} names no existing file. Each line needs an image's path, and may add its label. "
        "Texts need model.text.tokenizer."
    )


def _is_label_heading(config: TableConfig, header: list[str], column: int) -> bool:
    heading = _get_cell(header, column)
    return bool(columns.get_label_priority(heading)) or config.label_column in (heading, column + 1)


def _open_json_list(path: Path, config: TableConfig) -> tuple[Table, int]:
    table = tables.JsonLinesTable(path, config)
    cells = next(table.read_rows()).cells
    candidates = [column for column in range(len(cells)) if has_image_suffix(_get_cell(cells, column))]
    if not candidates:
        raise _create_no_file_error(path)
    return table, min(candidates, key=lambda column: _is_label_heading(config, table.header, column))


def _open_delimited_list(path: Path, config: TableConfig, lines: list[Line]) -> tuple[Table, int]:
    """Skip titles and headers, and choose the dialect and the column that name the most existing files."""
    row_lines = [line for line in lines if not _is_comment(path, line, _LIST_DIALECTS)]
    first_line, candidates = _find_first_paths(path, row_lines)
    preamble = [line for line in lines if line.number < first_line.number]

    def rank_candidate(candidate: tuple[Dialect, int]) -> tuple[int, ...]:
        dialect, column = candidate
        cells = (_get_cell(dialect.split_line(line.text), column) for line in row_lines)
        header = _find_header(preamble, dialect, column)[1]
        return (
            sum(resolve_file_name(path, cell) is not None for cell in cells),
            dialect.delimiter != " " and dialect.delimiter in first_line.text.strip(),
            max(map(columns.get_label_priority, header), default=0),
            not _is_label_heading(config, header, column),  # a target may be an image too
        )

    dialect, path_column = max(candidates, key=rank_candidate)
    header_line, header = _find_header(preamble, dialect, path_column)
    check_preamble(path, row_lines, first_line, header_line, dialect=dialect, path_column=path_column)
    table = _ListTable(path, config, header, dialect=dialect, first_line=first_line)
    table.is_plain = dialect != _SPACE_SEPARATED
    table.preamble = {line.text.strip() for line in preamble}
    for line in preamble:
        if line != header_line:
            table.skip_line(line.number)
    return table, path_column


def _find_first_paths(path: Path, lines: list[Line]) -> tuple[Line, list[tuple[Dialect, int]]]:
    """Return the first line that names a file, with each dialect and column in which it does."""
    for line in lines:
        cells = {
            (dialect, column): cell
            for dialect in _LIST_DIALECTS
            for column, cell in enumerate(dialect.split_line(line.text))
        }
        if candidates := [candidate for candidate, cell in cells.items() if resolve_file_name(path, cell)]:
            return line, candidates
        # _SPACE_SEPARATED would report only the last word of a name with spaces.
        names = [cell for (dialect, _), cell in cells.items() if dialect != _SPACE_SEPARATED]
        if missing_name := min(filter(has_image_suffix, names), key=len, default=None):
            raise tables.create_line_error(
                path,
                line.number,
                f"there is no file {path.parent / _to_posix_path(missing_name)}. "
                "Paths in a list are relative to the list's own directory."
                + (" Start a comment with '# '." if missing_name.startswith("#") else ""),
            )
    raise _create_no_file_error(path)


def _find_header(preamble: list[Line], dialect: Dialect, path_column: int) -> tuple[Line | None, list[str]]:
    """Return the header among the lines above the first row, and its headings. A title has only one cell."""
    for requires_label in (True, False):
        for line in reversed(preamble):
            is_comment = line.text.lstrip().startswith("#")  # numpy.savetxt writes its header as a comment
            cells = dialect.split_line(re.sub(r"^\s*#\s+", "", line.text))
            has_label = any(map(columns.get_label_priority, cells))
            has_pandas_index = len(cells) == 2 and not cells[0] and " " not in cells[1]
            is_header = _get_cell(cells, path_column) and (sum(map(bool, cells)) > 1 or has_pandas_index)
            if is_comment and dialect.delimiter == " ":
                continue  # prose, whose words would be taken for headings
            if is_header and (has_label if requires_label else not is_comment):
                return line, cells
            if not requires_label and not is_comment:
                break
    return None, []


def _find_label_column(table: Table, rows: list[Row], path_column: int) -> int | None:
    def is_row_number(column: int) -> bool:
        if not columns.is_identifier_column(table, column):
            return False
        if column < path_column and columns.normalize_heading(table.header[column]) in ("", "unnamed0"):
            return True  # the index of a pandas DataFrame, which may be filtered or shuffled
        return columns.is_row_number_sequence([_get_cell(row.cells, column) for row in rows])

    candidates = {
        column
        for column in _list_filled_columns(rows) - {path_column}
        if not is_row_number(column) and not columns.is_metadata_heading(_get_cell(table.header, column))
    }
    # To the left of the path, a column "id" is the row's key if another column can be the label.
    # Otherwise it is ambiguous.
    key_columns = {
        column
        for column in candidates
        if column < path_column and columns.is_identifier_column(table, column)
    }
    return columns.find_label_column(
        table,
        [path_column],
        candidates - key_columns or key_columns,
        max((len(row.cells) for row in rows), default=0),
        accepts_unknown_heading=candidates != key_columns,
    )


def _list_filled_columns(rows: list[Row]) -> set[int]:
    return {column for row in rows for column, cell in enumerate(row.cells) if not tables.is_empty(cell)}


def _read_labels(table: Table, rows: list[Row], names: list[str], column: int) -> list[Any]:
    for row, name in zip(rows, names, strict=True):
        if not _get_cell(row.cells, column):
            is_empty = column not in _list_filled_columns(rows)
            raise DataError(
                columns.describe_missing_label(table, column, row.line_number, name, is_empty=is_empty)
            )
    return [columns.parse_label(row.cells[column]) for row in rows]


def _is_plain(table: Table, rows: list[Row], path_column: int, label_column: int | None) -> bool:
    """Return whether no reader had a choice: the label is the only other column, or is headed "label"."""
    other_columns = _list_filled_columns(rows) - {path_column}
    if label_column is None:
        return not other_columns
    heading = _get_cell(table.header, label_column)
    if not (
        heading.lower() == "label" or (other_columns == {label_column} and (heading or not table.header))
    ):
        return False
    labels = (_get_cell(row.cells, label_column) for row in rows)
    return all(label.isprintable() and '"' not in label and not has_image_suffix(label) for label in labels)
