"""Reads CSV and TSV files. Every cell stays text, so "007" does not become 7."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning.data.table_rows import (
    MOST_LINES_ABOVE_HEADER,
    PromptColumns,
    column_name,
    named_rows,
    no_header,
    width,
)
from grpo_lightning.data.text_files import LARGEST_ROW, too_large

DELIMITERS = ",;\t|"
MOST_LINES_IN_HEADER = 50


class _Header(NamedTuple):
    """A candidate for the header: lines that have the prompt column when they are split at the delimiter `beside`."""

    line: int
    lines: list[str]
    titles: list[str]
    beside: str


def read_csv(file: IO[str], path: Path, form: PromptColumns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    header = _find_header(file, path, form)
    # csv.Sniffer guesses by counting characters. So it gets only the header, without quotes, and only one delimiter.
    sample = re.sub("[\"'\n]", "_", "".join(header.lines))
    # A header with one column contains no delimiter, and the sniffer needs to see a delimiter.
    dialect = csv.Sniffer().sniff(sample if header.beside in sample else sample + header.beside, header.beside)
    fix = (
        f"Put double quotes around each cell that contains {dialect.delimiter!r} or a line break. Give every column a"
        " title, and remove any notes outside the table."
    )
    records = _records(file, path, header.line + len(header.lines), dialect)
    return named_rows(records, header.titles, header.line, path, "line", fix)


def _find_header(file: IO[str], path: Path, form: PromptColumns) -> _Header:
    lines = list(islice(_lines(file, path), MOST_LINES_ABOVE_HEADER + MOST_LINES_IN_HEADER))
    found: list[_Header] = []
    for start in range(min(len(lines), MOST_LINES_ABOVE_HEADER + 1)):
        if found and start + 1 < found[-1].line + len(found[-1].lines):
            continue  # This line continues a quoted column title.
        for beside in "\t" * (".tsv" in path.name.lower()) + DELIMITERS:
            cells, count = _first_record(lines[start:], beside)
            if form.fits(titles := list(map(column_name, cells))):
                found.append(_Header(start + 1, lines[start : start + count], titles, beside))
    if not found:
        splits = ([_first_record([line], delimiter)[0] for delimiter in DELIMITERS] for line in lines)
        top_rows = [max(split, key=len) for split in islice(splits, MOST_LINES_ABOVE_HEADER + 1)]
        raise no_header(path, "line", enumerate(top_rows, start=1), form)
    return max(found, key=lambda header: width(header.titles))


def _first_record(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first record's cells, and its number of lines. Only a correctly quoted cell can span several lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True)), 1


def _records(file: IO[str], path: Path, first: int, dialect: type[csv.Dialect]) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    lines, line = islice(_lines(file, path), first - 1, None), first
    reader = csv.reader(lines, dialect, doublequote=True, strict=True)
    try:
        for cells in reader:
            if sum(map(len, cells)) > LARGEST_ROW:
                raise too_large(path, line)
            if dialect.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                rank_zero_warn(
                    f"{path}, line {line}, has a quoted cell with tabs and line breaks. Check that a stray double quote"
                    " has not joined several rows into one."
                )
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field larger" in str(error):
            raise too_large(path, line) from None
        raise ValueError(
            f'{path}, line {line}, has a misplaced double quote ({error}). A cell that starts with " must also end with'
            ' ". Inside such a cell, write each " as "".'
        ) from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for line, text in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), start=1):
        if len(text) > LARGEST_ROW:
            raise too_large(path, line)
        yield text
