"""Builds the optimizer and its schedule."""

import math
import sys
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from grpo_lightning._common.arguments import require_choice, require_number
from grpo_lightning._common.lazy import lightning_cli
from grpo_lightning._compat.torch import leave_unscaling_to_the_trainer
from grpo_lightning.distributed.weights import whole_shape

Decay = Literal["constant", "linear", "cosine"]
DEFAULT_LEARNING_RATE = 1e-6
# Lightning can only count steps or epochs. It never steps a scheduler of this frequency, so the module can.
AFTER_VALIDATION = sys.maxsize


@dataclass(frozen=True)
class WarmupThenDecay:
    """The factor on the learning rate. It rises from 0, and a decay reaches 0 just after the last step."""

    decay: Decay
    warmup_steps: int
    total_steps: int

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[self.decay]


@dataclass(frozen=True)
class OptimizerOptions:
    """`GRPOModule`'s arguments of the same names."""

    optimizer: "lightning_cli.OptimizerCallable | None"
    lr_scheduler: "lightning_cli.LRSchedulerCallable | None"
    learning_rate: float | None
    weight_decay: float | None
    lr_scheduler_type: Decay
    warmup_ratio: float

    def __post_init__(self) -> None:
        require_choice("lr_scheduler_type", self.lr_scheduler_type, get_args(Decay))
        require_number("warmup_ratio", self.warmup_ratio, minimum=0, maximum=1)
        for name in ("learning_rate", "weight_decay"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), minimum=0)
        for name, example in (("optimizer", "params: SGD(params, lr=0.1)"), ("lr_scheduler", "opt: StepLR(opt, 10)")):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"`{name}` must be a function that builds one, such as `lambda {example}`.")
        if self.lr_scheduler is not None and self.has_built_in_schedule:
            raise ValueError("Give either `lr_scheduler`, or `lr_scheduler_type` and `warmup_ratio`, not both.")

    def check_one_rate(self) -> None:
        """For the constructor. A `learning_rate` that is assigned later applies to any optimizer."""
        if self.optimizer is not None and self.learning_rate is not None:
            raise ValueError(
                "`learning_rate` is for the default optimizer. Give your `optimizer` its own `lr`, and leave"
                " `learning_rate` unset (on the command line: --model.learning_rate null)."
            )

    @property
    def has_built_in_schedule(self) -> bool:
        return self.lr_scheduler_type != "constant" or self.warmup_ratio > 0

    def build(self, module: nn.Module, total_steps: int | None) -> Any:
        """What `configure_optimizers` returns."""
        optimizer = self._build_optimizer(module)
        leave_unscaling_to_the_trainer(optimizer)
        scheduler: Any
        if self.lr_scheduler is not None:
            scheduler = self.lr_scheduler(optimizer)
        elif self.has_built_in_schedule and total_steps is not None:
            warmup_steps = math.ceil(round(self.warmup_ratio * total_steps, 9))
            scheduler = LambdaLR(optimizer, WarmupThenDecay(self.lr_scheduler_type, warmup_steps, total_steps))
        else:
            return optimizer

        config = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            monitor = getattr(scheduler, "monitor", None)
            if monitor is None:
                raise ValueError(
                    "This scheduler needs a metric. Use `lightning.pytorch.cli.ReduceLROnPlateau(optimizer,"
                    ' monitor="reward", mode="max")`.'
                )
            config |= {"monitor": monitor, "frequency": AFTER_VALIDATION if monitor.startswith("val/") else 1}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _build_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer is None:
            rate = DEFAULT_LEARNING_RATE if self.learning_rate is None else self.learning_rate
            fused = all(parameter.device.type in ("cpu", "cuda") for parameter in module.parameters())
            return torch.optim.AdamW(decay_groups(module, self.weight_decay or 0.0), lr=rate, fused=fused)
        parameters = [parameter for _, parameter in _trainable(module)]
        optimizer = self.optimizer(parameters if self.weight_decay is None else decay_groups(module, self.weight_decay))
        if self.learning_rate not in (None, first := optimizer.param_groups[0].get("lr")):
            for group in optimizer.param_groups:  # They keep their proportions.
                group["lr"] = self.learning_rate * (group["lr"] / first if first else 1)
        return optimizer


def _trainable(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The policy's come first, whether it was loaded before or after a subclass added its own."""
    named = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
    return sorted(named, key=lambda pair: not pair[0].startswith("model."))


def default_order(module: nn.Module, groups: int) -> list[str]:
    """The parameters' names in the order of an optimizer with that many groups, if it was built here."""
    names = {id(parameter): name for name, parameter in _trainable(module)}
    if groups == 1:
        return list(names.values())
    return [names[id(parameter)] for group in decay_groups(module, 0.0) for parameter in group["params"]]


def decay_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The trainable parameters, with no decay on biases, norms and other vectors."""
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in _trainable(module):
        owner = module.get_submodule(name.rpartition(".")[0])
        is_spared = len(whole_shape(parameter)) < 2 or name.endswith("bias") or "norm" in type(owner).__name__.lower()
        (spared if is_spared else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
