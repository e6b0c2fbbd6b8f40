"""Keeps vLLM's weights equal to those of the model that is being trained."""

from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.models import quantization_of
from grpo_lightning._common.modes import forbid_inference_mode
from grpo_lightning._compat.lightning import is_a
from grpo_lightning._compat.torch import watch_loading
from grpo_lightning.callbacks._model import model_at
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.weight_sync.adapter import AdapterReader, adapter_rank_limit, check_quantized_base
from grpo_lightning.weight_sync.buckets import Buckets, check_finite, stream
from grpo_lightning.weight_sync.receiver import WeightReceiver
from grpo_lightning.weight_sync.towers import towers

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class VLLMWeightSync(L.Callback):
    """Pushes the model's weights to a vLLM engine just before it generates, if they have changed since the last push.

    `GRPOModule` adds this callback itself. Add it to generate with vLLM in any other LightningModule. The weights count
    as changed at the start of a run, after a checkpoint is restored, after an optimizer step is applied, and when
    `WeightAveraging` swaps them.

    ```python
    engine = VLLMEngine(max_model_len=1024)
    trainer = L.Trainer(callbacks=[VLLMWeightSync(engine)])
    ```

    Args:
        engine: A `VLLMEngine` or `VLLMServerEngine`.
        model_attr: The name of the LightningModule's attribute that holds the transformers or PEFT model.
        bucket_megabytes: The model's weights are sent in buckets of this size, which limits the extra memory of a push.

    Attributes:
        pushes: The number of pushes so far.
    """

    def __init__(self, engine: WeightReceiver, model_attr: str = "model", bucket_megabytes: float = 256) -> None:
        if not isinstance(engine, WeightReceiver):
            raise TypeError(f"`engine` must be a VLLMEngine or a VLLMServerEngine, not {engine!r}.")
        require_number("bucket_megabytes", bucket_megabytes, above=0)
        self.engine = engine
        self.model_attr = model_attr
        self.bucket_megabytes = bucket_megabytes
        self.pushes = 0
        self._model: nn.Module | None = None
        self._deepspeed: Any = None
        self._deepspeed_steps = 0
        self._hooks: list[RemovableHandle] = []

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        forbid_inference_mode(trainer)

    @override
    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._model is not None:
            return
        model = self._model = model_at(pl_module, self.model_attr)
        self._deepspeed = zero.engine_of(trainer)
        fsdp.reshard(model)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._adapter = AdapterReader(model) if adapter_rank_limit(model) else None
        self._ranks, self._towers = Ranks.of(trainer), towers(model)
        check_quantized_base(model)
        if self._deepspeed is None:
            self._hooks = [optimizer.register_step_post_hook(self._after_step) for optimizer in trainer.optimizers]
        self._hooks.append(watch_loading(model, self._mark_stale, before=False))
        dtype = AUTOCAST_DTYPES.get(trainer.precision, next(model.parameters()).dtype)
        self.engine.start(model, dtype, self._ranks)
        if self.engine.dtype != dtype:
            rank_zero_info(f"vLLM generates in {self.engine.dtype}, while the model trains in {dtype}.")
        self.engine.subscribe(self._push_if_stale)
        self._mark_stale()

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    @override
    def on_validation_epoch_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """`WeightAveraging` swaps other weights in for a validation, and out again after it."""
        if any(is_a(callback, "WeightAveraging") for callback in trainer.callbacks):
            self._mark_stale()

    on_validation_end = on_validation_epoch_start

    @override
    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        self._model, self._deepspeed, self._hooks = None, None, []
        self.engine.subscribe(None)
        self.engine.stop()

    on_exception = teardown

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"]):
            self._mark_stale()

    def _mark_stale(self, *_: Any) -> None:
        self.engine.is_stale = True

    def _push_if_stale(self) -> None:
        if self._deepspeed is not None:
            # Under DeepSpeed, optimizer hooks fire after every batch and ZeRO may skip a step, so count its steps.
            steps = self._deepspeed.global_steps - self._deepspeed.skipped_steps
            self.engine.is_stale |= steps != self._deepspeed_steps
            self._deepspeed_steps = steps
        if self.engine.is_stale:
            self._push()

    def _push(self) -> None:
        engine, model = self.engine, self._model
        assert model is not None

        def buckets(merge: bool) -> Buckets:
            limit = int(self.bucket_megabytes * 1e6)
            options: dict[str, Any] = {"with_head": not engine.ties_head, "dtype": engine.dtype, "limit": limit}
            absent = [name for name, modality in self._towers.items() if modality not in engine.modalities]
            return Buckets(partial(stream, model, merge=merge, without=absent, **options))

        zero.release(self._deepspeed)
        check_finite(self._trained, engine.dtype, self._ranks)
        is_quantized = bool(quantization_of(model))  # vLLM then loads the base itself.
        if self._adapter is None or not engine.takes_adapter:
            if is_quantized:
                raise ValueError("An adapter cannot be merged into quantized weights. Start vLLM with LoRA enabled.")
            engine.load_weights(buckets(merge=True))
            engine.has_base = False
        else:
            if engine.reads_images:
                self._adapter.check_spares_tower(self._ranks)
            if not engine.has_base and not is_quantized:
                engine.load_weights(buckets(merge=False))
                engine.has_base = True
            engine.load_adapter(self._adapter.read(engine.dtype))
        engine.reset_prefix_cache()
        engine.is_stale = False
        self.pushes += 1
