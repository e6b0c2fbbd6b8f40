"""Keeps a resumed run in the W&B run that it started in."""

from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from typing_extensions import override

from grpo_lightning._compat.lightning import continue_run, has_named_run


class SameWandbRun(L.Callback):
    """Lightning starts the logger's run before it reads a checkpoint, so that run is left empty."""

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # Only the first rank has the run, and every rank writes a part of a sharded checkpoint.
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


def _loggers(trainer: L.Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
