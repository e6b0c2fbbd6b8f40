"""PEFT's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from grpo_lightning._compat.library import Library

peft = Library("peft")


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Sets only the flag that the layers read.

    PEFT's own switch also freezes the adapters, which FSDP2 can remember for good, and comes back with every one of
    them unfrozen.
    """
    adapted: list[Any] = [one for one in model.modules() if isinstance(one, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    enabled = [layer for layer in adapted if not layer.disable_adapters]
    try:
        for layer in enabled:
            peft.set(layer, _disable_adapters=True)
        yield
    finally:
        for layer in enabled:
            peft.set(layer, _disable_adapters=False)
