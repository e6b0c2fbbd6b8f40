"""How a row becomes a prompt."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_lightning._common.arguments import require_instance
from grpo_lightning.data.csv_rows import column_name

# Only a name in braces is a field, so that `\boxed{}` and JSON in a template need no escapes.
FIELD = re.compile(r"\{(\{[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")


class RowError(ValueError):
    """Its message continues a sentence that begins by saying where the row is."""


@dataclass(frozen=True)
class PromptFormat:
    """`PromptDataModule`'s arguments of the same names."""

    prompt_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        require_instance("chat", self.chat, bool)
        for name in ("prompt_column", "prompt_template", "system_prompt"):
            if getattr(self, name) is not None:
                require_instance(name, getattr(self, name), str)
        if self.prompt_template is not None and self.prompt_column is not None:
            raise ValueError("Give `prompt_column` or `prompt_template`, not both: a template names its own columns.")
        if self.prompt_template is not None and not self._fields:
            raise ValueError("`prompt_template` names no column. Put one in braces: 'Solve this: {question}'.")

    def fits(self, columns: Collection[str]) -> bool:
        """Whether a row with these columns can give a prompt."""
        if self._fields:
            return all(_find(field, columns) for field in self._fields)
        return self._prompt_key(columns) is not None

    def apply(self, item: Any) -> dict[str, Any]:
        """The row with its `prompt`. A bare prompt is a row with no other column."""
        row = dict(item) if isinstance(item, dict | Mapping) else {"prompt": item}
        prompt: Any = self._from_template(row) if self._fields else self._from_column(row)
        if isinstance(prompt, str) and (self.chat or self.system_prompt is not None):
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None:
            if prompt[0]["role"] == "system":
                raise RowError("has a system message already. Remove it, or leave `system_prompt` unset.")
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        row["prompt"] = prompt
        return row

    @cached_property
    def _fields(self) -> list[str]:
        return [name for _, name in FIELD.findall(self.prompt_template or "") if name]

    def _prompt_key(self, columns: Collection[str]) -> str | None:
        if self.prompt_column is not None:
            return _find(self.prompt_column, columns)
        return _find("prompt", columns) or _find("messages", columns)

    def _from_template(self, row: dict[str, Any]) -> str:
        def fill(field: re.Match[str]) -> str:
            if field[1]:
                return field[1]
            if (key := _find(field[2], row)) is None or row[key] in (None, ""):
                raise RowError(
                    f"has no `{field[2]}` for `prompt_template`. Its columns are {list(row)}. For the text"
                    f" {field[0]} itself, write {{{field[0]}}}."
                )
            return str(row[key])

        return FIELD.sub(fill, self.prompt_template or "")

    def _from_column(self, row: dict[str, Any]) -> Any:
        if (key := self._prompt_key(row)) is None:
            raise RowError(
                f"has no `{self.prompt_column or 'prompt'}` column, only {list(row)}. Name the one that holds the"
                " prompt with `prompt_column`."
            )
        if (prompt := _messages_in(row[key])) is None:
            prompt = row[key] if isinstance(row[key], str) and key != "messages" else None
        elif key != "prompt":
            prompt = _without_answer(prompt, row)
        if not prompt:
            raise RowError(
                f"has the prompt {row[key]!r:.80}. A prompt is a string or a list of messages like"
                ' {"role": "user", "content": "..."}, and is not empty.'
            )
        return prompt


def _find(name: str, columns: Collection[str]) -> str | None:
    """As it is written, or as a table's title is read."""
    if name in columns:
        return name
    return column_name(name) if column_name(name) in columns else None


def _messages_in(cell: Any) -> list[Any] | None:
    """A table's cell holds them as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell if isinstance(cell, list) and cell and all(map(_is_message, cell)) else None


def _without_answer(messages: list[Any], row: dict[str, Any]) -> list[Any]:
    """Everything after the user's last turn is the answer, tool calls included. Its end becomes the `answer` column."""
    if not messages or messages[-1]["role"] != "assistant":
        return messages
    row.setdefault("answer", messages[-1].get("content"))
    return messages[: max((end for end, one in enumerate(messages, start=1) if one["role"] == "user"), default=0)]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict | Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
