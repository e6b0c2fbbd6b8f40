"""A progress bar in the units of GRPO."""

from contextlib import suppress
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from typing_extensions import override

from grpo_lightning.rollout.run import total_steps

# The loss is not shown. A group's advantages cancel, so it stays near 0 however well the run goes.
SHOWN_METRICS = ("reward", "val/reward", "completions/mean_length", "kl", "distillation/kl", "entropy")


class StepProgressBar(TQDMProgressBar):
    """One bar over the whole run, which counts optimizer steps and leads with the reward."""

    BAR_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"

    @property
    @override
    def sanity_check_description(self) -> str:
        return "Validation before training"

    @override
    def on_validation_batch_start(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_validation_batch_start(trainer, *args, **kwargs)
        # Lightning would add "DataLoader 0".
        name = self.sanity_check_description if trainer.sanity_checking else self.validation_description
        self.val_progress_bar.set_description_str(name, refresh=False)

    @override
    def on_train_start(self, trainer: L.Trainer, *_: Any) -> None:
        bar = self.train_progress_bar = self.init_train_tqdm()
        bar.total = total_steps(trainer)
        bar.n = bar.initial = bar.last_print_n = trainer.global_step
        bar.set_description_str("Step")

    @override
    def on_train_epoch_start(self, *_: Any) -> None:
        """Does nothing, so that one bar covers all epochs."""

    @override
    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        bar = self.train_progress_bar
        if not bar.disable and bar.n != trainer.global_step:
            bar.n = trainer.global_step
            bar.set_postfix(self.get_metrics(trainer, pl_module))

    @override
    def on_exception(self, *_: Any) -> None:
        """Otherwise the error would start in the middle of the bar's line."""
        for name in ("val_progress_bar", "train_progress_bar"):
            with suppress(TypeError):  # Lightning raises this for a bar that it has not made.
                getattr(self, name).close()

    @override
    def get_metrics(self, trainer: L.Trainer, pl_module: L.LightningModule) -> dict[str, Any]:
        metrics = trainer.progress_bar_metrics
        names = [*SHOWN_METRICS, *metrics]
        return {name.removeprefix("completions/mean_"): metrics[name] for name in names if name in metrics}


def with_step_progress_bar(callbacks: list[L.Callback]) -> list[L.Callback]:
    """Swap Lightning's default bar for ours. A bar that the user has subclassed or configured stays."""

    def is_default(callback: L.Callback) -> bool:
        if type(callback) not in (RichProgressBar, TQDMProgressBar):
            return False
        return all(vars(callback)[name] == value for name, value in vars(type(callback)()).items())

    return [StepProgressBar() if is_default(callback) else callback for callback in callbacks]
