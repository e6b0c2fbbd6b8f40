"""Keeps a resumed run in the W&B run that it started in."""

from contextlib import suppress
from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from typing_extensions import override

from grpo_lightning._compat.lightning import checkpoint_to_load, continue_run, has_named_run
from grpo_lightning.checkpoint_io.reading import read_header


class SameWandbRun(L.Callback):
    """Saves each W&B run's id in checkpoints. On resume, switches a logger that began a new run back to that id."""

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # Only rank 0 has a W&B run, but every rank writes part of a sharded checkpoint. So `setup` broadcasts the ids.
        checkpoint["wandb_runs"] = list(self._ids)

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        own = [str(logger.experiment.id) for logger in _loggers(trainer)] if trainer.is_global_zero else []
        self._ids: list[str] = trainer.strategy.broadcast(own)

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        for place, (logger, saved) in enumerate(zip(_loggers(trainer), checkpoint.get("wandb_runs", ()), strict=False)):
            if trainer.state.fn == "fit" and saved != self._ids[place] and not has_named_run(logger):
                continue_run(logger, saved)
                self._ids[place] = saved


def continue_saved_runs(trainer: L.Trainer) -> None:
    """Give the W&B loggers the checkpoint's run ids. Lightning starts the runs before it reads the checkpoint."""
    if trainer.state.fn == "fit" and _loggers(trainer) and (path := checkpoint_to_load(trainer)):
        with suppress(ValueError, OSError):  # Lightning reports an unreadable checkpoint when it loads it.
            for logger, saved in zip(_loggers(trainer), read_header(path).get("wandb_runs", ()), strict=False):
                continue_run(logger, saved)


def _loggers(trainer: L.Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
