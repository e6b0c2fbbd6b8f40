"""Which rows `val_fraction` holds out."""

import math
from collections.abc import Sequence

import numpy as np

# Checkpoints record the rule by its number, so that a run keeps its split.
BY_SHUFFLING, BY_STRETCHES = 1, 2


def is_held_out(sizes: Sequence[int], fraction: float, rule: int) -> np.ndarray:
    """One row at random of each stretch of 1 / `fraction` in each file, so that appending rows moves no other."""
    size = sum(sizes)
    if rule == BY_SHUFFLING:
        chosen = np.random.default_rng(0).permutation(size) < max(1, round(fraction * size))
    else:
        chosen = np.concatenate([_by_stretches(own, fraction, number) for number, own in enumerate(sizes)])
    if chosen.all():
        raise ValueError(f"`val_fraction` leaves none of the {size} prompts to train on. Lower it.")
    return chosen


def _by_stretches(size: int, fraction: float, file_number: int) -> np.ndarray:
    starts = np.ceil(np.arange(math.ceil(size * fraction) + 1) / fraction - 1e-9).astype(int)
    places = starts[:-1] + (np.random.default_rng(file_number).random(len(starts) - 1) * np.diff(starts)).astype(int)
    if not file_number:
        places[0] = 0  # So that even the smallest set has one.
    return np.isin(np.arange(size), places)
