"""`prompt_template`: text in which a name in braces stands for a column."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from grpo_lightning.data.rows import RowError, find_column

BRACES = re.compile(r"\{(\{[^{}\n]+\})\}|\{([^{}\n]+)\}")
WORD = re.compile(r"[^\W\d]\w*")
# What its writer surely meant as a field, such as {Answer Choices} or {price:.2f}. JSON and sets need no escapes.
NAME = re.compile(r"\s*\d*[^\W\d][\w .()\[\]#%$?&-]*(?:[!:]\S+)?")
BEFORE_LATEX_ARGUMENT = re.compile(r"(?:\\[A-Za-z]+|\\[A-Za-z]+\{[^{}]*\}|\\|(?<!\})[\^_])$")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        # Each field with the text before it, and whether every row must have it.
        self._fields: list[tuple[str, str, bool]] = []
        self._end, place = "", 0
        for braces in BRACES.finditer(text):
            escaped, name = braces.groups()
            self._end, place = self._end + text[place : braces.start()], braces.end()
            if escaped and NAME.fullmatch(escaped[1:-1]):
                if escaped[1].isspace():
                    raise ValueError(f"`prompt_template` is not Jinja. Write {braces[0]} with single braces.")
                self._end += escaped
            elif name and (WORD.fullmatch(name) or not BEFORE_LATEX_ARGUMENT.search(text[: braces.start()])):
                self._fields.append((self._end, name, bool(NAME.fullmatch(name))))
                self._end = ""
            else:
                self._end += braces[0]
        self._end += text[place:]
        if not self._fields:
            raise ValueError("`prompt_template` names no column. Put one in braces: 'Solve this: {question}'.")

    def fits(self, columns: Collection[str]) -> bool:
        found = [(find_column(name, columns), is_required) for _, name, is_required in self._fields]
        return any(key for key, _ in found) and all(key for key, is_required in found if is_required)

    def fill(self, row: Mapping[str, Any]) -> str:
        pieces, is_filled = [], False
        for before, name, is_required in self._fields:
            if (key := find_column(name, row)) is None and not is_required:
                pieces += [before, f"{{{name}}}"]
            elif key is None or row[key] in (None, "") or row[key] != row[key]:
                raise _lacks(name, row)
            else:
                pieces, is_filled = [*pieces, before, str(row[key])], True
        if not is_filled:
            raise _lacks(self._fields[0][1], row)
        return "".join(pieces) + self._end


def _lacks(name: str, row: Mapping[str, Any]) -> RowError:
    return RowError(
        f"has no `{name}` for `prompt_template`. Its columns are {list(row)}. For the text {{{name}}} itself, write"
        f" {{{{{name}}}}}."
    )
