"""Turns a table's header and cells into rows. CSV files and Excel workbooks share these rules."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeAlias

from lightning.pytorch.utilities import rank_zero_warn

MOST_LINES_ABOVE_HEADER = 20
# Whether a row with these columns can give a prompt.
Fits: TypeAlias = Callable[[list[str]], bool]


class PromptColumns(Protocol):
    """The part of `PromptFormat` that the table readers use."""

    def fits(self, columns: Collection[str]) -> bool: ...

    def is_misspelt_in(self, columns: Collection[str]) -> bool: ...

    def explain_missing(self, columns: Collection[str]) -> str: ...


def column_name(title: str) -> str:
    """The keyword under which rewards get a column: the title "Final Answer " becomes `final_answer`."""
    return "_".join(title.replace("\ufeff", "").lower().split())


def width(titles: list[str]) -> int:
    """The number of non-empty titles. If several lines have the prompt column, the widest line is the header."""
    return sum(map(bool, titles))


def no_header(name: object, unit: str, top_rows: Iterable[tuple[int, list[str]]], form: PromptColumns) -> ValueError:
    """The error for a table without the prompt column. `top_rows` are the numbered rows that could be its header."""
    rows = [(number, titles) for number, cells in top_rows if (titles := list(filter(None, map(str.strip, cells))))]
    if not rows:
        return ValueError(f"{name} is empty. Add a header, and one {unit} for each prompt.")
    number, titles = next((row for row in rows if form.is_misspelt_in(row[1])), rows[0])
    return ValueError(f"{name}, {unit} {number}, {form.explain_missing(titles)} If the file has no header, add one.")


def named_rows(
    records: Iterable[tuple[int, list[str]]], titles: list[str], header: int, name: object, unit: str, fix: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each non-blank record as a dict, with its number. `fix` is the advice for a record with a wrong cell count."""
    if header > 1:
        rank_zero_warn(f"{name} has its header on {unit} {header}. The {unit}s above it are not read.")
    names = [title or f"column_{number}" for number, title in enumerate(titles, start=1)]
    if repeated := next((one for one in names if names.count(one) > 1), None):
        raise ValueError(f"{name}, {unit} {header}, has two columns called `{repeated}`. Rename one.")
    titled = max(number for number, title in enumerate(titles, start=1) if title)
    names = names[:titled]

    for number, cells in records:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < titled or any(cells[titled:]):
            raise ValueError(f"{name}, {unit} {number}, has {len(cells)} cells, and the header has {titled}. {fix}")
        if column_name(cells[0]) == titles[0] and list(map(column_name, cells)) == titles:
            raise ValueError(f"{name}, {unit} {number}, repeats the header. Remove that {unit}.")
        yield number, dict(zip(names, cells, strict=False))
