"""Which rows `val_fraction` holds out."""

import math

import numpy as np

# Checkpoints record the rule by its number, so that a run keeps its split.
BY_SHUFFLING, BY_STRETCHES = 1, 2


def is_held_out(size: int, fraction: float, rule: int) -> np.ndarray:
    """One row at random of each stretch of 1 / `fraction`, so that appending rows moves no earlier one."""
    if rule == BY_SHUFFLING:
        chosen = np.random.default_rng(0).permutation(size) < max(1, round(fraction * size))
    else:
        starts = np.ceil(np.arange(math.ceil(size * fraction) + 1) / fraction - 1e-9).astype(int)
        places = starts[:-1] + (np.random.default_rng(0).random(len(starts) - 1) * np.diff(starts)).astype(int)
        places[0] = 0  # So that even the smallest set has one.
        chosen = np.isin(np.arange(size), places)
    if chosen.all():
        raise ValueError(f"`val_fraction` leaves none of the {size} prompts to train on. Lower it.")
    return chosen
