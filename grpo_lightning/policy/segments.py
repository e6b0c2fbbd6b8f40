"""Splits a packed row for a recurrent layer: first the prompts' shared preamble, then prompts, then completions."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_lightning._common.devices import to_device
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.recurrent import Mixer, State

# A shorter preamble is computed again for each prompt, which is cheaper than one more call.
FEWEST_PREAMBLE_TOKENS = 32
# For a single token, the layers use their decoding kernels, which have no backward pass.
FEWEST_TOKENS = 2
# Completions are padded to the longest in their batch. A completion below this share of that length starts a new batch.
SHORTEST_SHARE = 2 / 3
# The recurrent kernels work in chunks of about this many tokens, so padding up to this length costs nothing.
FREE_PADDING = 64


class Batch(NamedTuple):
    """One call of a layer: each token's index in the row [segments, tokens], and the state each segment starts from."""

    places: Tensor
    parents: Tensor


class Segments:
    """The calls that a recurrent layer makes for one row. Each segment starts from its parent's last state.

    Padding would change a segment's last state. So only completions are padded, and prompts are batched by length.

    Args:
        paths: For each sequence, the index in the row of each of its tokens.
        prompt_lengths: For each sequence, how many of those tokens are its prompt.
        device: The device of the row.
        ranks: The ranks that must all call the layer the same number of times.

    Attributes:
        prompt_numbers: For each sequence, the index of its prompt in the states that `run` returns.
    """

    def __init__(
        self, paths: Sequence[np.ndarray], prompt_lengths: Sequence[int], device: torch.device, ranks: Ranks
    ) -> None:
        pairs = list(zip(paths, prompt_lengths, strict=True))
        # In a prefix tree, the index of a last token identifies the whole prompt or completion.
        prompts = sorted({path[length - 1]: path[:length].tolist() for path, length in pairs}.values(), key=len)
        numbers = {prompt[-1]: number for number, prompt in enumerate(prompts)}
        self.prompt_numbers = [numbers[path[length - 1]] for path, length in pairs]
        shared = min(common_length(min(prompts), max(prompts)), len(prompts[0]) - FEWEST_TOKENS)
        shared = shared if len(prompts) > 1 and shared >= FEWEST_PREAMBLE_TOKENS else 0
        completions = {
            path[-1]: (path[length:].tolist(), number)
            for (path, length), number in zip(pairs, self.prompt_numbers, strict=True)
            if len(path) > length
        }
        owners = {path[length - 1]: number for number, (path, length) in enumerate(pairs)}
        rests = [(prompt[shared:], 0 if shared else owners[prompt[-1]]) for prompt in prompts]
        levels = [
            [[(prompts[0][:shared], 0)]] if shared else [],
            [list(alike) for _, alike in groupby(rests, key=lambda rest: len(rest[0]))],
            _by_length(list(completions.values())),
        ]
        calls = sum(map(len, levels))
        levels[2] += [[([0] * FEWEST_TOKENS, 0)]] * (ranks.maximum(calls) - calls)

        places = [[_padded(batch, is_last=depth == 2) for batch in level] for depth, level in enumerate(levels)]
        self._preamble, self._prompts, self._completions = (
            [
                Batch(to_device(own, device), to_device([parent for _, parent in batch], device))
                for own, batch in zip(*level, strict=True)
            ]
            for level in zip(places, levels, strict=True)
        )
        # Padding repeats a token's index, and only the first output for that index is the real one.
        computed = np.concatenate([own.flatten() for level in places for own in level])
        self._sources = to_device(np.unique(computed, return_index=True)[1], device)

    def run(self, mixer: Mixer, inputs: Tensor, before: State) -> tuple[Tensor, State]:
        """The layer's outputs for the row [1, tokens, width], and its state after each prompt.

        `before` is the state before each sequence's first token in the row. It is empty if the row has whole sequences.
        """
        outputs = []

        def call(batch: Batch, parents: State) -> State:
            own = inputs[0].index_select(0, batch.places.flatten()).unflatten(0, batch.places.shape)
            output, state = mixer.run(own, {name: x.index_select(0, batch.parents) for name, x in parents.items()})
            outputs.append(output.flatten(0, 1))
            return state

        preamble = call(self._preamble[0], before) if self._preamble else before
        states = [call(batch, preamble) for batch in self._prompts]
        prompts = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        for batch in self._completions:
            call(batch, prompts)
        return torch.cat(outputs).index_select(0, self._sources)[None], prompts


Segment = tuple[list[int], int]


def _by_length(segments: list[Segment]) -> list[list[Segment]]:
    batches: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: -len(segment[0])):
        longest = len(batches[-1][0][0]) if batches else 0
        if not batches or (longest > FREE_PADDING and len(segment[0]) < SHORTEST_SHARE * longest):
            batches.append([])
        batches[-1].append(segment)
    return batches


def _padded(batch: list[Segment], is_last: bool) -> np.ndarray:
    length = max(len(batch[0][0]), FEWEST_TOKENS if is_last else 0)
    return np.array([places + places[-1:] * (length - len(places)) for places, _ in batch])
