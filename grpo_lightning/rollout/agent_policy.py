"""The model as an agent sees it: chats, texts or token ids in, and replies out."""

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from grpo_lightning._common.arguments import require_integer
from grpo_lightning._common.images import images_of
from grpo_lightning._common.messages import Message, Prompt, is_prefill, prefill_of, readable, text_in, whole_chat
from grpo_lightning.engines import Completion, Sampling
from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.rollout.chat_format import MOST_CHARACTERS_PER_TOKEN, ChatFormat
from grpo_lightning.rollout.conversation import Conversation
from grpo_lightning.rollout.endpoint import Endpoint
from grpo_lightning.rollout.episode import Episode
from grpo_lightning.rollout.toolbox import Schema, schemas_of


@dataclass(frozen=True)
class Reply:
    """What `policy.generate` gives.

    Attributes:
        text: All that the model wrote, without the token that ended it.
        message: The same as an assistant's message, with any `tool_calls` parsed. Append it to the chat to go on.
        prompt_ids: The tokens that the model read.
        token_ids: The tokens that it wrote.
        truncated: Whether a limit on tokens ended it.
    """

    text: str
    message: Message
    prompt_ids: list[int]
    token_ids: list[int]
    truncated: bool


class AgentPolicy:
    """The first argument of an agent: the model that is being trained, for the length of one episode."""

    def __init__(self, episode: Episode, row: Mapping[str, Any], chat_format: ChatFormat, endpoint: Endpoint) -> None:
        self._episode, self._row, self._format, self._endpoint = episode, row, chat_format, endpoint
        self._conversation = Conversation(chat_format, row)
        self._messages: list[Message] = []
        self._last_ids: list[int] = []
        self._has_chats = False

    @property
    def base_url(self) -> str:
        """Where OpenAI's client reaches this policy. Only programs on this machine can."""
        return self._endpoint.url

    @property
    def api_key(self) -> str:
        """The key for `base_url`. It tells the server which episode is calling."""
        return self._endpoint.key_for(self.generate)

    def generate(
        self,
        prompt: str | Sequence[Message] | Sequence[int],
        *,
        max_tokens: int | None = None,
        tools: Sequence[Any] | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Any:
        """Sample one `Reply`. In async code, await the result.

        Args:
            prompt: A chat, a text to continue, or token ids.
            max_tokens: The most tokens in this reply. The episode's own limits apply too.
            tools: Functions or JSON schemas that the chat template describes to the model. Calling them is up to you.
            stop: Texts that end the reply, beside the `stop_strings` of `Sampling`. The reply includes them.

        Raises:
            LimitReached: The episode has used up its turns or its tokens.
        """

        def ask() -> tuple[Future[Completion], Callable[[Completion], Reply]]:
            return self._ask(copy.deepcopy(prompt), max_tokens, schemas_of(tools or ()), stop)

        async def in_async_code() -> Reply:
            completion, read = ask()
            return read(await asyncio.wrap_future(completion))

        if _is_in_async_code():
            return in_async_code()
        completion, read = ask()
        return read(completion.result())

    def completion(self) -> Prompt:
        """The episode so far, for the rewards: messages if the data's prompt is a chat, and otherwise a text."""
        messages = list(self._messages) or [{"role": "assistant", "content": ""}]
        if not isinstance(self._row["prompt"], str):
            return messages
        return readable(messages) if self._has_chats else "".join(map(text_in, messages))

    def _ask(
        self, prompt: Any, max_tokens: int | None, schemas: list[Schema], stop: Any
    ) -> tuple[Future[Completion], Callable[[Completion], Reply]]:
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, minimum=1)
        stop_strings = Sampling(stop_strings=[stop] if isinstance(stop, str) else stop).stop_strings or []
        prompt = _checked(prompt)
        chat = prompt if isinstance(prompt[0], dict) else None
        if schemas and chat is None:
            raise ValueError("Tools reach the model through its chat template, so `prompt` must be a chat.")
        prompt_ids = self._encode(prompt, schemas)
        images = self._format.encoder().locate(prompt_ids, images_of(self._row))

        def read(completion: Completion) -> Reply:
            token_ids = completion.token_ids
            text = self._format.reader.text(token_ids, continues=chat is None or is_prefill(chat))
            message: Message = {"role": "assistant", "content": text}
            if chat is not None:
                message = self._format.read(prompt_ids, token_ids, schemas, prefill_of(chat))[0]
                self._conversation.remember(chat, schemas, message, prompt_ids + token_ids)
            heard = self._heard(chat, prompt_ids)
            if self._last_ids and not heard and prompt_ids[: len(self._last_ids)] == self._last_ids:
                self._messages = whole_chat(self._messages, [copy.deepcopy(message)])  # It continues the last reply.
            else:
                self._messages += [*heard, copy.deepcopy(message)]
            self._last_ids, self._has_chats = prompt_ids + token_ids, self._has_chats or chat is not None
            return Reply(text, message, list(prompt_ids), list(token_ids), completion.truncated)

        return self._episode.ask(prompt_ids, max_tokens, stop_strings, images), read

    def _encode(self, prompt: Any, schemas: list[Schema]) -> list[int]:
        encoder, context = self._format.encoder(schemas), self._episode.limits.context
        if isinstance(prompt[0], int):
            if max(prompt) >= encoder.vocabulary_size or min(prompt) < 0:
                raise ValueError(f"`prompt` has a token id that is not among the model's {encoder.vocabulary_size}.")
            return prompt
        if context and len(readable(prompt)) > MOST_CHARACTERS_PER_TOKEN * context:
            return [0] * context  # It cannot fit, so it is refused without being tokenized.
        if prompt == self._row["prompt"]:  # So that `long_prompts` applies to it.
            return encoder(prompt, [image.size for image in images_of(self._row)])
        return encoder.whole(prompt) if isinstance(prompt, str) else self._conversation.encode(prompt, schemas)

    def _heard(self, chat: list[Message] | None, prompt_ids: list[int]) -> list[Message]:
        """What is new in a prompt since the model last spoke."""
        if not self._messages:
            return []
        if chat is None:
            text = self._format.reader.text(prompt_ids[common_length(self._last_ids, prompt_ids) :], continues=True)
            return [{"role": "user", "content": text}] if text else []
        earlier = chat[:-1] if is_prefill(chat) else chat
        start = max((place for place, one in enumerate(earlier, 1) if one["role"] == "assistant"), default=0)
        given = [] if start or isinstance(self._row["prompt"], str) else self._row["prompt"]
        return [message for message in earlier[start:] if message["role"] != "system" and message not in given]


def _checked(prompt: Any) -> Any:
    """A text, a list of messages or a list of ids."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str) and prompt:
        return prompt
    if isinstance(prompt, list | tuple) and prompt:
        if all(isinstance(one, dict) and isinstance(one.get("role"), str) for one in prompt):
            return list(prompt)
        if all(type(one) is int for one in prompt):
            return list(prompt)
    raise TypeError(
        'The prompt must be a text, a list of token ids, or a list of messages such as {"role": "user", "content":'
        f' "Hi"}}, and not empty. It is {prompt!r:.200}.'
    )


def _is_in_async_code() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
