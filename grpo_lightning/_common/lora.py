"""Recognizes plain LoRA layers, whose output we can compute without calling PEFT."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from grpo_lightning._common.modes import is_altered
from grpo_lightning._compat.torch import forward_hooks


def has_simple_adapter(module: Any) -> bool:
    """Whether `module` is an ordinary `nn.Linear` with exactly one active, unmerged, plain LoRA adapter."""
    if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
        return False
    names, base = module.active_adapters, module.base_layer
    if len(names) != 1 or names[0] not in module.lora_A or module.lora_bias[names[0]] or type(base) is not nn.Linear:
        return False
    return not (forward_hooks(base)[1] or is_altered(base))


def factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    """Returns `down`, `up` and `scale`. The adapter adds `scale * up @ down` to the weight."""
    [name] = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
