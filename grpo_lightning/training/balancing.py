"""Shares a step's completions out among micro-batches of about equal tokens, with shared text kept together."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, groupby, pairwise
from typing import NamedTuple

from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.types import Group

# Splitting a group computes its prompt again, which is worth it only if the largest micro-batch shrinks to this share.
WORTHWHILE_SHRINKAGE = 0.9


class _Piece(NamedTuple):
    """Completions of one prompt, with the tokens that they take at the start of a part and after the piece before."""

    indices: list[int]
    as_first: int
    as_next: int


class Completions:
    """Those of `groups`, numbered through, for which `is_wanted` holds.

    They stand in the sorted order of their prompts, so prompts with a common beginning are neighbours. A part is a
    stretch of that order, and pays once for what its prompts share.

    Attributes:
        tokens: What all of them would take as one part.
    """

    def __init__(self, groups: Sequence[Group], is_wanted: Sequence[bool]) -> None:
        keys = [group.keys for group in groups]
        everything = enumerate((keys[at], at, len(own)) for at, group in enumerate(groups) for own in group.completions)
        wanted = sorted(compress(everything, is_wanted), key=lambda one: one[1][:2])
        self._singly: list[_Piece] = []
        self._by_group: list[_Piece] = []
        previous: list[int] = []
        for (prompt, _), members in groupby(wanted, key=lambda one: one[1][:2]):
            lengths = {index: length for index, (*_, length) in members}
            new, total = len(prompt) - common_length(previous, prompt), sum(lengths.values())
            self._by_group.append(_Piece(list(lengths), len(prompt) + total, new + total))
            for place, (index, length) in enumerate(lengths.items()):
                self._singly.append(_Piece([index], len(prompt) + length, length + (0 if place else new)))
            previous = prompt
        self.tokens = sum(piece.as_next for piece in self._by_group)

    def cut(self, parts: int) -> list[list[int]]:
        """Each part's sorted indices. Groups stay whole unless a part would be empty or needlessly large."""
        (whole_size, whole), (split_size, split) = (_cut(own, parts) for own in (self._by_group, self._singly))
        return split if not all(whole) or split_size < WORTHWHILE_SHRINKAGE * whole_size else whole


def _cut(pieces: list[_Piece], parts: int) -> tuple[int, list[list[int]]]:
    """Into the stretches whose largest is the smallest, and that one's tokens."""

    def starts_within(limit: int) -> list[int]:
        starts: list[int] = []
        tokens = limit
        for place, piece in enumerate(pieces):
            tokens += piece.as_next
            if tokens > limit or len(pieces) - place <= parts - len(starts):  # Or a later part would stay empty.
                starts.append(place)
                tokens = piece.as_first
        return starts

    limits = range(max((piece.as_first for piece in pieces), default=0), sum(piece.as_first for piece in pieces) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(starts_within(limit)) <= parts)]
    stretches = [pieces[start:stop] for start, stop in pairwise([*starts_within(limit), len(pieces)])]
    shares = [sorted(index for piece in stretch for index in piece.indices) for stretch in stretches]
    return limit, shares + [[] for _ in range(parts - len(shares))]
