"""A callback that prevents common DeepSpeed crashes when weights are gathered, saved or validated."""

from typing import Any

import lightning as L
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from grpo_lightning._common.modes import forbid_inference_mode
from grpo_lightning._compat.deepspeed import detach_old_engines
from grpo_lightning._compat.lightning import close_window_at_epoch_end, window_is_open
from grpo_lightning.distributed import zero


class Zero3Cleanup(L.Callback):
    """Prevents DeepSpeed errors such as "Cannot free a ZeRO-3 parameter" and "Cannot partition a param in flight".

    Under ZeRO-3, it releases parameters that are left in use between batches, and waits for DeepSpeed's prefetch before
    each step method runs. Under every ZeRO stage, it makes DeepSpeed step the optimizer at the same batches as DDP
    would. Without DeepSpeed it does nothing. It takes no arguments, and `GRPOModule` adds it when it is needed.

    Example:
        ```python
        trainer = L.Trainer(strategy="deepspeed_stage_3", callbacks=[Zero3Cleanup()])
        ```
    """

    def __init__(self) -> None:
        self._prefetch_hook: RemovableHandle | None = None

    @override
    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        if not zero.is_deepspeed(trainer):
            return
        # Run first, so that other callbacks see a clean state. Build a new list: Lightning is iterating over this one.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]
        forbid_inference_mode(trainer)
        self._remove_hook()
        detach_old_engines(pl_module)
        zero.place(pl_module, trainer.strategy.root_device)
        if trainer.strategy.config is not None:  # Lightning's `validate` fails without this key.
            trainer.strategy.config.setdefault("zero_allow_untested_optimizer", True)
        close_window_at_epoch_end(trainer)

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if zero.is_stage_3(trainer) and self._prefetch_hook is None:
            zero.place(pl_module, trainer.strategy.root_device)
            # DeepSpeed starts a prefetch in its own hook, just before `training_step` and the other step methods.
            self._prefetch_hook = pl_module.register_forward_pre_hook(zero.finish_prefetch)
        self._clean(trainer, pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    @override
    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        engine = zero.engine_of(trainer)
        if engine is not None and pl_module.automatic_optimization:
            # DeepSpeed counts batches across epochs, and Lightning within each epoch. They would disagree after an
            # epoch that ends during accumulation.
            engine.set_gradient_accumulation_boundary(not window_is_open(trainer))
        self._clean(trainer, pl_module)

    def _clean(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        if zero.is_stage_3(trainer) and any(map(zero.is_busy, pl_module.parameters())):
            zero.release(zero.engine_of(trainer))

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _clean
    on_validation_end = on_train_epoch_end = on_train_end = _clean

    @override
    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._remove_hook()

    def _remove_hook(self) -> None:
        if self._prefetch_hook is not None:
            self._prefetch_hook.remove()
        self._prefetch_hook = None
