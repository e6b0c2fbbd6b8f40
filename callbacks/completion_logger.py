"""A callback that logs a model's completions to a file, the terminal, W&B and TensorBoard."""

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
    """Logs what the model writes, together with the prompts and the rewards.

    Completions go to a JSON Lines file, and to any W&B or TensorBoard logger of the Trainer. A few training completions
    are also printed. The command line adds this callback for you. In Python, pass it to the Trainer:

        trainer = L.Trainer(callbacks=[CompletionLogger("completions.jsonl", every_n_steps=5)])

    The callback works with any LightningModule whose training, validation or test step returns a list of rows under
    the key "completions". A row is a dict of plain values with a "prompt" and a "completion". A list of PIL images in
    a row is saved as thumbnails, in a folder beside the file. Only the rows of rank 0 are logged.

    Args:
        path: The JSON Lines file. The default is completions.jsonl in the Trainer's `log_dir`.
        every_n_steps: The number of optimizer steps between two logged steps. The first step, the last step and every
            validation and test are always logged.
        max_rows: The maximum number of rows logged for one training step, or for one held-out set in a validation.
        num_completions_to_print: How many rows of a logged training step are printed in the terminal or notebook. They
            are spread evenly from the best reward to the worst.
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
        self._finished_earlier_at: int | None = None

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
        # A step that reuses an earlier step's rollout has no rows. The next step with rows is logged in its place.
        if self._train_rows and self._due <= self._step < trainer.global_step:
            self._due = (self._step // self.every_n_steps + 1) * self.every_n_steps
            self._log_training(trainer)

    @override
    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log_training(trainer)

    @override
    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """If the run had already finished, a validation that follows repeats the one that followed it then."""
        self._finished_earlier_at = trainer.global_step if self._first_step is None else None

    @override
    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        # The rows stay in memory until the validation ends, so their images are shrunk right away.
        for row in with_each_image(_rows_in(outputs) if trainer.is_global_zero else (), thumbnail):
            if len(own := self._val_rows.setdefault(row.get("set"), [])) < self.max_rows:
                own.append(row)

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        rows, self._val_rows = [row for own in self._val_rows.values() for row in own], {}
        if trainer.sanity_checking and trainer.global_step > 0:
            return  # A second `fit` on the same Trainer starts with a sanity check, which is not a full validation.
        repeated = self._first_step or (None if trainer.testing else self._finished_earlier_at)
        if not self._is_rewound or (trainer.global_step == repeated and repeated):
            self._finished_earlier_at = None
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
        import wandb  # wandb is an optional dependency.

        images = {path: wandb.Image(str(self._file.parent / path)) for path in _paths_in(rows, pictured)}
        table = without_formulas(rows)
        for name in pictured:
            for cells, row in zip(table, rows, strict=True):
                cells[list(row).index(name)] = [images[path] for path in row[name] or ()]
        return table

    def _first_training_rows(self) -> list[Row]:
        """The report always shows the first logged training step, so its thumbnails are never deleted."""
        with self._file.open("rb") as lines:
            logs = groupby(map(json.loads, lines), key=lambda row: (row["split"], row["step"]))
            return next((list(rows) for (split, _), rows in logs if split == "train"), [])

    @rank_zero_only
    def _rewind(self, start: int, keeps_validation: bool) -> None:
        """Drop the rows from step `start` on, which this run is about to write again, and any incomplete row.

        With `keeps_validation`, the validation rows of step `start` stay.
        """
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
                        f"CompletionLogger did not write {self._file}, line {number}, so it will not overwrite the"
                        " file. Give CompletionLogger another `path`, or move the file away."
                    ) from None
                kept.write(line if is_past else b"")
        draft.replace(self._file)


def _paths_in(rows: Iterable[Row], pictured: Sequence[str]) -> set[str]:
    return {path for row in rows for name in pictured for path in row.get(name) or ()}


def _rows_in(outputs: Any) -> Sequence[Row]:
    return outputs.get("completions", ()) if isinstance(outputs, Mapping) else ()
