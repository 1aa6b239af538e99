"""Finding the one or two columns of a table that hold its texts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from orchestrator.data import columns, tables
from orchestrator.data.tables import Row, Table
from orchestrator.errors import DataError

# Normalized headings. Of a pair, the one with the lower rank is the tokenizer's first text.
TEXT_RANKS = {
    "question": 0, "query": 0, "premise": 1, "text1": 1, "texta": 1, "sentence1": 1, "sentencea": 1,
    "question1": 1, "text": 2, "sentence": 2, "passage": 3, "hypothesis": 3, "text2": 3, "textb": 3,
    "sentence2": 3, "sentenceb": 3, "question2": 3, "textpair": 3,
}  # fmt: skip
_WORDS_HEADINGS = ("tokens", "words")  # a list of words, in JSON Lines
# The second text of a pair whose first is a question or a query.
_ANSWER_HEADINGS = {"answer", "response"}
_SECOND_TEXT_HEADINGS = {"context", "document", "doc", "paragraph", *_ANSWER_HEADINGS}
_PAIR_HEADING = re.compile(r"^(premise|hypothesis|question|query|passage|context|document|answer)text$")
# Columns whose values may have several words, but describe the sample.
_ATTRIBUTE_HEADING = re.compile(r"label|^(author|user|username|source|location|license|file|filename|path)$")
# About one word of Chinese, Japanese or Thai, which are written without spaces.
_UNSPACED_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]{2}|[\u0e00-\u0e7f]{5}")
_MIN_PROSE_WORDS = 3
_MIN_REPEATED_PROSE_WORDS = 6
_MAX_INSPECTED_CHARACTERS = 500


def find_text_columns(table: Table, names: Sequence[str | int], first_row: Row) -> list[int]:
    """Return the indices of the one or two text columns, in the tokenizer's order."""
    if isinstance(table, tables.LineTable):
        return [0]
    if names:
        indices = [
            columns.find_column(table, name, "model.text.columns", len(first_row.cells)) for name in names
        ]
        if len(indices) <= 2:
            return indices
    headings = [columns.normalize_heading(heading) for heading in table.header]
    ranks = {column: TEXT_RANKS[heading] for column, heading in enumerate(headings) if heading in TEXT_RANKS}
    list_columns = [column for column, cell in enumerate(first_row.cells) if isinstance(cell, list)]
    word_columns = [column for column in list_columns if headings[column] in _WORDS_HEADINGS]
    has_word_tags = any(columns.get_label_priority(headings[column]) for column in list_columns)
    if not names and len(word_columns) == 1 and (has_word_tags or not ranks):
        return word_columns
    if names or not 1 <= len(ranks) == len(set(ranks.values())) <= 2:
        raise _create_columns_error(
            table, first_row, f"the columns are {[heading[:40] for heading in table.header]}."
        )
    text_columns = sorted(ranks, key=ranks.__getitem__)
    return text_columns if len(text_columns) == 2 else _complete_pair(table, text_columns[0], first_row)


def _create_columns_error(table: Table, first_row: Row, problem: str) -> DataError:
    return tables.create_line_error(
        table.path,
        table.first_line.number if isinstance(table, tables.DelimitedTable) else first_row.line_number,
        f"{problem} Name the one or two that hold the text in model.text.columns, in the tokenizer's order. "
        "Without a header, give their numbers.",
    )


def _complete_pair(table: Table, text_column: int, first_row: Row) -> list[int]:
    """Return `text_column`, with the second text of a known pair. Another possible text is an error."""
    headings = [columns.normalize_heading(heading) for heading in table.header]
    label_columns = {column for column, heading in enumerate(headings) if columns.get_label_priority(heading)}
    if table.config.label_column is not None:
        with suppress(DataError):  # reported where labels are used
            setting = "model.table.label_column"
            label_columns.add(columns.find_column(table, table.config.label_column, setting, len(headings)))
    rows = list(islice(table.read_rows(), tables.DETECTION_LINE_COUNT))
    texts_by_column = {
        column: [cell for row in rows if isinstance(cell := row.cells[column], str) and cell.strip()]
        for column, heading in enumerate(headings)
        if column not in {text_column, *label_columns}
        and not (columns.is_metadata_heading(heading) or columns.is_identifier_column(table, column))
        and not _ATTRIBUTE_HEADING.search(heading)
    }
    second_columns = [
        column
        for column, texts in texts_by_column.items()
        if texts
        and headings[column] in _SECOND_TEXT_HEADINGS
        and (label_columns or headings[column] not in _ANSWER_HEADINGS)  # otherwise it may be the label
    ]
    if TEXT_RANKS[headings[text_column]] == 0 and len(second_columns) == 1:
        return [text_column, *second_columns]
    for column, texts in texts_by_column.items():
        has_text_heading = column in second_columns or _PAIR_HEADING.search(headings[column])
        if _is_prose(texts) or (has_text_heading and not all(map(tables.is_number, texts))):
            names = " and ".join(map(table.describe_column, (text_column, column)))
            raise _create_columns_error(table, first_row, f"columns {names} both hold text.")
    return [text_column]


def _is_prose(texts: list[str]) -> bool:
    """Return whether `texts` are sentences, rather than names, dates or the values of a category."""
    is_categorical = len(set(texts)) <= len(texts) / 2
    min_word_count = _MIN_REPEATED_PROSE_WORDS if is_categorical else _MIN_PROSE_WORDS

    def is_sentence(text: str) -> bool:
        tokens = _UNSPACED_WORD.sub(r" \g<0> ", text[:_MAX_INSPECTED_CHARACTERS]).split()
        word_count = sum(any(map(str.isalpha, token)) for token in tokens)
        return word_count >= min_word_count and word_count > len(tokens) / 2

    return bool(texts) and sum(map(is_sentence, texts)) >= len(texts) / 2
