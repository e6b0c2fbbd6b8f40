"""Reads the optimizer's state from any kind of checkpoint, unsharded and keyed by parameter name."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from grpo_lightning._compat.deepspeed import merge_partitions
from grpo_lightning.checkpoint_io import files


class OptimizerState(NamedTuple):
    """A checkpoint's optimizer state.

    Attributes:
        rates: The learning rate of each parameter group.
        of: Takes a parameter's name and returns its state, such as Adam's moments. It reads on demand, because the
            state of all parameters may not fit in memory.
    """

    rates: list[float | None]
    of: Callable[[str], dict[str, Any]]


def read_optimizer_state(path: Path, checkpoint: dict[str, Any], names: Sequence[str]) -> OptimizerState:
    """`names` lists the parameters in the optimizer's order. An unsharded checkpoint stores only their positions."""
    if (kind := files.kind_of(path)) != files.UNSHARDED:
        return _of_zero3(path) if kind == files.DEEPSPEED else _of_fsdp(path)
    saved, numbers = checkpoint["optimizer_states"][0], {name: number for number, name in enumerate(names)}
    return OptimizerState(_rates(saved), lambda name: saved["state"].get(numbers[name], {}))


def _rates(saved: dict[str, Any]) -> list[float | None]:
    return [group.get("lr") for group in saved["param_groups"]]


def _of_zero3(folder: Path) -> OptimizerState:
    """ZeRO-3 stores the moments in the same flat layout as the weights, so DeepSpeed's weight merging works on them."""
    from deepspeed.utils import zero_to_fp32

    tag = str(folder / (folder / files.SEALS[files.DEEPSPEED]).read_text().strip())
    loaded = (torch.load(file, "cpu", weights_only=False, mmap=True) for file in zero_to_fp32.get_optim_files(tag))
    by_rank = [one["optimizer_state_dict"]["optimizer_state_dict"] for one in loaded]
    flats = [[state for _, state in sorted(own["state"].items())] for own in by_rank]
    layout = zero_to_fp32.parse_model_states(zero_to_fp32.get_model_state_files(tag))
    first = flats[0][0] if flats[0] else {}
    moments = {
        key: merge_partitions([[state[key] for state in own] for own in flats], layout)
        for key, value in first.items()
        if isinstance(value, Tensor) and value.ndim
    }
    return OptimizerState(
        _rates(by_rank[0]), lambda name: first | {key: merged[name].contiguous() for key, merged in moments.items()}
    )


def _of_fsdp(folder: Path) -> OptimizerState:
    reader = dcp.FileSystemReader(folder)
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata

    def read(prefix: str) -> dict[str, Any]:
        own = {key: entry for key, entry in stored.items() if key.rpartition(".")[0] == prefix}
        values = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
            for key, entry in own.items()
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            dcp.load(values, storage_reader=reader, no_dist=True)
        return {key.rpartition(".")[2]: value for key, value in values.items()}

    groups = {key.split(".")[2] for key in stored if key.startswith("optimizer_0.param_groups.")}
    rates = [read(f"optimizer_0.param_groups.{number}").get("lr") for number in range(len(groups))]
    return OptimizerState(rates, lambda name: read(f"optimizer_0.state.{name}"))
