"""Generation with the policy's own weights."""

from collections.abc import Sequence

from typing_extensions import override

from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampler import Sampler
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.modes import without_gradients
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.split import causal_lm


class TorchEngine(Engine):
    """Generates in the trainer's process with the model that is being trained, so it cannot be stale."""

    @override
    def connect(self, policy: Policy) -> None:
        self._policy = policy

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        seeds = [seed for request in requests for seed in request.seeds]
        with without_gradients():
            sampler = Sampler(seeds, sampling, stop_ids, causal_lm(self._policy.model).device)
            prompts, counts = [request.prompt for request in requests], [len(request.seeds) for request in requests]
            self._policy.decode(prompts, counts, sampler)
        return sampler.completions()
