"""Tokenizes prompts, and finds the tokens that end a completion."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from torch import nn

from grpo_lightning._common.messages import Prompt
from grpo_lightning._common.models import causal_lm
from grpo_lightning.policy.chat_template import MARK, ChatTemplate

# A token's text can depend on this many earlier tokens: for its leading space, or for a character of several bytes.
DECODING_CONTEXT = 4


def encode_prompt(template: ChatTemplate, prompt: Prompt) -> list[int]:
    """The ids that the model continues. A text that brings its own BOS, as chat templates do, gets no second one."""
    tokenizer = template.tokenizer
    if not isinstance(prompt, str):
        return tokenizer.encode(template.prompt_text(prompt), add_special_tokens=False, verbose=False)
    adds = lacks_bos(tokenizer, prompt)
    encoded = tokenizer(prompt, add_special_tokens=adds, return_special_tokens_mask=True, verbose=False)
    # A tokenizer that was saved for fine-tuning may add an end token, after which the model would begin a new text.
    own = [place for place, is_added in enumerate(encoded["special_tokens_mask"], start=1) if not is_added]
    return encoded["input_ids"][: own[-1] if own else None]


def lacks_bos(tokenizer: Any, text: str) -> bool:
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def tokens_up_to(
    tokenizer: Any, texts: Sequence[str], token_ids: Sequence[int], before: Sequence[int] = ()
) -> int | None:
    """The fewest of `token_ids` whose text contains one of `texts`, or None. `before` holds the preceding tokens."""

    def decode(count: int) -> str:
        return tokenizer.decode([*before[-DECODING_CONTEXT:], *token_ids[:count]], clean_up_tokenization_spaces=False)

    start = len(decode(0))

    def spell_one(count: int) -> bool:
        written = decode(count)[start:]
        return any(text in written for text in texts)

    return bisect_left(range(len(token_ids)), True, key=spell_one) if spell_one(len(token_ids)) else None


def stop_token_ids(model: nn.Module, template: ChatTemplate, chat: bool) -> frozenset[int]:
    """The ids that end a completion: the model's and the tokenizer's EOS and, in a chat, the end-of-turn token."""
    declared = causal_lm(model).generation_config.eos_token_id
    token_ids = [*(declared if isinstance(declared, list | tuple) else [declared]), template.tokenizer.eos_token_id]
    if chat:
        token_ids.append(_end_of_turn(template))
    return frozenset(token for token in token_ids if token is not None)


def _end_of_turn(template: ChatTemplate) -> int | None:
    """The added token that the template writes after an answer. Base models often leave it out of their config."""
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": MARK}]
    ending = template.trial(chat).partition(MARK)[2]
    first = next(iter(template.tokenizer.encode(ending.strip(), add_special_tokens=False)), None)
    is_added = first in template.tokenizer.added_tokens_decoder
    return first if is_added and template.tokenizer.convert_ids_to_tokens(first) in ending else None
