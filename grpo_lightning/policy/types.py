"""What the fast and the plain path both take and give."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

# Takes whole distributions, [tokens, vocabulary] log-probs, to one number a token. With none, that number is 0.
Summarise = Callable[[Tensor], Tensor] | None


class PromptImage(NamedTuple):
    """An image, a positive number that only equal ones share, and the places of the tokens that take its features."""

    picture: Image
    digest: int
    places: list[int]


@dataclass(frozen=True)
class Group:
    """A prompt and completions of it, as token ids.

    Attributes:
        observations: For each completion, the places of the tokens that the model read and did not write.
        images: Those of the prompt, in order.
    """

    prompt: list[int]
    completions: list[list[int]]
    observations: Sequence[Collection[int]] = ()
    images: Sequence[PromptImage] = ()

    @property
    def keys(self) -> list[int]:
        """The prompt, with a negative number for each image's tokens. Only equal keys may be computed once."""
        keys = list(self.prompt) if self.images else self.prompt
        for image in self.images:
            for place in image.places:
                keys[place] = -image.digest
        return keys

    def written_places(self, member: int) -> list[int]:
        observed = set(self.observations[member]) if self.observations else set()
        return [place for place in range(len(self.completions[member])) if place not in observed]

    def select(self, members: Sequence[int]) -> "Group":
        completions = [self.completions[at] for at in members]
        return replace(self, completions=completions, observations=[self.observations[at] for at in members])

    def read_to_the_end(self) -> "Group":
        """The same log-probs from a pass that also takes each completion's last token, which predicts nothing."""
        observations = self.observations or [()] * len(self.completions)
        ends = [[*places, len(tokens)] for places, tokens in zip(observations, self.completions, strict=True)]
        return replace(self, completions=[[*completion, 0] for completion in self.completions], observations=ends)


def part_of(groups: Sequence[Group], members: range) -> list[Group]:
    """With only those completions, which are numbered through all the groups."""
    starts = accumulate((len(group.completions) for group in groups), initial=0)
    parts = (
        group.select([at for at in range(len(group.completions)) if start + at in members])
        for group, start in zip(groups, starts, strict=False)
    )
    return [part for part in parts if part.completions]


class TokenLogprobs(NamedTuple):
    """One fp32 entry for each token that the model wrote, in the order of the groups. `summary` has no gradient.

    Attributes:
        hidden_states: In a pass with gradients, the last layer's state from which each token was predicted.
        routing: For a mixture of experts, on request: see `routing_totals`.
    """

    logprobs: Tensor
    entropy: Tensor
    summary: Tensor
    hidden_states: Tensor | None = None
    routing: Tensor | None = None


class Capacity(NamedTuple):
    """What a decoder may hold at once.

    Attributes:
        prompts_per_pass: How many prompts it computes together.
        copies_weights: Whether there is room for a copy of the weights that decodes faster.
        slot_length: The tokens to set aside for each prompt, if that is more than the longest has.
    """

    rows: int
    prompts: int
    prompts_per_pass: int
    copies_weights: bool
    slot_length: int = 0


class Chooser(Protocol):
    """Picks the tokens while a decoder runs the model. Rows number the completions of all prompts in order."""

    max_tokens: int

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        """The token at `position` of each of `rows`, from its `logits` [rows, vocabulary]."""

    def finished(self, rows: Tensor) -> Tensor:
        """Which of `rows` need no more tokens."""
