"""Reads any checkpoint in one process, with no Trainer."""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from grpo_lightning._compat.lightning import is_local, load_remote
from grpo_lightning.checkpoint_io import files


def read_checkpoint(path: str | os.PathLike[str], rank: int = 0) -> dict[str, Any]:
    """The checkpoint, on the CPU, with whole weights in its `state_dict`. ZeRO-3 has callback states per `rank`."""
    if not is_local(path):
        return load_remote(os.fspath(path))
    path = Path(path).expanduser()
    kind = files.kind_of(path)
    if kind == files.DEEPSPEED:
        return _read_deepspeed(path, rank)
    if kind == files.FSDP:
        return _read_fsdp(path)
    if kind is None:
        raise FileNotFoundError(f"There is no checkpoint at {path}. Give a .ckpt file, or a sharded .ckpt folder.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint of GRPOModule. Use another one.") from error


def _read_deepspeed(folder: Path, rank: int) -> dict[str, Any]:
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError as error:
        raise ImportError(f"{folder} is a DeepSpeed checkpoint. To read it: pip install deepspeed") from error

    states = [*folder.glob(f"*/zero_pp_rank_{rank}_*model_states.pt"), min(folder.glob("*/*model_states.pt"))]
    checkpoint = torch.load(states[0], map_location="cpu", weights_only=False, mmap=True)
    weights = get_fp32_state_dict_from_zero_checkpoint(str(folder), exclude_frozen_parameters=True)
    return checkpoint | {"state_dict": weights}


def _read_fsdp(folder: Path) -> dict[str, Any]:
    stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = {
        name.removeprefix("state_dict."): torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stored.items()
        if name.startswith("state_dict.")
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        dcp.load({"state_dict": weights}, checkpoint_id=folder, no_dist=True)
    checkpoint = torch.load(folder / files.SEALS[files.FSDP], map_location="cpu", weights_only=True, mmap=True)
    return checkpoint | {"state_dict": weights}
