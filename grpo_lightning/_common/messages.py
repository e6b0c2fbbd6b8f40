"""Prompts and completions, as plain text or as chat messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_lightning._common.images import is_image_part

Message = dict[str, Any]
Prompt = str | list[Message]
# The message keys under which a tokenizer's `response_template` puts what the model wrote in <think> tags.
THOUGHT_KEYS = ("reasoning_content", "thinking")


def texts_of(content: Any) -> list[str]:
    """A message's content is a string, or a list of parts like {"type": "text", "text": "..."}."""
    if isinstance(content, str):
        return [content]
    return [part if isinstance(part, str) else part.get("text") or "" for part in content or ()]


def text_in(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    return "\n".join(
        texts_of([part for part in content if not is_image_part(part)] if isinstance(content, list) else content)
    )


def is_prefill(prompt: str | Sequence[Message]) -> bool:
    """Whether the prompt is a chat that ends with the start of the assistant's answer, for the model to continue."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def prefill_of(prompt: Any) -> str:
    return text_in(prompt[-1]) if is_prefill(prompt) else ""


def whole_chat(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """Joins a prompt and its completion. A prefilled answer and its continuation become one message."""
    if not completion or not is_prefill(prompt):
        return prompt + completion
    return [*prompt[:-1], completion[0] | {"content": text_in(prompt[-1]) + text_in(completion[0])}, *completion[1:]]


def thought_in(message: Mapping[str, Any]) -> str:
    """The reasoning that was parsed out of the message's content, put back in <think> tags. Empty if there is none."""
    return "".join(f"<think>{message[key]}</think>" for key in THOUGHT_KEYS if message.get(key) is not None)


def readable(prompt: Prompt) -> str:
    """A prompt or completion as one text, for logs and reports."""
    if isinstance(prompt, str):
        return str(prompt)  # It may be NumPy's subclass of `str`, which a checkpoint cannot hold.
    label = "{role}: " if len(prompt) > 1 else ""
    return "\n".join(label.format(role=message["role"]) + _content_and_calls(message) for message in prompt)


def _content_and_calls(message: Mapping[str, Any]) -> str:
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [thought_in(message), text_in(message), *calls]))
