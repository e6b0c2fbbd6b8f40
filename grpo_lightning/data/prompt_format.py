"""How a row becomes a prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_lightning._common.arguments import did_you_mean, require_instance
from grpo_lightning._common.messages import Message, text_in
from grpo_lightning.data.chats import chat_in, refuse_media
from grpo_lightning.data.image_parts import with_images_placed, without_own_images
from grpo_lightning.data.pictures import Origin
from grpo_lightning.data.prompt_template import PromptTemplate
from grpo_lightning.data.rows import MAPPINGS, RowError, find_column, listed

# Suggested as `prompt_column` when a row has no column named `prompt`.
USUAL_PROMPT_COLUMNS = ("question", "problem", "instruction", "query", "input", "text")


@dataclass(frozen=True)
class PromptFormat:
    """The options that turn a row into a prompt. `PromptDataModule` documents them under the same names."""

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
        _ = self._template  # Parse the template now, so that an invalid template fails early.

    def fits(self, columns: Collection[str]) -> bool:
        """Whether a row with these columns can give a prompt."""
        return self._template.fits(columns) if self._template else self._prompt_key(columns) is not None

    def is_misspelt_in(self, columns: Collection[str]) -> bool:
        """Whether these columns, which do not fit, have a name that is close to the missing column's name."""
        if self._template:
            return bool(did_you_mean(self._template.missing_field(columns), columns))
        return bool(self._suggestion(columns))

    def explain_missing(self, columns: Collection[str]) -> str:
        """Why a row with these columns gives no prompt, worded as the message of a `RowError`."""
        if self._template:
            return self._template.explain_missing(columns)
        return (
            f"has no `{self.prompt_column or 'prompt'}` column.{self._suggestion(columns)} Its columns are"
            f" {listed(columns)}. Set `prompt_column` to the column that holds the prompt."
        )

    def apply(self, item: Any) -> dict[str, Any]:
        """A copy of the row with its `prompt` column set. An item that is only a prompt becomes a one-column row."""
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
        """Places the images of a row from `apply`, and removes their duplicates from the original chat column."""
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

    def _suggestion(self, columns: Collection[str]) -> str:
        if self.prompt_column is not None:
            return did_you_mean(self.prompt_column, columns)
        usual = (f" Did you mean `{name}`?" for name in columns if str(name).lower() in USUAL_PROMPT_COLUMNS)
        return did_you_mean("prompt", columns) or next(usual, "") or did_you_mean("messages", columns)

    def _from_column(self, row: dict[str, Any]) -> Any:
        if (key := self._prompt_key(row)) is None:
            raise RowError(self.explain_missing(row))
        if (prompt := chat_in(row[key])) is None:
            prompt = row[key] if isinstance(row[key], str) and key != "messages" else None
        elif key != "prompt":
            prompt = _without_answer(prompt, row)
        if not prompt:
            raise RowError(
                f"has the prompt {row[key]!r:.80}. A prompt must be a non-empty string, or a list of messages like"
                ' {"role": "user", "content": "..."}. Correct the row, or remove it.'
            )
        return prompt


def _without_answer(messages: list[Message], row: dict[str, Any]) -> list[Message]:
    """Cuts a finished chat after the last user message. The final assistant text becomes the default `answer`."""
    if messages[-1]["role"] != "assistant":
        return messages
    row.setdefault("answer", None if messages[-1].get("content") is None else text_in(messages[-1]))
    return messages[: max((end for end, one in enumerate(messages, start=1) if one["role"] == "user"), default=0)]
