"""The fast path's decoder. It drops finished rows from the batch, and gives their places to waiting rows."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, count
from operator import ge

import numpy as np
import torch
from torch import Tensor, nn

from grpo_lightning._common.devices import to_device
from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import Forwards, replaced_forwards
from grpo_lightning.policy.cache import Cache, Row, Shape
from grpo_lightning.policy.cached_attention import Known, NextToken, Prefill
from grpo_lightning.policy.capacity import bytes_per_token
from grpo_lightning.policy.graphs import FEWEST_ROWS, FEWEST_TOKENS, Graphs, rounded
from grpo_lightning.policy.history import Finished, History
from grpo_lightning.policy.linears import copied_bytes, decoding_linears, training_linears
from grpo_lightning.policy.loading import context_length
from grpo_lightning.policy.norms import fused_norms
from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.split import SplitModel
from grpo_lightning.policy.tower import Seen, Tower
from grpo_lightning.policy.types import Capacity, Chooser, Group
from grpo_lightning.policy.workspace import Workspace

# Asking which rows have finished makes the host wait for the device, so a GPU is asked only every few tokens.
CPU_TOKENS_PER_CHECK = 1
GPU_TOKENS_PER_CHECK = 8


def decode_shared(
    model: nn.Module,
    prompts: Sequence[Group],
    counts: Sequence[int],
    chooser: Chooser,
    capacity: Capacity,
    tower: Tower | None = None,
    graphs: Graphs | None = None,
    history: History | None = None,
) -> None:
    """Generate `counts[i]` completions of each `prompts[i]`, with `chooser` picking the tokens from the logits.

    Prompt tokens that `history` holds are not computed again, and each finished row is added to `history`.
    """
    split, seen = SplitModel(model), None
    if tower is not None:
        # Use the training pass's layers, so that the cached features are the same whichever pass computes them.
        with replaced_forwards(training_linears(model) | fused_norms(model)):
            seen = tower.see(model, prompts)
    tokens_per_check = CPU_TOKENS_PER_CHECK if causal_lm(model).device.type == "cpu" else GPU_TOKENS_PER_CHECK
    # A row may run a few tokens past its end, and so past the model's last position.
    last_position = (context_length(causal_lm(model).config) or sys.maxsize) - 1

    def forward(reach: int) -> Tensor:
        layout = NextToken(cache, reach)
        return split.states(cache.batch.token_ids[:, None], layout.positions.clamp(max=last_position)[:, None], layout)

    def next_states() -> Tensor:
        if graphs is None:
            return forward(max(cache.lengths))
        reach = min(rounded(max(cache.lengths), FEWEST_TOKENS), chooser.max_tokens)
        sizes = cache.shape, len(cache.batch.lengths), cache.needs_reach and reach
        return graphs.run(sizes, lambda: forward(reach), cache.own_states)

    with _prepared(model, _shape(prompts, counts, chooser, capacity, graphs), capacity, graphs, history) as cache:
        queue = _Queue(prompts, counts, split, seen, cache, capacity.prompts_per_pass, history)
        states = queue.admit()
        if graphs is not None:
            graphs.begin(model)
            graphs.shapes |= set() if cache.needs_reach else {cache.shape}
        for step in count(1):
            logits = split.logits(torch.cat(states) if states[1:] else states[0])
            tokens = chooser.choose(logits, cache.numbers, cache.device_lengths)
            queue.note(tokens)
            is_check = step % tokens_per_check == 0 or max(cache.lengths) + 1 == chooser.max_tokens
            if is_check:
                finished = chooser.finished(cache.numbers) | (cache.device_lengths == chooser.max_tokens - 1)
                if any(flags := finished.tolist()):
                    queue.keep_in_history(flags)
                    tokens = tokens[cache.drop(flags)]
            states = []
            if cache.rows:
                cache.append(tokens)
                states.append(next_states().index_select(0, cache.places))
            if is_check:
                states += queue.admit()
            if not states:
                return


def _shape(
    prompts: Sequence[Group], counts: Sequence[int], chooser: Chooser, capacity: Capacity, graphs: Graphs | None
) -> Shape:
    sizes = sum(counts), len(prompts), max(counts)
    rows, slots, group = sizes if graphs is None else map(rounded, sizes, (FEWEST_ROWS, 1, 1))
    longest = max(capacity.slot_length, *(len(one.prompt) for one in prompts))
    shape = Shape(min(rows, capacity.rows), chooser.max_tokens, min(slots, capacity.prompts), longest, group)
    known = [] if graphs is None else sorted(graphs.shapes, key=lambda one: one.tokens)
    return next((other for other in known if all(map(ge, other, shape))), shape)


@contextmanager
def _prepared(
    model: nn.Module, shape: Shape, capacity: Capacity, graphs: Graphs | None, history: History | None
) -> Iterator[Cache]:
    """Yield an empty cache, with the model's layers replaced by faster versions. Frees their memory on exit."""

    def batch_size(rows: int) -> int:
        return rows if graphs is None else min(rounded(rows, FEWEST_ROWS), shape.rows)

    device = causal_lm(model).device
    for_copies, for_cache = (Workspace(), Workspace()) if graphs is None else (graphs.copies, graphs.cache)
    with ExitStack() as stack:
        if graphs is not None:
            stack.enter_context(for_copies.opened(copied_bytes(model, capacity.copies_weights), device))
            stack.enter_context(for_cache.opened(shape.tokens * bytes_per_token(model), device))
        # With CUDA graphs, the weight copies cannot be kept: their workspace is freed after every turn.
        kept = history.linears if history and graphs is None and capacity.copies_weights else Forwards()
        linears = kept or decoding_linears(model, shape.rows, capacity.copies_weights, for_copies.keep)
        kept |= linears
        stack.enter_context(replaced_forwards(fused_norms(model) | linears))
        yield Cache(shape, device, for_cache, batch_size)


class _Queue:
    """The rows that are waiting to start.

    A prompt is computed when its first row starts, and stays cached until its last row ends. Prompts start in sorted
    order, so that each follows the prompt with which it shares the longest prefix.
    """

    def __init__(
        self,
        prompts: Sequence[Group],
        counts: Sequence[int],
        split: SplitModel,
        seen: Seen | None,
        cache: Cache,
        per_pass: int,
        history: History | None,
    ) -> None:
        self._prompts, self._split, self._cache, self._prompts_per_pass = prompts, split, cache, per_pass
        self._seen, firsts = seen, list(accumulate(counts, initial=0))
        order = sorted(range(len(prompts)), key=lambda group: prompts[group].keys)
        self._waiting = deque((firsts[group] + at, group, at) for group in order for at in range(counts[group]))
        self._newest_slot = 0
        self._last_computed: tuple[int, list[int]] = 0, []
        self._last_states: dict[int, Tensor] = {}
        self._history, self._in_slots = history, dict[int, Group]()
        self._written = cache.groups.new_zeros(sum(counts) if history else 0, cache.shape.own_tokens)

    def note(self, tokens: Tensor) -> None:
        """Record the newest token of each running row, for the history."""
        if self._history is not None:
            self._written[self._cache.numbers, self._cache.device_lengths] = tokens

    def keep_in_history(self, finished: Sequence[bool]) -> None:
        if self._history is None:
            return
        cache, rows = self._cache, [at for at, is_finished in enumerate(finished) if is_finished]
        written = self._written[to_device([cache.rows[at].number for at in rows], self._written.device)].tolist()
        slots = [cache.rows[at].slot for at in rows]
        kept = [
            Finished(slot, cache.host_places[at], self._in_slots[slot].keys, tokens[: cache.lengths[at]])
            for at, slot, tokens in zip(rows, slots, written, strict=True)
        ]
        self._history.add(kept, cache)

    def admit(self) -> list[Tensor]:
        """Start as many rows as fit. Returns the hidden state [1, width] that predicts each new row's first token."""
        if not self._waiting:
            return []
        taken, shape = {row.slot for row in self._cache.rows}, self._cache.shape
        rows: list[Row] = []
        arrivals: list[tuple[int, Group]] = []
        while self._waiting and len(self._cache.rows) + len(rows) < shape.rows:
            number, group, member = self._waiting[0]
            if member == 0:
                if len(taken) == shape.prompts:
                    break
                self._newest_slot = next(slot for slot in count() if slot not in taken)
                arrivals.append((self._newest_slot, self._prompts[group]))
            taken.add(self._newest_slot)
            rows.append(Row(number, self._newest_slot, member))
            self._waiting.popleft()

        for part in self._passes(arrivals):
            self._prefill(part)
        if rows:
            self._cache.add(rows)
        return [self._last_states[row.slot] for row in rows]

    def _passes(self, arrivals: list[tuple[int, Group]]) -> list[list[tuple[int, Group]]]:
        passes: list[list[tuple[int, Group]]] = []
        for arrival in arrivals:
            if not passes or len(passes[-1]) == self._prompts_per_pass or self._clash(passes[-1][-1][1], arrival[1]):
                passes.append([])
            passes[-1].append(arrival)
        return passes

    def _clash(self, first: Group, second: Group) -> bool:
        """Whether two prompts need separate passes.

        They do if a recurrent layer needs shared tokens for one prompt that the history lets the other prompt skip.
        """
        if self._history is None or not self._history.states:
            return False
        fewer, more = sorted(len(self._history.find(prompt)) for prompt in (first, second))
        return fewer < more and (not fewer or fewer < common_length(first.keys, second.keys))

    def _prefill(self, arrivals: list[tuple[int, Group]]) -> None:
        slots, prompts = zip(*arrivals, strict=True)
        self._in_slots.update(arrivals)
        row = Prefill(prompts, slots, self._cache, self._known(prompts))
        states = row.run(self._split, self._seen).last_hidden_state[0].index_select(0, row.ends)
        self._last_states.update(zip(slots, states.split(1), strict=True))
        # A later pass cannot start in the middle of this prompt if it has images, or recurrent states (only its last
        # state is kept).
        if self._seen is None and not self._split.mixers:
            self._last_computed = slots[-1], prompts[-1].prompt

    def _known(self, prompts: Sequence[Group]) -> Known:
        """The prefixes to reuse: from the history, or from the prompt that was computed last, whichever saves more.

        That prompt's keys are still in its slot, even if the slot is free, because only this pass can overwrite them.
        """
        slot, last = self._last_computed
        shared = common_length(last, prompts[0].prompt[:-1])
        if self._history is not None and sum(map(len, places := list(map(self._history.find, prompts)))) >= shared:
            states = self._history.states
            return Known(places, self._history.layers, [states[own[-1]] for own in places if states and len(own)])
        layers = [[store.prompts[slot].transpose(0, 1) for store in stores] for stores in self._cache.layers]
        return Known([np.arange(shared)], layers)
