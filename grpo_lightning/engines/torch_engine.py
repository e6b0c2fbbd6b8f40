"""The default engine, which generates with the policy's own weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor
from typing_extensions import override

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.memory import retrying
from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import without_gradients
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import is_sharded, ranks_sharing, whole_shape
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampler import Sampler
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.policy.capacity import bytes_per_token, capacity_within, default_gigabytes
from grpo_lightning.policy.graphs import Graphs, rounded, rounded_tokens
from grpo_lightning.policy.history import History
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Capacity, Group
from grpo_lightning.policy.workspace import Workspace

log = logging.getLogger(__name__)

# A dummy request for a rank that has fewer prompts than the others, because all ranks must run a sharded model.
IDLE = Request(prompt=[0, 0], seeds=[0])


class TorchEngine(Engine):
    """The default engine. It generates in the trainer's process, with the model that is being trained.

    It needs no other package and runs on any device. Its weights are never out of date.

    ```python
    engine = TorchEngine(decoding_gigabytes=20)
    module = GRPOModule("Qwen/Qwen2.5-0.5B-Instruct", rewards=[my_reward], engine=engine)
    ```

    Args:
        ds3_gather_for_generation: Under ZeRO-3 or FSDP2, gather a whole copy of the model on each rank to generate. Set
            it to False if the model does not fit on one device. Each layer is then gathered again for every token,
            which is far slower.
        decoding_gigabytes: The memory limit in GB for the KV cache, the logits and temporary copies of weights.
            Completions that do not fit wait for others to finish. The default is a quarter of the GPU's memory, or 4 GB
            on a CPU. In multi-turn episodes, the cache of earlier turns may take the same amount again.
        cuda_graphs: On a GPU, replay each token's kernels as one CUDA graph. Hooks on the model's layers then run only
            when a graph is captured or checked.
    """

    takes_images = True
    # Set once memory has run out.
    _most_rows: int | None = None
    # Set during a rollout of several turns.
    _held: Policy | None = None
    _history: History | None = None

    def __init__(
        self, ds3_gather_for_generation: bool = True, decoding_gigabytes: float | None = None, cuda_graphs: bool = True
    ) -> None:
        if decoding_gigabytes is not None:
            require_number("decoding_gigabytes", decoding_gigabytes, above=0)
        self.decoding_gigabytes = decoding_gigabytes
        self.ds3_gather_for_generation, self.cuda_graphs = ds3_gather_for_generation, cuda_graphs

    @override
    def connect(self, policy: Policy) -> None:
        if policy is not getattr(self, "_policy", None):
            self._policy, self._graphs, self._gathered = policy, Graphs(), Workspace()

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        ending = Ending(stop_ids, sampling, self.tokenizer)
        with self._ready() if self._held is None else nullcontext(self._held) as policy:
            return self._generate(policy, requests, sampling, ending)

    @override
    @contextmanager
    def multi_turn(self) -> Iterator[None]:
        """Gather a sharded model once for all turns, and keep the keys and values of finished turns."""
        with self._ready() as policy:
            # No history for a sharded recurrent model: the ranks would need different numbers of prefill passes.
            is_in_lockstep = policy.state_bytes > 0 and is_sharded(policy.model)
            if self._most_rows is None and not is_in_lockstep and self._policy.can_continue:
                token = bytes_per_token(policy.model)
                self._history = History(round(self._gigabytes(policy) * 1e9) // token, policy.state_bytes // token)
            self._held = policy
            try:
                yield
            finally:
                self._held = self._history = None

    @contextmanager
    def _ready(self) -> Iterator[Policy]:
        """Yield the policy to generate with: a gathered copy, if the model is sharded and gathering is on."""
        policy = self._policy
        if self.vision is not None:  # With streamed prompts, the first image can arrive at any step.
            policy.expect_images(self.vision)
        device, gathers = causal_lm(policy.model).device, self.ds3_gather_for_generation and is_sharded(policy.model)
        with ExitStack() as stack:
            stack.enter_context(without_gradients())

            def gather() -> Policy:
                if self._replays(policy):
                    size = sum(whole_shape(one).numel() * one.element_size() for one in policy.model.parameters())
                    stack.enter_context(self._gathered.opened(size, device))
                return policy.unsharded(self._gathered.keep)

            yield retrying(gather, _cannot_gather) if gathers else policy

    def _gigabytes(self, policy: Policy) -> float:
        return self.decoding_gigabytes or default_gigabytes(causal_lm(policy.model).device)

    def _generate(
        self, policy: Policy, requests: Sequence[Request], sampling: Sampling, ending: Ending
    ) -> list[Completion]:
        ranks = ranks_sharing(policy.model)
        if not (prompts := ranks.maximum(len(requests))):
            return []
        sizes = [(len(one.seeds), len(one.prompt), self._new_length(one), one.max_tokens(sampling)) for one in requests]
        group_size, prompt_length, new_length, longest = map(max, zip(*ranks.join(sizes), strict=True))
        replays = self._replays(policy) and not is_sharded(policy.model)
        # Memory is reserved for the longest completion, and a turn's limit is often far below the episode's.
        longest = min(rounded_tokens(longest) if replays else longest, sampling.max_completion_length)
        sampling = replace(sampling, max_completion_length=longest)
        capacity = capacity_within(
            min(ranks.gather(self._gigabytes(policy))),
            policy.model,
            prompts=rounded(prompts) if replays else prompts,
            group_size=group_size,
            prompt_length=prompt_length,
            completion_length=sampling.max_completion_length,
            shares_prompts=policy.path is FAST,
            slot_length=rounded_tokens(prompt_length) if replays else prompt_length,
            state_bytes=policy.state_bytes,
            new_length=new_length,
        )
        complete = partial(_complete, policy, sampling, ending, ranks)
        if ranks.size > 1:
            waves = (
                partial(complete, wave, capacity, None, self._history)
                for wave in _waves(requests, capacity, group_size, ranks)
            )
            return [one for wave in waves for one in retrying(wave, _cannot_repeat)]
        rows = min(capacity.rows, sum(len(request.seeds) for request in requests))
        return retrying(
            lambda: complete(requests, self._bounded(capacity), self._graphs if replays else None, self._history),
            partial(self._halve, rows),
        )

    def _new_length(self, request: Request) -> int:
        known = self._history.find(Group(request.prompt, [], images=request.images)) if self._history else ()
        return len(request.prompt) - len(known)

    def _replays(self, policy: Policy) -> bool:
        is_on_gpu = causal_lm(policy.model).device.type == "cuda"
        return is_on_gpu and self.cuda_graphs and policy.path is FAST and self._graphs.is_on

    def _bounded(self, capacity: Capacity) -> Capacity:
        if self._most_rows is None:
            return capacity
        rows = min(capacity.rows, self._most_rows)
        return Capacity(rows, min(capacity.prompts, rows), 1, copies_weights=False, slot_length=capacity.slot_length)

    def _halve(self, rows: int, error: BaseException) -> bool:
        """Halve the batch after running out of memory. The samples stay the same, because the seeds fix them."""
        if self._most_rows == 1:
            error.add_note("Even one completion does not fit in memory. Lower `max_completion_length`.")
            return False
        self._most_rows = max(1, min(rows, self._most_rows or rows) // 2)
        self._graphs, self._history = Graphs(), None  # The old graphs would need as much memory as before.
        log.warning(
            "Generation ran out of memory, so it is done again with %d completions at once. To avoid this, lower"
            " TorchEngine's `decoding_gigabytes`.",
            self._most_rows,
        )
        return True


def _cannot_gather(error: BaseException) -> bool:
    error.add_note(
        "The whole model does not fit on one rank for generation. Set TorchEngine's `ds3_gather_for_generation=False`."
    )
    return False


def _cannot_repeat(error: BaseException) -> bool:
    error.add_note(
        "The ranks of a sharded model cannot repeat a generation with a smaller batch. Lower TorchEngine's"
        " `decoding_gigabytes`."
    )
    return False


def _waves(requests: Sequence[Request], capacity: Capacity, group_size: int, ranks: Ranks) -> list[list[Request]]:
    """Split the requests into batches that fit, with the same number of batches on every rank.

    The ranks of a sharded model run in lockstep, so a rank cannot refill its batch at its own pace.
    """
    size = min(group_size, capacity.rows)
    pieces = [
        replace(one, seeds=one.seeds[at : at + size]) for one in requests for at in range(0, len(one.seeds), size)
    ]
    per_wave = min(capacity.prompts, capacity.rows // size)
    return [pieces[at : at + per_wave] for at in range(0, ranks.maximum(len(pieces)), per_wave)]


def _complete(
    policy: Policy,
    sampling: Sampling,
    ending: Ending,
    ranks: Ranks,
    requests: Sequence[Request],
    capacity: Capacity,
    graphs: Graphs | None,
    history: History | None,
) -> list[Completion]:
    wanted = sum(len(request.seeds) for request in requests)
    requests = [*requests, *[IDLE] * (ranks.maximum(len(requests)) - len(requests))]
    sampler = Sampler(requests, sampling, ending, causal_lm(policy.model).device)
    prompts = [Group(request.prompt, [], images=request.images) for request in requests]
    counts = [len(request.seeds) for request in requests]
    chooser = sampler if ranks.size == 1 else _InLockstep(sampler, wanted, ranks)
    policy.decode(prompts, counts, chooser, capacity, graphs, history)
    return sampler.completions()[:wanted]


class _InLockstep:
    """A `Chooser` that keeps its first row running until every rank has finished its `wanted` rows."""

    def __init__(self, sampler: Sampler, wanted: int, ranks: Ranks) -> None:
        self._sampler, self._wanted, self._ranks = sampler, wanted, ranks
        self.max_tokens = sampler.max_tokens

    def choose(self, logits: Tensor, rows: Tensor, position: Tensor | int) -> Tensor:
        return self._sampler.choose(logits, rows, position)

    def finished(self, rows: Tensor) -> Tensor:
        finished = self._sampler.finished(rows) | (rows >= self._wanted)
        finished[0] = all(self._ranks.gather(bool(finished.all())))
        return finished
