"""Layers that carry a state from token to token, such as convolutions, the delta rule and Mamba.

The model's own code runs these layers. It gets the starting state in a cache object, and writes the new state there.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer
from typing_extensions import override

from grpo_lightning._common.models import causal_lm
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import ranks_sharing

# Each key is the name of an attribute of transformers' cache, and an index into it. Each tensor is [sequences, ...].
State = dict[tuple[str, int], Tensor]

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
ATTENTION_KINDS = {"full_attention", "sliding_attention"}


class Mixer:
    """The module of a recurrent layer that mixes tokens. All `ranks` must run it the same number of times."""

    def __init__(self, module: Any, number_of_states: int, ranks: Ranks) -> None:
        self.module, self._forward, self._number_of_states = module, module.forward, number_of_states
        self._argument, self.ranks = _cache_argument(module.forward), ranks

    def run(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """Run `inputs` [sequences, tokens, width] from `state`. With one token, `state` may be changed in place."""
        layer = _Layer(state, self._number_of_states)
        outputs = self._forward(inputs, **{self._argument: Cache(layers=[layer] * (self.module.layer_idx + 1))})
        return outputs, layer.state


def recurrent_layers(config: Any) -> dict[int, Any]:
    """The cache layer that transformers would create for each recurrent layer, by layer index."""
    if set(getattr(config, "layer_types", None) or ()) <= ATTENTION_KINDS:
        return {}
    layers = enumerate(DynamicCache(config=config).layers)
    return {number: layer for number, layer in layers if isinstance(layer, LinearAttentionLayer)}


def find_mixers(model: nn.Module) -> list[Mixer]:
    """The innermost modules that have a recurrent layer's `layer_idx`, take a cache and contain a convolution."""
    trunk = causal_lm(model).get_decoder()
    if not (layers := recurrent_layers(trunk.config)):
        return []
    ranks = ranks_sharing(model)

    def below(module: Any) -> list[Mixer]:
        if inner := [mixer for child in module.children() for mixer in below(child)]:
            return inner
        if getattr(module, "layer_idx", None) not in layers or not _cache_argument(module.forward):
            return []
        has_convolution = any(isinstance(part, nn.Conv1d) for part in module.modules())
        return [Mixer(module, layers[module.layer_idx].number_of_states, ranks)] if has_convolution else []

    return below(trunk)


def _cache_argument(forward: Callable[..., Any]) -> str:
    return next((name for name in CACHE_ARGUMENTS if name in inspect.signature(forward).parameters), "")


class _Layer(LinearAttentionLayer):
    """A cache layer that replaces its state. The base class overwrites it, but the backward pass still needs it."""

    def __init__(self, state: State, number_of_states: int) -> None:
        super().__init__(number_of_states=number_of_states)
        self.state: State = {}
        for (kind, number), tensor in state.items():
            self._set(kind, number, tensor)

    @override
    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **kwargs: Any
    ) -> Tensor:
        if (before := self.conv_states[state_idx]) is None:
            before = conv_states.new_zeros(*conv_states.shape[:-1], conv_kernel_size or conv_states.shape[-1])
        whole = torch.cat([before, conv_states], dim=-1)
        self._set("conv_states", state_idx, whole[..., -before.shape[-1] :].clone())
        return whole

    @override
    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self._set("recurrent_states", state_idx, recurrent_states)
        return recurrent_states

    @override
    def increase_count(self, state_idx: int) -> None:
        """Do nothing: the count is a tensor on the host, which a CUDA graph cannot update."""

    def _set(self, kind: str, number: int, tensor: Tensor) -> None:
        self.state[kind, number] = getattr(self, kind)[number] = tensor
        self.has_previous_state[number] = True
