"""Encodes a growing chat so that the model's earlier turns keep the tokens that were sampled."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_lightning._common.images import count_image_parts, images_of
from grpo_lightning._common.messages import THOUGHT_KEYS, Message, text_in, whole_chat
from grpo_lightning.policy.tokens import encode_prompt
from grpo_lightning.rollout.chat_format import ChatFormat
from grpo_lightning.rollout.toolbox import Schema

# A message's role, its text and its tool calls.
Essence = tuple[str, str, list[Any]]


@dataclass
class _Turn:
    """One chat and the model's reply to it. `token_ids` are the tokens of both."""

    chat: list[Message]
    schemas: Sequence[Schema]
    reply: Message
    token_ids: list[int]

    @cached_property
    def messages(self) -> list[Essence]:
        return list(map(_essence, whole_chat(self.chat, [self.reply])))

    def is_continued_by(self, chat: list[Essence], schemas: Sequence[Schema]) -> bool:
        """Whether `chat` extends this turn. Whitespace around the reply may differ, because many agents strip it."""
        *before, (role, text, calls) = self.messages
        if len(chat) <= len(self.messages) or chat[: len(before)] != before or schemas != self.schemas:
            return False
        own_role, own_text, own_calls = chat[len(before)]
        return (own_role, own_text.strip(), own_calls) == (role, text.strip(), calls)


class Conversation:
    """Encodes the chats of one episode.

    Tokenizing a reply again can give different tokens, and a chat template may format the reply's tool calls
    differently. Either change would start a new sequence at every turn. So a chat that continues an earlier chat reuses
    the earlier token ids, and only its new messages are appended.

    If the template changes or drops earlier text, the template's version is used. The model will get that version after
    deployment too.
    """

    def __init__(self, chat_format: ChatFormat, row: Mapping[str, Any]) -> None:
        self._format, self._sizes = chat_format, [image.size for image in images_of(row)]
        self._trusted = set() if isinstance(row["prompt"], str) else set(map(text_in, row["prompt"]))
        self._turns: list[_Turn] = []

    def encode(self, chat: list[Message], schemas: Sequence[Schema]) -> list[int]:
        if (count := count_image_parts(chat)) not in (0, len(self._sizes)):
            raise ValueError(
                f"The chat has {count} images, but its row in the data has {len(self._sizes)}. A chat must show either"
                " all of its row's images or none."
            )
        rendered = self._render(chat, schemas)
        essence = list(map(_essence, chat))
        turn = next((one for one in reversed(self._turns) if one.is_continued_by(essence, schemas)), None)
        if turn is not None and (rest := self._rest_after(turn, chat, rendered)) is not None:
            return turn.token_ids + rest
        return self._format.encoder(schemas).expanded(rendered, self._sizes[:count])

    def remember(self, chat: list[Message], schemas: Sequence[Schema], reply: Message, token_ids: list[int]) -> None:
        """Record a finished turn. `token_ids` are the tokens of `chat` followed by the tokens of `reply`."""
        self._turns.append(_Turn(chat, schemas, copy.deepcopy(reply), token_ids))

    def _render(self, chat: list[Message], schemas: Sequence[Schema]) -> list[int]:
        """Apply the chat template. User and tool messages are untrusted, so their control tokens become plain text."""
        encoder = self._format.encoder(schemas)
        said = (text_in(message) for message in chat if message["role"] not in ("system", "assistant"))
        untrusted = [text for text in said if text not in self._trusted]
        if untrusted and encoder.template.control_token_in("\n".join(untrusted)):
            return encoder.checked(encoder.template.sanitized_ids(chat, untrusted))
        return encoder.checked(encode_prompt(encoder.template, chat))

    def _rest_after(self, turn: _Turn, chat: list[Message], rendered: list[int]) -> list[int] | None:
        """The tokens of `rendered` that come after `turn`, or None if the template has changed that turn."""
        if count_image_parts(chat) != count_image_parts(turn.chat):
            return None
        template, stop_ids = self._format.encoder(turn.schemas).template, self._format.stop_ids
        before = self._render(turn.chat, turn.schemas)
        ends = [place for place, token in enumerate(rendered) if token in stop_ids]
        if not (ends := ends[sum(token in stop_ids for token in before) :]):
            return None
        prompt, shown = (_without_space(template.tokenizer.decode(ids)) for ids in (before, rendered[: ends[0]]))
        written = [turn.reply.get(key) or "" for key in ("content", *THOUGHT_KEYS)]
        if not shown.startswith(prompt) or not all(_without_space(text) in shown[len(prompt) :] for text in written):
            return None
        # Some templates put no stop token after an earlier turn. Then `ends[0]` is the end of a later turn.
        if len(shown) >= len(_without_space(template.render(chat[: len(turn.messages)]))):
            return None
        return rendered[ends[0] + (turn.token_ids[-1] in stop_ids) :]


def _essence(message: Message) -> Essence:
    """The parts of a message that do not change on a round trip through an API client."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return message["role"], text_in(message), [(one["name"], one.get("arguments")) for one in functions]


def _without_space(text: str) -> str:
    return "".join(text.split())
