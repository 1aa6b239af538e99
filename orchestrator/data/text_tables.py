"""Reading texts and their labels from a table, or from a file with a text on each line."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.schema import TableConfig
from orchestrator.data import columns, tables
from orchestrator.data.tables import Dialect, Line, Row, Table, create_line_error
from orchestrator.data.text_columns import TEXT_RANKS, find_text_columns
from orchestrator.errors import DataError

_PLAIN_TEXT_HEADING = re.compile(
    r"(text|sentence|question)[12]?|premise|hypothesis|query|passage", re.IGNORECASE
)
_MAX_TITLE_LINES = 20
_MIN_LINES_FOR_LABEL_DETECTION = 4
# A label that is recognizable without a delimiter: a small number, a conventional class name, or the format
# of fastText or TREC.
_INLINE_LABEL = (
    r"[-+]?\d{1,3}(?:\.\d+)?|(?i:pos|neg|positive|negative|neutral|spam|ham|label_\d+)|__label__\S+"
    r"|[A-Z]{3,4}:[a-z]+"
)
# By the index of the label column. The label is optional, so that a row without one is reported.
_INLINE_LABEL_DIALECTS = {
    0: Dialect(" ", pattern=re.compile(rf"(?:({_INLINE_LABEL}|(?i:label)):?\s+)?(.*)")),
    1: Dialect(" ", pattern=re.compile(rf"(.*?)(?:(?<!\s)(?:\s+|@)({_INLINE_LABEL}|(?i:label)))?")),
}


class TextSample(NamedTuple):
    texts: list[str]  # one text or a pair, or the words of one text if `TextTable.has_words`
    label: str | list[Any] | None


class TextTable:
    """A file of texts. Construction reads it once, to validate every row and to find the labels.

    Args:
        path: A .csv, .tsv, .jsonl or .txt file.
        text_columns: model.text.columns. If empty, they are found by their headings.
        config: model.table.

    Attributes:
        has_words: Whether each text is already split into words.
        label_error: Why the labels cannot be read. It is an error only if labels are used.
    """

    def __init__(
        self, path: Path, text_columns: Sequence[str | int], config: TableConfig | None = None
    ) -> None:
        self._table = table = _open_table(path, text_columns, config or TableConfig())
        self._label_column: int | None = None
        self._has_normalized_text = False
        self.label_error: str | None = None
        first_row = next(table.read_rows(), None)
        if first_row is None:
            raise DataError(f"{path} holds 0 samples, and at least 1 is needed.")
        self._text_columns = find_text_columns(table, text_columns, first_row)
        self.has_words = len(self._text_columns) == 1 and isinstance(
            first_row.cells[self._text_columns[0]], list
        )
        self._scan_rows()

    @property
    def text_column_names(self) -> list[str]:
        if isinstance(self._table, tables.LineTable):
            return []
        return [f"column {self._table.describe_column(column)}" for column in self._text_columns]

    @property
    def label_source(self) -> str | None:
        return (
            None
            if self._label_column is None
            else f"column {self._table.describe_column(self._label_column)}"
        )

    @property
    def skipped_lines(self) -> list[int]:
        return sorted(self._table.skipped_lines)

    @property
    def is_plain(self) -> bool:
        """Whether no reader had a choice, so that store format 1 read the same from this file."""
        table = self._table
        if isinstance(table, tables.DelimitedTable):
            has_default_delimiter = table.dialect == Dialect(tables.get_delimiters(table.path)[0])
            if not has_default_delimiter or table.path.suffix.lower() == ".txt":
                return False
        label_columns = [
            column
            for column, heading in enumerate(table.header)
            if columns.get_label_priority(heading) or column == self._label_column
        ]
        return (
            table.is_plain
            and not (table.skipped_lines or self.label_error or self._has_normalized_text or self.has_words)
            and [table.header[column].lower() for column in label_columns] in ([], ["label"], ["labels"])
            and all(
                _PLAIN_TEXT_HEADING.fullmatch(table.header[i]) for i in self._text_columns if table.header
            )
            and self._text_columns == sorted(self._text_columns)
        )

    def read_samples(self) -> Iterator[TextSample]:
        for row in self._read_sample_rows():
            label = None if self._label_column is None else columns.parse_label(row.cells[self._label_column])
            yield TextSample(self._get_texts(row), label)

    def _get_texts(self, row: Row) -> list[str]:
        cells = [row.cells[column] if column < len(row.cells) else None for column in self._text_columns]
        texts = cells[0] if self.has_words else cells
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            expected = "a list of words" if self.has_words else "a text"
            raise create_line_error(
                self._table.path,
                row.line_number,
                f"expected {expected} in {' and '.join(self.text_column_names)}. "
                "model.text.columns selects other columns.",
            )
        # macOS decomposes accents, and tokenizers are trained on composed ones.
        normalized = [unicodedata.normalize("NFC", text) for text in texts]
        self._has_normalized_text |= normalized != texts
        return normalized

    def _read_sample_rows(self) -> Iterator[Row]:
        """Yield the rows except a spreadsheet's sums. A sum that could also be a sample is an error."""
        table, ambiguous_row = self._table, None
        has_sums = isinstance(table, tables.DelimitedTable) and table.config.total_row is not False
        for row in table.read_rows():
            ambiguous_row = None
            if has_sums and (total_column := tables.find_total_column(row)) is not None:
                if total_column not in self._text_columns or table.config.total_row:
                    table.skip_line(row.line_number)
                    continue
                ambiguous_row = row
                if re.match(r"\s*sub", row.cells[total_column], re.IGNORECASE):
                    break  # unlike a total, a subtotal is not the last row
            yield row
        if ambiguous_row is not None:
            raise create_line_error(
                table.path,
                ambiguous_row.line_number,
                "this row could be a sum or a sample. Set model.table.total_row=true to skip it, or "
                "model.table.total_row=false to keep it.",
            )

    def _could_hold_class_ids(self, column: int) -> bool:
        """Return whether `column`, which has a heading such as "id", follows the text and repeats a value."""
        if column < max(self._text_columns):
            return False
        cells = [
            str(row.cells[column]) for row in islice(self._table.read_rows(), tables.DETECTION_LINE_COUNT)
        ]
        return len(set(cells)) < len(cells)

    def _scan_rows(self) -> None:
        table, filled_columns, column_count = self._table, set[int](), 0
        first_empty_lines: dict[int, int] = {}  # by column
        first_line_number = 0
        for row in self._read_sample_rows():
            has_text = any(text.strip() for text in self._get_texts(row))
            if not first_line_number and not has_text and isinstance(table, tables.DelimitedTable):
                raise create_line_error(
                    table.path,
                    row.line_number,
                    f"the first row has no text in {' and '.join(self.text_column_names)}. If it holds "
                    "units, delete it. model.text.columns selects another column.",
                )
            first_line_number = first_line_number or row.line_number
            for column in range(column_count, len(row.cells)):
                if (
                    row.line_number != first_line_number
                ):  # wider than the rows above, in a table without header
                    first_empty_lines[column] = first_line_number
            column_count = max(column_count, len(row.cells))
            for column in range(column_count):
                if column >= len(row.cells) or tables.is_empty(row.cells[column]):
                    first_empty_lines.setdefault(column, row.line_number)
                else:
                    filled_columns.add(column)
        if isinstance(table, tables.LineTable):
            return
        other_columns = [
            column
            for column in filled_columns
            if not columns.is_identifier_column(table, column) or self._could_hold_class_ids(column)
        ]
        try:
            label_column = columns.find_label_column(
                table, self._text_columns, other_columns, column_count, accepts_unknown_heading=False
            )
        except DataError as error:
            self.label_error = str(error)
            return
        if label_column is not None and label_column in first_empty_lines:
            line_number, is_empty = first_empty_lines[label_column], label_column not in filled_columns
            self.label_error = columns.describe_missing_label(
                table, label_column, line_number, "the sample", is_empty=is_empty
            )
        else:
            self._label_column = label_column


def _open_table(path: Path, text_columns: Sequence[str | int], config: TableConfig) -> Table:
    suffix = path.suffix.lower()
    if suffix in (*tables.JSON_LINES_SUFFIXES, ".json"):
        return tables.JsonLinesTable(path, config)
    if suffix not in (".csv", ".tsv", ".txt"):
        raise DataError(f"{path}: expected texts in a .tsv, .csv, .jsonl or .txt file.")
    is_txt = suffix == ".txt"
    if (is_txt and config.whole_lines) or not (lines := tables.read_first_lines(path)):
        return tables.LineTable(path, config)
    if match := _find_header(lines, tables.get_delimiters(path), text_columns, is_txt=is_txt):
        line, delimiter = match
        if delimiter not in line.text:
            delimiter = _find_one_column_delimiter(path, lines[lines.index(line) + 1 :])
        # A space after each delimiter of the header belongs to the delimiter, and not to the texts.
        has_spaces = line.text.count(delimiter + " ") == line.text.count(delimiter) > 0
        dialect = Dialect(delimiter, skip_initial_space=has_spaces)
        table = tables.DelimitedTable(
            path, config, dialect.split_line(line.text), dialect=dialect, first_line=line
        )
        for title_line in lines[: lines.index(line)]:
            table.skip_line(title_line.number)
        return table
    has_column_numbers = bool(text_columns) and all(str(column).isdecimal() for column in text_columns)
    if is_txt and not _looks_like_table(lines) and (label_column := _find_inline_labels(lines)) is not None:
        return _open_inline_label_table(path, config, lines[0], label_column, has_column_numbers)
    if is_txt and not has_column_numbers:
        _check_not_json(path, lines)
        _check_not_table(path, lines)
        return tables.LineTable(path, config)
    dialect = Dialect(tables.find_delimiter(path, lines))
    header = dialect.split_line(lines[0].text)
    has_header = not has_column_numbers or any(columns.normalize_heading(cell) == "label" for cell in header)
    return tables.DelimitedTable(
        path, config, header if has_header else [], dialect=dialect, first_line=lines[0]
    )


def _find_inline_labels(lines: list[Line]) -> int | None:
    """Return the label's column if nearly all `lines` start (0) or end (1) with one, or else None."""
    for column, dialect in _INLINE_LABEL_DIALECTS.items():
        labels = [label for line in lines if (label := dialect.split_line(line.text)[column])]
        if len(labels) >= 0.75 * len(lines) and (len(labels) > 1 or labels[0].startswith("__label__")):
            return column
    return None


def _open_inline_label_table(
    path: Path, config: TableConfig, first_line: Line, label_column: int, has_column_numbers: bool
) -> Table:
    """Open a file whose lines have a text and a label, with only a space between them."""
    dialect = _INLINE_LABEL_DIALECTS[label_column]
    cells = dialect.split_line(first_line.text)
    has_header = cells[label_column].lower() == "label" and " " not in cells[1 - label_column]
    if not (has_header or has_column_numbers):
        raise create_line_error(
            path,
            first_line.number,
            f"the file looks like a table whose lines {'end' if label_column else 'start'} with a label. Set "
            f"model.text.columns=[{2 - label_column}] and model.table.label_column={label_column + 1}. If "
            "each line is a text, set model.table.whole_lines=true.",
        )
    header = cells if has_header else []
    return tables.DelimitedTable(path, config, header, dialect=dialect, first_line=first_line)


def _find_header(
    lines: list[Line], delimiters: str, text_columns: Sequence[str | int], *, is_txt: bool
) -> tuple[Line, str] | None:
    """Return the line and the delimiter that give a text heading and the most known headings."""
    text_headings = {columns.normalize_heading(name) for name in text_columns if isinstance(name, str)}
    text_headings = text_headings or set(TEXT_RANKS)
    best_match, best_count = None, 0
    for line in lines[:_MAX_TITLE_LINES]:
        for delimiter in delimiters:
            cells = [cell for cell in Dialect(delimiter).split_line(line.text) if cell]
            names = [
                columns.normalize_heading(cell) for cell in cells if re.fullmatch(r"(# )?[\w \-]+", cell)
            ]
            if not (text_count := sum(name in text_headings for name in names)):
                continue
            known_count = text_count + any(map(columns.get_label_priority, names))
            # A row of data may contain the word "question", and so may a line of prose.
            is_first = line == lines[0]
            if not is_first and any(map(tables.is_number, cells)):
                continue
            first_cell_count = sum(map(bool, Dialect(delimiter).split_line(lines[0].text)))
            if not is_first and known_count < 2 and first_cell_count == len(cells) > 1:
                continue  # the first line is as wide as this one, so it is not a title
            if is_txt and known_count < 2 and not (is_first and all(" " not in cell for cell in cells)):
                continue
            if known_count > best_count:
                best_match, best_count = (line, delimiter), known_count
        if best_count >= 2:
            break
    return best_match


def _find_one_column_delimiter(path: Path, lines: list[Line]) -> str:
    """Return a delimiter that splits none of `lines`: a header of one cell does not show which was used."""
    delimiters = tables.get_delimiters(path)
    if _looks_like_table(lines):  # the header lacks a heading, which reading the first row reports
        return tables.find_delimiter(path, lines)
    unused = (
        delimiter
        for delimiter in delimiters
        if not any(any(Dialect(delimiter).split_line(line.text)[1:]) for line in lines)
    )
    return next(unused, delimiters[0])


def _check_not_json(path: Path, lines: list[Line]) -> None:
    if all(re.fullmatch(r'\{\s*".*\}', line.text.strip()) for line in lines):
        raise create_line_error(
            path,
            lines[0].number,
            "each line looks like a JSON object. Give the file the suffix .jsonl, or set "
            "model.table.whole_lines=true if each line is a text.",
        )


def _looks_like_table(lines: list[Line]) -> bool:
    """Return whether `lines`, which have no known header, have cells beside their text."""
    texts = [line.text.strip() for line in lines]

    def has_label_column(delimiter: str) -> bool:
        rows = [text.split(delimiter) for text in texts[1:]]  # the first line may be a header
        if not all(delimiter in text for text in texts) or not rows:
            return False
        for column in (0, -1):
            cells = [row[column] for row in rows]
            is_repeated = len(cells) >= _MIN_LINES_FOR_LABEL_DETECTION and len(set(cells)) < len(cells)
            follows_prose = any(row[column or 1].startswith(" ") for row in rows)
            has_names = (
                is_repeated and not follows_prose and all(re.fullmatch(r'"?[\w\-]+"?', c) for c in cells)
            )
            if has_names or all(tables.is_number(cell.strip('"')) for cell in cells):
                return True
        return False

    tab_count = sum("\t" in text for text in texts)
    return tab_count > len(texts) / 2 or any(map(has_label_column, ",;|"))


def _check_not_table(path: Path, lines: list[Line]) -> None:
    if _looks_like_table(lines):
        raise create_line_error(
            path,
            lines[0].number,
            "the file looks like a table, but has no known header. Add a header with 'text' and 'label', or "
            "give the columns' headings or numbers in model.text.columns and model.table.label_column. If "
            "each line is a text, set model.table.whole_lines=true.",
        )
