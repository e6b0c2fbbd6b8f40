"""Formats rows for logs so that a model's text stays text, and never acts as a terminal escape, formula or markup."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

Row = Mapping[str, Any]

# Terminal escapes, other control characters, and marks that reorder text.
ACTIVE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet treats a cell that starts with -, +, = or @ as a formula, unless the cell is just a number.
FORMULA = re.compile(r"\s*(?![-+][0-9.,]+\s*\Z)[-+=@]")
PRINTED_CHARACTERS = 300


def visible(text: str) -> str:
    return ACTIVE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def finite(value: Any) -> Any:
    """Replaces NaN and infinity with None, because JSON cannot represent them."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Row) -> str:
    """The row as a line of JSON in pure ASCII, so that printing the file sends no escapes to the terminal."""
    return json.dumps({name: finite(value) for name, value in row.items()}, default=str) + "\n"


def without_formulas(rows: Sequence[Row]) -> list[list[Any]]:
    """The cells of a W&B table, with one type in each column. Formulas are quoted, because W&B exports to CSV."""
    columns = [[row[name] for row in rows] for name in rows[0]]
    for cells in columns:
        if not {type(cell) for cell in cells if cell is not None} <= {int, float}:
            texts = (None if cell is None else _text(cell) for cell in cells)
            cells[:] = [f"'{text}" if text and FORMULA.match(text) else text for text in texts]
    return list(map(list, zip(*columns, strict=True)))


def as_code_block(rows: Sequence[Row]) -> str:
    """The rows as Markdown for TensorBoard. They are an indented code block, which no text inside it can end."""
    text = "\n\n".join("\n".join(f"{name}: {_text(value)}" for name, value in row.items()) for row in rows)
    return "\n".join(f"    {line}" for line in visible(text).split("\n"))


def print_table(title: str, rows: Sequence[Row], count: int) -> None:
    """Prints `count` rows, evenly spread from the best reward to the worst."""
    ranked, count = (
        sorted(rows, key=lambda row: (row.get("reward") is None, -(row.get("reward") or 0))),
        min(count, len(rows)),
    )
    columns = [name for name in ("prompt", "completion", "reward", "advantage") if name in rows[0]]
    table = Table(*columns, title=title, show_lines=True)
    for place in range(count):
        row = ranked[place * (len(ranked) - 1) // max(1, count - 1)]
        table.add_row(*(Text(visible(_shortened(_text(row[name])))) for name in columns))
    with tqdm.external_write_mode():
        Console().print(table)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shortened(text: str) -> str:
    half = PRINTED_CHARACTERS // 2
    return text if len(text) <= PRINTED_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
