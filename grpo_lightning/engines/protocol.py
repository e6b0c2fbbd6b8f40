"""The interface of an engine: token ids in, token ids out."""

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
    """A prompt for an engine, with one seed for each completion to generate.

    Attributes:
        prompt: The prompt's token ids.
        seeds: One random seed for each completion.
        limit: The most tokens in each completion. `Sampling.max_completion_length` applies as well.
        images: The prompt's images, in order. `prompt` already contains all tokens of each image.
    """

    prompt: list[int]
    seeds: list[int]
    limit: int | None = None
    images: Sequence[PromptImage] = ()

    def max_tokens(self, sampling: Sampling) -> int:
        """The most tokens in a completion: the lower of `limit` and `sampling.max_completion_length`."""
        return min(self.limit or sampling.max_completion_length, sampling.max_completion_length)


@dataclass(frozen=True)
class Completion:
    """One completion that an engine has sampled.

    Attributes:
        token_ids: The sampled tokens, including the stop token if there is one.
        logprobs: Each token's log-prob at the sampling temperature. It is normalised over the whole vocabulary, unless
            the engine's `renormalises` is true.
        truncated: Whether the completion was cut off at the length limit.
    """

    token_ids: list[int]
    logprobs: list[float]
    truncated: bool


class Engine(ABC):
    """The base class of engines, which generate completions from the policy's current weights.

    To write an engine, subclass this and implement `generate`. The other methods are optional.

    Attributes:
        is_the_policy: Whether the engine runs the trainer's own model. If it does not, the loss corrects for the
            difference between the engine's log-probs and the trainer's.
        renormalises: Whether the engine's log-probs are normalised over only the tokens that `top_k`, `top_p`, `min_p`
            and `suppress_tokens` leave.
        overlap: Whether the module should `submit` the next rollout before it trains on the current rollout.
        tokenizer: The tokenizer that detects `stop_strings`. It must be set before the engine starts.
        takes_images: Whether the engine supports images. It must then read each request's `images`, and never sample
            the `suppress_tokens`.
        vision: The model's image processing, in a run with images. It is set before the engine starts.
    """

    is_the_policy = True
    renormalises = False
    overlap = False
    tokenizer: Any = None
    takes_images = False
    vision: Vision | None = None

    def connect(self, policy: Policy) -> None:  # noqa: B027 (optional)
        """Receive the policy to generate from. This is called before the first `generate`.

        Args:
            policy: The policy. `policy.model` is the model that is being trained.
        """

    def expect(self, sampling: Sampling, longest_sequence: int) -> None:  # noqa: B027 (optional)
        """Receive the run's settings in advance, to reserve memory or to refuse them early.

        Args:
            sampling: The run's sampling options.
            longest_sequence: The most tokens that a prompt and its completion will have together.
        """

    def locate_base(self, options: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Receive the location of the base model's files, for an engine that loads them itself.

        Args:
            options: The arguments of `from_pretrained` that select the files, such as `revision` and `cache_dir`.
        """

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        """Generate one completion for each seed of each request.

        Every rank must call this, each with its own requests. A rank with nothing to generate passes an empty list.

        Args:
            requests: The prompts, with their seeds.
            sampling: The sampling options. The seeds set the number of completions, so `num_generations` is not read.
            stop_ids: The token ids that end a completion.

        Returns:
            The completions, in the order of the requests and their seeds.
        """

    def multi_turn(self) -> AbstractContextManager[None]:
        """Return a context manager that every rank enters around all turns of a multi-turn rollout.

        Inside it the weights do not change, and many prompts begin with an earlier prompt and its completion. An engine
        can use that to keep its cache.
        """
        return nullcontext()

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Callable[[], list[Completion]]:
        """Start generating with the current weights. By default this calls `generate`, and so blocks.

        Args:
            requests: As for `generate`.
            sampling: As for `generate`.
            stop_ids: As for `generate`.

        Returns:
            A function that waits for the completions and returns them.
        """
        completions = self.generate(requests, sampling, stop_ids)
        return lambda: completions
