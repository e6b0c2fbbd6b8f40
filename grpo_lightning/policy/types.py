"""What the fast and the plain path both take and give."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

# Takes whole distributions, [tokens, vocabulary] log-probs, to one number a token. With none, that number is 0.
Summarise = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class Group:
    """A prompt and completions of it, as token ids.

    Attributes:
        given: For each completion, the places of the tokens that the model read and did not write. They get no score.
    """

    prompt: list[int]
    completions: list[list[int]]
    given: Sequence[Collection[int]] = ()

    def scored_places(self, member: int) -> list[int]:
        given = set(self.given[member]) if self.given else set()
        return [place for place in range(len(self.completions[member])) if place not in given]

    def read_to_the_end(self) -> "Group":
        """The same scores from a pass that also takes each completion's last token, which predicts nothing."""
        given = self.given or [()] * len(self.completions)
        ends = [[*places, len(completion)] for places, completion in zip(given, self.completions, strict=True)]
        return Group(self.prompt, [[*completion, 0] for completion in self.completions], ends)


class TokenScores(NamedTuple):
    """One fp32 entry per scored token, in the order of the groups. `summary` has no gradient.

    Attributes:
        routing: For a mixture of experts, on request: see `routing_totals`.
    """

    logprobs: Tensor
    entropy: Tensor
    summary: Tensor
    routing: Tensor | None = None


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
