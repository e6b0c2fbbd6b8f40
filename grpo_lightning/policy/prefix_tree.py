"""Lays sequences end to end in one row, with each shared prefix stored once."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np


class Branch(NamedTuple):
    """The tokens that one sequence adds to the row.

    Attributes:
        path: The index in the row of each token of the whole sequence.
        own: The indices of the tokens that this sequence adds, which are its last tokens.
    """

    path: np.ndarray
    own: range

    @property
    def shared(self) -> int:
        return len(self.path) - len(self.own)


class PrefixTree:
    """The sequences are sorted, and each adds the tokens that follow its common prefix with the previous sequence.

    This covers shared system prompts, prompts and earlier turns alike, so the tree need not tell them apart.

    Attributes:
        token_ids: The row.
        positions: Each token's position in the sequences that contain it.
        paths: For each sequence, in the order given, the index in the row of each of its tokens.
        branches: The branches, in the order of the row. A duplicate sequence adds no branch.
    """

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.branches: list[Branch] = []
        previous: list[int] = []
        path = np.arange(0)
        self.paths = [path] * len(sequences)
        for number in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[number]
            shared = common_length(previous, sequence)
            own = range(len(self.token_ids), len(self.token_ids) + len(sequence) - shared)
            path = self.paths[number] = np.concatenate([path[:shared], np.arange(own.start, own.stop)])
            self.token_ids += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.branches += [Branch(path, own)] if own else []
            previous = sequence

    def nodes(self) -> Iterator[tuple[range, int]]:
        """Yield each stretch of the row without a fork, and the index at which the tokens that descend from it end."""
        for number, branch in enumerate(self.branches):
            start, stop, end = branch.own.start, branch.own.stop, branch.own.stop
            for later in islice(self.branches, number + 1, None):
                if (fork := start + later.shared - branch.shared) <= start:
                    break
                if fork < stop:
                    yield range(fork, stop), end
                    stop = fork
                end = later.own.stop
            yield range(start, stop), end


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix. A binary search, because Python compares slices far faster than it loops."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
