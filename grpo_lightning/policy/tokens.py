"""Between text and token ids: prompts going in, and what ends a completion."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from grpo_lightning._common.models import causal_lm

Prompt = str | list[dict[str, Any]]
USUAL_ROLES = ("system", "user", "assistant", "tool")
# Where a tokenizer's `response_template` puts what the model wrote in <think> tags.
THOUGHT_KEYS = ("reasoning_content", "thinking")
# Whether a token begins with a space, or ends a character, can depend on those before it.
DECODING_CONTEXT = 4


def encode_prompt(tokenizer: Any, prompt: Prompt, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
    """The ids that the model continues. A text that brings its own BOS, as chat templates do, gets no second one."""
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, add_special_tokens=lacks_bos(tokenizer, prompt), verbose=False)
    if not tokenizer.chat_template:
        raise ValueError(
            "it is a chat, but the tokenizer has no chat template. Use an instruction-tuned model, set"
            " `tokenizer.chat_template`, or give the prompts as plain strings"
        )
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **template_kwargs or {})
    for message in prompt:
        if message["role"] not in USUAL_ROLES and str(message.get("content") or "").strip() not in text:
            raise ValueError(f"the chat template drops the role {message['role']!r}. Use one of {USUAL_ROLES}")
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def lacks_bos(tokenizer: Any, text: str) -> bool:
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def decode_completion(tokenizer: Any, prompt: Prompt, token_ids: Sequence[int]) -> Prompt:
    """A completion as rewards see it: text after a text, and one assistant message after a chat."""
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def readable(prompt: Prompt) -> str:
    """A prompt or completion as one text, for people."""
    if isinstance(prompt, str):
        return str(prompt)  # A checkpoint could not hold NumPy's subclass.
    label = "{role}: " if len(prompt) > 1 else ""
    return "\n".join(label.format(role=message["role"]) + _content_and_calls(message) for message in prompt)


def thought_in(message: Mapping[str, Any]) -> str:
    """In its tags again, if it was parsed out of the content. Otherwise no text."""
    return "".join(f"<think>{message[key]}</think>" for key in THOUGHT_KEYS if message.get(key) is not None)


def _content_and_calls(message: Mapping[str, Any]) -> str:
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [thought_in(message), str(message.get("content") or ""), *calls]))


def tokens_up_to(
    tokenizer: Any, texts: Sequence[str], token_ids: Sequence[int], before: Sequence[int] = ()
) -> int | None:
    """How many of `token_ids`, which follow `before`, it takes to spell one of `texts`. None if they spell none."""

    def decode(count: int) -> str:
        return tokenizer.decode([*before[-DECODING_CONTEXT:], *token_ids[:count]], clean_up_tokenization_spaces=False)

    start = len(decode(0))

    def spell_one(count: int) -> bool:
        written = decode(count)[start:]
        return any(text in written for text in texts)

    return bisect_left(range(len(token_ids)), True, key=spell_one) if spell_one(len(token_ids)) else None


def stop_token_ids(model: nn.Module, tokenizer: Any, chat: bool) -> frozenset[int]:
    """Every token that the model, the tokenizer or, in a chat, the template ends an answer with."""
    declared = causal_lm(model).generation_config.eos_token_id
    token_ids = [*(declared if isinstance(declared, list | tuple) else [declared]), tokenizer.eos_token_id]
    if chat:
        token_ids.append(_end_of_turn(tokenizer))
    return frozenset(token for token in token_ids if token is not None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the template writes after an answer. Base models often leave it out of their config."""
    answer = "grpo-lightning answer"
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": answer}]
    ending = tokenizer.apply_chat_template(chat, tokenize=False).partition(answer)[2]
    first = next(iter(tokenizer.encode(ending.strip(), add_special_tokens=False)), None)
    added = tokenizer.added_tokens_decoder.get(first)
    return first if added is not None and added.special else None
