"""`prompt_template`: text in which a name in braces stands for a column."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.data.rows import RowError, find_column, listed

BRACES = re.compile(r"\{(\{[^{}\n]+\})\}|\{([^{}\n]+)\}")
WORD = re.compile(r"[^\W\d]\w*")
# Text that is clearly meant as a field, such as {Answer Choices} or {price:.2f}. JSON and {1, 2} do not match.
NAME = re.compile(r"\s*\d*[^\W\d][\w .()\[\]#%$?&-]*(?:[!:]\S+)?")
BEFORE_LATEX_ARGUMENT = re.compile(r"(?:\\[A-Za-z]+|\\[A-Za-z]+\{[^{}]*\}|\\|(?<!\})[\^_])$")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        # For each field: the text before it, its name, and whether every row must have that column.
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
            raise ValueError(
                "`prompt_template` names no column. Put a column's name in braces: 'Solve this: {question}'."
            )

    def fits(self, columns: Collection[str]) -> bool:
        found = [(find_column(name, columns), is_required) for _, name, is_required in self._fields]
        return any(key for key, _ in found) and all(key for key, is_required in found if is_required)

    def fill(self, row: Mapping[str, Any]) -> str:
        pieces, is_filled = [], False
        for before, name, is_required in self._fields:
            if (key := find_column(name, row)) is None and not is_required:
                pieces += [before, f"{{{name}}}"]
            elif key is None:
                raise RowError(self.explain_missing(row))
            elif row[key] in (None, "") or row[key] != row[key]:
                raise RowError(f"has no `{name}` for `prompt_template`: the cell is empty. Fill it, or remove the row.")
            else:
                pieces, is_filled = [*pieces, before, str(row[key])], True
        if not is_filled:
            raise RowError(self.explain_missing(row))
        return "".join(pieces) + self._end

    def missing_field(self, columns: Collection[str]) -> str:
        """The first required field that has no column, or else the first field."""
        missing = (name for _, name, is_required in self._fields if is_required and not find_column(name, columns))
        return next(missing, self._fields[0][1])

    def explain_missing(self, columns: Collection[str]) -> str:
        name = self.missing_field(columns)
        return (
            f"has no `{name}` column for `prompt_template`.{did_you_mean(name, columns)} Its columns are"
            f" {listed(columns)}. Correct the template, or write {{{{{name}}}}} to get the text {{{name}}} itself."
        )
