"""A DeepSpeed strategy that also runs on CPUs, and the setup that Lightning's strategies need for exact GRPO."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import CPUAccelerator
from torch import Tensor, nn
from typing_extensions import override

from grpo_lightning._compat.deepspeed import use_gloo_on_cpus
from grpo_lightning._compat.lightning import fsdp_options, use_only_data_parallelism
from grpo_lightning.checkpoint_io import files
from grpo_lightning.checkpoint_io.reading import read_checkpoint
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.weights import is_sharded, shard_like, shard_of, whole_shape
from grpo_lightning.policy.recomputation import repeated_layers

__all__ = ["DeepSpeedStrategy"]


class DeepSpeedStrategy(strategies.DeepSpeedStrategy):
    """Lightning's `DeepSpeedStrategy`, extended to run on CPUs and to evaluate ZeRO-3 checkpoints.

    It takes the same arguments as Lightning's class, such as `stage`, `offload_optimizer` and `offload_parameters`.
    Unlike Lightning's class, it runs on CPU ranks, and it loads a ZeRO-3 checkpoint for `validate`, `test` and
    `predict`. `GRPOModule` converts Lightning's class to this one, so names such as `"deepspeed_stage_3"` work too.

    Example:
        ```python
        trainer = L.Trainer(strategy=DeepSpeedStrategy(stage=3), devices=8, precision="bf16-mixed")
        ```
    """

    @override
    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, CPUAccelerator):
            super().setup_environment()
            return
        import deepspeed

        if deepspeed.get_accelerator().device_name() != "cpu":
            raise RuntimeError("DeepSpeed has chosen this machine's GPU. To run on the CPU, set DS_ACCELERATOR=cpu.")
        use_gloo_on_cpus()
        self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
        strategies.DDPStrategy.setup_environment(self)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        module = self.lightning_module
        assert module is not None
        if self.zero_stage_3 and module.trainer.state.fn != "fit":
            checkpoint = read_checkpoint(checkpoint_path, self.global_rank)
            # DeepSpeed cannot load a ZeRO-3 checkpoint into an engine that has no optimizer.
            load_whole_weights(module.trainer, checkpoint["state_dict"])
            return checkpoint
        if not self.load_full_weights:
            check_can_continue(module.trainer, files.kind_of(Path(checkpoint_path)))
            self._check_layout(Path(checkpoint_path), is_fitting=module.trainer.state.fn == "fit")
        return super().load_checkpoint(checkpoint_path, weights_only)

    def _check_layout(self, folder: Path, is_fitting: bool) -> None:
        ranks, is_stage_3 = files.zero_layout(folder)
        if ranks and (is_stage_3 != self.zero_stage_3 or (is_fitting and ranks != self.world_size)):
            raise ValueError(
                f"The checkpoint was written by ZeRO-{3 if is_stage_3 else '1 or 2'} on {ranks} ranks, and DeepSpeed"
                " needs the same stage and number of ranks to load it. Use those settings, or run `grpo-lightning"
                " export` and start a new run from the exported model."
            )


@torch.no_grad()
def load_whole_weights(trainer: L.Trainer, weights: Mapping[str, Tensor]) -> None:
    """Load unsharded `weights` into a sharded module. Each rank copies its own shard."""
    module = trainer.lightning_module
    zero.release(zero.engine_of(trainer))
    for name, parameter in module.named_parameters():
        if name in weights and weights[name].shape == whole_shape(parameter):
            shard_of(parameter).copy_(shard_like(weights[name].detach(), parameter))
        elif parameter.requires_grad:
            raise ValueError(
                f"The checkpoint does not fit this model: its `{name}` is missing or has another shape. Pass the"
                " `model` and `peft_config` that it was trained with."
            )
    for name, buffer in module.named_buffers():
        buffer.copy_(weights.get(name, buffer))


def prepare_strategy(trainer: L.Trainer) -> None:
    """Set the strategy's defaults, and refuse settings that would train wrongly. Runs before the ranks connect."""
    strategy = trainer.strategy
    if isinstance(strategy, strategies.DeepSpeedStrategy):
        _prepare_deepspeed(strategy)
    elif isinstance(strategy, strategies.ModelParallelStrategy):
        _prepare_fsdp(strategy)
    elif isinstance(strategy, strategies.FSDPStrategy):
        raise ValueError("FSDPStrategy is FSDP1, which is not supported. For FSDP2, use `ModelParallelStrategy()`.")


def _prepare_deepspeed(strategy: Any) -> None:
    if type(strategy) is strategies.DeepSpeedStrategy:
        strategy.__class__ = DeepSpeedStrategy  # Our subclass differs only in cases where Lightning's class fails.
    if not strategy.config.get("zero_optimization", {}).get("stage"):
        raise ValueError('DeepSpeed needs ZeRO `stage` 1, 2 or 3. For no sharding, use `strategy="ddp"`.')
    if sections := sorted(strategy.config.keys() & {"optimizer", "scheduler"}):
        raise ValueError(
            f"Remove {sections} from the DeepSpeed config: it would silently replace GRPOModule's `optimizer`,"
            " `learning_rate` and schedule. Set those options on GRPOModule instead."
        )
    # Otherwise offloading refuses every optimizer but DeepSpeed's own, which needs a compiler.
    strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)
    # Frozen weights need no saving: they can be loaded from the original model.
    strategy.exclude_frozen_parameters = True


def _prepare_fsdp(strategy: Any) -> None:
    data_parallel, tensor_parallel, saves_shards = fsdp_options(strategy)
    if tensor_parallel not in ("auto", 1):
        raise ValueError("Tensor parallelism is not supported. Leave `tensor_parallel_size` out, to shard with FSDP2.")
    if not saves_shards:
        raise ValueError(
            "Leave `save_distributed_checkpoint` on. Without it, Lightning writes a single file that can assign"
            " optimizer state to the wrong weights. To turn a sharded checkpoint into a model, run `grpo-lightning"
            " export`."
        )
    all_ranks = strategy.num_nodes * strategy.num_processes
    use_only_data_parallelism(strategy, all_ranks if data_parallel == "auto" else data_parallel)


def check_can_shard(trainer: L.Trainer, config: object) -> None:
    if _shards_weights(trainer) and getattr(config, "quantization_config", None):
        raise ValueError('ZeRO-3 and FSDP2 cannot shard quantized weights. Use `strategy="ddp"`.')


def _shards_weights(trainer: L.Trainer) -> bool:
    return zero.is_stage_3(trainer) or checkpoint_kind(trainer) == files.FSDP


def prepare_models(trainer: L.Trainer, models: Iterable[nn.Module]) -> None:
    """Under FSDP2, shard `models` and the rest of the module. Under DeepSpeed, cast them to its dtype.

    Calling this twice is safe.
    """
    strategy: Any = trainer.strategy
    module = trainer.lightning_module
    if is_sharded(module) and not _shards_weights(trainer):
        raise ValueError(
            "An earlier Trainer has sharded this module. Use the same strategy, or build a new module with"
            " `GRPOModule.load_from_checkpoint`."
        )
    if isinstance(strategy, strategies.ModelParallelStrategy):
        mesh = strategy.device_mesh["data_parallel"]
        for model in models:
            fsdp.shard(model, repeated_layers(model), mesh)
        fsdp.shard_the_rest(module, mesh)
    elif isinstance(strategy, strategies.DeepSpeedStrategy):
        # DeepSpeed casts nothing once any parameter is partitioned, and PEFT makes adapters in fp32.
        for parameter in module.parameters():
            if parameter.is_floating_point() and not zero.is_partitioned(parameter):
                parameter.data = parameter.data.to(_deepspeed_dtype(strategy.config or {}))


def _deepspeed_dtype(config: dict[str, Any]) -> torch.dtype:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return next((dtype for name, dtype in dtypes.items() if config.get(name, {}).get("enabled")), torch.float32)


def loss_scale(trainer: L.Trainer) -> int:
    """The factor that cancels the averaging done by Lightning and the strategy.

    Our loss is already normalised over the whole step. But Lightning divides it by `accumulate_grad_batches`, every
    strategy divides by the number of ranks, and DeepSpeed divides by `accumulate_grad_batches` a second time.
    """
    divisions = 2 if isinstance(trainer.strategy, strategies.DeepSpeedStrategy) else 1
    return trainer.accumulate_grad_batches**divisions * trainer.world_size


def checkpoint_kind(trainer: L.Trainer) -> str:
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        return files.DEEPSPEED
    return files.FSDP if isinstance(trainer.strategy, strategies.ModelParallelStrategy) else files.UNSHARDED


def check_can_continue(trainer: L.Trainer, saved_kind: str | None) -> None:
    if saved_kind is not None and saved_kind != (kind := checkpoint_kind(trainer)):
        raise ValueError(
            f"The checkpoint was written with {saved_kind}, and this run uses {kind}, so it cannot be resumed. Use the"
            " strategy that wrote it, or run `grpo-lightning export` and start a new run from the exported model."
        )
