"""An engine that talks to an unmodified `vllm serve`, and reconnects when the server restarts."""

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
    """Generates on a separate vLLM server, which has its own GPUs.

    Start the server with `grpo-lightning serve`, on the same config as the run. Only the first rank talks to the
    server. `GRPOModule` keeps the server's weights up to date. In another LightningModule, add the `VLLMWeightSync`
    callback for that.

    ```python
    engine = VLLMServerEngine("http://127.0.0.1:8000", overlap=True)
    module = GRPOModule("Qwen/Qwen2.5-7B-Instruct", rewards=[my_reward], engine=engine)
    ```

    Args:
        url: The server's address.
        overlap: Generate the next rollout while the current rollout is trained on. Each rollout then comes from weights
            that are one optimizer step old.
        api_key: The server's API key. The default is the variable VLLM_API_KEY. The key is never logged or saved.
        model: The server's name for the model, if it differs from the policy's name.
        shared_folder: A folder that the trainer and the server can both reach, through which adapters are sent. It is
            not needed if `url` is a loopback address, such as 127.0.0.1.
        timeout: How many seconds to wait for the server to come up, at the start and after a failure.
        request_timeout: How many seconds one generation, or one request of a weight update, may take.
        group_port: The port on the trainer's machine through which the model's weights are sent. 0 picks a free port.
        devices: For `serve`: the server's GPUs. The default is the last GPU that does not train. With several GPUs, the
            server uses tensor parallelism.
        gpu_memory_utilization: For `serve`: the fraction of each GPU's memory that the server takes.
        max_model_len: For `serve`: the most tokens in a prompt and its completion together. The default is the model's
            limit.
        serve_args: For `serve`: extra command-line arguments for `vllm serve`.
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
            raise ValueError(
                "`serve_args` are printed and saved, so they must not hold the API key. Give the key as VLLM_API_KEY"
                " or `api_key` instead."
            )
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
            self.refresh()  # Raises an error that says to add VLLMWeightSync.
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
            if connection != self._connections:  # Reconnecting has aborted the job, so start it again.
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
                # Consume the rest of the stream, because the other ranks are still gathering weights.
                deque(buckets, maxlen=0)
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

    # Staying connected. Every rank must learn of a failure, because all ranks take part in the push that follows.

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
        """Run `work` on the first rank, and give every rank its result or raise its ServerError."""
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
