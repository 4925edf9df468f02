"""A parser of delimited text, for training logs and label files."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

# In order of precedence. Commas and spaces also occur within cells, so they come last.
_SEPARATORS = "\t;|, "
# The separator and the header are determined from this many non-empty rows.
_SAMPLE_ROW_COUNT = 100
_RULER_CHARACTERS = f"-=:+\n{_SEPARATORS}"

# The stripped cells of each row, by the 1-based number of the row's first line.
type Rows = dict[int, tuple[str, ...]]
# Takes the first non-empty rows, and returns the header's line number, or None if they hold no header.
type HeaderFinder = Callable[[Rows], int | None]


@dataclass(frozen=True)
class Table:
    """Text cells under a header.

    `header` is None if there is none, and `rows` then starts at the top of the file. Otherwise `rows` holds the rows
    below the header, except copies of the header and comments. Rows may differ in length.
    """

    header: tuple[str, ...] | None
    rows: Rows
    ends_with_newline: bool = True

    def to_frame(self) -> pd.DataFrame:
        """Return the cells as `str` objects, indexed by line number. Missing cells and column names are "".

        Raises ValueError for a non-empty cell to the right of the last column name.
        """
        header = self.header or ("",) * max(map(len, self.rows.values()), default=0)
        width = max((index + 1 for index, name in enumerate(header) if name), default=len(header))
        cells = []
        for line_number, row in self.rows.items():
            if any(row[width:]):
                raise ValueError(
                    f"Line {line_number} has {len(row)} cells, but the header has {width}. Quote a cell that contains "
                    "the separator, or name the extra column."
                )
            cells.append(row if len(row) == width else row[:width] + ("",) * (width - len(row)))
        return pd.DataFrame(cells, list(self.rows), list(header[:width]), dtype=object)


def read_text(path: Path, encoding: str) -> str:
    """Decode a file that is not blank, with "\\n" as its only line ending."""
    advice = "Save it as UTF-8, or pass its encoding, such as encoding='cp1252' or 'utf-16'."
    try:
        text = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"It is not {encoding.removesuffix('-sig')} text. {advice}") from error
    if "\0" in text:
        raise ValueError(f"It contains NUL characters. {advice}")
    if not text.strip():
        raise ValueError("It is empty.")
    return text


def parse_table(text: str, find_header: HeaderFinder) -> Table:
    """Parse cells that are separated by tabs, semicolons, bars, commas or spaces.

    `find_header` is called for each candidate separator, and must not raise. Rows above the header are titles. Empty
    rows, rulers, code fences and Excel's "sep=" line are skipped. A stray quote that would merge rows is a ValueError.
    """
    lines = [f"{line}\n" for line in text.split("\n")]
    separator = max(_SEPARATORS, key=lambda candidate: _score_separator(lines, candidate, find_header))
    return build_table(_parse_records(lines, separator), find_header, text.endswith("\n"))


def build_table(
    records: Iterable[tuple[int, Iterable[str]]], find_header: HeaderFinder, ends_with_newline: bool = True
) -> Table:
    """Build a table from pairs of a line number and its cells, such as the rows of a worksheet."""
    rows = dict(_strip_records(records))
    header_line = find_header(dict(islice(rows.items(), _SAMPLE_ROW_COUNT)))
    if header_line is None:
        return Table(None, rows, ends_with_newline)
    header = rows[header_line]
    body = {
        line_number: row
        for line_number, row in rows.items()
        if line_number > header_line and row != header and not _is_comment(row, header)
    }
    return Table(header, body, ends_with_newline)


def _is_comment(row: tuple[str, ...], header: tuple[str, ...]) -> bool:
    """Whether `row` is a comment. A file name may also start with "# ", but its row has further non-empty cells."""
    return row[0].startswith("# ") and (len(row) < len(header) or not any(row[1:]))


def _strip_records(records: Iterable[tuple[int, Iterable[str]]]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield the records with stripped cells, except those whose cells are all empty."""
    for line_number, cells in records:
        if any(row := tuple(map(str.strip, cells))):
            yield line_number, row


def _has_content(line: str) -> bool:
    """Whether `line` is not blank, a ruler, a code fence or Excel's "sep=" line."""
    return bool(line.strip(_RULER_CHARACTERS)) and not line.startswith(("```", "sep="))


def _score_separator(lines: list[str], separator: str, find_header: HeaderFinder) -> tuple[bool, bool, int]:
    """Return a sort key that prefers a header above data, then any separator but a space, then rows of equal length."""
    # Each line is parsed alone and truncated, so neither a stray quote nor csv's field size limit affects the sample.
    records = (
        (line_number, next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)))
        for line_number, line in enumerate(lines, start=1)
        if _has_content(line)
    )
    sample = dict(islice(_strip_records(records), _SAMPLE_ROW_COUNT))
    header_line = find_header(sample)
    widths = Counter(len(row) for number, row in sample.items() if number >= (header_line or 0) and len(row) > 1)
    row_count = max(widths.values(), default=0) if header_line is None else widths[len(sample[header_line])]
    return header_line is not None and widths.total() > 1, separator != " " and row_count > 0, row_count


def _parse_records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells. A quoted cell may span lines."""
    # With one more line, an unclosed quote in the last row also spans several lines.
    lines = [*lines, "\n"]
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                _check_multiline_record(lines[start : reader.line_num], separator)
                yield start + 1, cells
            elif _has_content(lines[start]):
                yield start + 1, cells
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {start + 1} has a quote that is not closed on that line ({error}). Close the quote or remove it."
        ) from error


def _check_multiline_record(lines: list[str], separator: str) -> None:
    """Raise csv.Error unless the quotes are balanced and at most one of the lines could be a complete row."""
    cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    if sum(line.count(separator) >= max(len(cells) - 1, 1) for line in lines) > 1:
        raise csv.Error(f"{len(lines)} lines would be read as one row")
