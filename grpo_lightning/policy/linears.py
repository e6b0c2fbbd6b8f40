"""Faster replacements for the `forward` of a model's linear layers. They last one pass, and change no weights."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from grpo_lightning._common.lora import factors, has_simple_adapter
from grpo_lightning._common.modes import Forwards, is_altered
from grpo_lightning._compat.torch import onednn_layout, onednn_linear
from grpo_lightning.distributed.weights import is_sharded
from grpo_lightning.policy import onednn

# A smaller weight matrix stays in the CPU's cache, where neither its layout nor the library matters.
FEWEST_WEIGHTS_FOR_ONEDNN = 2**15
# Larger weights are not copied to be joined: reading them takes a GPU so long that saving one kernel gains nothing.
MOST_WEIGHTS_TO_JOIN = 2**24
# A GPU's matrix units are fastest at sizes that are multiples of this.
TILE = 8
# Layers with these names in one module read the same input, so they can be joined into one product.
SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")

Keep = Callable[[Tensor], Tensor]


def training_linears(model: nn.Module) -> Forwards:
    """Replacements for training: oneDNN on a CPU in fp32, and under autocast LoRA without PEFT's casts to fp32."""
    layers = _layers(model)
    forwards = {layer: _onednn_forward for layer in layers if _suits_onednn(layer) and _can_merge(layer)}
    forwards |= {layer: _autocast_forward for layer in layers if _has_adapter(layer) and _autocast_dtype(layer)}
    return {layer: partial(forward, layer) for layer, forward in forwards.items()}


def decoding_linears(model: nn.Module, rows: int, copies: bool = True, keep: Keep = lambda tensor: tensor) -> Forwards:
    """Replacements for decoding. Work that does not depend on the inputs, such as casting, is done once.

    Args:
        model: The model, which is not changed.
        rows: The approximate number of rows in each product.
        copies: Whether there is memory to copy the base weights too. Otherwise only the adapters are copied.
        keep: Moves each new tensor into the memory where it will stay.
    """
    forwards = Forwards()
    for layers in _copied_products(model) if copies else ():
        whole = _on_copies(layers, rows, keep)
        joint = _Joint(whole, [len(layer.weight) for layer in layers])
        forwards |= {layer: partial(joint.forward, at) if layers[1:] else whole for at, layer in enumerate(layers)}
    for layer in _layers(model):
        if _has_adapter(layer) and layer not in forwards:
            down, up = map(keep, _joined_factors([layer]))
            forwards[layer] = partial(_beside_base, weight=layer.weight, bias=layer.bias, down=down, up=up)
    return forwards


def copied_bytes(model: nn.Module, copies: bool = True) -> int:
    """The memory that `decoding_linears` takes, or slightly more."""
    products = _copied_products(model) if copies else []
    copied = {layer for layers in products for layer in layers}
    total = sum(layer.weight.numel() * _dtype(layer).itemsize for layer in copied)
    for layers in [*products, *([layer] for layer in _layers(model) if layer not in copied)]:
        if rank := sum(len(factors(layer)[0]) for layer in layers if _has_adapter(layer)):
            sides = layers[0].weight.shape[1] + sum(len(layer.weight) for layer in layers)
            total += (rank + TILE) * sides * _dtype(layers[0]).itemsize
    return total


def _copied_products(model: nn.Module) -> list[list[Any]]:
    """The layers that decode faster from a copy of their weights, grouped into lists that can be one product."""

    def needs_copy(layer: Any) -> bool:
        is_merged = _has_adapter(layer) and _can_merge(layer)
        return is_merged or _dtype(layer) != layer.weight.dtype or _suits_onednn(layer)

    def is_small(layer: Any) -> bool:
        return layer.weight.is_cuda and layer.weight.numel() <= MOST_WEIGHTS_TO_JOIN

    alone, products = dict.fromkeys(layer for layer in _layers(model) if needs_copy(layer) or is_small(layer)), []
    for module, names in product(model.modules(), SIBLINGS):
        children = dict(module.named_children())
        layers: list[Any] = [children.get(name) for name in names]
        if all(layer in alone for layer in layers) and len(set(map(_kind, layers))) == 1:
            products.append(layers)
            for layer in layers:
                alone.pop(layer, None)
    return products + [[layer] for layer in alone if needs_copy(layer) or _has_adapter(layer)]


def _layers(model: nn.Module) -> list[Any]:
    """The linear layers, with or without LoRA, that can be replaced: those with no hooks or patched `forward`."""

    def below(module: nn.Module) -> list[Any]:
        # Other kinds of adapter, and forward pre-hooks, may change a weight during a call.
        is_linear = isinstance(module, nn.Linear | lora.Linear)
        if is_altered(module) if is_linear else isinstance(module, BaseTunerLayer):
            return []
        if type(module) is nn.Linear or has_simple_adapter(module):
            return [module]
        return [layer for child in module.children() for layer in below(child)]

    # Sharded weights are whole only while their layer runs.
    return [] if is_sharded(model) else below(model)


def _has_adapter(layer: nn.Module) -> bool:
    return isinstance(layer, lora.Linear)


def _autocast_dtype(layer: Any) -> torch.dtype | None:
    device = layer.weight.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and layer.weight.dtype != torch.float64 else None


def _dtype(layer: Any) -> torch.dtype:
    """The dtype in which the layer multiplies."""
    return _autocast_dtype(layer) or layer.weight.dtype


def _can_merge(layer: Any) -> bool:
    """Merge only if everything is in fp32. In 16 bits, the small update of a new adapter would be rounded away."""
    weights = layer.weight, *(factors(layer)[:2] if _has_adapter(layer) else ())
    return {_dtype(layer), *(weight.dtype for weight in weights)} == {torch.float32}


def _suits_onednn(layer: Any) -> bool:
    return layer.weight.numel() >= FEWEST_WEIGHTS_FOR_ONEDNN and onednn.suits(layer.weight)


def _onednn_forward(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if _has_adapter(layer):
        down, up, scale = factors(layer)
        outputs = onednn.Linear.apply(rows, layer.weight, layer.bias, down, up * scale)
    else:
        outputs = onednn.Linear.apply(rows, layer.weight, layer.bias, None, None)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _autocast_forward(layer: Any, inputs: Tensor) -> Tensor:
    (down, up, scale), dtype = factors(layer), _dtype(layer)
    return _beside_base(inputs, layer.weight, layer.bias, down.to(dtype), up.to(dtype), scale)


def _beside_base(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float = 1.0
) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).to(down.dtype)
    outputs = F.linear(rows, weight, bias).addmm_(rows @ down.T, up.T, alpha=scale)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _inside_base(inputs: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor) -> Tensor:
    """A linear layer with LoRA, where the LoRA A matrices are appended to `weight` as its last rows."""
    outputs, narrow = F.linear(inputs.reshape(-1, inputs.shape[-1]), weight, bias).tensor_split([len(up)], dim=1)
    return outputs.addmm_(narrow, up.T).view(*inputs.shape[:-1], len(up))


def _kind(layer: Any) -> tuple[object, ...]:
    return layer.weight.shape[1], layer.weight.dtype, layer.weight.device, layer.bias is None


def _merged_weight(layer: Any) -> Tensor:
    if not _has_adapter(layer):
        return layer.weight
    down, up, scale = factors(layer)
    return torch.addmm(layer.weight, up, down, alpha=scale)


def _joined_factors(layers: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The A and B matrices of one adapter that gives the concatenated outputs of the adapters of `layers`."""
    downs, ups, dtype = [], [], _dtype(layers[0])
    for layer in layers:
        down, up, scale = factors(layer) if _has_adapter(layer) else (layer.weight[:0], layer.weight[:, :0], 1.0)
        downs.append(down.to(dtype))
        ups.append((up * scale).to(dtype))
    spare = -sum(map(len, downs)) % TILE
    return F.pad(torch.cat(downs), (0, 0, 0, spare)), F.pad(torch.block_diag(*ups), (0, spare))


def _on_copies(layers: Sequence[Any], rows: int, keep: Keep) -> Callable[[Tensor], Tensor]:
    """A function that computes the concatenated outputs of `layers`, from copies of their weights."""
    dtype, merges = _dtype(layers[0]), all(map(_can_merge, layers))
    weights = [(_merged_weight(layer) if merges else layer.weight).to(dtype) for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    if not merges and any(map(_has_adapter, layers)):
        down, up = _joined_factors(layers)
        bias = None if bias is None else keep(F.pad(bias, (0, len(down))))
        return partial(_inside_base, weight=keep(torch.cat([*weights, down])), bias=bias, up=keep(up))
    weight = torch.cat(weights) if layers[1:] else weights[0]
    if weight.numel() >= FEWEST_WEIGHTS_FOR_ONEDNN and onednn.suits(weight):
        return partial(onednn_linear, weight=onednn_layout(weight, rows), bias=bias)
    return partial(F.linear, weight=keep(weight), bias=None if bias is None else keep(bias))


class _Joint:
    """Runs sibling layers as one product. The first layer to be called computes it, and the others take their parts."""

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
