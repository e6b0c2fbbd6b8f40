"""An engine that talks to a stock `vllm serve`, and outlasts its restarts."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from typing_extensions import override

from grpo_lightning._common.arguments import require_number
from grpo_lightning._common.lazy import jsonargparse
from grpo_lightning._common.models import causal_lm
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.engines import vllm_images as images
from grpo_lightning.engines import vllm_rules as rules
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Engine, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.server.background import in_background
from grpo_lightning.engines.server.client import Client, ServerError, ServerUnavailable
from grpo_lightning.engines.server.command import ServeOptions
from grpo_lightning.engines.server.placement import GPU, SharedGPUError
from grpo_lightning.engines.server.session import Abilities, Session
from grpo_lightning.weight_sync.adapter import Adapter
from grpo_lightning.weight_sync.buckets import Buckets
from grpo_lightning.weight_sync.receiver import WeightReceiver

log = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 3


class VLLMServerEngine(Engine, WeightReceiver):
    """Generates on a vLLM server, which `grpo-lightning serve` starts. Only the first rank talks to it.

    Args:
        url: The server's address.
        overlap: Generate the next rollout while training on this one. It is then one step stale.
        api_key: The server's key. Defaults to VLLM_API_KEY. It is never logged or saved.
        model: The name that the server has for the model, if that is not the policy's.
        shared_folder: A folder that both sides see, for adapters. Not needed if the server is on this machine.
        timeout: Seconds to wait for the server to come up, at the start and after a failure.
        request_timeout: Seconds that one generation or one request of a push may take.
        group_port: The port on this machine through which whole weights travel. 0 takes a free one.
        devices: For `serve`: the server's GPUs, by default the last that does not train. Several share the model.
        gpu_memory_utilization: For `serve`: the share of each GPU that it takes.
        max_model_len: For `serve`: the most tokens in a prompt and its completion. Defaults to the model's limit.
        serve_args: For `serve`: more arguments of `vllm serve`.
    """

    is_the_policy = False
    takes_images = True

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        overlap: bool = False,
        api_key: "jsonargparse.typing.SecretStr | None" = None,
        model: str | None = None,
        shared_folder: str | None = None,
        timeout: float = 240.0,
        request_timeout: float = 1500.0,
        group_port: int = 0,
        devices: list[int] | None = None,
        gpu_memory_utilization: float = 0.9,
        max_model_len: int | None = None,
        serve_args: list[str] | None = None,
    ) -> None:
        require_number("timeout", timeout, minimum=0)
        require_number("request_timeout", request_timeout, above=0)
        if any(argument.replace("_", "-").startswith("--api-key") for argument in serve_args or ()):
            raise ValueError("`serve_args` are printed and saved. Give the key as VLLM_API_KEY or `api_key` instead.")
        self._client = Client.of(url, api_key, request_timeout)
        url, self._api_key = self._client.url, self._client.api_key
        self._serving = ServeOptions(url, model, devices, gpu_memory_utilization, max_model_len, serve_args or [])
        self._folder = None if shared_folder is None else Path(shared_folder).expanduser()
        self._timeout, self._group_port = timeout, group_port
        self.overlap = overlap
        self._expected: tuple[Sampling, int] | None = None
        self._base_options: Mapping[str, Any] = {}
        self._abilities: Abilities | None = None
        self._session: Any = None
        self._connections = 0
        self._in_flight: list[Future[list[Completion]]] = []

    @override
    def expect(self, sampling: Sampling, longest_sequence: int) -> None:
        self._expected = sampling, longest_sequence
        rules.check_can_suppress(sampling)

    @override
    def locate_base(self, options: Mapping[str, Any]) -> None:
        self._base_options = options

    @override
    def start(self, model: nn.Module, dtype: torch.dtype, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        device = causal_lm(model).device
        self._gpus = ranks.gather(GPU.at(device.index)) if device.type == "cuda" else []
        self.reads_images, self._settings = self.vision is not None, {}
        if self.vision is not None:
            changed = images.changed_settings(self.vision.processor, causal_lm(model).name_or_path, self._base_options)
            self._settings = changed | self.vision.options
        self._command = self._serving.command(model, dtype, bool(self._gpus), self._settings)
        self._retrying(lambda: self._check(*self._expected) if self._expected else None)

    @override
    def stop(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session, self._abilities, self._in_flight = None, None, []

    # Generating.

    @override
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[Completion]:
        return self.submit(requests, sampling, stop_ids)()

    @override
    def submit(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Callable[[], list[Completion]]:
        if self._push_if_stale is None:
            self.refresh()  # Which explains what is missing.
        ending = Ending(stop_ids, sampling, self.tokenizer)
        shares = self._ranks.gather(list(requests))
        everything = [request for share in shares for request in share]

        def launch() -> tuple[int, Any]:
            self._check(sampling, rules.longest(everything, sampling))
            wait(self._in_flight)  # Weights must not change under a running generation.
            self._on_first_rank(lambda: self._session.check_is_current())
            self.refresh()
            session = self._session
            if session is not None:
                self._in_flight = [in_background(lambda: session.complete(everything, sampling, ending))]
            return self._connections, next(iter(self._in_flight), None)

        launched = self._retrying(launch)

        def collect() -> list[Completion]:
            connection, job = launched
            if connection != self._connections:  # Reconnecting has aborted it.
                _, job = launch()
            return self._on_first_rank(lambda: job.result())

        counts = [sum(len(request.seeds) for request in share) for share in shares]
        return lambda: self._retrying(collect)[sum(counts[: self._ranks.rank]) :][: counts[self._ranks.rank]]

    def _check(self, sampling: Sampling, longest_sequence: int) -> None:
        assert self._abilities is not None
        rules.check_length(longest_sequence, self._abilities.max_model_len)
        self._on_first_rank(lambda: self._session.check_sampling(sampling))

    # Receiving weights.

    @override
    def load_weights(self, stream: Buckets) -> None:
        buckets = iter(stream)

        def send() -> None:
            try:
                self._session.load_weights(buckets)
            except ServerError:
                deque(buckets, maxlen=0)  # The other ranks are still gathering them.
                raise

        if self._ranks.rank:
            deque(buckets, maxlen=0)
        self._on_first_rank(send)

    @override
    def load_adapter(self, adapter: Adapter) -> None:
        self._on_first_rank(lambda: self._session.load_adapter(adapter))

    @override
    def reset_prefix_cache(self) -> None:
        self._on_first_rank(lambda: self._session.reset_prefix_cache())

    # Staying connected. All ranks learn of a failure, because all take part in the push that follows it.

    def _retrying(self, work: Callable[[], T]) -> T:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                if self._abilities is None:
                    self._connect()
                return work()
            except ServerError as error:
                self.stop()
                if isinstance(error, SharedGPUError):
                    raise
                if attempt == ATTEMPTS or not isinstance(error, ServerUnavailable):
                    fix = f"Start the server with `grpo-lightning serve --config YOUR_CONFIG`, or:\n{self._command}"
                    raise ServerError(f"{error}\n{fix}") from None
                if self._ranks.rank == 0:
                    log.warning("%s Reconnecting, attempt %d of %d.", error, attempt + 1, ATTEMPTS)
        raise AssertionError

    def _connect(self) -> None:
        def open_session() -> Abilities:
            self._client.wait_until_up(self._timeout)
            self._session = Session(
                self._client, self._model, self._serving.model, self._folder, self._group_port, self._gpus
            )
            if self.vision is not None:
                self._session.expect_images(self.vision, self._settings)
            return self._session.abilities

        abilities = self._abilities = self._on_first_rank(open_session)
        self._connections += 1
        self.takes_adapter, self.has_base = abilities.takes_adapter, False
        self.ties_head, self.dtype, self.renormalises = abilities.ties_head, abilities.dtype, abilities.renormalises
        self.modalities, self.is_stale = abilities.modalities, True

    def _on_first_rank(self, work: Callable[[], T]) -> T:
        """Give every rank the result of `work`, or its ServerError."""
        result: Any = None
        if self._ranks.rank == 0:
            try:
                result = work()
            except ServerError as error:
                result = error
        result = self._ranks.gather(result)[0]
        if isinstance(result, ServerError):
            raise result
        return result
