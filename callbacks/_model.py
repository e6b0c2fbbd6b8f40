"""Finds the model that a callback is about."""

from operator import attrgetter

import lightning as L
from torch import nn


def model_at(pl_module: L.LightningModule, model_attr: str) -> nn.Module:
    """`model_attr` may be a dotted path."""
    try:
        model = attrgetter(model_attr)(pl_module)
    except AttributeError:
        model = None
    if not isinstance(model, nn.Module):
        raise AttributeError(
            f"{type(pl_module).__name__} has no model at `{model_attr}`. Give the callback `model_attr`, one of:"
            f" {[name for name, _ in pl_module.named_children()]}."
        )
    return model
