"""The two ways in which whole weights reach a server."""

import socket
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import torch
from safetensors.torch import save_file

from grpo_lightning.engines.server.background import in_background
from grpo_lightning.engines.server.client import Client, ServerError, ServerUnavailable
from grpo_lightning.engines.server.groups import TIMEOUT, GlooGroup, Group, NCCLGroup
from grpo_lightning.weight_sync.buckets import Bucket

T = TypeVar("T")


class Channel(Protocol):
    def send(self, buckets: Iterable[Bucket]) -> None: ...

    def close(self) -> None: ...


class BroadcastChannel:
    """vLLM's native transfer: HTTP announces each bucket, and a process group carries it."""

    def __init__(self, client: Client, backend: str, device: torch.device, port: int) -> None:
        self._client = client
        host, port = _address_facing(client.url, port)
        size = client.get("/get_world_size")["world_size"] + 1

        def join() -> Group:
            return GlooGroup(host, port, 0, size) if backend == "gloo" else NCCLGroup(host, port, size, device)

        rendezvous = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        self._group = self._together(join, "/init_weight_transfer_engine", {"init_info": rendezvous})

    def send(self, buckets: Iterable[Bucket]) -> None:
        # A crashed trainer may have left an update open. The only way to abort that update is an invalid request.
        try:
            self._client.post("/start_weight_update")
        except ServerError:
            with suppress(ServerError):
                self._client.post("/update_weights", {"update_info": {"abort": True}})
            self._client.post("/start_weight_update")
        for bucket in buckets:
            self._send_bucket(bucket)
        self._client.post("/finish_weight_update")

    def _send_bucket(self, bucket: Bucket) -> None:
        manifest = {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for _, weight in bucket],
            "shapes": [list(weight.shape) for _, weight in bucket],
        }

        def broadcast() -> None:
            for _, weight in bucket:
                self._group.broadcast(weight)

        try:
            self._together(broadcast, "/update_weights", {"update_info": manifest})
        except ServerError:
            self.close()  # Close at once: a broadcast that waits for a dead server would block every later GPU sync.
            raise

    def _together(self, work: Callable[[], T], route: str, body: dict[str, Any]) -> T:
        """Run `work` and the server's `route` at the same time, with a timeout: either can hang if the other fails."""
        ours, theirs = in_background(work), in_background(lambda: self._client.post(route, body))
        halves: list[Future[Any]] = [ours, theirs]
        wait(halves, return_when=FIRST_COMPLETED)
        wait(halves, TIMEOUT.total_seconds(), FIRST_EXCEPTION)
        if theirs.done():
            theirs.result()
        try:
            result = ours.result(timeout=0)
        except Exception as error:
            raise ServerUnavailable(f"Sending weights to {self._client.url} failed: {error!r}.") from error
        theirs.result()
        return result

    def close(self) -> None:
        self._group.close()


class FolderChannel:
    """Sends weights as one file per bucket, in a folder that the server can read."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder

    def send(self, buckets: Iterable[Bucket]) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            Path(folder).chmod(self._folder.stat().st_mode)
            for number, bucket in enumerate(buckets):
                # safetensors refuses views that share their storage, as the weights under ZeRO-1 and 2 do.
                weights = {
                    name: weight.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, weight in bucket
                }
                save_file(weights, Path(folder, f"model-{number}.safetensors"))
                del weights
            self._client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})

    def close(self) -> None:
        """Nothing stays open."""


def _address_facing(url: str, port: int) -> tuple[str, int]:
    """The trainer's address as the server sees it, and `port`, or a free port if `port` is 0."""
    parts = urlsplit(url)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((parts.hostname, parts.port or 80))  # Only looks the route up: nothing is sent.
        host = route.getsockname()[0]
    with socket.create_server((host, port)) as listener:
        return host, listener.getsockname()[1]
