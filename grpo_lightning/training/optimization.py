"""Manages the optimizer during a run: checks its gradients, steps its plateau schedulers and restores its settings."""

import math
import warnings
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim.lr_scheduler import ReduceLROnPlateau

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning._compat.lightning import window_is_open
from grpo_lightning.checkpoint_io.schema import Saved
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.training.health import GradientGuard, gradient_norm, warn_of_coarse_weights, warn_of_untied_adapter
from grpo_lightning.training.moving import Move
from grpo_lightning.training.optimizer import AFTER_VALIDATION

# `fused` decides on which device an optimizer keeps its state, so a resumed optimizer keeps the saved value.
NOT_SETTINGS = {"params", "fused"}


class Optimization:
    """GRPOModule calls each `on_...` method from the hook of the same name, and logs any metrics that it returns."""

    def __init__(self) -> None:
        self._guard = GradientGuard()
        self._saved: Saved | None = None
        self._move: Move | None = None

    def reset(self, move: Move | None) -> None:
        self._saved, self._move = None, move

    def on_fit_start(self, trainer: L.Trainer) -> None:
        engine = zero.engine_of(trainer)
        if engine is None:  # ZeRO keeps an fp32 master copy.
            warn_of_coarse_weights(trainer.lightning_module.parameters())
        warn_of_untied_adapter(trainer.lightning_module.model)
        optimizer = trainer.optimizers[0] if engine is None else engine.basic_optimizer
        self._settings = OptimizerSettings(optimizer, trainer.lr_scheduler_configs)
        if self._saved and (settings := self._saved["optimizer_settings"]):
            self._settings.check_can_restore(settings)

    def on_train_start(self, trainer: L.Trainer) -> None:
        if _is_fsdp_before_first_step(trainer):
            trainer.optimizers[0].state.clear()
        if self._saved and (settings := self._saved["optimizer_settings"]):
            if self._move is not None:
                self._settings.check_can_restore(settings)
                self._move.restore_optimizer()
                self._move = None
            self._settings.restore(settings, self._saved_schedules, trainer)
            _step_plateau_schedulers(trainer, self._saved["plateau_readings"])

    def free_gradients(self, trainer: L.Trainer) -> None:
        """Free the last step's gradients before generation. Lightning would keep them until the next forward pass."""
        if zero.engine_of(trainer) is None and not is_overridden("optimizer_zero_grad", trainer.lightning_module):
            trainer.optimizers[0].zero_grad()

    def on_before_optimizer_step(self, trainer: L.Trainer, optimizer: torch.optim.Optimizer) -> dict[str, float]:
        if window_is_open(trainer):  # Under DeepSpeed this hook runs after every batch.
            return {}
        rate = optimizer.param_groups[0].get("lr")  # Adafactor may have no learning rate.
        metrics = {} if rate is None else {"learning_rate": rate}
        if zero.engine_of(trainer) is None:
            norm = metrics["grad_norm"] = gradient_norm(trainer.lightning_module)
            loss_is_scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
            if not math.isfinite(norm) and not loss_is_scaled:
                trainer.lightning_module.zero_grad()  # The step then does nothing. A scaler skips it by itself.
            self._guard.observe(norm, trainer.global_step, loss_is_scaled)
        return metrics

    def on_train_batch_end(self, trainer: L.Trainer) -> dict[str, float]:
        """Check the gradient norm under ZeRO, which computes it during the step and skips a non-finite update."""
        if (engine := zero.engine_of(trainer)) is None:
            return {}
        norm = float(engine.get_global_grad_norm() or 0) if engine.was_step_applied() else math.inf
        self._guard.observe(norm, trainer.global_step - 1, engine.fp16_enabled())
        return {"grad_norm": norm}

    def on_validation_epoch_end(self, trainer: L.Trainer) -> None:
        """Steps the plateau schedulers. In `on_validation_end`, a checkpoint would be saved before they had stepped."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            ours = [str(one.monitor) for one in trainer.lr_scheduler_configs if one.frequency == AFTER_VALIDATION]
            for name in set(ours) - trainer.callback_metrics.keys():
                raise ValueError(
                    f"The learning rate scheduler follows `{name}`, but validation logs no such metric."
                    f"{did_you_mean(name, trainer.callback_metrics)} Change the scheduler's `monitor`."
                )
            _step_plateau_schedulers(trainer, {name: trainer.callback_metrics[name] for name in ours})

    def save(self, checkpoint: dict[str, Any], trainer: Any) -> tuple[dict[str, Any] | None, dict[str, float]]:
        """Return the settings, and the metrics that plateau schedulers will get just after Lightning has saved."""
        if _is_fsdp_before_first_step(trainer) and "optimizer_states" in checkpoint:
            blank = [fsdp.blank_optimizer_state(trainer.strategy, optimizer) for optimizer in trainer.optimizers]
            checkpoint["optimizer_states"] = blank
        metrics = trainer.callback_metrics
        readings = {
            config.monitor: float(metrics[config.monitor])
            for config in trainer.lr_scheduler_configs
            if config.monitor in metrics
            and (config.interval, config.frequency) == ("step", 1)
            and config.scheduler.last_epoch < trainer.global_step
        }
        return self._settings.describe() if trainer.optimizers else None, readings

    def order(self, trainer: L.Trainer) -> list[str] | None:
        """The parameters' names in the optimizer's order. None under DeepSpeed, which saves the names itself."""
        if not trainer.optimizers or zero.is_deepspeed(trainer):
            return None
        names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
        return [names.get(id(one), "") for group in trainer.optimizers[0].param_groups for one in group["params"]]

    def restore(self, checkpoint: dict[str, Any], saved: Saved) -> None:
        """Keep Lightning from loading the schedulers' states. `on_train_start` loads them if no setting has changed."""
        self._saved = saved
        self._saved_schedules, checkpoint["lr_schedulers"] = checkpoint.get("lr_schedulers", []), []


def _step_plateau_schedulers(trainer: Any, readings: dict[str, Any]) -> None:
    for config in trainer.lr_scheduler_configs:
        if config.monitor in readings:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, readings[config.monitor])


def _is_fsdp_before_first_step(trainer: L.Trainer) -> bool:
    return trainer.global_step == 0 and isinstance(trainer.strategy, ModelParallelStrategy)


class OptimizerSettings:
    """What a new optimizer and scheduler were configured with.

    Loading a checkpoint overwrites those settings along with the state. `restore` reapplies the settings that the user
    has changed since, such as a lower learning rate or a longer schedule.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler_configs: list[Any]) -> None:
        self._optimizer, self._configs = optimizer, scheduler_configs
        scheduler = next((config.scheduler for config in scheduler_configs), None)
        self._groups = [{key: group[key] for key in group.keys() - NOT_SETTINGS} for group in optimizer.param_groups]
        self._schedule = repr((type(scheduler).__name__, scheduler.state_dict() if scheduler else None))

    def describe(self) -> dict[str, Any]:
        """The settings as plain data, to be saved in a checkpoint."""
        return {
            "class": type(self._optimizer).__name__,
            "groups": [{key: repr(value) for key, value in group.items()} for group in self._groups],
            "schedule": self._schedule,
        }

    def check_can_restore(self, saved: dict[str, Any]) -> None:
        current = self.describe()
        if (saved["class"], len(saved["groups"])) != (current["class"], len(current["groups"])):
            raise ValueError(
                f"The checkpoint holds the state of {saved['class']} with {len(saved['groups'])} parameter groups,"
                f" but this run has {current['class']} with {len(current['groups'])} groups. Resume with the same"
                " optimizer, or start a new run from the exported model."
            )

    def restore(self, saved: dict[str, Any], schedules: list[dict[str, Any]], trainer: L.Trainer) -> None:
        self.check_can_restore(saved)
        groups = [{key: group[key] for key in group.keys() - NOT_SETTINGS} for group in saved["groups"]]
        if self.describe() == saved | {"groups": groups}:
            for config, schedule in zip(self._configs, schedules, strict=False):
                config.scheduler.load_state_dict(schedule)
            return
        for group, fresh, before in zip(self._optimizer.param_groups, self._groups, saved["groups"], strict=True):
            group.update({key: value for key, value in fresh.items() if key == "lr" or repr(value) != before.get(key)})
        for config in self._configs:
            done = trainer.global_step if config.interval == "step" else trainer.current_epoch
            if isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.last_epoch = done
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="Detected call of `lr_scheduler.step")
                for _ in range(done // config.frequency):
                    config.scheduler.step()
