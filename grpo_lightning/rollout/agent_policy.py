"""The interface through which an agent calls the model."""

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
    """One reply of the model, as `AgentPolicy.generate` returns it.

    Attributes:
        text: Everything that the model wrote, without the stop token.
        message: The reply as an assistant message, with any `tool_calls` parsed. Append it to the chat to continue the
            conversation.
        prompt_ids: The tokens that the model read.
        token_ids: The tokens that the model wrote.
        truncated: Whether a token limit cut the reply off.
    """

    text: str
    message: Message
    prompt_ids: list[int]
    token_ids: list[int]
    truncated: bool


class AgentPolicy:
    """The model that is being trained, as an agent sees it.

    `GRPOModule` creates an `AgentPolicy` for each episode, and passes it to the agent as the first argument. You do not
    create one yourself.

    ```python
    async def agent(policy, prompt, answer):
        reply = await policy.generate(prompt, max_tokens=32)
        return float(answer in reply.text)
    ```
    """

    def __init__(self, episode: Episode, row: Mapping[str, Any], chat_format: ChatFormat, endpoint: Endpoint) -> None:
        self._episode, self._row, self._format, self._endpoint = episode, row, chat_format, endpoint
        self._conversation = Conversation(chat_format, row)
        self._messages: list[Message] = []
        self._last_ids: list[int] = []
        self._has_chats = False

    @property
    def base_url(self) -> str:
        """The `base_url` for OpenAI's client. The server listens only on 127.0.0.1."""
        return self._endpoint.url

    @property
    def api_key(self) -> str:
        """The `api_key` for OpenAI's client. The key tells the server which episode is calling."""
        return self._endpoint.key_for(self.generate)

    def generate(
        self,
        prompt: str | Sequence[Message] | Sequence[int],
        *,
        max_tokens: int | None = None,
        tools: Sequence[Any] | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Any:
        """Sample one reply from the model.

        Args:
            prompt: A chat, a text to continue, or a list of token ids.
            max_tokens: The maximum number of tokens in this reply. The episode's limits apply too.
            tools: Functions, JSON schemas or `MCPTools` that the chat template describes to the model. The agent has to
                run the tool calls itself.
            stop: A text, or several texts, that end the reply, in addition to the `stop_strings` of `Sampling`. The
                reply includes the stop text.

        Returns:
            A `Reply`. In async code, await the result to get the `Reply`.

        Raises:
            LimitReached: The episode has no turns or tokens left, or the prompt is too long for a reply to fit.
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
        """The episode so far, as reward functions get it: messages if the data's prompt is a chat, or else a text."""
        messages = list(self._messages) or [{"role": "assistant", "content": ""}]
        if not isinstance(self._row["prompt"], str):
            return messages
        return readable(messages) if self._has_chats else "".join(map(text_in, messages))

    def _ask(
        self, prompt: Any, max_tokens: int | None, schemas: list[Schema], stop: Any
    ) -> tuple[Future[Completion], Callable[[Completion], Reply]]:
        """Queue one call. Returns the future completion, and a function that turns the completion into a `Reply`."""
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, minimum=1)
        stop_strings = Sampling(stop_strings=[stop] if isinstance(stop, str) else stop).stop_strings or []
        prompt = _checked(prompt)
        chat = prompt if isinstance(prompt[0], dict) else None
        if schemas and chat is None:
            raise ValueError("With `tools`, `prompt` must be a chat, because the chat template describes the tools.")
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
                self._messages = whole_chat(self._messages, [copy.deepcopy(message)])  # Extends the last reply.
            else:
                self._messages += [*heard, copy.deepcopy(message)]
            self._last_ids, self._has_chats = prompt_ids + token_ids, self._has_chats or chat is not None
            return Reply(text, message, list(prompt_ids), list(token_ids), completion.truncated)

        return self._episode.ask(prompt_ids, max_tokens, stop_strings, images), read

    def _encode(self, prompt: Any, schemas: list[Schema]) -> list[int]:
        encoder, context = self._format.encoder(schemas), self._episode.limits.context
        if isinstance(prompt[0], int):
            if max(prompt) >= encoder.vocabulary_size or min(prompt) < 0:
                raise ValueError(
                    f"`prompt` has a token id that is not among the model's {encoder.vocabulary_size} tokens. Encode"
                    " the prompt with the model's own tokenizer."
                )
            return prompt
        if context and len(readable(prompt)) > MOST_CHARACTERS_PER_TOKEN * context:
            return [0] * context  # Too long to be worth tokenizing. The episode will refuse this placeholder.
        if prompt == self._row["prompt"]:  # `long_prompts` applies only to the data's own prompt.
            return encoder(prompt, [image.size for image in images_of(self._row)])
        return encoder.whole(prompt) if isinstance(prompt, str) else self._conversation.encode(prompt, schemas)

    def _heard(self, chat: list[Message] | None, prompt_ids: list[int]) -> list[Message]:
        """The messages that the agent has added to the prompt since the model's last reply."""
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
    """Return the prompt as a text, a list of messages or a list of token ids. Raise an error for anything else."""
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
        f' "Hi"}}. It must not be empty. The agent passed {prompt!r:.200}.'
    )


def _is_in_async_code() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
