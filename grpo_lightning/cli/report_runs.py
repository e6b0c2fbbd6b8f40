"""Reads the metrics and the config of each run in a report."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.run_folder import RunFolder

MOST_LISTED_FOLDERS = 5
# Every training step logs these. A run with a teacher and no reward logs only the second.
TRAINING_METRICS = {"reward", "completions/mean_length"}


class Curve(NamedTuple):
    """One metric. A step is the number of optimizer steps that the model had taken, as in completions.jsonl."""

    steps: list[int]
    values: list[float]


@dataclass(frozen=True)
class RunResults:
    """What a run's folder says about the run.

    Attributes:
        name: The end of the folder's path, long enough to tell it from the report's other runs.
        curves: The metrics by name.
        unreadable_cells: For each column of metrics.csv that has text in place of a number, the first such cell.
        config: The saved config, or None if the folder has none.
    """

    name: str
    folder: RunFolder
    curves: dict[str, Curve]
    unreadable_cells: dict[str, str]
    config: dict[str, Any] | None

    @property
    def steps(self) -> int:
        """The number of optimizer steps, as far as the metrics show."""
        training = (self.curves[name] for name in TRAINING_METRICS if name in self.curves)
        return max([0, *self._held_out.steps, *(max(curve.steps) + 1 for curve in training)])

    @property
    def planned_steps(self) -> int:
        """The config's `max_steps`, which is -1 if it is not set."""
        return ((self.config or {}).get("trainer") or {}).get("max_steps") or -1

    @property
    def reward_names(self) -> frozenset[str]:
        means = (name for name in self.curves if name.startswith("rewards/") and name.endswith("/mean"))
        return frozenset(name.removeprefix("rewards/").removesuffix("/mean") for name in means)

    @property
    def held_out_before(self) -> float | None:
        return self._held_out.values[0] if self._held_out.steps[:1] == [0] else None

    @property
    def held_out_after(self) -> tuple[int, float] | None:
        """The step and the reward of the latest validation of a trained model."""
        steps, values = self._held_out
        return (steps[-1], values[-1]) if steps and steps[-1] else None

    @property
    def _held_out(self) -> Curve:
        return self.curves.get("val/reward", Curve([], []))


def read_runs(paths: Sequence[Path]) -> list[RunResults]:
    """A folder that is given twice is read once."""
    folders = {path.expanduser().resolve(): RunFolder(path.expanduser()) for path in paths}
    runs = []
    for path, folder in folders.items():
        if not folder.metrics.is_file():
            raise FileNotFoundError(_why_not_a_run(folder))
        rows, unreadable = _read_rows(folder.metrics)
        curves = _curves(rows)
        if not any(name in TRAINING_METRICS or name.startswith("val/") for name in curves):
            raise ValueError(
                f"There are no metrics in {folder.metrics}. If the run has only just started, try again after its first"
                " step. If the file was edited, restore the names of its columns, such as `step` and `reward`."
            )
        name = _short_name(path, list(folders))
        runs.append(RunResults(name, folder, curves, unreadable, _read_config(folder.config)))
    return runs


def _curves(rows: Sequence[dict[str, float]]) -> dict[str, Curve]:
    trained = [place for place, row in enumerate(rows) if row.keys() & TRAINING_METRICS]
    last_step = max((row["step"] for row in rows), default=0)
    curves: dict[str, Curve] = {}
    for place, row in enumerate(rows):
        step = int(row["step"])
        # A validation during training is logged under the index of the step before it, which is 1 less than the number
        # of steps taken. The validations before and after training are logged under the number of steps taken.
        is_before = step == 0 and (not trained or place < trained[0])
        is_after = step == last_step and bool(trained) and step > rows[trained[-1]]["step"]
        for name in row:
            if name != "step":
                curve = curves.setdefault(name, Curve([], []))
                curve.steps.append(step + (name.startswith("val/") and not is_before and not is_after))
                curve.values.append(row[name])
    return curves


def _read_rows(path: Path) -> tuple[list[dict[str, float]], dict[str, str]]:
    """The finite numbers of each row, and by column the first cell that is not a number at all."""
    rows: list[dict[str, float]] = []
    unreadable: dict[str, str] = {}
    for row in MetricsFile(path).rows():
        if None in row.values():  # The run is still writing this row.
            continue
        numbers = {}
        for name, cell in row.items():
            try:
                if cell.strip() and math.isfinite(number := float(cell)):
                    numbers[name] = number
            except ValueError:
                unreadable.setdefault(name, cell)
        if "step" in numbers:
            rows.append(numbers)
    return rows, unreadable


def _read_config(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML. Repair it or move it away.\n{error}") from None


def _short_name(path: Path, all_paths: Sequence[Path]) -> str:
    for length in range(1, len(path.parts)):
        if sum(other.parts[-length:] == path.parts[-length:] for other in all_paths) == 1:
            return "/".join(path.parts[-length:])
    return str(path)


def _why_not_a_run(folder: RunFolder) -> str:
    path = folder.path
    if path.is_file():
        hint = f" Did you mean `{path.parent}`?" if RunFolder(path.parent).metrics.exists() else ""
        return f"{path} is a file, but the report needs a run's folder.{hint}"
    if path.is_dir() and (inside := _runs_in(path, "*")):
        return f"{path} is not a run's folder, but it contains runs. Name one or more of them: {_listed(inside)}."
    if path.is_dir():
        return (
            f"There are no metrics in {path}: it has no {folder.metrics.name}. `grpo-lightning fit` writes that file"
            " once training has begun, unless `trainer.logger` is false."
        )
    existing = next(parent for parent in path.parents if parent.is_dir())
    depth = len(path.parts) - len(existing.parts)
    nearby = _runs_in(existing, "/".join("*" * depth)) or _runs_in(Path("runs"), "*")
    hint = did_you_mean(path, nearby) or (f" These runs exist: {_listed(nearby)}." if nearby else "")
    return f"There is no folder {path}.{hint}"


def _runs_in(parent: Path, pattern: str) -> list[Path]:
    """Unlike `Path.exists`, `os.access` does not raise an error in a folder that the user may not read."""
    return sorted(path for path in parent.glob(pattern) if os.access(RunFolder(path).metrics, os.F_OK))


def _listed(paths: Sequence[Path]) -> str:
    more = len(paths) - MOST_LISTED_FOLDERS
    return ", ".join(map(str, paths[:MOST_LISTED_FOLDERS])) + (f" and {more} more" if more > 0 else "")
