"""The inputs and outputs that the fast and the plain path have in common."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

# Reduces log-probs [tokens, vocabulary] to one number per token, the "summary". With None, every summary is 0.
Summarise = Callable[[Tensor], Tensor] | None


class PromptImage(NamedTuple):
    """An image in a prompt: the picture, a positive hash of it, and the indices of the tokens for its features."""

    picture: Image
    digest: int
    places: list[int]


@dataclass(frozen=True)
class Group:
    """A prompt and its completions, as token ids.

    Attributes:
        observations: For each completion, the indices of the tokens that the model did not write, such as tool results.
        images: The prompt's images, in order.
    """

    prompt: list[int]
    completions: list[list[int]]
    observations: Sequence[Collection[int]] = ()
    images: Sequence[PromptImage] = ()

    @property
    def keys(self) -> list[int]:
        """The prompt with each image's tokens replaced by its negative digest, so different images share no prefix."""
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
        """The group with a dummy observation after each completion, so that a pass also reads each last token.

        The log-probs stay the same.
        """
        observations = self.observations or [()] * len(self.completions)
        ends = [[*places, len(tokens)] for places, tokens in zip(observations, self.completions, strict=True)]
        return replace(self, completions=[[*completion, 0] for completion in self.completions], observations=ends)


def part_of(groups: Sequence[Group], members: range) -> list[Group]:
    """The groups with only the completions in `members`, which are numbered across all groups."""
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
        routing: The result of `routing_totals`, if it was requested for a mixture of experts.
    """

    logprobs: Tensor
    entropy: Tensor
    summary: Tensor
    hidden_states: Tensor | None = None
    routing: Tensor | None = None


class Capacity(NamedTuple):
    """How many rows and prompts a decoder may hold at once.

    Attributes:
        prompts_per_pass: How many prompts one prefill pass computes.
        copies_weights: Whether there is memory for a copy of the weights that decodes faster.
        slot_length: The tokens to reserve for each prompt, if that is more than the longest prompt has.
    """

    rows: int
    prompts: int
    prompts_per_pass: int
    copies_weights: bool
    slot_length: int = 0


class Chooser(Protocol):
    """Picks the tokens while a decoder runs the model. A row is a completion's index, counted across all prompts."""

    max_tokens: int

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        """The token at `position` of each of `rows`, from its `logits` [rows, vocabulary]."""

    def finished(self, rows: Tensor) -> Tensor:
        """Which of `rows` need no more tokens."""
