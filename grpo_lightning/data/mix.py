"""Joins several named sets of training prompts into one sequence."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.rows import listed


def require_a_weight_for_each_set(weights: Collection[str], sets: Collection[str]) -> None:
    """Both arguments hold names. A `train` that is not a dict has the single name ""."""
    if not any(sets):
        raise ValueError(
            f"`weights` names the sets {listed(weights)}, but `train` has no named sets. Give `train` as a dict with"
            " just those names, or remove `weights`."
        )
    unweighted = [name for name in sets if name not in weights]
    for name in weights:
        if name not in sets:
            raise ValueError(
                f"`weights` names the set `{name}`, which is not in `train`.{did_you_mean(name, unweighted or sets)}"
                f" The sets in `train` are {listed(sets)}. Use just those names in `weights`."
            )
    if unweighted:
        raise ValueError(f"`weights` has no weight for {listed(unweighted)}. Give every set in `train` a weight.")


class Mix:
    """The prompts of `sets`, one set after another. All the sets have the same columns."""

    def __init__(self, sets: Mapping[str, Prompts]) -> None:
        self.sets, self._names = dict(sets), list(sets)
        self.columns = next(iter(sets.values())).columns
        self.has_images = any(prompts.has_images for prompts in sets.values())
        self._starts = np.cumsum([0, *map(len, sets.values())])
        if len({prompts.are_chats for prompts in sets.values()}) > 1:
            raise ValueError(
                f"The sets {self._names} mix chat and plain prompts. Give `chat=True` to turn the plain prompts into"
                " chats."
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = self._number_of(index)
        return self.sets[self._names[number]][index - int(self._starts[number])]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return chain.from_iterable(self.sets.values())

    def set_of(self, index: int) -> str:
        return self._names[self._number_of(index)]

    def column(self, name: str) -> Iterator[Any]:
        return (cell for prompts in self.sets.values() for cell in prompts.column(name))

    def _number_of(self, index: int) -> int:
        return int(self._starts.searchsorted(index, side="right")) - 1
