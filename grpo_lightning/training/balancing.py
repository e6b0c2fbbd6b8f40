"""Splits a step's completions into micro-batches of similar token count, keeping shared prefixes together."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, groupby, pairwise
from typing import NamedTuple

from grpo_lightning.policy.prefix_tree import common_length
from grpo_lightning.policy.types import Group

# A group that is split has its prompt computed twice. So groups are split only if that shrinks the largest micro-batch
# below this fraction of its size.
WORTHWHILE_SHRINKAGE = 0.9


class _Piece(NamedTuple):
    """Some completions of one prompt, which stay in the same micro-batch.

    Attributes:
        as_first: Their cost in tokens at the start of a micro-batch.
        as_next: Their cost after the previous piece, with which they may share a prefix.
    """

    indices: list[int]
    as_first: int
    as_next: int


class Completions:
    """The completions to split. They are numbered across all `groups`, and `is_wanted` selects among them.

    They are sorted by prompt, so prompts with a common prefix are neighbours. Each part is a consecutive range of that
    order, and counts the prefix that its prompts share only once.

    Attributes:
        tokens: The token count of all selected completions in a single part.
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
        """The sorted indices of each part. Groups stay whole unless a part would be empty or needlessly large."""
        (whole_size, whole), (split_size, split) = (_cut(own, parts) for own in (self._by_group, self._singly))
        return split if not all(whole) or split_size < WORTHWHILE_SHRINKAGE * whole_size else whole


def _cut(pieces: list[_Piece], parts: int) -> tuple[int, list[list[int]]]:
    """Split `pieces` into consecutive parts, making the largest as small as possible.

    Returns its size and the parts.
    """

    def starts_within(limit: int) -> list[int]:
        starts: list[int] = []
        tokens = limit
        for place, piece in enumerate(pieces):
            tokens += piece.as_next
            # The second condition keeps a later part from being empty.
            if tokens > limit or len(pieces) - place <= parts - len(starts):
                starts.append(place)
                tokens = piece.as_first
        return starts

    limits = range(max((piece.as_first for piece in pieces), default=0), sum(piece.as_first for piece in pieces) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(starts_within(limit)) <= parts)]
    stretches = [pieces[start:stop] for start, stop in pairwise([*starts_within(limit), len(pieces)])]
    shares = [sorted(index for piece in stretch for index in piece.indices) for stretch in stretches]
    return limit, shares + [[] for _ in range(parts - len(shares))]
