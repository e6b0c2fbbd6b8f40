"""Sequences laid end to end, with every beginning that several of them share laid down once."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np


class Branch(NamedTuple):
    """What one sequence adds to the row.

    Attributes:
        path: The place in the row of each token of the whole sequence.
        own: The places of those that it adds, which are its last.
    """

    path: np.ndarray
    own: range

    @property
    def shared(self) -> int:
        return len(self.path) - len(self.own)


class PrefixTree:
    """In sorted order, each sequence adds the tokens after those that it shares with the one before.

    So the tree needs no notion of a preamble, a prompt, a completion or a turn, and serves all of them.

    Attributes:
        token_ids: The row.
        positions: Each token's position in the sequences that it is a part of.
        paths: For each sequence, in the order given, the place in the row of each of its tokens.
        branches: In the order of the row. A sequence that repeats another has none.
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
        """Each stretch of the row in which nothing branches off, and the end of the tokens that follow from it."""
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
    """Of their common beginning. By halving, because Python compares slices far faster than it loops."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
