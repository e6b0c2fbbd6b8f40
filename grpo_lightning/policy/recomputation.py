"""Gradient checkpointing that recomputes a layer exactly as it first ran.

transformers' own works only in train mode, where dropout is on, and recomputes with whatever attention is set when
backward runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_lightning.modes import evaluating, replaced_forwards, without_cudnn_attention
from grpo_lightning.policy.attention import attention_implementation
from grpo_lightning.policy.split import causal_lm


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The model's decoder layers."""
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    names = causal_lm(model)._no_split_modules or ()
    return layers or [module for module in model.modules() if type(module).__name__ in names]


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Forward passes in this context keep only each layer's inputs."""
    config = causal_lm(model).config.get_text_config()

    def checkpointed(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attention = config._attn_implementation
        stand_ins = {inner: inner.forward for inner in layer.modules() if "forward" in vars(inner)}

        @without_cudnn_attention()
        def run(*inputs: Any) -> Any:
            with evaluating(layer), attention_implementation(config, attention), replaced_forwards(stand_ins):
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    with replaced_forwards({layer: partial(checkpointed, layer, layer.forward) for layer in repeated_layers(model)}):
        yield
