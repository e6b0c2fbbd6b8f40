"""A user's function that chooses among the prompts by step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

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
                f" none below 0 and at least one above. At step {step} it returned {weights!r:.100}."
            )
        return weights


class _Columns(Mapping[str, np.ndarray]):
    """Each is read once, when it is first asked for. None can be written to, so no step depends on an earlier one."""

    def __init__(self, prompts: Any) -> None:
        self._prompts = prompts
        self._read: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._prompts.columns:
            raise KeyError(f"The training prompts have no column {name!r}, only {self._prompts.columns}.")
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
