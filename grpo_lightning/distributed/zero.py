"""Helpers that depend on DeepSpeed's internals. Importing this module does not import DeepSpeed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from grpo_lightning._compat.lightning import is_a


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_deepspeed(trainer: L.Trainer) -> bool:
    return is_a(trainer.strategy, "DeepSpeedStrategy")


def is_stage_3(trainer: Any) -> bool:
    return is_deepspeed(trainer) and trainer.strategy.zero_stage_3


def engine_of(trainer: L.Trainer) -> Any:
    """The DeepSpeed engine. None under another strategy, or before the engine is built."""
    model = trainer.strategy.model
    return model if is_deepspeed(trainer) and model is not trainer.lightning_module else None


def release(engine: Any) -> None:
    """Partition every parameter again, whatever its state. The engine's own method adds a slow garbage collection."""
    if engine is not None and engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()


def is_busy(parameter: Any) -> bool:
    """Whether gathering `parameter` would fail, because a module is still using it or its prefetch is unfinished."""
    return is_partitioned(parameter) and (
        bool(parameter.ds_active_sub_modules) or parameter.ds_status.name == "INFLIGHT"
    )


def finish_prefetch(root: Any, *_: Any) -> None:
    """Wait for the prefetches of `root` to finish. The parameters stay gathered, so the prefetch is not wasted."""
    in_flight = root.ds_inflight_param_registry
    for parameter in list(in_flight):
        in_flight.pop(parameter).wait()


def forget_aborted_forward(model: nn.Module) -> None:
    """Clear the "in use" marks that a forward pass leaves on ZeRO-3 parameters when it raises."""
    for parameter in filter(is_partitioned, model.parameters()):
        vars(parameter)["ds_active_sub_modules"].clear()


def place(root: nn.Module, device: torch.device) -> None:
    """Move the partitioned parameters, buffers and metrics of `root` to `device`.

    DeepSpeed never moves a module that has partitioned parameters, and Lightning leaves moving to DeepSpeed. So the
    buffers and metrics would stay on the CPU. After an earlier Trainer's teardown, the parameters would stay there too.
    """
    for tensor in (*filter(is_partitioned, root.parameters()), *root.buffers()):
        if tensor.device.type != device.type:
            tensor.data = tensor.data.to(device)
    for module in root.modules():
        if isinstance(module, Metric) and module.device.type != device.type:
            module.to(device)  # The ranks exchange a metric's states, and NCCL rejects CPU tensors.


@contextmanager
def loading_partitioned(trainer: L.Trainer | None) -> Iterator[None]:
    """Under ZeRO-3, make `from_pretrained` load only this rank's shard. Models loaded after the block are unsharded."""
    if trainer is None or not is_stage_3(trainer) or not _is_partitioning():
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    keep_alive = HfDeepSpeedConfig(vars(trainer.strategy)["config"])
    try:
        yield
    finally:
        del keep_alive
        unset_hf_deepspeed_config()


@contextmanager
def partitioning_paused() -> Iterator[None]:
    """Pause `zero.Init` while adapters are added.

    Otherwise their weights are partitioned before PEFT initialises them, which leaves `lora_B` random instead of zero.
    """
    if not _is_partitioning():
        yield
        return
    from deepspeed.runtime.zero.partition_parameters import restore_init_context, shutdown_init_context

    shutdown_init_context()
    try:
        yield
    finally:
        restore_init_context()


def _is_partitioning() -> bool:
    return bool(getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "zero_init_context", 0))
