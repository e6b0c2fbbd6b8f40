"""Writes and reads a run's metrics.csv. Unlike Lightning's CSVLogger, it keeps the file when a run is resumed."""

import csv
import re
import warnings
from collections.abc import Mapping
from itertools import dropwhile
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from grpo_lightning.data.text_files import open_text

STEP_TITLE = re.compile(r'(?:^|[,;\t])[" ]*step[" ]*(?:$|[,;\t])', re.IGNORECASE)
NUMBER = re.compile(r"-?[\d.,]+(e.?\d+)?", re.IGNORECASE)
# For each mark, the numbers in which it could separate thousands.
GROUPED = {
    ",": re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class MetricsFile(Logger):
    """A logger that appends one row to the CSV file `path` for each call of `log_metrics`."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @property
    @override
    def name(self) -> str:
        return ""

    @property
    @override
    def version(self) -> str:
        return ""

    @property
    @override
    def save_dir(self) -> str:
        return str(self._path.parent)

    @override
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because the run's config.yaml already holds the hyperparameters."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        columns = self._columns()
        if row.keys() - set(columns):
            self._rewrite([*self.rows(), row])
        else:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, columns).writerow(row)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Before a run resumes at `step`, drop the rows from that step on, and any row that is incomplete."""
        if self._path.exists():
            if step and not self.rows() and len(self._path.read_bytes().splitlines()) > 1:
                kept = self._path.replace(self._path.with_suffix(".unread.csv"))
                warnings.warn(
                    f"{self._path} has no `step` column, so the run cannot add to it. The file was renamed to {kept},"
                    " and the run starts a new one.",
                    stacklevel=1,
                )
            self._rewrite([row for row in self.rows() if None not in row.values() and int(row["step"]) < step])

    @rank_zero_only
    def forget_validation(self, step: int) -> None:
        """Drop the validation that was logged at `step`, because the resumed run is about to repeat it.

        The validation before training is kept. It is also logged at step 0, but its `epoch` cell is empty.
        """
        if self._path.exists():
            self._rewrite([row for row in self.rows() if not (int(row["step"]) == step and _is_validation(row))])

    def _columns(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open(newline="", encoding="utf-8") as file:
            return next(csv.reader(file), [])

    def rows(self) -> list[dict[str, Any]]:
        """The rows as text. A cell that is missing from the end of an incomplete row is None.

        A spreadsheet may have saved the file again, with another encoding, semicolons, decimal commas or thousands
        separators.
        """
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        with open_text(self._path, None) as file:
            lines = [line for line in file if line.strip(",;\t \n")]
        lines = list(dropwhile(lambda line: not STEP_TITLE.search(line), lines))
        if not lines:
            return []
        delimiter = max(",;\t", key=lines[0].count)
        titles = [title.strip() for title in next(csv.reader(lines[:1], delimiter=delimiter))]
        reader = csv.DictReader(
            lines[1:], ["step" if one.lower() == "step" else one for one in titles], delimiter=delimiter
        )
        rows = [row for row in reader if (row.get("step") or "")[:1].isdigit()]
        separator = _thousands_separator([cell for row in rows for name, cell in row.items() if name and cell])
        rows = [{name: cell and _plain_number(cell, separator) for name, cell in row.items() if name} for row in rows]
        return [row | {"step": row["step"].partition(".")[0]} for row in rows]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".partial")
        with draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({"step": None} | {column: None for row in rows for column in row}))
            writer.writeheader()
            writer.writerows(rows)
        draft.replace(self._path)


def _thousands_separator(cells: list[str]) -> str | None:
    """The mark that separates thousands. A cell such as 1,744 is ambiguous, but 0.25 or 0,25 elsewhere settles it."""
    decimal_marks = "".join(
        mark
        for mark, grouped in GROUPED.items()
        if any(mark in cell and NUMBER.fullmatch(cell) and not grouped.fullmatch(cell) for cell in cells)
    )
    return {".": ",", ",": "."}.get(decimal_marks)


def _plain_number(cell: str, separator: str | None) -> str:
    if separator and GROUPED[separator].fullmatch(cell):
        cell = cell.replace(separator, "")
    return cell.replace(",", ".")


def _is_validation(row: dict[str, Any]) -> bool:
    is_baseline = row["step"] == "0" and not row.get("epoch")
    return not is_baseline and any(value for name, value in row.items() if name and name.startswith("val/"))
