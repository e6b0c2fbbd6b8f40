"""Generation with the policy's own weights."""

from collections.abc import Sequence

from torch import Tensor
from typing_extensions import override

from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampler import Sampler
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.modes import without_gradients
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.split import causal_lm

# Keeps a rank with fewer prompts than the others running its part of a sharded model.
IDLE = Request(prompt=[0, 0], seeds=[0])


class TorchEngine(Engine):
    """Generates in the trainer's process with the model that is being trained, so it cannot be stale.

    Args:
        ds3_gather_for_generation: Under ZeRO-3 or FSDP2, generate from an unsharded copy on each rank. Without it the
            model need not fit on one device, but is gathered layer by layer for every token, which is far slower.
    """

    def __init__(self, ds3_gather_for_generation: bool = True) -> None:
        self.ds3_gather_for_generation = ds3_gather_for_generation

    @override
    def connect(self, policy: Policy) -> None:
        self._policy = policy

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        policy = self._policy.unsharded() if self.ds3_gather_for_generation else self._policy
        ranks = ranks_sharing(policy.model)
        wanted = sum(len(request.seeds) for request in requests)
        requests = [*requests, *[IDLE] * (ranks.maximum(len(requests)) - len(requests))]
        if not requests:
            return []
        seeds = [seed for request in requests for seed in request.seeds]
        with without_gradients():
            sampler = Sampler(seeds, sampling, stop_ids, causal_lm(policy.model).device)
            prompts, counts = [request.prompt for request in requests], [len(request.seeds) for request in requests]
            policy.decode(prompts, counts, sampler if ranks.size == 1 else _InLockstep(sampler, wanted, ranks))
        return sampler.completions()[:wanted]


class _InLockstep:
    """A chooser that keeps its first row running until every rank has finished its `wanted` rows."""

    def __init__(self, sampler: Sampler, wanted: int, ranks: Ranks) -> None:
        self._sampler, self._wanted, self._ranks = sampler, wanted, ranks
        self.max_tokens = sampler.max_tokens

    def choose(self, logits: Tensor, rows: Tensor, position: int) -> Tensor:
        return self._sampler.choose(logits, rows, position)

    def finished(self, rows: Tensor) -> Tensor:
        finished = self._sampler.finished(rows) | (rows >= self._wanted)
        finished[0] = all(self._ranks.gather(bool(finished.all())))
        return finished
