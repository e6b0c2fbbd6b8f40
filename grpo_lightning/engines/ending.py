"""Decides where a completion ends. Every engine cuts its output with this code, so all engines agree."""

from collections.abc import Sequence
from typing import Any

from grpo_lightning.engines.protocol import Completion
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.tokens import tokens_up_to


class Ending:
    """Ends a completion at its first stop token, or at the token that completes a stop string."""

    def __init__(self, stop_ids: frozenset[int], sampling: Sampling, tokenizer: Any = None) -> None:
        self.stop_ids, self.strings, self._tokenizer = stop_ids, sampling.stop_strings or [], tokenizer
        if self.strings and tokenizer is None:
            raise ValueError("`stop_strings` need a tokenizer. Set `engine.tokenizer` before the engine starts.")

    def completion(self, prompt: list[int], token_ids: list[int], logprobs: list[float]) -> Completion:
        """The completion, without any tokens that were sampled after its end."""
        end = next((place + 1 for place, token in enumerate(token_ids) if token in self.stop_ids), None)
        if self.strings:
            end = tokens_up_to(self._tokenizer, self.strings, token_ids[:end], before=prompt) or end
        return Completion(token_ids[:end], logprobs[:end], truncated=end is None)

    def has_string(self, prompt: list[int], token_ids: Sequence[int], known_clear: int) -> bool:
        """Whether `token_ids` contain a stop string, given that their first `known_clear` tokens contain none."""
        start = max(0, known_clear - max(len(text.encode()) for text in self.strings))
        before = token_ids[:start] or prompt
        return tokens_up_to(self._tokenizer, self.strings, token_ids[start:], before) is not None
