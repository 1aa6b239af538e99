"""The one reader of tables: delimited text and JSON Lines. It serves lists, texts and class files.

A row is either read exactly, or an error names its line and the `model.table` setting that resolves it.
"""

import csv
import json
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.schema import TableConfig
from orchestrator.errors import DataError
from orchestrator.limits import MAX_TEXT_CHARACTERS, check_sample_count

DELIMITERS = "\t,;|"
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
DETECTION_LINE_COUNT = 200

_MAX_RECORDED_LINES = 10
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)( ?\([^()]*\))?:?", re.IGNORECASE)
_QUOTED_CELL_OR_QUOTE = re.compile(rb'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)"(?![^\t\r\n])|"')


class EncodingError(DataError):
    """A file that is not UTF-8."""


class Line(NamedTuple):
    number: int  # 1-based
    text: str


class Row(NamedTuple):
    line_number: int  # of its first line
    cells: list[Any]  # strings, or any value in JSON Lines


class Dialect(NamedTuple):
    """How a line is split into cells."""

    delimiter: str
    skip_initial_space: bool = False
    # Replaces `delimiter`, for whitespace that also occurs inside unquoted cells. Each group is a cell.
    pattern: re.Pattern[str] | None = None

    def split_line(self, line: str) -> list[str]:
        """Return the stripped cells of one line. This tolerates invalid quoting, as in a title."""
        if self.pattern is not None:
            match = self.pattern.fullmatch(line.strip())
            return [_unquote(cell) for cell in (match.groups("") if match else [line.strip()])]
        reader = csv.reader(
            [line[: csv.field_size_limit()].replace("\0", "").strip("\r\n ")],
            delimiter=self.delimiter,
            skipinitialspace=self.skip_initial_space,
        )
        return [cell.strip() for cell in next(reader, [])]


def _unquote(cell: str) -> str:
    return cell[1:-1].strip() if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(str(cell)))


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def create_line_error(path: Path, line_number: int, problem: str) -> DataError:
    return DataError(f"{path}, line {line_number}: {problem}")


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the lines of a UTF-8 file with their line ends, which are LF, CRLF or CR."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from map(Line._make, enumerate(file, 1))
    except UnicodeDecodeError:
        raise EncodingError(f"{path} is not saved as UTF-8.") from None


def read_first_lines(path: Path) -> list[Line]:
    """Return the first lines that have content, from which a table's format is detected."""
    lines = (line for line in read_lines(path) if line.text.strip().strip(DELIMITERS + ' "'))
    first_lines = list(islice(lines, DETECTION_LINE_COUNT))
    if first_lines and re.fullmatch(r"```\w*", first_lines[0].text.strip()):
        raise create_line_error(
            path, first_lines[0].number, "this is a Markdown code fence. Delete it and the closing one."
        )
    return first_lines


def get_delimiters(path: Path) -> str:
    """Return the possible delimiters, with the one that the suffix of `path` implies first."""
    return ",;\t|" if path.suffix.lower() == ".csv" else DELIMITERS


def find_delimiter(path: Path, lines: list[Line]) -> str:
    """Return the delimiter that occurs in the most `lines`."""
    return max(get_delimiters(path), key=lambda delimiter: sum(delimiter in line.text for line in lines))


@dataclass
class Table:
    """A table whose format is known. `read_rows` may be called repeatedly.

    Attributes:
        header: The stripped column headings. Empty if the table has none.
        skipped_lines: The numbers of the first lines that have content but are neither header nor row.
        is_plain: False once a feature was met that store format 1 may have read differently.
    """

    path: Path
    config: TableConfig
    header: list[str] = field(default_factory=list)
    skipped_lines: list[int] = field(default_factory=list)
    is_plain: bool = True

    def read_rows(self) -> Iterator[Row]:
        """Yield each non-blank row, with at least one cell for each heading."""
        for row_count, row in enumerate(self._parse_rows(), 1):
            check_sample_count(self.path, row_count)
            row.cells.extend([None] * (len(self.header) - len(row.cells)))
            yield row

    def _parse_rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def skip_line(self, line_number: int) -> None:
        if len(self.skipped_lines) < _MAX_RECORDED_LINES and line_number not in self.skipped_lines:
            self.skipped_lines.append(line_number)

    def describe_column(self, column: int) -> str:
        has_heading = column < len(self.header) and self.header[column]
        return repr(self.header[column]) if has_heading else str(column + 1)


@dataclass
class LineTable(Table):
    """A table of one column without quoting: each non-blank line is a cell."""

    def _parse_rows(self) -> Iterator[Row]:
        return (Row(number, [text.strip()]) for number, text in read_lines(self.path) if text.strip())


@dataclass
class JsonLinesTable(Table):
    """An object on each line. The headings are the keys of all objects, in order of first occurrence."""

    def __post_init__(self) -> None:
        self.header = list({key: None for _, record in self._read_objects() for key in record})

    def _parse_rows(self) -> Iterator[Row]:
        for line_number, record in self._read_objects():
            yield Row(line_number, [record.get(key) for key in self.header])

    def _read_objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line_number, text in read_lines(self.path):
            if not text.strip():
                continue
            try:
                record = json.loads(text.removeprefix("\ufeff"))
                problem = None if isinstance(record, dict) else f"it holds a {type(record).__name__}"
            except (ValueError, RecursionError) as error:
                problem = f"it is not valid JSON ({getattr(error, 'msg', error)})"
            if problem is not None:
                raise create_line_error(
                    self.path, line_number, f"expected one JSON object on each line, but {problem}."
                )
            yield line_number, record


@dataclass
class DelimitedTable(Table):
    """Delimited text, from `first_line`, which is its header or its first row."""

    dialect: Dialect = Dialect(",")  # noqa: RUF009
    first_line: Line = Line(1, "")  # noqa: RUF009

    def __post_init__(self) -> None:
        self.uses_quoting = self._detect_quoting()

    def is_comment(self, line: Line) -> bool:
        """Return whether `line`, which would start a row, is a comment. A text never is."""
        return False

    def _detect_quoting(self) -> bool:
        if self.config.quoting is not None:
            return self.config.quoting == "csv"
        if self.dialect.delimiter != "\t":
            return True
        # In GLUE's tab-separated files, a quote is part of the text.
        cells = self.first_line.text.split("\t")
        return any(_unquote(cell.strip()) != cell.strip() for cell in cells) or self._has_csv_quoting()

    def _has_csv_quoting(self) -> bool:
        """Return whether pandas or a spreadsheet would have written every quote of a tab-separated file."""

        def is_quoting_required(cell: bytes | None) -> bool:
            if cell is not None and len(self.header) == 1 and b"," in cell:  # one column has no delimiter
                self.is_plain = False
                return True
            # With both a tab and a line break, this is more likely whole rows between two literal quotes.
            return cell is not None and (b'"' in cell or (b"\t" in cell) != (b"\n" in cell))

        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(is_quoting_required(match[1]) for match in _QUOTED_CELL_OR_QUOTE.finditer(content))

    def _parse_rows(self) -> Iterator[Row]:
        is_header_pending = bool(self.header)
        for row in self._parse_records():
            stripped_cells = [cell.strip() for cell in row.cells]
            if not any(stripped_cells):
                continue
            if stripped_cells == self.header and (is_header_pending or len(self.header) > 1):
                if not is_header_pending:  # concatenated files repeat their header
                    self.skip_line(row.line_number)
                is_header_pending = False
                continue
            is_header_pending = False
            if self.header and any(stripped_cells[len(self.header) :]):
                raise create_line_error(
                    self.path,
                    row.line_number,
                    f"the row has {len(row.cells)} cells, but the header has {len(self.header)}. Put a cell "
                    f"that contains {self.dialect.delimiter!r} in quotes"
                    + ("." if self.uses_quoting else ", and set model.table.quoting=csv."),
                )
            yield row

    def _parse_records(self) -> Iterator[Row]:
        record_lines: list[Line] = []

        def feed_lines() -> Iterator[str]:
            for line in islice(read_lines(self.path), self.first_line.number - 1, None):
                text = line.text
                if not record_lines:
                    text = text.removeprefix("\ufeff")
                    if self.is_comment(Line(line.number, text)):
                        self.skip_line(line.number)
                        continue
                    if self.uses_quoting and text.rstrip(" \r\n")[-1:] == '"' and text.count('"') % 2 == 0:
                        text = text.rstrip(" \r\n")  # strict mode rejects spaces after the closing quote
                record_lines.append(line)
                yield text

        records: Iterator[list[str]] = map(self.dialect.split_line, feed_lines())
        if self.dialect.pattern is None:
            records = csv.reader(
                feed_lines(),
                delimiter=self.dialect.delimiter,
                skipinitialspace=self.dialect.skip_initial_space,
                quoting=csv.QUOTE_MINIMAL if self.uses_quoting else csv.QUOTE_NONE,
                strict=True,
            )
        try:
            with _raise_field_size_limit():
                for cells in records:
                    if len(record_lines) > 1 and self.config.quoting is None:
                        self._check_rows_not_merged(record_lines, cells)
                    yield Row(record_lines[0].number, cells)
                    record_lines.clear()
        except csv.Error as error:
            raise create_line_error(self.path, record_lines[0].number, _describe_csv_error(error)) from None

    def _check_rows_not_merged(self, lines: list[Line], cells: list[str]) -> None:
        """Raise DataError if each of `lines`, which quotes joined into `cells`, is a valid row by itself."""

        multiline_columns = [column for column, cell in enumerate(cells) if {"\n", "\r"} & set(cell)]
        if not multiline_columns:
            return
        # The text may contain the delimiter, so the columns after it are indexed from the end of the line.
        columns = [
            column if column < multiline_columns[-1] else column - len(cells)
            for column in range(len(cells))
            if column not in multiline_columns
        ]

        def follows_prose(cell: str) -> bool:
            # Prose has a space after a comma, and a delimiter has none.
            return cell.startswith(" ") and not self.dialect.skip_initial_space

        def is_similar(row: list[str], column: int) -> bool:
            cell, parsed_cell = row[column], cells[column]
            if follows_prose(cell) or is_number(cell) != is_number(parsed_cell):
                return False
            if len(row) == len(cells) or is_number(cell):
                return True
            # A line with extra delimiters is a row only if this cell is not a clause of a sentence.
            is_clause = column >= 0 and follows_prose(row[column + 1])
            return not is_clause and (" " in parsed_cell.strip() or " " not in cell.strip())

        rows = [line.text.rstrip("\r\n").split(self.dialect.delimiter) for line in lines if line.text.strip()]
        if columns and all(
            len(row) >= len(cells) and all(is_similar(row, column) for column in columns) for row in rows
        ):
            raise create_line_error(
                self.path,
                lines[0].number,
                f"a quote opens here and closes on line {lines[-1].number}, but each of these lines could be "
                "a row. Set model.table.quoting=none if quotes are part of the text, or "
                "model.table.quoting=csv if this is one cell.",
            )


def _describe_csv_error(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"a cell has more than {MAX_TEXT_CHARACTERS:,} characters, the limit, or its quote is not closed."
        )
    if "NUL" in str(error):  # Python 3.10 only
        return "it contains a NUL character."
    return (
        'a quote that opens a cell is not closed at the end of that cell. Write a quote inside quotes as "", '
        "or set model.table.quoting=none if quotes are part of the text."
    )


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """The default limit rejects a long article. It is process-wide, so it is restored on exit."""
    previous_limit = csv.field_size_limit(MAX_TEXT_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def find_total_column(row: Row) -> int | None:
    """Return the column of the word "Total" if all other cells of `row` are numbers or empty."""
    total_column = None
    for column, cell in enumerate(row.cells):
        if is_empty(cell):
            continue
        if total_column is None and isinstance(cell, str) and _TOTAL.fullmatch(cell.strip()):
            total_column = column
        elif not is_number(cell):
            return None
    return total_column
