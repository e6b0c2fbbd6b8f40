"""Runs every pass through the model, in eval mode and on the path (fast or plain) that was chosen for the model."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from grpo_lightning._common.memory import is_out_of_memory
from grpo_lightning._common.models import causal_lm, tower_parameters
from grpo_lightning._common.modes import evaluating, without_gradients
from grpo_lightning.distributed.fsdp import as_one_pass
from grpo_lightning.distributed.weights import is_sharded, unsharded_copy
from grpo_lightning.policy.decoding import decode_shared
from grpo_lightning.policy.graphs import Graphs
from grpo_lightning.policy.history import History
from grpo_lightning.policy.longrope import long_frequencies
from grpo_lightning.policy.paths import FAST, Path, can_continue, choose_path, state_bytes
from grpo_lightning.policy.recomputation import recomputing, repeated_layers
from grpo_lightning.policy.tower import Tower
from grpo_lightning.policy.types import Capacity, Chooser, Group, Summarise, TokenLogprobs, part_of
from grpo_lightning.policy.vision import Vision

T = TypeVar("T")


class Policy:
    """Computes the log-probs of a causal LM, and decodes with it.

    Attributes:
        is_long: Whether every pass uses LongRoPE's long frequencies.
        tower: The vision tower, set once a run has images.
    """

    def __init__(self, model: nn.Module, *, fast_path: bool = True, gradient_checkpointing: bool = False) -> None:
        self.model, self.is_long = model, False
        self._wants_fast_path = fast_path
        self.tower: Tower | None = None
        self._reference_tower: Tower | None = None
        already_on = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
        self._recomputes = gradient_checkpointing or already_on
        if self._recomputes and not repeated_layers(model):
            raise ValueError(
                f"{type(causal_lm(model)).__name__} does not declare which modules are its layers, so gradient"
                " checkpointing cannot be used. Set `gradient_checkpointing=False`."
            )

    @cached_property
    def path(self) -> Path:
        """The fast or the plain path. It is chosen on first use, when the model has its final device and precision."""
        with without_gradients():
            return self._one_pass(self.model, lambda: choose_path(self.model, self._wants_fast_path, self.tower))

    @cached_property
    def state_bytes(self) -> int:
        """The size of the recurrent states that the decoder keeps for one sequence."""
        with without_gradients():
            return self._one_pass(self.model, lambda: state_bytes(self.model)) if self.path is FAST else 0

    @cached_property
    def can_continue(self) -> bool:
        """Whether the decoder can reuse earlier turns from a `History`."""
        with without_gradients():
            return self.path is FAST and self._one_pass(self.model, lambda: can_continue(self.model, self.tower))

    def expect_images(self, vision: Vision) -> None:
        """Prepare for images, which the path must be checked with. Call it again if the tower is (un)frozen."""
        is_frozen = not any(parameter.requires_grad for parameter in tower_parameters(self.model))
        if self.tower is None:
            vars(self).pop("path", None)
            vars(self).pop("can_continue", None)
        if self.tower is None or self.tower.is_frozen != is_frozen:
            self.tower = Tower(vision, is_frozen)
            self._reference_tower = self.tower if is_frozen else Tower(vision, is_frozen=True)

    def unsharded(self, keep: Callable[[Tensor], Tensor] = lambda weight: weight) -> "Policy":
        """This policy or, if it is sharded, a gathered copy that a rank can run alone. Every rank must call this."""
        if not is_sharded(self.model):
            return self
        settled = self.path, self.state_bytes, self.is_long, self.tower
        whole = Policy(unsharded_copy(self.model, keep=keep))
        whole.path, whole.state_bytes, whole.is_long, whole.tower = settled
        return whole

    def logprobs(
        self, groups: Sequence[Group], temperature: float, summarise: Summarise = None, routing: bool = False
    ) -> TokenLogprobs:
        """The log-prob of every token that the model wrote, with gradients if they are enabled."""
        self._check_can_see(groups)
        compute, groups = self.path.logprobs, [group.read_to_the_end() for group in groups] if routing else groups
        recomputes = self._recomputes and torch.is_grad_enabled()
        with evaluating(self.model), recomputing(self.model) if recomputes else nullcontext():
            return self._in_halves(
                self.model, groups, lambda own: compute(self.model, own, temperature, summarise, routing, self.tower)
            )

    def logprobs_under(self, reference: nn.Module, groups: Sequence[Group], temperature: float) -> TokenLogprobs:
        """Like `logprobs`, but without gradients and under `reference`, a model of the same architecture."""
        compute = self.path.logprobs
        with evaluating(reference), without_gradients():
            return self._in_halves(
                reference, groups, lambda own: compute(reference, own, temperature, None, False, self._reference_tower)
            )

    def decode(
        self,
        prompts: Sequence[Group],
        counts: Sequence[int],
        chooser: Chooser,
        capacity: Capacity,
        graphs: Graphs | None = None,
        history: History | None = None,
    ) -> None:
        """Generate `counts[i]` completions of each `prompts[i]`, with `chooser` picking the tokens.

        Only the fast path takes `graphs` and `history`.
        """
        self._check_can_see(prompts)
        decode = partial(decode_shared, graphs=graphs, history=history) if graphs or history else self.path.decode
        with evaluating(self.model), without_gradients():
            self._one_pass(self.model, lambda: decode(self.model, prompts, counts, chooser, capacity, self.tower))

    def _check_can_see(self, groups: Sequence[Group]) -> None:
        if self.tower is None and any(group.images for group in groups):
            raise RuntimeError("A prompt has images, but the policy has no processor. Set the engine's `vision` first.")

    def _in_halves(
        self, model: nn.Module, groups: Sequence[Group], compute: Callable[[Sequence[Group]], TokenLogprobs]
    ) -> TokenLogprobs:
        """Run `compute` in one pass, or on each half of the completions if memory runs out.

        A pass with gradients is not split here, because both halves would keep their activations. `Passes` splits it.
        """
        count = sum(len(group.completions) for group in groups)
        try:
            return self._one_pass(model, lambda: compute(groups))
        except Exception as error:
            if not is_out_of_memory(error) or torch.is_grad_enabled() or count == 1 or is_sharded(model):
                raise
        warnings.warn("A forward pass without gradients ran out of memory, so it is done in two halves.", stacklevel=1)
        first, second = (
            self._in_halves(model, part_of(groups, half), compute)
            for half in (range(count // 2), range(count // 2, count))
        )
        routing = None if first.routing is None or second.routing is None else first.routing + second.routing
        logprobs, entropy, summary = (torch.cat(pair) for pair in zip(first[:3], second[:3], strict=True))
        return TokenLogprobs(logprobs, entropy, summary, routing=routing)

    def _one_pass(self, model: nn.Module, work: Callable[[], T]) -> T:
        with long_frequencies(model) if self.is_long else nullcontext():
            return as_one_pass(model, work)
