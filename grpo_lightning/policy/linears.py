"""Faster stand-ins for a model's linear layers, for the length of a pass. The model itself never changes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from grpo_lightning._common.modes import Forwards, autocast_dtype, is_altered
from grpo_lightning._compat.torch import forward_hooks, onednn_layout, onednn_linear
from grpo_lightning.distributed.weights import is_sharded
from grpo_lightning.policy import onednn

# Smaller weights stay in the processor's cache, where no layout or library matters.
FEWEST_WEIGHTS_FOR_ONEDNN = 2**15
# Layers of one module that, under these names, read the same input.
SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def training_linears(model: nn.Module) -> Forwards:
    """On a CPU: oneDNN's products, with an adapter's added in place."""
    return {layer: partial(_training_forward, layer) for layer in _layers(model) if _suits_onednn(layer.weight)}


def decoding_linears(model: nn.Module, rows: int) -> Forwards:
    """On copies of the weights, for many products with few `rows`: adapters merged, casts and layouts made once."""
    alone, forwards = dict.fromkeys(_copied_layers(model)), Forwards()
    for module, names in product(model.modules(), SIBLINGS):
        children = dict(module.named_children())
        layers: list[Any] = [children.get(name) for name in names]
        if all(layer in alone for layer in layers) and len(set(map(_kind, layers))) == 1:
            joint = _Joint(_decoding_forward(layers, rows), [len(layer.weight) for layer in layers])
            forwards |= {layer: partial(joint.forward, place) for place, layer in enumerate(layers)}
    return forwards | {layer: _decoding_forward([layer], rows) for layer in alone if layer not in forwards}


def copied_bytes(model: nn.Module) -> int:
    """What `decoding_linears` takes."""
    weights = [layer.weight for layer in _copied_layers(model)]
    return sum(weight.numel() * (autocast_dtype(weight) or weight.dtype).itemsize for weight in weights)


def _copied_layers(model: nn.Module) -> list[Any]:
    return [
        layer
        for layer in _layers(model)
        if isinstance(layer, lora.Linear) or autocast_dtype(layer.weight) or _suits_onednn(layer.weight)
    ]


def _layers(model: nn.Module) -> list[Any]:
    """The linear layers, with or without an adapter, that do nothing more than their class says."""

    def below(module: nn.Module) -> list[Any]:
        # Other kinds of adapter, and hooks that run first, may change a weight for the length of a call.
        is_linear = isinstance(module, nn.Linear | lora.Linear)
        if is_altered(module) if is_linear else isinstance(module, BaseTunerLayer):
            return []
        if type(module) is nn.Linear or _has_simple_adapter(module):
            return [module]
        return [layer for child in module.children() for layer in below(child)]

    # Sharded weights are there only while their layer runs.
    return [] if is_sharded(model) else below(model)


def _has_simple_adapter(module: Any) -> bool:
    """A base plus one product of two factors, all in fp32: merged in fewer bits, a young adapter would round away."""
    if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
        return False
    names, base = module.active_adapters, module.base_layer
    if len(names) != 1 or names[0] not in module.lora_A or module.lora_bias[names[0]] or type(base) is not nn.Linear:
        return False
    is_hooked = forward_hooks(base)[1] or is_altered(base)
    weights = base.weight, *_factors(module)[:2]
    return not is_hooked and all(weight.dtype == torch.float32 for weight in weights) and not autocast_dtype(weights[0])


def _factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    [name] = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def _suits_onednn(weight: Tensor) -> bool:
    return weight.numel() >= FEWEST_WEIGHTS_FOR_ONEDNN and onednn.suits(weight)


def _training_forward(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if isinstance(layer, lora.Linear):
        down, up, scale = _factors(layer)
        outputs = onednn.Linear.apply(rows, layer.weight, layer.bias, down, up * scale)
    else:
        outputs = onednn.Linear.apply(rows, layer.weight, layer.bias, None, None)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _kind(layer: Any) -> tuple[object, ...]:
    return layer.weight.shape[1], layer.weight.dtype, layer.weight.device, layer.bias is None


def _merged_weight(layer: Any) -> Tensor:
    if not isinstance(layer, lora.Linear):
        return layer.weight
    down, up, scale = _factors(layer)
    return torch.addmm(layer.weight, up, down, alpha=scale)


def _decoding_forward(layers: Sequence[Any], rows: int) -> Callable[[Tensor], Tensor]:
    """The outputs of `layers`, side by side."""
    weight = torch.cat(list(map(_merged_weight, layers))) if layers[1:] else _merged_weight(layers[0])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if dtype := autocast_dtype(weight):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if _suits_onednn(weight):
        return partial(onednn_linear, weight=onednn_layout(weight, rows), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


class _Joint:
    """Sibling layers as one product. The first that is called computes it, and the others collect their parts."""

    def __init__(self, whole: Callable[[Tensor], Tensor], widths: list[int]) -> None:
        self._whole, self._widths = whole, widths
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def forward(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._parts:
            self._parts = dict(enumerate(self._whole(inputs).split_with_sizes(self._widths, -1)))
        part = self._parts.pop(place)
        self._inputs = inputs if self._parts else None
        return part
