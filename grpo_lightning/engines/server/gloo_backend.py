"""Runs inside a vLLM server on CPUs: a `gloo` backend behind the routes that use NCCL on GPUs."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from grpo_lightning.engines.server.groups import GlooGroup


class Extension:
    """An empty class. Naming it in `--worker-extension-cls` makes each worker import and register this backend."""


@dataclass
class Rendezvous:
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int


@dataclass
class Manifest:
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class GlooBackend(WeightTransferEngine):
    init_info_cls: Any = Rendezvous
    update_info_cls: Any = Manifest

    def init_transfer_engine(self, init_info: Rendezvous) -> None:
        parallel = self.parallel_config
        rank = init_info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._group: Any = GlooGroup(init_info.master_address, init_info.master_port, rank, init_info.world_size)

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Receive the weights. The base class also waits for an accelerator, which a CPU server does not have."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Manifest) -> None:
        for name, dtype, shape in zip(update_info.names, update_info.dtype_names, update_info.shapes, strict=True):
            weight = torch.empty(shape, dtype=getattr(torch, dtype))
            self._group.broadcast(weight)
            self.model.load_weights([(name, weight)])

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._group = None


WeightTransferEngineFactory.register_engine("gloo", GlooBackend)
