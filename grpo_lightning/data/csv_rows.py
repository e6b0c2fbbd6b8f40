"""Reads a table as spreadsheets save it. Every cell stays the text that was typed."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import IO, NamedTuple

from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning.data.text_files import LARGEST_ROW, too_large

DELIMITERS = ",;\t|"
MOST_LINES_ABOVE_HEADER = 20


def column_name(title: str) -> str:
    """What a title is called as a keyword of a reward: "Final Answer " is `final_answer`."""
    return "_".join(title.replace("\ufeff", "").lower().split())


def read_csv(file: IO[str], path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    header = _find_header(file, path, is_header)
    header_line, delimiter, _, titles = header
    if header_line > 1:
        rank_zero_warn(f"{path} has its header on line {header_line}. The lines above it are not read.")
    names = [title or f"column_{number}" for number, title in enumerate(titles, start=1)]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{path}, line {header_line}, has two columns called `{repeated}`. Rename one.")
    titled = max(number for number, title in enumerate(titles, start=1) if title)

    for line, cells in _records(file, path, header):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < titled or any(cells[titled:]):
            raise ValueError(
                f"{path}, line {line}, has {len(cells)} cells, and the header has {titled}. Put a cell that holds"
                f" {delimiter!r} or a line break in double quotes, give every column a title, and remove any notes."
            )
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            rank_zero_warn(
                f"{path}, line {line}, has a quoted cell with tabs and lines. Check that it is not two rows."
            )
        if column_name(cells[0]) == titles[0] and list(map(column_name, cells)) == titles:
            raise ValueError(f"{path}, line {line}, repeats the header. Remove that line.")
        yield line, dict(zip(names[:titled], cells, strict=False))


class _Header(NamedTuple):
    """`is_spaced` if a space follows each delimiter, which is then no part of a cell."""

    line: int
    delimiter: str
    is_spaced: bool
    titles: list[str]


def _find_header(file: IO[str], path: Path, is_header: Callable[[list[str]], bool]) -> _Header:
    """The first of those with the most titles. One of one column shows no delimiter, so the file's name decides."""
    lines, fitting = list(islice(_lines(file, path), MOST_LINES_ABOVE_HEADER + 1)), []
    for (line, text), delimiter in product(
        enumerate(lines, start=1), "\t" * (".tsv" in path.name.lower()) + DELIMITERS
    ):
        titles = list(map(column_name, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))))
        if is_header(titles):
            fitting.append(_Header(line, delimiter, 0 < text.count(f"{delimiter} ") == text.count(delimiter), titles))
    if not fitting:
        raise ValueError(
            f"{path} has no header with the prompt's column. It starts with {''.join(lines).strip()[:100]!r}. Add a"
            " header, or name the column with `prompt_column`."
        )
    return max(fitting, key=lambda header: sum(map(bool, header.titles)))


def _records(file: IO[str], path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    lines, line = islice(_lines(file, path), header.line, None), header.line + 1
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    try:
        for cells in reader:
            if sum(map(len, cells)) > LARGEST_ROW:
                raise too_large(path, line)
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field larger" in str(error):
            raise too_large(path, line) from None
        raise ValueError(
            f'{path}, line {line}, has a misplaced double quote ({error}). A cell that starts with " must end with one,'
            ' and write any other as "".'
        ) from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for line, text in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), start=1):
        if len(text) > LARGEST_ROW:
            raise too_large(path, line)
        yield text
