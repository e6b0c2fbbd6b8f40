"""What the command says about the weights that it starts from, and about a run that has ended."""

import math
import shlex
from pathlib import Path
from typing import Any

from grpo_lightning.callbacks import HFExport
from grpo_lightning.cli.run_folder import RunFolder, holds_a_model
from grpo_lightning.cli.run_record import RunRecord


def weights_in_use(checkpoint: Path | None, model: object, is_export: bool, folder: RunFolder) -> str:
    """The message for `validate`, `test` and `predict`. `model` is None if a subclass chooses its model itself."""
    if checkpoint is not None:
        return f"Using the weights of the checkpoint {checkpoint}."
    if is_export or (model is not None and Path(str(model)).resolve() == folder.model.resolve()):
        return f"Using the weights of the exported model in {model}."
    text = f"Using the weights that the run starts from{'' if model is None else f' ({model})'}, before any training."
    if newest := folder.newest_checkpoint():
        return f"{text}\nThe run's checkpoint {newest} is ignored. To use it, add `--ckpt_path last`."
    if holds_a_model(folder.model):
        fix = f"--ckpt_path {shlex.quote(str(folder.model))}"
        return f"{text}\nThe run's trained model in {folder.model} is ignored. To use it, add `{fix}`."
    return text


def summary(record: RunRecord, folder: RunFolder, trainer: Any) -> str:
    lines, steps = [""], record.steps
    if steps is not None:
        count = f"{steps:,} step{'s' * (steps != 1)}"
        had_finished = f"Nothing was trained: this run had already finished its {count}."
        lines.append(had_finished if record.restored_at == steps else f"Trained for {count}.")
        for name, figures in {"reward": record.held_out, "KL from the teacher": record.teacher_kl}.items():
            if not math.isnan(figures.get(steps, math.nan)):
                before = f"{figures[0]:.3f} before, " if 0 in figures else ""
                lines.append(f"Held-out {name}: {before}{figures[steps]:.3f} after")
    lines += [f"Model: {callback.dirpath}" for callback in trainer.callbacks if isinstance(callback, HFExport)]
    if trainer.loggers:
        lines.append(f"Metrics: {folder.metrics}")
        lines.append(f"Report: grpo-lightning report {shlex.quote(str(folder.path))}")
    if trainer.checkpoint_callbacks:
        lines.append(f"Checkpoint: {folder.newest_checkpoint()}")
    return "\n".join(lines)
