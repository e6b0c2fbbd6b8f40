"""Calls the user's curriculum function, which weights the training prompts at each step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.data.rows import listed

# Takes the step and the columns, and returns a weight for each training prompt.
CurriculumFn = Callable[..., Any]


class Curriculum:
    def __init__(self, function: CurriculumFn, prompts: Any) -> None:
        self._function, self._count, self._columns = function, len(prompts), _Columns(prompts)
        self.name = getattr(function, "__name__", type(function).__name__)

    def weights(self, step: int) -> np.ndarray:
        weights = np.asarray(self._function(step, self._columns), dtype=np.float64)
        if weights.shape != (self._count,) or not (np.isfinite(weights).all() and weights.min() >= 0 < weights.max()):
            raise ValueError(
                f"The curriculum `{self.name}` must return a weight for each of the {self._count:,} training prompts,"
                f" with no weight below 0 and at least one above 0. At step {step} it returned {weights.size:,} values:"
                f" {weights!r:.100}."
            )
        return weights


class _Columns(Mapping[str, np.ndarray]):
    """The columns as arrays, each loaded on first use. They are read-only, so a step cannot affect later steps."""

    def __init__(self, prompts: Any) -> None:
        self._prompts = prompts
        self._read: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._prompts.columns:
            raise KeyError(
                f"The training prompts have no column {name!r}, which the curriculum asks for."
                f"{did_you_mean(name, self._prompts.columns)} Their columns are {listed(self._prompts.columns)}."
            )
        if name not in self._read:
            cells = np.fromiter(self._prompts.column(name), dtype=object)
            are_numbers = all(isinstance(cell, int | float) for cell in cells)
            self._read[name] = np.array(cells.tolist()) if are_numbers else cells
            self._read[name].flags.writeable = False
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._prompts.columns)

    def __len__(self) -> int:
        return len(self._prompts.columns)
