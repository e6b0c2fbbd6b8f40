"""Finds the model that a callback works on."""

from operator import attrgetter

import lightning as L
from torch import nn


def model_at(pl_module: L.LightningModule, model_attr: str) -> nn.Module:
    """The model at the attribute `model_attr` of `pl_module`. `model_attr` may be a dotted path."""
    try:
        model = attrgetter(model_attr)(pl_module)
    except AttributeError:
        model = None
    if not isinstance(model, nn.Module):
        raise AttributeError(
            f"{type(pl_module).__name__} has no model at `{model_attr}`. Set the callback's `model_attr` to one of"
            f" {[name for name, _ in pl_module.named_children()]}."
        )
    return model
