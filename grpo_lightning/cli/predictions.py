"""The file that `grpo-lightning predict` writes."""

from pathlib import Path
from typing import Any

import lightning as L
from PIL.Image import Image
from typing_extensions import override

from grpo_lightning._common.tables import Row, json_line


class PredictionFile(L.Callback):
    """Writes each batch to a temporary file, which replaces the output file only once it is complete."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".jsonl":
            raise ValueError(f"Predictions are JSON Lines, so `--output` must end in .jsonl, not be {path}.")
        self._path, self._draft, self._rows = path, path.with_suffix(".partial"), 0

    @override
    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._draft.write_bytes(b"")

    @override
    def on_predict_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self._rows += len(outputs)
        if trainer.is_global_zero:
            with self._draft.open("a", encoding="ascii") as file:
                file.writelines(json_line(_with_images_named(row)) for row in outputs)

    @override
    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._draft.replace(self._path)
            print(f"\nWrote {self._rows:,} completions to {self._path}")


def _with_images_named(row: Row) -> Row:
    return {name: _named(cell) for name, cell in row.items()}


def _named(cell: Any) -> Any:
    """An image is written as its path or URL, or else as its size."""
    if isinstance(cell, Image):
        return cell.info.get("source", f"<image of {cell.width} x {cell.height} pixels>")
    return list(map(_named, cell)) if isinstance(cell, list) else cell
