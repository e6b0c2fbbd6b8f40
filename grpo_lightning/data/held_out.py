"""Which rows `val_fraction` holds out."""

import math
from collections.abc import Sequence

import numpy as np

# Checkpoints record the rule's number, so that a resumed run keeps the same validation rows.
BY_SHUFFLING, BY_STRETCHES = 1, 2


def is_held_out(sizes: Sequence[int], fraction: float, rule: int) -> np.ndarray:
    """A mask of the validation rows. `sizes` has the number of rows in each file.

    BY_STRETCHES picks one random row from every 1 / `fraction` consecutive rows of a file. Appending rows to a file
    therefore moves no existing row between training and validation.
    """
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
        places[0] = 0  # This gives even the smallest data set a validation row.
    return np.isin(np.arange(size), places)
