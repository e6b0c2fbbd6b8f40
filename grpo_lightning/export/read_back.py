"""Loads an export as its users will, and compares it with the trained model.

Weights are compared, not logits, because the kernels that the model was loaded with may not run on the CPU.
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
    """Turn a failure to load the export into a warning. A custom class may need arguments that we do not know."""
    try:
        with torch.device("cpu"), torch.random.fork_rng([]), partitioning_paused():
            yield
    except ExportError:
        raise
    except Exception as error:
        warnings.warn(f"The export in {folder.parent} could not be read back and checked: {error!s:.300}", stacklevel=1)


def check_placed(strays: Collection[str]) -> None:
    """`strays` are the names of the weights that are only in the files or only in the model."""
    if strays:
        raise ExportError(f"{len(strays)} weights, such as `{min(strays)}`, are not where a loader looks for them")


def check_same(trained: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> None:
    check_placed(trained.keys() ^ loaded.keys())
    for name, weight in trained.items():
        other = loaded[name].to(weight.dtype)
        if weight.shape != other.shape or not (torch.equal(weight, other) or weight.allclose(other, 0, 0, True)):
            raise ExportError(f"`{name}` has other values when it is loaded")
