"""What the fast and the plain path both take and give."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A prompt and completions of it, as token ids."""

    prompt: list[int]
    completions: list[list[int]]


class TokenScores(NamedTuple):
    """One fp32 entry per completion token, in the order of the groups. The entropy has no gradient."""

    logprobs: Tensor
    entropy: Tensor


class Chooser(Protocol):
    """Picks the tokens while a decoder runs the model. Rows number the completions of all prompts in order."""

    max_tokens: int

    def choose(self, logits: Tensor, rows: Tensor, position: int) -> Tensor:
        """The token at `position` of each of `rows`, from its `logits` [rows, vocabulary]."""

    def finished(self, rows: Tensor) -> Tensor:
        """Which of `rows` need no more tokens."""
