"""Builds the optimizer and its schedule."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.lazy import lightning_cli
from grpo_lightning._compat.torch import leave_unscaling_to_the_trainer
from grpo_lightning.distributed.weights import whole_shape
from grpo_lightning.training.schedules import NamedSchedule

DEFAULT_LEARNING_RATE = 1e-6
# Lightning steps a scheduler every so many steps or epochs. With this frequency it never does, so that the module can
# step the scheduler after each validation.
AFTER_VALIDATION = sys.maxsize


@dataclass(frozen=True)
class OptimizerOptions:
    """The arguments of `GRPOModule` that describe the optimizer and its schedule."""

    optimizer: "lightning_cli.OptimizerCallable | None"
    lr_scheduler: "lightning_cli.LRSchedulerCallable | None"
    learning_rate: float | None
    weight_decay: float | None
    schedule: NamedSchedule

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), minimum=0)
        for name, example in (("optimizer", "params: SGD(params, lr=0.1)"), ("lr_scheduler", "opt: StepLR(opt, 10)")):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"`{name}` must be a function, such as `lambda {example}`.")
        if self.lr_scheduler is not None and self.schedule.changes_the_rate:
            raise ValueError("Give either `lr_scheduler`, or `lr_scheduler_type` and a warm-up, not both.")

    def check_one_rate(self) -> None:
        """Only GRPOModule's constructor calls this. A `learning_rate` assigned later applies to any optimizer."""
        if self.optimizer is not None and self.learning_rate is not None:
            raise ValueError(
                "`learning_rate` is for the default optimizer. Give your `optimizer` its own `lr`, and leave"
                " `learning_rate` unset (on the command line: --model.learning_rate null)."
            )

    def build(self, module: nn.Module, total_steps: int | None) -> Any:
        """What `configure_optimizers` returns."""
        optimizer = self._build_optimizer(module)
        leave_unscaling_to_the_trainer(optimizer)
        scheduler: Any
        if self.lr_scheduler is not None:
            scheduler = self.lr_scheduler(optimizer)
        elif self.schedule.changes_the_rate and (total_steps is not None or not self.schedule.needs_total_steps):
            scheduler = self.schedule.build(optimizer, total_steps)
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
            for group in optimizer.param_groups:  # The groups' rates keep their proportions.
                group["lr"] = self.learning_rate * (group["lr"] / first if first else 1)
            optimizer.defaults["lr"] = self.learning_rate  # A schedule with `min_lr` reads this.
        return optimizer


def _trainable(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The policy's parameters come first, even if a subclass added parameters before the policy was loaded."""
    named = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
    return sorted(named, key=lambda pair: not pair[0].startswith("model."))


def default_order(module: nn.Module, groups: int) -> list[str]:
    """The parameters' names, in the order that `_build_optimizer` gives an optimizer with `groups` parameter groups."""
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
