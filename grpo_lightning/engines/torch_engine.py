"""Generation with the policy's own weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor
from typing_extensions import override

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.memory import retrying
from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import ranks_sharing
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampler import Sampler
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.capacity import capacity_within, default_gigabytes
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Capacity

log = logging.getLogger(__name__)

# Keeps a rank with fewer prompts than the others running its part of a sharded model.
IDLE = Request(prompt=[0, 0], seeds=[0])


class TorchEngine(Engine):
    """Generates in the trainer's process with the model that is being trained, so it cannot be stale.

    Args:
        ds3_gather_for_generation: Under ZeRO-3 or FSDP2, generate from an unsharded copy on each rank. Without it the
            model need not fit on one device, but is gathered layer by layer for every token, which is far slower.
        decoding_gigabytes: A bound on the keys, values and logits of decoding. Completions beyond it wait for others to
            finish. By default a quarter of the GPU, or 4 on a CPU.
    """

    # Set once memory has run out.
    _most_rows: int | None = None

    def __init__(self, ds3_gather_for_generation: bool = True, decoding_gigabytes: float | None = None) -> None:
        if decoding_gigabytes is not None:
            require_number("decoding_gigabytes", decoding_gigabytes, above=0)
        self.decoding_gigabytes = decoding_gigabytes
        self.ds3_gather_for_generation = ds3_gather_for_generation

    @override
    def connect(self, policy: Policy) -> None:
        self._policy = policy

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        ending = Ending(stop_ids, sampling, self.tokenizer)
        policy = retrying(self._policy.unsharded, _cannot_gather) if self.ds3_gather_for_generation else self._policy
        ranks = ranks_sharing(policy.model)
        if not (prompts := ranks.maximum(len(requests))):
            return []
        sizes = ranks.join([(len(request.seeds), len(request.prompt)) for request in requests])
        group_size, prompt_length = map(max, zip(*sizes, strict=True))
        gigabytes = min(ranks.gather(self.decoding_gigabytes or default_gigabytes(causal_lm(policy.model).device)))
        with without_gradients():
            capacity = capacity_within(
                gigabytes,
                policy.model,
                prompts=prompts,
                group_size=group_size,
                prompt_length=prompt_length,
                completion_length=sampling.max_completion_length,
                shares_prompts=policy.path is FAST,
            )
            if ranks.size > 1:
                waves = _waves(requests, capacity, group_size, ranks)
                done = (partial(_complete, policy, wave, sampling, ending, capacity, ranks) for wave in waves)
                return [one for work in done for one in retrying(work, _cannot_repeat)]
            rows = min(capacity.rows, sum(len(request.seeds) for request in requests))
            return retrying(
                lambda: _complete(policy, requests, sampling, ending, self._bounded(capacity), ranks),
                partial(self._halve, rows),
            )

    def _bounded(self, capacity: Capacity) -> Capacity:
        if self._most_rows is None:
            return capacity
        rows = min(capacity.rows, self._most_rows)
        return Capacity(rows, min(capacity.prompts, rows), prompts_per_pass=1, copies_weights=False)

    def _halve(self, rows: int, error: BaseException) -> bool:
        """A completion's tokens follow from its seed, so they do not depend on how many are decoded at once."""
        if self._most_rows == 1:
            error.add_note("Even one completion does not fit in memory. Lower `max_completion_length`.")
            return False
        self._most_rows = max(1, min(rows, self._most_rows or rows) // 2)
        log.warning(
            "Generation ran out of memory, so it is done again with %d completions at once. To avoid this, lower"
            " TorchEngine's `decoding_gigabytes`.",
            self._most_rows,
        )
        return True


def _cannot_gather(error: BaseException) -> bool:
    error.add_note("The whole model does not fit on one rank. Set TorchEngine's `ds3_gather_for_generation=False`.")
    return False


def _cannot_repeat(error: BaseException) -> bool:
    error.add_note("The ranks of a sharded model cannot repeat a generation. Lower TorchEngine's `decoding_gigabytes`.")
    return False


def _waves(requests: Sequence[Request], capacity: Capacity, group_size: int, ranks: Ranks) -> list[list[Request]]:
    """Parts that each fit at once, equally many on every rank: ranks in lockstep cannot refill at their own pace."""
    size = min(group_size, capacity.rows)
    pieces = [
        replace(one, seeds=one.seeds[at : at + size]) for one in requests for at in range(0, len(one.seeds), size)
    ]
    per_wave = min(capacity.prompts, capacity.rows // size)
    return [pieces[at : at + per_wave] for at in range(0, ranks.maximum(len(pieces)), per_wave)]


def _complete(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, ending: Ending, capacity: Capacity, ranks: Ranks
) -> list[Completion]:
    wanted = sum(len(request.seeds) for request in requests)
    requests = [*requests, *[IDLE] * (ranks.maximum(len(requests)) - len(requests))]
    sampler = Sampler(requests, sampling, ending, causal_lm(policy.model).device)
    prompts, counts = [request.prompt for request in requests], [len(request.seeds) for request in requests]
    policy.decode(prompts, counts, sampler if ranks.size == 1 else _InLockstep(sampler, wanted, ranks), capacity)
    return sampler.completions()[:wanted]


class _InLockstep:
    """A chooser that keeps its first row running until every rank has finished its `wanted` rows."""

    def __init__(self, sampler: Sampler, wanted: int, ranks: Ranks) -> None:
        self._sampler, self._wanted, self._ranks = sampler, wanted, ranks
        self.max_tokens = sampler.max_tokens

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        return self._sampler.choose(logits, rows, position)

    def finished(self, rows: Tensor) -> Tensor:
        finished = self._sampler.finished(rows) | (rows >= self._wanted)
        finished[0] = all(self._ranks.gather(bool(finished.all())))
        return finished
