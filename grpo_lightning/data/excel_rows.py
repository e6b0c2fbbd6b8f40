"""Reads an Excel workbook. Every cell becomes the text that the sheet displays, as if the sheet were saved as CSV."""

import re
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from grpo_lightning._common.lazy import openpyxl
from grpo_lightning.data.table_rows import (
    MOST_LINES_ABOVE_HEADER,
    PromptColumns,
    column_name,
    named_rows,
    no_header,
    width,
)

# The number formats that are applied, such as 000, 0.00, #,##0 and 0.0%.
PLAIN_FORMAT = re.compile(r"(?P<thousands>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def read_excel(path: Path, form: PromptColumns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its number, from the one visible sheet that has the prompt column."""
    try:
        # openpyxl reads either values or formulas. Both are needed to find a formula that has no stored value.
        with closing(_open(path, data_only=True)) as values, closing(_open(path, data_only=False)) as formulas:
            sheet, header, titles = _find_header(values, path, form)
            records = _records(values[sheet], formulas[sheet], path, header + 1, len(titles))
            fix = "Give every column a title, and remove any notes outside the table."
            yield from named_rows(records, titles, header, path, "row", fix)
    except (BadZipFile, KeyError, OSError, ParseError) as error:
        raise ValueError(
            f"{path} cannot be read as a workbook: {error}. Save it again as .xlsx, with no password, or as CSV."
        ) from error


def _open(path: Path, data_only: bool) -> Any:
    book = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    return book


def _find_header(book: Any, path: Path, form: PromptColumns) -> tuple[str, int, list[str]]:
    tops = {
        sheet.title: [list(map(_text, cells)) for cells in islice(sheet.rows, MOST_LINES_ABOVE_HEADER + 1)]
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
    }
    headers = []
    for sheet, top in tops.items():
        rows = enumerate((_trimmed(list(map(column_name, cells))) for cells in top), start=1)
        if fitting := [(sheet, number, titles) for number, titles in rows if form.fits(titles)]:
            headers.append(max(fitting, key=lambda header: width(header[2])))
    if not headers:
        raise no_header(path, "row", (row for top in tops.values() for row in enumerate(top, start=1)), form)
    if len(headers) > 1:
        raise ValueError(
            f"{path} has the prompt column in several sheets: {', '.join(repr(sheet) for sheet, *_ in headers)}."
            " Hide all of these sheets but one, or save each sheet as a separate file."
        )
    return headers[0]


def _records(values: Any, formulas: Any, path: Path, first: int, size: int) -> Iterator[tuple[int, list[str]]]:
    rows = zip(values.iter_rows(min_row=first), formulas.iter_rows(min_row=first), strict=True)
    for number, (cells, typed) in enumerate(rows, start=first):
        for cell, source in zip(cells, typed, strict=True):
            if cell.data_type == "e":
                raise ValueError(f"{path}, row {number}, has the error {cell.value} in {cell.coordinate}. Correct it.")
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise ValueError(
                    f"{path}, row {number}, has a formula with no stored value in {cell.coordinate}. Open the file in a"
                    " spreadsheet program and save it. If the cell is text that starts with =, format it as text."
                )
        texts = _trimmed(list(map(_text, cells)))
        yield number, texts + [""] * (size - len(texts))


def _trimmed(texts: list[str]) -> list[str]:
    """Removes the empty cells at the end of a row. A sheet stores an empty cell if the cell has a style."""
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    # Excel stores a carriage return as _x000D_.
    return "" if value is None else re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _number(value: float, number_format: str) -> str:
    # A sheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (shape := PLAIN_FORMAT.fullmatch(number_format)):
        return f"{number:f}"
    size, comma = abs(number) * (100 if shape["percent"] else 1), "," if shape["thousands"] else ""
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{size:{comma}.{len(shape['decimals'] or '')}f}"
    whole, point, decimals = digits.partition(".")
    return "-" * (number < 0) + whole.zfill(len(shape["whole"])) + point + decimals + shape["percent"]
