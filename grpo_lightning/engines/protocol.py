"""What every engine does: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.policy import Policy


@dataclass(frozen=True)
class Request:
    """A prompt, and the seed of each completion that is wanted of it."""

    prompt: list[int]
    seeds: list[int]


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, with the stop token if one came.

    Attributes:
        logprobs: Each token's log-prob at the sampling temperature, before top-k, top-p or min-p narrow the choice.
        truncated: Whether the length limit ended it.
    """

    token_ids: list[int]
    logprobs: list[float]
    truncated: bool


class Engine(ABC):
    """Generates completions from the policy's current weights."""

    @abstractmethod
    def connect(self, policy: Policy) -> None:
        """Learn which policy to follow. Called before the first `generate`."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        """One completion per seed, in the order of the requests. Every rank calls this, each with its own or none."""
