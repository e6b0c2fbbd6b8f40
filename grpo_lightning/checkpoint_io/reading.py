"""Reads any checkpoint in one process, with no Trainer."""

import os
import pickle
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from grpo_lightning._compat.lightning import is_local, load_remote
from grpo_lightning.checkpoint_io import files


def read_checkpoint(path: str | os.PathLike[str], rank: int = 0) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, with unsharded weights in its `state_dict`.

    ZeRO-3 saves the callbacks' states once for each rank. `rank` chooses which of them to read.
    """
    if not is_local(path):
        return load_remote(os.fspath(path))
    path = Path(path).expanduser()
    checkpoint, kind = read_header(path, rank), files.kind_of(path)
    if kind == files.UNSHARDED:
        return checkpoint
    return checkpoint | {"state_dict": _deepspeed_weights(path) if kind == files.DEEPSPEED else _fsdp_weights(path)}


def read_header(path: str | os.PathLike[str], rank: int = 0) -> dict[str, Any]:
    """Read a checkpoint, but not its sharded weights. This is fast, because tensors are memory-mapped."""
    if not is_local(path):
        return load_remote(os.fspath(path))
    file = path = Path(path).expanduser()
    if (kind := files.kind_of(path)) is None:
        raise FileNotFoundError(f"There is no checkpoint at {path}. Give a .ckpt file, or a sharded .ckpt folder.")
    if kind == files.DEEPSPEED:
        if find_spec("deepspeed") is None:
            raise ImportError(f"{path} is a DeepSpeed checkpoint. To read it: pip install deepspeed")
        file = next(path.glob(f"*/zero_pp_rank_{rank}_*model_states.pt"), min(path.glob("*/*model_states.pt")))
    elif kind == files.FSDP:
        file = path / files.SEALS[kind]
    try:
        return torch.load(file, map_location="cpu", weights_only=kind != files.DEEPSPEED, mmap=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint of GRPOModule. Use another checkpoint.") from error


def _deepspeed_weights(folder: Path) -> dict[str, Any]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(str(folder), exclude_frozen_parameters=True)


def _fsdp_weights(folder: Path) -> dict[str, Any]:
    stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = {
        name.removeprefix("state_dict."): torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stored.items()
        if name.startswith("state_dict.")
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        dcp.load({"state_dict": weights}, checkpoint_id=folder, no_dist=True)
    return weights
