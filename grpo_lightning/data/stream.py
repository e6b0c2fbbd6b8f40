"""A streaming data set as an endless list of prompts."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from grpo_lightning._common.lazy import datasets
from grpo_lightning._common.seeds import Stream, derive_seed
from grpo_lightning.data.pictures import pictures_of
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.data.row_views import InFolder

ENDLESS = 2**40
# Rows that are read, checked and shuffled together.
BLOCK_ROWS = 1000


class PromptStream:
    """The prompt at a position depends only on the stream and the seed, so resuming just reads up to that position."""

    _start: int
    _block: list[dict[str, Any]]

    def __init__(
        self,
        rows: "datasets.IterableDataset",
        name: str,
        form: PromptFormat,
        admit: Callable[[Prompts], Prompts],
        seed: int | None,
        folder: Path | None = None,
    ) -> None:
        """`admit` checks a block of rows, and returns the rows to keep. If `seed` is None, nothing is shuffled."""
        self._rows, self._name, self._form, self._admit, self._seed = rows, name, form, admit, seed
        self._folder = folder or Path.cwd()
        self._restart()
        self.columns, self.first_block = list(self._block[0]), self._block

    @property
    def has_images(self) -> bool:
        """Whether the first block has images. Later blocks may have images even if this is False."""
        return any(map(pictures_of, self.first_block))

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, position: int) -> dict[str, Any]:
        if position < self._start:
            self._restart()
        while position >= self._start + len(self._block):
            self._start, self._block = self._start + len(self._block), next(self._upcoming)
        return dict.fromkeys(self.columns) | self._block[position - self._start]

    def _restart(self) -> None:
        self._upcoming = self._blocks()
        self._start, self._block = 0, next(self._upcoming)

    def _blocks(self) -> Iterator[list[dict[str, Any]]]:
        for repeat in count():
            stream = self._rows.with_format(None)
            stream.set_epoch(repeat)
            rows, has_prompts = iter(stream), False
            for first in count(0, BLOCK_ROWS):
                if not (items := list(islice(rows, BLOCK_ROWS))):
                    break
                block = list(self._admit(Prompts(InFolder(items, self._folder), self._name, self._form, first)))
                if self._seed is not None:
                    np.random.default_rng(derive_seed(self._seed, Stream.SHUFFLE, repeat, first)).shuffle(block)
                if block:
                    has_prompts = True
                    yield block
            if not has_prompts:
                raise ValueError(f"{self._name} has no prompts that fit: it is empty, or every prompt is too long.")
