"""Gradient checkpointing that recomputes a layer exactly as it first ran.

The checkpointing in transformers works only in train mode, where dropout is on. It also recomputes with the attention
implementation that is set during the backward pass, which may differ from that of the forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_lightning._common.models import causal_lm
from grpo_lightning._common.modes import evaluating, replaced_forwards, without_cudnn_attention
from grpo_lightning._compat.transformers import attention_implementation, attention_of, layer_class_names


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The model's decoder layers."""
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    names = layer_class_names(causal_lm(model))
    return layers or [module for module in model.modules() if type(module).__name__ in names]


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Forward passes in this context keep only each layer's inputs."""
    config = causal_lm(model).config.get_text_config()

    def checkpointed(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attention = attention_of(config)
        stand_ins = {inner: inner.forward for inner in layer.modules() if "forward" in vars(inner)}

        @without_cudnn_attention()
        def run(*inputs: Any) -> Any:
            with evaluating(layer), attention_implementation(config, attention), replaced_forwards(stand_ins):
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    with replaced_forwards({layer: partial(checkpointed, layer, layer.forward) for layer in repeated_layers(model)}):
        yield
