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
    """Disables the adapters by setting only the flag that their layers read.

    PEFT's `disable_adapter` also freezes the adapters, and FSDP2 may then treat them as frozen for the rest of the run.
    On exit, it unfreezes all adapters, even those that were frozen before.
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
