"""The process groups that carry weights from the trainer, rank 0, to a server's workers."""

import socket
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

TIMEOUT = timedelta(minutes=5)


class Group(Protocol):
    def broadcast(self, tensor: Tensor) -> None: ...

    def close(self) -> None: ...


class GlooGroup:
    """The group for CPUs. The trainer and the server both use this class."""

    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        # Bind the socket here, because by default the store would listen on every interface.
        listener = socket.create_server((host, port)).detach() if rank == 0 else None
        store = dist.TCPStore(host, port, size, rank == 0, TIMEOUT, master_listen_fd=listener, use_libuv=False)
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, TIMEOUT)

    def broadcast(self, tensor: Tensor) -> None:
        self._group.broadcast([tensor.cpu().contiguous()]).wait()

    def close(self) -> None:
        self._group = None


class NCCLGroup:
    """The trainer's end of vLLM's own `nccl` backend."""

    def __init__(self, host: str, port: int, size: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        # A separate stream, so that only the sending thread waits for the transfer.
        self._device, self._stream = device, torch.cuda.Stream(device)
        with torch.cuda.device(device):
            self._communicator = stateless_init_process_group(host, port, 0, size, device.index)

    def broadcast(self, tensor: Tensor) -> None:
        with torch.cuda.device(self._device):
            tensor = tensor.to(self._device).contiguous()
            self._stream.wait_stream(torch.cuda.default_stream())
            self._communicator.broadcast(tensor, src=0, stream=self._stream)
            self._stream.synchronize()

    def close(self) -> None:
        self._communicator.destroy()
