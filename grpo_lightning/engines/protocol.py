"""What every engine does: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import PromptImage
from grpo_lightning.policy.vision import Vision


@dataclass(frozen=True)
class Request:
    """A prompt, and the seed of each completion that is wanted of it.

    Attributes:
        limit: The most tokens in each, if that is less than `max_completion_length`.
        images: Those that the prompt holds, in order. Its ids already have all of each one's tokens.
    """

    prompt: list[int]
    seeds: list[int]
    limit: int | None = None
    images: Sequence[PromptImage] = ()

    def max_tokens(self, sampling: Sampling) -> int:
        return min(self.limit or sampling.max_completion_length, sampling.max_completion_length)


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, with the one that stopped them, if any.

    Attributes:
        logprobs: Each token's log-prob at the sampling temperature, over the whole vocabulary or, if the engine
            `renormalises`, over the tokens that top-k, top-p and min-p left.
        truncated: Whether the length limit ended it.
    """

    token_ids: list[int]
    logprobs: list[float]
    truncated: bool


class Engine(ABC):
    """Generates completions from the policy's current weights.

    Attributes:
        is_the_policy: Whether it runs the trainer's own model. If not, the loss corrects for the difference.
        renormalises: See `Completion.logprobs`.
        overlap: Whether the next rollout should be submitted before this one is trained on.
        tokenizer: What reads the tokens, for `stop_strings`. Set it before the engine starts.
        takes_images: Whether it reads a request's `images`, and never samples the `suppress_tokens`.
        vision: In a run with images, the processor and what it makes of them. It is set before the engine starts.
    """

    is_the_policy = True
    renormalises = False
    overlap = False
    tokenizer: Any = None
    takes_images = False
    vision: Vision | None = None

    def connect(self, policy: Policy) -> None:  # noqa: B027 (optional)
        """Learn which policy to run. Called before the first `generate`."""

    def expect(self, sampling: Sampling, longest_sequence: int) -> None:  # noqa: B027 (optional)
        """Learn what the run will ask for, in order to size itself or to refuse early."""

    def locate_base(self, options: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Learn the options of `from_pretrained` that say which files hold the base, in order to load it itself."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        """One completion per seed, in the order of the requests. Every rank calls this, each with its own or none."""

    def multi_turn(self) -> AbstractContextManager[None]:
        """A context around the generations of one rollout of several turns. Every rank enters it.

        The weights do not change inside, and many prompts begin with an earlier prompt and its completion.
        """
        return nullcontext()

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Callable[[], list[Completion]]:
        """Start `generate` with the weights as they are now, and return what waits for its result."""
        completions = self.generate(requests, sampling, stop_ids)
        return lambda: completions
