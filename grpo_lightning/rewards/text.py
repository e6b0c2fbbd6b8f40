"""Reading a completion."""

import re
from typing import Any

# A minus straight after a word or a bracket is a dash or a subtraction, not a sign.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.)])\.[0-9]+)"
)


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def is_blank(cell: Any) -> bool:
    """An empty cell is None, NaN or no text, by where the table came from."""
    return cell is None or cell != cell or not str(cell).strip()
