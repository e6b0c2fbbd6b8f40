"""From a table's header and cells to rows. The rules are the same for CSV and for a workbook."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from lightning.pytorch.utilities import rank_zero_warn

MOST_LINES_ABOVE_HEADER = 20
# Whether a row with these columns can give a prompt.
Fits: TypeAlias = Callable[[list[str]], bool]


def column_name(title: str) -> str:
    """What a title is called as a keyword of a reward: "Final Answer " is `final_answer`."""
    return "_".join(title.replace("\ufeff", "").lower().split())


def width(titles: list[str]) -> int:
    """Of the lines that have the prompt's column, the header is the first of the widest."""
    return sum(map(bool, titles))


def no_header(name: object, start: str) -> ValueError:
    return ValueError(
        f"{name} has no header with the prompt's column. It starts with {start.strip()[:100]!r}. Add a header, or name"
        " the column with `prompt_column`."
    )


def named_rows(
    records: Iterable[tuple[int, list[str]]], titles: list[str], header: int, name: object, unit: str, fix: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each record that is not blank, with its number. `fix` says what to do about one of another width."""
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
