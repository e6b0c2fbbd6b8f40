"""A chat that grows, as token ids in which the model's earlier turns keep the tokens that were sampled."""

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
    """`token_ids` are those that the model read and wrote."""

    chat: list[Message]
    schemas: Sequence[Schema]
    reply: Message
    token_ids: list[int]

    @cached_property
    def messages(self) -> list[Essence]:
        return list(map(_essence, whole_chat(self.chat, [self.reply])))

    def is_continued_by(self, chat: list[Essence], schemas: Sequence[Schema]) -> bool:
        """Only the space around the reply may differ, because many agents strip it."""
        *before, (role, text, calls) = self.messages
        if len(chat) <= len(self.messages) or chat[: len(before)] != before or schemas != self.schemas:
            return False
        own_role, own_text, own_calls = chat[len(before)]
        return (own_role, own_text.strip(), own_calls) == (role, text.strip(), calls)


class Conversation:
    """The chats of one episode.

    Tokenizing a reply again can give other tokens, and a template may write its tool calls in another way. Either would
    start a new sequence at every turn. So a chat that continues an earlier one gets that one's ids, followed by those
    of its new messages. A template that changes or drops earlier text is obeyed, because it will do so in use too.
    """

    def __init__(self, chat_format: ChatFormat, row: Mapping[str, Any]) -> None:
        self._format, self._sizes = chat_format, [image.size for image in images_of(row)]
        self._trusted = set() if isinstance(row["prompt"], str) else set(map(text_in, row["prompt"]))
        self._turns: list[_Turn] = []

    def encode(self, chat: list[Message], schemas: Sequence[Schema]) -> list[int]:
        if (count := count_image_parts(chat)) not in (0, len(self._sizes)):
            raise ValueError(f"The chat has {count} images, and must have none or the {len(self._sizes)} of its row.")
        rendered = self._render(chat, schemas)
        essence = list(map(_essence, chat))
        turn = next((one for one in reversed(self._turns) if one.is_continued_by(essence, schemas)), None)
        if turn is not None and (rest := self._rest_after(turn, chat, rendered)) is not None:
            return turn.token_ids + rest
        return self._format.encoder(schemas).expanded(rendered, self._sizes[:count])

    def remember(self, chat: list[Message], schemas: Sequence[Schema], reply: Message, token_ids: list[int]) -> None:
        """`token_ids` are those of the chat and its `reply`."""
        self._turns.append(_Turn(chat, schemas, copy.deepcopy(reply), token_ids))

    def _render(self, chat: list[Message], schemas: Sequence[Schema]) -> list[int]:
        """What a user or a tool says can come from anywhere, so a control token in it stays text."""
        encoder = self._format.encoder(schemas)
        said = (text_in(message) for message in chat if message["role"] not in ("system", "assistant"))
        untrusted = [text for text in said if text not in self._trusted]
        if untrusted and encoder.template.control_token_in("\n".join(untrusted)):
            return encoder.checked(encoder.template.sanitized_ids(chat, untrusted))
        return encoder.checked(encode_prompt(encoder.template, chat))

    def _rest_after(self, turn: _Turn, chat: list[Message], rendered: list[int]) -> list[int] | None:
        """The tokens of `rendered` that follow `turn`, if the template keeps that turn as the model saw it."""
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
        # Some templates end an earlier turn with no stop token. The one that was found then belongs to a later turn.
        if len(shown) >= len(_without_space(template.render(chat[: len(turn.messages)]))):
            return None
        return rendered[ends[0] + (turn.token_ids[-1] in stop_ids) :]


def _essence(message: Message) -> Essence:
    """What stays the same when a message goes through a client and comes back."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return message["role"], text_in(message), [(one["name"], one.get("arguments")) for one in functions]


def _without_space(text: str) -> str:
    return "".join(text.split())
