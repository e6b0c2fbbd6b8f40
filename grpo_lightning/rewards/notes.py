"""What reward functions record beside their scores, through TRL's `log_metric` and `log_extra`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

TAKEN_METRICS = frozenset(
    {"reward", "reward_std", "loss", "kl", "entropy", "grad_norm", "learning_rate", "num_tokens", "step", "epoch"}
)


@dataclass
class Notes:
    """Logged metrics and columns. They are plain data, so ranks can exchange them and a checkpoint can hold them."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: SupportsFloat) -> None:
        if name in TAKEN_METRICS:
            raise ValueError(f"The trainer logs `{name}` itself. Give `log_metric` another name.")
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(json.loads(json.dumps(list(values), default=_plain)))

    def check_columns(self, completions: int) -> None:
        for name, values in self.columns.items():
            if len(values) != completions:
                raise ValueError(
                    f"`log_extra` got {len(values)} values of `{name}` for {completions} completions. Pass one value"
                    " for each completion."
                )

    @classmethod
    def joined(cls, parts: Sequence[tuple["Notes", int]]) -> "Notes":
        """Concatenate the notes of consecutive parts of a batch. Each part comes with its number of completions."""
        whole = cls(columns={name: [] for notes, _ in parts for name in notes.columns})
        for notes, completions in parts:
            for name, values in notes.metrics.items():
                whole.metrics.setdefault(name, []).extend(values)
            for name, cells in whole.columns.items():
                cells += notes.columns.get(name, [None] * completions)
        return whole

    def add(self, other: "Notes") -> None:
        """Merge in the notes that another reward made on the same completions."""
        self.columns |= other.columns
        for name, values in other.metrics.items():
            self.metrics.setdefault(name, []).extend(values)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
