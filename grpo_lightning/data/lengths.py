"""Prompts as tokens, and what becomes of those that are too long."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning._common.messages import Prompt
from grpo_lightning.data.prompts import UNKNOWN_SIZE, Prompts
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import encode_prompt

LongPrompts = Literal["refuse", "drop", "truncate"]
# Beyond so many, only those prompts are tokenized beforehand that might be too long.
MOST_PROMPTS_ALL_MEASURED = 10_000


@dataclass(frozen=True)
class PromptEncoder:
    """Checks a table's prompts beforehand, and encodes each when its step comes.

    Attributes:
        limit: The most tokens in a prompt, if there is a limit.
        why: Where the limit comes from.
        vocabulary_size: The number of tokens that the model has embeddings for.
        exact_beyond: A length below the limit beyond which a bound will not do, because it decides something.
    """

    template: ChatTemplate
    long_prompts: LongPrompts
    limit: int | None
    why: str
    vocabulary_size: int
    exact_beyond: int = UNKNOWN_SIZE

    def __call__(self, prompt: Prompt) -> list[int]:
        """The end stays, because that is where the question and the start of the answer are."""
        token_ids = self.whole(prompt)
        return token_ids[-self.limit :] if self.limit and self.long_prompts == "truncate" else token_ids

    def whole(self, prompt: Prompt) -> list[int]:
        return self.checked(encode_prompt(self.template, prompt))

    def checked(self, token_ids: list[int]) -> list[int]:
        if (last := max(token_ids, default=0)) >= self.vocabulary_size:
            raise ValueError(
                f"the token {self.template.tokenizer.convert_ids_to_tokens(last)!r} has the id {last}, and the model"
                f" has embeddings for only {self.vocabulary_size} tokens. Use the model's own tokenizer, or call"
                " `model.resize_token_embeddings(len(tokenizer))` and train the new rows"
            )
        return token_ids

    def with_tools(self, schemas: list[dict[str, Any]]) -> "PromptEncoder":
        if not schemas:
            return self
        if "tools" in self.template.options:
            raise ValueError(
                "The module's `tools` are described to the model. Take `tools` out of `chat_template_kwargs`."
            )
        return replace(self, template=ChatTemplate(self.template.tokenizer, self.template.options | {"tools": schemas}))

    def admit(self, prompts: Prompts) -> tuple[Prompts, int]:
        """The prompts that stay, and a length that none of them exceeds."""
        lengths = self._lengths(prompts)
        is_long = lengths > (self.limit or UNKNOWN_SIZE)
        if self.limit is None or not is_long.any():
            return prompts, int(lengths.max())
        first = int(is_long.argmax())
        found = (
            f"{prompts.describe(first)} has a prompt that is too long: it has {lengths[first]} tokens, and {self.why}."
        )
        count = f"{is_long.sum():,} of {len(prompts):,} prompts"
        if self.long_prompts == "refuse":
            raise ValueError(f'{found} That goes for {count}. Set `long_prompts` to "drop" or "truncate" to go on.')
        if self.long_prompts == "truncate":
            rank_zero_warn(f"{found} {count} lose their start.")
            return prompts, self.limit
        rank_zero_warn(f"{found} {count} are dropped.")
        return prompts.select(~is_long), int(lengths[~is_long].max(initial=0))

    def _lengths(self, prompts: Prompts) -> np.ndarray:
        """Exact, or too high but within the limit. A token is at least a byte, and equal roles get equal markup."""
        unsure = np.arange(len(prompts))
        lengths = np.zeros_like(unsure)
        if len(prompts) > MOST_PROMPTS_ALL_MEASURED:
            _, examples, shapes = np.unique(prompts.shapes, return_index=True, return_inverse=True)
            lengths = prompts.sizes + np.array([self._length(prompts, index) for index in examples.tolist()])[shapes]
            unsure = np.flatnonzero(lengths > min(self.limit or UNKNOWN_SIZE, self.exact_beyond))
        lengths[unsure] = [self._length(prompts, index) for index in unsure.tolist()]
        return lengths

    def _length(self, prompts: Prompts, index: int) -> int:
        try:
            length = len(self.whole(prompts[index]["prompt"]))
        except Exception as error:
            raise ValueError(f"{prompts.describe(index)} has a prompt that is unusable: {error}.") from error
        if not length:
            raise ValueError(
                f"{prompts.describe(index)} has a prompt with no tokens. Remove it, or check that the tokenizer's"
                " files are there."
            )
        return length
