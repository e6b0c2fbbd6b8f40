"""Shows what a model writes."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from grpo_lightning._common.arguments import require_integer
from grpo_lightning._common.tables import Row, as_code_block, finite, json_line, print_table, without_formulas
from grpo_lightning._compat.lightning import is_a
from grpo_lightning.callbacks._thumbnails import ThumbnailFolder, image_columns, thumbnail, with_each_image


class CompletionLogger(L.Callback):
    """Logs the rows that a training, validation or test step returns under the key "completions".

    They go to a JSON Lines file, the terminal, and any W&B or TensorBoard logger. Each row is a dict of plain values
    with a "prompt" and a "completion". Only the first rank's are logged. A list of PIL images is logged as thumbnails,
    which are kept in a folder beside the file.

    Args:
        path: The file. By default completions.jsonl in the Trainer's `log_dir`.
        every_n_steps: Log the first optimizer step, every so many after it, the last one, each validation and test.
        max_rows: The most rows of one step, or of one "set" in a validation.
        num_completions_to_print: Rows to show in the terminal or notebook, from the best to the worst.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        every_n_steps: int = 10,
        max_rows: int = 256,
        num_completions_to_print: int = 3,
    ) -> None:
        require_integer("every_n_steps", every_n_steps, minimum=1)
        require_integer("max_rows", max_rows, minimum=1)
        require_integer("num_completions_to_print", num_completions_to_print, minimum=0)
        self.path, self.every_n_steps, self.max_rows = path, every_n_steps, max_rows
        self.num_completions_to_print = num_completions_to_print

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._file = Path(
            self.path or Path(trainer.log_dir or trainer.default_root_dir, "completions.jsonl")
        ).expanduser()
        self._step, self._due = 0, 0
        self._is_rewound = stage != "fit"
        self._first_step: int | None = None
        self._train_rows: list[Row] = []
        self._val_rows: dict[Any, list[Row]] = {}

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._due = math.ceil(trainer.global_step / self.every_n_steps) * self.every_n_steps
        self._first_step = trainer.global_step
        if not self._is_rewound:
            self._rewind(trainer.global_step, keeps_validation=trainer.global_step > 0)

    @override
    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._batch_step = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if rows := _rows_in(outputs):
            earlier = self._train_rows if self._step == self._batch_step else []
            self._step, self._train_rows = self._batch_step, [*earlier, *rows][: self.max_rows]
        # A step may have no rows, if it reuses another's. The next that has some is then logged.
        if self._train_rows and self._due <= self._step < trainer.global_step:
            self._due = (self._step // self.every_n_steps + 1) * self.every_n_steps
            self._log_training(trainer)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log_training(trainer)

    @override
    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        # These wait for the end of the validation, by when there may be too many to keep at their full size.
        for row in with_each_image(_rows_in(outputs) if trainer.is_global_zero else (), thumbnail):
            if len(own := self._val_rows.setdefault(row.get("set"), [])) < self.max_rows:
                own.append(row)

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        rows, self._val_rows = [row for own in self._val_rows.values() for row in own], {}
        if trainer.sanity_checking and trainer.global_step > 0:
            return  # The same Trainer is going on, and this is only a part of what it has logged.
        if not self._is_rewound or (trainer.global_step == self._first_step and self._first_step):
            self._rewind(trainer.global_step, keeps_validation=False)
        self._log(trainer, "test" if trainer.testing else "val", trainer.global_step, rows)

    on_test_batch_end, on_test_end = on_validation_batch_end, on_validation_end

    def _log_training(self, trainer: L.Trainer) -> None:
        rows, self._train_rows = self._train_rows, []
        self._log(trainer, "train", self._step, rows)

    @rank_zero_only
    def _log(self, trainer: Any, split: str, step: int, rows: Sequence[Row]) -> None:
        if not rows:
            return
        columns = list(dict.fromkeys(column for row in rows for column in row))
        rows = [{column: finite(row.get(column)) for column in columns} for row in rows]
        pictured, folder = image_columns(rows), ThumbnailFolder(self._file)
        rows = with_each_image(rows, folder.add)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="ascii") as file:
            file.writelines(json_line({**row, "split": split, "step": step}) for row in rows)

        key = "completions" if split == "train" else f"{split}/completions"
        for logger in trainer.loggers:
            if is_a(logger, "WandbLogger"):
                logger.log_table(key, columns, self._wandb_cells(rows, pictured), step=step)
            elif is_a(logger, "TensorBoardLogger"):
                logger.experiment.add_text(key, as_code_block(rows), step)
        if self.num_completions_to_print and split == "train":
            print_table(f"Step {step}", rows, self.num_completions_to_print)
        if pictured:
            folder.prune(kept=_paths_in([*rows, *self._first_training_rows()], pictured))

    def _wandb_cells(self, rows: Sequence[Row], pictured: Sequence[str]) -> list[list[Any]]:
        import wandb  # It is optional.

        images = {path: wandb.Image(str(self._file.parent / path)) for path in _paths_in(rows, pictured)}
        table = without_formulas(rows)
        for name in pictured:
            for cells, row in zip(table, rows, strict=True):
                cells[list(row).index(name)] = [images[path] for path in row[name] or ()]
        return table

    def _first_training_rows(self) -> list[Row]:
        """The report shows them, however long the run gets."""
        with self._file.open("rb") as lines:
            logs = groupby(map(json.loads, lines), key=lambda row: (row["split"], row["step"]))
            return next((list(rows) for (split, _), rows in logs if split == "train"), [])

    @rank_zero_only
    def _rewind(self, start: int, keeps_validation: bool) -> None:
        """Drop the rows that this run is about to write again, and any that a kill cut short."""
        self._is_rewound = True
        if not self._file.exists():
            return
        draft = self._file.with_suffix(".partial")
        with self._file.open("rb") as lines, draft.open("wb") as kept:
            for number, line in enumerate(filter(lambda line: line.endswith(b"\n"), lines), start=1):
                try:
                    row = json.loads(line)
                    is_past = row["step"] < start or (
                        row["split"] == "val" and row["step"] == start and keeps_validation
                    )
                except (ValueError, LookupError, TypeError):
                    raise ValueError(
                        f"CompletionLogger did not write {self._file}, line {number}. Give it another `path`."
                    ) from None
                kept.write(line if is_past else b"")
        draft.replace(self._file)


def _paths_in(rows: Iterable[Row], pictured: Sequence[str]) -> set[str]:
    return {path for row in rows for name in pictured for path in row.get(name) or ()}


def _rows_in(outputs: Any) -> Sequence[Row]:
    return outputs.get("completions", ()) if isinstance(outputs, Mapping) else ()
