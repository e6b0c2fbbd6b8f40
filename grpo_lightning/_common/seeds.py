"""Gives each purpose an independent random stream, so that no random number depends on the order of the calls."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ADAPTER = 0
    SHUFFLE = 1
    TRAINING = 2
    VALIDATION = 3
    SPARES = 4
    TURNS = 5
    CURRICULUM = 6


def derive_seed(seed: int, stream: Stream, *position: int) -> int:
    """A 63-bit seed for one position in one stream of the run with this `seed`."""
    state = np.random.SeedSequence(seed, spawn_key=(int(stream), *position)).generate_state(1, np.uint64)
    return int(state[0]) >> 1
