"""Ready-made reward functions."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

# A minus straight after a word or a bracket is a dash or a subtraction, not a sign.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.)])\.[0-9]+)"
)


def last_number(completions: Sequence[Any], answer: Sequence[Any]) -> list[float | None]:
    """1 where a completion's last number equals that of the `answer` column, else 0. None where the answer has none."""
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        target = Decimal(str(expected)) if isinstance(expected, float) else _last_number(str(expected))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        scores.append(None if target is None else float(_last_number(text) == target))
    return scores


def _last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
