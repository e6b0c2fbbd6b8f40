"""What the fast and the plain path both take and give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

# Takes whole distributions, [tokens, vocabulary] log-probs, to one number a token. With none, that number is 0.
Summarise = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class Group:
    """A prompt and completions of it, as token ids."""

    prompt: list[int]
    completions: list[list[int]]


class TokenScores(NamedTuple):
    """One fp32 entry per completion token, in the order of the groups. Only `logprobs` has a gradient."""

    logprobs: Tensor
    entropy: Tensor
    summary: Tensor


class Room(NamedTuple):
    """What a decoder may hold at once.

    Attributes:
        prompts_per_pass: How many prompts it computes together.
        copies_weights: Whether there is room for a copy of the weights that decodes faster.
    """

    rows: int
    prompts: int
    prompts_per_pass: int
    copies_weights: bool


class Chooser(Protocol):
    """Picks the tokens while a decoder runs the model. Rows number the completions of all prompts in order."""

    max_tokens: int

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        """The token at `position` of each of `rows`, from its `logits` [rows, vocabulary]."""

    def finished(self, rows: Tensor) -> Tensor:
        """Which of `rows` need no more tokens."""
