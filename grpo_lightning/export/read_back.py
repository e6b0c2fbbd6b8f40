"""Compares an export, as its users will load it, with what was trained.

It compares weights and not logits, because the kernels that a model was loaded with may not run on the CPU.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from grpo_lightning.distributed.zero import partitioning_paused


class ExportError(RuntimeError):
    """The files that were written do not hold the trained model."""


@contextmanager
def reading_back(folder: Path) -> Iterator[None]:
    """A model that cannot be loaded here, such as a class with arguments of its own, is exported with a warning."""
    try:
        with torch.device("cpu"), torch.random.fork_rng([]), partitioning_paused():
            yield
    except ExportError:
        raise
    except Exception as error:
        warnings.warn(f"The export in {folder.parent} could not be read back and checked: {error!s:.300}", stacklevel=1)


def check_placed(strays: Collection[str]) -> None:
    """`strays` are the weights that a loader found only in the files, or only in the model."""
    if strays:
        raise ExportError(f"{len(strays)} weights, such as `{min(strays)}`, are not where a loader looks for them")


def check_same(trained: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> None:
    check_placed(trained.keys() ^ loaded.keys())
    for name, weight in trained.items():
        other = loaded[name].to(weight.dtype)
        if weight.shape != other.shape or not (torch.equal(weight, other) or weight.allclose(other, 0, 0, True)):
            raise ExportError(f"`{name}` has other values when it is loaded")
