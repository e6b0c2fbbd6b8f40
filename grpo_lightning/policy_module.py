"""The Lightning side of training a policy: loading, sharding, optimizing and restoring it. GRPO is in module.py."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from typing_extensions import override

from grpo_lightning import preflight, strategies
from grpo_lightning.checkpoints import state
from grpo_lightning.distributed import fsdp, zero
from grpo_lightning.distributed.windows import window_is_open
from grpo_lightning.health import GradientGuard, gradient_norm, warn_of_coarse_weights
from grpo_lightning.modes import keeping_rotary_precision
from grpo_lightning.optimization import Optimization, OptimizerSettings, unheard_readings
from grpo_lightning.policy.loading import ModelSource, load_policy
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.quantization import quantization_of
from grpo_lightning.progress_bar import SHOWN_METRICS
from grpo_lightning.rewards import RewardModel


class _AlwaysEvaluating(nn.ModuleList):
    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class PolicyModule(L.LightningModule):
    """Holds the policy at `model`, and the reward models beside it so that every strategy places and shards them.

    Its `state_dict` has neither the reward models nor the base under an adapter: their sources still have those.
    """

    model: nn.Module
    _policy: Policy

    def __init__(
        self,
        source: ModelSource,
        peft_config: PeftConfig | None,
        adapter_seed: int,
        reward_models: Sequence[RewardModel],
        optimization: Optimization,
        **policy_options: bool,
    ) -> None:
        super().__init__()
        self._source, self._peft_config, self._adapter_seed = source, peft_config, adapter_seed
        self._reward_models = reward_models
        self._optimization = optimization
        self._policy_options = policy_options
        self._gradient_guard = GradientGuard()
        self._saved_optimizer_settings: dict[str, Any] | None = None
        if source.built is not None:
            self._load_policy()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._source.tokenizer

    @L.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: L.Trainer | None) -> None:
        vars(L.LightningModule)["trainer"].fset(self, trainer)
        # Asked now, because Lightning is about to give a run with no length 1,000 epochs.
        self._run_has_length = trainer is not None and (trainer.max_steps != -1 or trainer.max_epochs not in (None, -1))

    def _log(self, metrics: Mapping[str, float], sync_dist: bool = False) -> None:
        """Every rank has the same values. Where Lightning wants them reduced, the maximum leaves them exact."""
        for name, value in metrics.items():
            self.log(name, float(value), name in SHOWN_METRICS, batch_size=1, sync_dist=sync_dist, reduce_fx="max")

    # Loading.

    @override
    def configure_model(self) -> None:
        self._load_policy()
        if self._trainer is None:
            return
        with zero.loading_partitioned(self.trainer):
            classifiers = [reward.load() for reward in self._reward_models]
        if classifiers:
            self.reward_models = _AlwaysEvaluating(classifiers).eval()
            warnings.filterwarnings("ignore", message=r"Found \d+ module\(s\) in eval mode")
        strategies.prepare_models(self.trainer, [self.model, *classifiers])

    def _load_policy(self) -> None:
        if "model" not in self._modules:
            with zero.loading_partitioned(self._trainer):
                self.model = load_policy(self._source, self._peft_config, self._adapter_seed)
        if "_policy" not in vars(self) or self._policy.model is not self.model:
            self._policy = Policy(self.model, **self._policy_options)

    @override
    def __getattr__(self, name: str) -> Any:
        if name == "model" and name not in self._modules:
            self._load_policy()  # As late as possible, when the Trainer's precision and strategy are known.
        return super().__getattr__(name)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with keeping_rotary_precision(self):
            return super()._apply(fn, recurse)

    # Optimizing.

    @override
    def setup(self, stage: str) -> None:
        self._saved_optimizer_settings = None
        if stage == "fit" and self._optimization.has_built_in_schedule and not self._run_has_length:
            raise ValueError("A warm-up or decay needs the run's length. Set `max_steps` or `max_epochs`.")
        is_sharding = zero.is_stage_3(self.trainer) or isinstance(self.trainer.strategy, ModelParallelStrategy)
        if is_sharding and getattr(self._source.config, "quantization_config", None):
            raise ValueError('ZeRO-3 and FSDP2 cannot shard quantized weights. Use `strategy="ddp"`.')

    @override
    def configure_optimizers(self) -> Any:
        return self._optimization.configure(self.model, preflight.total_steps(self.trainer))

    @override
    def on_fit_start(self) -> None:
        engine = zero.engine_of(self.trainer)
        if engine is None:  # ZeRO keeps an fp32 master copy.
            warn_of_coarse_weights(self.model.parameters())
        optimizer = self.trainer.optimizers[0] if engine is None else engine.basic_optimizer
        scheduler = next((config.scheduler for config in self.trainer.lr_scheduler_configs), None)
        self._optimizer_settings = OptimizerSettings(optimizer, scheduler)
        if self._saved_optimizer_settings:
            self._optimizer_settings.check_can_restore(self._saved_optimizer_settings)

    @override
    def on_train_start(self) -> None:
        if self._is_fsdp_before_first_step:
            self.trainer.optimizers[0].state.clear()
        if self._saved_optimizer_settings:
            self._optimizer_settings.restore(self._saved_optimizer_settings, self._saved_schedules, self.global_step)
            for config in self.trainer.lr_scheduler_configs:
                if config.monitor in self._saved_readings:
                    self.lr_scheduler_step(config.scheduler, self._saved_readings[config.monitor])

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if window_is_open(self.trainer):  # Under DeepSpeed this hook runs after every batch.
            return
        if (rate := optimizer.param_groups[0].get("lr")) is not None:  # Adafactor finds its own.
            self._log({"learning_rate": rate})
        if zero.engine_of(self.trainer) is None:
            norm = gradient_norm(self.model)
            loss_is_scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
            if not math.isfinite(norm) and not loss_is_scaled:
                self.model.zero_grad()  # The step then does nothing. A gradient scaler skips it by itself.
            self._observe_gradient(norm, self.global_step, loss_is_scaled)

    @override
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        engine = zero.engine_of(self.trainer)
        if engine is not None and not window_is_open(self.trainer):
            # ZeRO measures the gradient inside its step, and skips one that is not finite.
            norm = float(engine.get_global_grad_norm() or 0) if engine.was_step_applied() else math.inf
            self._observe_gradient(norm, self.global_step - 1, engine.fp16_enabled())

    @override
    def on_validation_epoch_end(self) -> None:
        """Not `on_validation_end`, in which a checkpoint is saved first."""
        for config in (
            self.trainer.lr_scheduler_configs if self._is_fitting and not self.trainer.sanity_checking else ()
        ):
            if config.monitor and config.monitor.startswith("val/"):
                self.lr_scheduler_step(config.scheduler, self.trainer.callback_metrics[config.monitor])

    @override
    def on_validation_end(self) -> None:
        # With hub kernels, `eval()` has swapped in ones that may have no backward pass. Only `train()` swaps them back,
        # and Lightning restores the mode without calling it.
        self.model.train()

    def _observe_gradient(self, norm: float, step: int, loss_is_scaled: bool) -> None:
        self._log({"grad_norm": norm})
        self._gradient_guard.observe(norm, step, loss_is_scaled)

    # Saving and restoring.

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        tensors, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        base = state.base_weights(self.model) if "model" in self._modules else set()
        for key in list(tensors):
            name = key.removeprefix(prefix)
            # A quantized weight brings its scales, as "<its name>.absmax" and the like.
            if name in base or f"{name.partition('.weight.')[0]}.weight" in base or name.startswith("reward_models."):
                del tensors[key]
        return tensors

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self._load_policy()
        if strict:
            state.check_fits(state_dict.keys(), self.model)
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        return result._replace(missing_keys=state.missing_weights(state_dict.keys(), self.model))

    def _restore_weights(self, weights: Mapping[str, Any], saved: Mapping[str, Any], strict: bool) -> None:
        """Into a module that was built from the checkpoint's own arguments."""
        if strict and state.is_other_base(saved["base_fingerprint"], state.base_fingerprint(self.model)):
            raise ValueError(state.OTHER_BASE)
        for name, parameter in self.model.named_parameters(prefix="model"):
            parameter.requires_grad_(parameter.requires_grad and name not in saved["frozen"])
        self.load_state_dict(weights, strict)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_fsdp_before_first_step and "optimizer_states" in checkpoint:
            blank = partial(fsdp.blank_optimizer_state, self.trainer.strategy)
            checkpoint["optimizer_states"] = list(map(blank, self.trainer.optimizers))
        checkpoint[state.KEY] = {
            "format_version": state.FORMAT_VERSION,
            "kind": strategies.checkpoint_kind(self.trainer),
            "model": self._model_settings(),
            "base_fingerprint": state.base_fingerprint(self.model),
            "frozen": sorted(state.frozen_weights(self.model) - state.base_weights(self.model)),
            "optimizer_settings": self._optimizer_settings.describe() if self.trainer.optimizers else None,
            "plateau_readings": unheard_readings(self.trainer),
        }

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = state.own_state(checkpoint)
        state.warn_of_changes(saved["model"], self._model_settings(), "the model that was saved")
        if state.is_other_base(saved["base_fingerprint"], state.base_fingerprint(self.model)):
            rank_zero_warn(state.OTHER_BASE)
        if self._is_fitting:
            strategies.check_can_continue(self.trainer, saved["kind"])
            self._saved_optimizer_settings = saved["optimizer_settings"]
            self._saved_readings = saved.get("plateau_readings", {})
            # Restored in `on_train_start` instead, once it is known to be the same kind of scheduler.
            self._saved_schedules, checkpoint["lr_schedulers"] = checkpoint.get("lr_schedulers", []), []

    def _model_settings(self) -> dict[str, Any]:
        """What changes the model's answers without changing the shape of any saved weight."""
        if not isinstance(self.model, PeftModel):
            return {}
        adapter = {name: getattr(self.model.active_peft_config, name, None) for name in ("lora_alpha", "use_rslora")}
        base = {"model": self._source.location, "revision": self._source.init_kwargs.get("revision")}
        return base | adapter | {"quantization": quantization_of(self.model).get("bnb_4bit_quant_type")}

    @property
    def _is_fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == "fit"

    @property
    def _is_fsdp_before_first_step(self) -> bool:
        return self.global_step == 0 and isinstance(self.trainer.strategy, ModelParallelStrategy)
