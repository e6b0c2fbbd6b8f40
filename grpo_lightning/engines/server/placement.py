"""Keeps the server and the trainer off each other's GPUs."""

import logging
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from grpo_lightning.engines.server.client import ServerError

log = logging.getLogger(__name__)

# `serve` lists its GPUs' UUIDs here. A server reports its variables that start with CUDA, but no other GPU identity.
UUIDS_VARIABLE = "CUDA_UUIDS_FOR_GRPO_LIGHTNING"


class GPU(NamedTuple):
    """A GPU. `name` is its entry in CUDA_VISIBLE_DEVICES, which is meaningful only on its `host`."""

    uuid: str
    name: str
    host: str

    @classmethod
    def at(cls, index: int) -> "GPU":
        return cls(f"GPU-{torch.cuda.get_device_properties(index).uuid}", visible_name(index), socket.gethostname())


def visible_name(index: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible[index] if any(visible) and index < len(visible) else str(index)


def server_devices(given: Sequence[int] | None, training: Iterable[int] = ()) -> list[int]:
    """The server's GPUs: `given`, or else the last GPU that does not train, or else the last GPU."""
    everything = range(torch.cuda.device_count())
    return list(given or [max(set(everything) - set(training) or everything)])


def check_apart(gpus: Sequence[GPU], server_info: Mapping[str, Any], is_local: bool, uses_nccl: bool) -> None:
    """Raise or warn if the server runs on one of the trainer's `gpus`.

    Only an equal UUID is proof. An equal index gets a warning, because each container numbers its GPUs from 0.
    """
    variables = dict(re.findall(r"^(\w+)=(.*)$", server_info.get("system_env", {}).get("env_vars") or "", re.MULTILINE))
    listed = variables.get(UUIDS_VARIABLE) or variables.get("CUDA_VISIBLE_DEVICES") or ""
    size = server_info["vllm_config"]["parallel_config"]["world_size"]
    taken = listed.split(",")[:size] if listed else [str(index) for index in range(size)]
    certain = [rank for rank, gpu in enumerate(gpus) if gpu.uuid in taken]
    likely = [rank for rank, gpu in enumerate(gpus) if is_local and gpu.host == gpus[0].host and gpu.name in taken]
    if not (shared := certain or likely):
        return
    problem = (
        f"The server {'runs' if certain else 'seems to run'} on GPU {gpus[shared[0]].name}, on which rank {shared[0]}"
        " trains. NCCL cannot send weights within one GPU, and the server takes most of that GPU's memory. Leave the"
        " GPU out of the Trainer's `devices` (the default is all GPUs), or use VLLMEngine to generate on the GPUs"
        " that train."
    )
    if certain and uses_nccl:
        raise SharedGPUError(problem)
    log.warning(problem)


class SharedGPUError(ServerError):
    """The server and the trainer share a GPU. This is reported without the advice to start the server again."""
