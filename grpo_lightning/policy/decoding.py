"""The fast path's decoder: no work on finished rows, whose places go to rows that are waiting."""

import sys
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, count

import torch
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import replaced_forwards
from grpo_lightning.policy.cache import Cache, Prefill, Row, Shape
from grpo_lightning.policy.linears import decoding_linears
from grpo_lightning.policy.loading import context_length
from grpo_lightning.policy.norms import fused_norms
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.types import Capacity, Chooser

# Asking which rows have finished makes the host wait for the device, so a GPU is asked only every few tokens.
CPU_TOKENS_PER_CHECK = 1
GPU_TOKENS_PER_CHECK = 8


def decode_shared(
    model: nn.Module, prompts: Sequence[list[int]], counts: Sequence[int], chooser: Chooser, capacity: Capacity
) -> None:
    """Feed `chooser` the logits of `counts[i]` completions of each `prompts[i]` until all have finished."""
    split, device = SplitModel(model), causal_lm(model).device
    rows, slots = min(capacity.rows, sum(counts)), min(capacity.prompts, len(prompts))
    shape = Shape(rows, chooser.max_tokens, slots, max(map(len, prompts)), max(counts))
    cache = Cache(shape, device)
    queue = _Queue(prompts, counts, split, cache, shape, capacity.prompts_per_pass, device)
    tokens_per_check = CPU_TOKENS_PER_CHECK if device.type == "cpu" else GPU_TOKENS_PER_CHECK

    # A row may run on for a while after its end, which can be the model's last position.
    last_position = (context_length(causal_lm(model).config) or sys.maxsize) - 1

    with replaced_forwards(fused_norms(model) | (decoding_linears(model, rows) if capacity.copies_weights else {})):
        states = queue.admit()
        for step in count(1):
            tokens = chooser.choose(split.logits(torch.cat(states)), cache.numbers, cache.device_lengths)
            is_check = step % tokens_per_check == 0 or max(cache.lengths) + 1 == chooser.max_tokens
            if is_check:
                finished = chooser.finished(cache.numbers) | (cache.device_lengths + 1 == chooser.max_tokens)
                if any(flags := finished.tolist()):
                    tokens = tokens[cache.drop(flags)]
            states = []
            if cache.rows:
                states.append(split.states(tokens[:, None], cache.advance().clamp(max=last_position)[:, None], cache))
            if is_check:
                states += queue.admit()
            if not states:
                return


class _Queue:
    """The rows that have not started. A prompt is computed when its first row starts, and kept until its last ends."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        counts: Sequence[int],
        split: SplitModel,
        cache: Cache,
        shape: Shape,
        prompts_per_pass: int,
        device: torch.device,
    ) -> None:
        self._prompts, self._split, self._cache, self._shape = prompts, split, cache, shape
        self._prompts_per_pass, self._device = prompts_per_pass, device
        members = ((group, member) for group, size in enumerate(counts) for member in range(size))
        self._waiting = deque(enumerate(members))
        self._newest_slot = 0
        self._last_states: dict[int, Tensor] = {}

    def admit(self) -> list[Tensor]:
        """Start as many rows as there is room for, and return the state [1, width] that predicts each one's start."""
        if not self._waiting:
            return []
        taken = {row.slot for row in self._cache.rows}
        rows: list[Row] = []
        arrivals: list[tuple[int, list[int]]] = []
        while self._waiting and len(self._cache.rows) + len(rows) < self._shape.rows:
            number, (group, member) = self._waiting[0]
            if member == 0:
                if len(taken) == self._shape.prompts:
                    break
                self._newest_slot = next(slot for slot in count() if slot not in taken)
                arrivals.append((self._newest_slot, self._prompts[group]))
            taken.add(self._newest_slot)
            rows.append(Row(number, self._newest_slot, member))
            self._waiting.popleft()

        for start in range(0, len(arrivals), self._prompts_per_pass):
            self._prefill(dict(arrivals[start : start + self._prompts_per_pass]))
        if rows:
            self._cache.add(rows)
        return [self._last_states[row.slot] for row in rows]

    def _prefill(self, by_slot: dict[int, list[int]]) -> None:
        row = Prefill(list(by_slot.values()), list(by_slot), self._cache, self._device)
        states = self._split.states(row.token_ids, row.positions, row)[[end - 1 for end in accumulate(row.lengths)]]
        self._last_states.update(zip(by_slot, states.split(1), strict=True))
