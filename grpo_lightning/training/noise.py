"""Hides the messages that Lightning prints in every run, but that a user of GRPOModule cannot act on."""

import logging
import re
import warnings

import lightning as L
from lightning.pytorch.callbacks import ModelSummary, RichModelSummary
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from grpo_lightning.distributed.weights import whole_shape

LIGHTNING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.fabric.utilities.distributed",
    # Once any library imports one of Lightning's older packages, Lightning logs through that package's logger.
    "pytorch_lightning.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
)


class MessageFilter(logging.Filter):
    """Drops the log messages that start with any of the patterns."""

    def __init__(self, *patterns: str) -> None:
        super().__init__()
        self._pattern = re.compile("|".join(patterns))

    @override
    def filter(self, record: logging.LogRecord) -> bool:
        return not self._pattern.match(record.getMessage())


ADVERTISEMENTS = MessageFilter("💡 Tip: For seamless cloud")


def hide_advertisements() -> None:
    """Called on import, because Lightning prints these when a Trainer is built, which may be before any GRPOModule."""
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).addFilter(ADVERTISEMENTS)
    warnings.filterwarnings("ignore", message="Starting from v1.9.0, `tensorboardX` has been removed")


def hide_lightnings_own_deprecations() -> None:
    warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")


class ParameterCount(ModelSummary):
    """One line in place of Lightning's table, which would list the module's private parts."""

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        count = sum(whole_shape(parameter).numel() for parameter in pl_module.parameters() if parameter.requires_grad)
        devices = f"{trainer.world_size} x " * (trainer.world_size > 1) + trainer.strategy.root_device.type
        rank_zero_info(f"Training {count:,} parameters on {devices}, with the precision {trainer.precision}.")


def with_parameter_count(callbacks: list[L.Callback]) -> list[L.Callback]:
    """Swap Lightning's default summary for ours. A summary that the user has subclassed or configured stays."""

    def is_default(callback: L.Callback) -> bool:
        return type(callback) in (ModelSummary, RichModelSummary) and vars(callback) == vars(type(callback)())

    return [ParameterCount() if is_default(callback) else callback for callback in callbacks]
