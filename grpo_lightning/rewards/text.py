"""Reads completions and cells of the data: finds where the thinking ends, and parses numbers."""

from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import regex

Function = TypeVar("Function", bound=Callable[..., Any])

DIGITS = r"(?:[1-9]\d{0,2}(?:(?:,\d\d){0,9}(?:,\d{3})++|(?: \d{3})++)(?!\d)|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++"
UNSIGNED = (
    r"(?:(?P<whole>\d{1,9}) ?(?=\\frac|(?<= )\d{1,2}/\d))?"
    rf"(?:\\frac\{{(?P<top>-?\d++)\}}\{{(?P<bottom>\d++)\}}|(?P<top>{DIGITS})"
    r"(?:[eE](?P<power>[-+]?\d{1,3})\b"
    r"| ?(?:\\times|\\cdot|[x*]) ?10\^(?P<brace>\{)?(?P<power>[-+]?\d{1,3})\b(?(brace)\})"
    rf"|(?: / |/)(?P<bottom>{DIGITS}))?)"
)
# A minus straight after a word or a bracket is a dash or a subtraction, not a sign.
NUMBER = regex.compile(rf"(?P<minus>(?<![\w)])-)?{UNSIGNED}", regex.ASCII)
OR = r"(?:or|maybe|perhaps|possibly|probably|else|either)"
SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\t", " ")
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)
SPELLINGS = {
    regex.compile(r"\{,\}|,\\! ?"): ",",
    regex.compile(r"\\[dtc]frac"): r"\\frac",
    regex.compile(r"\\?\p{Sc}|\\[()\[\]!](?<!\\\\.)"): "",  # Currency signs, and LaTeX's math delimiters.
    regex.compile(r"(?: |\\[,;: ](?<!\\\\.)|\\q?quad)++"): " ",
}
# Precise enough for any realistic answer. Dividing by zero gives NaN or an infinity, and raises nothing.
ARITHMETIC = Context(prec=200, traps=[])


def column_checks(**checks: Callable[[Any], object]) -> Callable[[Function], Function]:
    """Decorate a reward with checks for the columns that it reads. A check raises a ValueError for an unusable cell."""

    def attach(reward: Function) -> Function:
        vars(reward)["column_checks"] = checks
        return reward

    return attach


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def start_in_thinking(completions: Sequence[Any], prompts: Sequence[Any] | None) -> list[bool]:
    """For each completion, whether its prompt ended inside an open `<think>`."""
    return [
        (isinstance(prompt, str) and prompt.rstrip().endswith("<think>"))
        or (not isinstance(completion, str) and bool(completion[-1].get("thinking_opened")))
        for completion, prompt in zip(completions, prompts or [None] * len(completions), strict=True)
    ]


def without_thinking(completions: Sequence[Any], prompts: Sequence[Any] | None) -> list[str]:
    """The text of each completion after its thinking, or an empty string if the thinking never ends."""
    texts = []
    for completion, opened in zip(completions, start_in_thinking(completions, prompts), strict=True):
        _, closed, text = text_of(completion).rpartition("</think>")
        texts.append("" if (opened and not closed) or "<think>" in text else text)
    return texts


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty. Depending on the table's source, an empty cell is None, NaN or a blank string."""
    return not cell.strip() if isinstance(cell, str) else str(cell) in ("None", "nan", "NaN", "<NA>", "NaT")


def answer_in(cell: Any) -> str:
    """The text of a cell of the `answer` column, without any thinking. A blank cell gives an empty string."""
    if is_blank(cell):
        return ""
    if isinstance(cell, list | tuple | set | dict | bytes | np.ndarray):
        raise ValueError(f"An answer must be a string or a number, not a {type(cell).__name__}. Write it as text.")
    if isinstance(cell, Number) and abs(cell) == np.inf:  # type: ignore[arg-type]
        return str(cell).replace("inf", r"\infty")
    if text := without_thinking([str(cell)], None)[0].strip():
        return text
    raise ValueError("The answer holds only thinking, which is never graded. Write the answer after `</think>`.")


def is_plain(cell: Any) -> bool:
    """Whether a cell is a plain number. This fast test spares most rows of the data the full check."""
    if isinstance(cell, str):
        return cell.isascii() and cell.removeprefix("-").replace(".", "", 1).isdigit()
    return type(cell) is int or (isinstance(cell, float | np.number) and cell - cell == 0)


def respelled(text: str) -> str:
    """Normalize minus signs, spaces, fractions and thousands separators to one spelling each."""
    text = text.translate(SIGNS)
    for unusual, usual in SPELLINGS.items():
        text = unusual.sub(usual, text)
    return text


def value_of(number: Any) -> Decimal:
    """The value of a match of `NUMBER`."""
    whole, top, bottom = (regex.sub("[, ]", "", number[name] or "") for name in ("whole", "top", "bottom"))
    value = Decimal(f"{top}e{number['power'] or 0}")
    if bottom:
        value = ARITHMETIC.divide(ARITHMETIC.fma(Decimal(whole or 0), Decimal(bottom), value), Decimal(bottom))
    return value.copy_negate() if number["minus"] else value


def refuse_decimal_comma(answer: str) -> None:
    if regex.fullmatch(r"-?[\d.]++,\d++(?: ?\\?%| \p{L}++)?", answer) and "," not in NUMBER.search(answer)[0]:
        raise ValueError(
            "The comma is ambiguous: it may be a decimal comma, or separate two numbers. Write a decimal with a point"
            " (3.5), and a list with a space after each comma (3, 5)."
        )
