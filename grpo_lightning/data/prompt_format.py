"""How a row becomes a prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_lightning._common.arguments import require_instance
from grpo_lightning._common.messages import Message, text_in
from grpo_lightning.data.chats import chat_in, refuse_media
from grpo_lightning.data.image_parts import with_images_placed, without_own_images
from grpo_lightning.data.pictures import Origin
from grpo_lightning.data.prompt_template import PromptTemplate
from grpo_lightning.data.rows import MAPPINGS, RowError, find_column


@dataclass(frozen=True)
class PromptFormat:
    """`PromptDataModule`'s arguments of the same names."""

    prompt_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat: bool = False
    fetch_image_urls: bool = False

    def __post_init__(self) -> None:
        require_instance("chat", self.chat, bool)
        require_instance("fetch_image_urls", self.fetch_image_urls, bool)
        for name in ("prompt_column", "prompt_template", "system_prompt"):
            if getattr(self, name) is not None:
                require_instance(name, getattr(self, name), str)
        if self.prompt_template is not None and self.prompt_column is not None:
            raise ValueError("Give `prompt_column` or `prompt_template`, not both: a template names its own columns.")
        _ = self._template  # It refuses one that could not be filled.

    def fits(self, columns: Collection[str]) -> bool:
        """Whether a row with these columns can give a prompt."""
        return self._template.fits(columns) if self._template else self._prompt_key(columns) is not None

    def apply(self, item: Any) -> dict[str, Any]:
        """The row with its `prompt`. A bare prompt is a row with no other column."""
        row = dict(item) if isinstance(item, MAPPINGS) else {"prompt": item}
        refuse_media(row)
        prompt: Any = self._template.fill(row) if self._template else self._from_column(row)
        if isinstance(prompt, str) and (self.chat or self.system_prompt is not None):
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None:
            if prompt[0]["role"] == "system":
                raise RowError("has a system message already. Remove it, or leave `system_prompt` unset.")
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        row["prompt"] = prompt
        return row

    def place_images(self, row: dict[str, Any], origin: Origin, expected: Collection[str] = ()) -> dict[str, Any]:
        """Of a row from `apply`. The chat that its prompt was cut from keeps no second copy of them."""
        if (placed := with_images_placed(row, origin, expected)) is row:
            return row
        key = None if self._template else self._prompt_key([name for name in row if name != "prompt"])
        if key and isinstance(row[key], list) and (chat := chat_in(row[key])):
            placed[key] = without_own_images(chat)
        return placed

    @cached_property
    def _template(self) -> PromptTemplate | None:
        return None if self.prompt_template is None else PromptTemplate(self.prompt_template)

    def _prompt_key(self, columns: Collection[str]) -> str | None:
        if self.prompt_column is not None:
            return find_column(self.prompt_column, columns)
        return find_column("prompt", columns) or find_column("messages", columns)

    def _from_column(self, row: dict[str, Any]) -> Any:
        if (key := self._prompt_key(row)) is None:
            raise RowError(
                f"has no `{self.prompt_column or 'prompt'}` column, only {list(row)}. Name the one that holds the"
                " prompt with `prompt_column`."
            )
        if (prompt := chat_in(row[key])) is None:
            prompt = row[key] if isinstance(row[key], str) and key != "messages" else None
        elif key != "prompt":
            prompt = _without_answer(prompt, row)
        if not prompt:
            raise RowError(
                f"has the prompt {row[key]!r:.80}. A prompt is a string or a list of messages like"
                ' {"role": "user", "content": "..."}, and is not empty.'
            )
        return prompt


def _without_answer(messages: list[Message], row: dict[str, Any]) -> list[Message]:
    """Everything after the user's last turn is the answer, tool calls included. Its end becomes the `answer` column."""
    if messages[-1]["role"] != "assistant":
        return messages
    row.setdefault("answer", None if messages[-1].get("content") is None else text_in(messages[-1]))
    return messages[: max((end for end, one in enumerate(messages, start=1) if one["role"] == "user"), default=0)]
