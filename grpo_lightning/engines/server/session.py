"""One connection to one running server, which only the first rank holds. A restart needs a new one."""

import ipaddress
import logging
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import nn

from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.engines import vllm_rules as rules
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.server.channels import BroadcastChannel, Channel, FolderChannel
from grpo_lightning.engines.server.client import Client, ServerError, ServerUnavailable
from grpo_lightning.engines.server.placement import GPU, check_apart
from grpo_lightning.weight_sync.adapter import Adapter, adapter_rank_limit
from grpo_lightning.weight_sync.buckets import Bucket, keeps_head_tied

log = logging.getLogger(__name__)

# For calls that a healthy server answers at once.
HANDSHAKE_SECONDS = 120


@dataclass(frozen=True)
class Abilities:
    """What every rank needs to know about the server."""

    takes_adapter: bool
    ties_head: bool
    dtype: torch.dtype
    renormalises: bool
    max_model_len: int


class Session:
    """Refuses a server that could not sample from `policy`, and claims one that can."""

    def __init__(
        self, client: Client, policy: nn.Module, name: str | None, folder: Path | None, port: int, gpus: Sequence[GPU]
    ) -> None:
        self._client, self._port, self._device = client, port, causal_lm(policy).device
        try:
            card = client.get("/v1/models")["data"][0]
            info = client.get("/server_info?config_format=json")
            self._config, self._base_name = info["vllm_config"], card["id"]
        except (LookupError, TypeError):
            raise ServerError(f"What answers at {client.url} is no vLLM server.") from None
        self._backend = (self._config["weight_transfer_config"] or {}).get("backend")
        # A quantized base is never sent, so only its adapter travels, through files.
        uses_nccl = self._backend == "nccl" and bool(gpus) and not quantization_of(policy)
        if gpus and self._config["device_config"]["device"] != "cpu":
            check_apart(gpus, info, _is_local(client.url), uses_nccl)
        if uses_nccl and find_spec("vllm") is None:
            raise ServerError(
                "The trainer sends weights with vLLM's NCCL code. Install it here too: `pip install vllm`."
            )
        self._check_model(policy, name or causal_lm(policy).name_or_path, card)

        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        is_shared = folder is not None or _is_local(client.url)
        self._folder = tempfile.TemporaryDirectory(prefix="grpo-lightning-", dir=folder) if is_shared else None
        if folder is not None and self._folder is not None:
            Path(self._folder.name).chmod(folder.stat().st_mode)  # The server may run as another user.
        self._channel: Channel | None = None
        self._adapter: Path | None = None

        model_config = self._config["model_config"]
        self.abilities = Abilities(
            takes_adapter=self._takes_adapter(policy, info["vllm_env"]),
            ties_head=_ties_head(model_config, policy),
            dtype=getattr(torch, model_config["dtype"].removeprefix("torch.")),
            renormalises=model_config["logprobs_mode"] == "processed_logprobs",
            max_model_len=card["max_model_len"],
        )
        try:
            rules.check_can_reload(policy, on_cpu=self._config["device_config"]["device"] == "cpu")
        except ValueError as error:
            raise ServerError(str(error)) from None
        if self.abilities.ties_head and not keeps_head_tied(policy):
            raise ServerError("The server ties its head to its embeddings, and the adapter trains them apart.")
        if (method := quantization_of(policy).get("quant_method")) and model_config["quantization"] != method:
            raise ServerError(f"The policy's base is quantized with {method}, and the server's is not.")
        if model_config["logprobs_mode"].endswith("logits"):
            raise ServerError("The server returns logits, not log-probs.")
        self._claim()

    def check_sampling(self, sampling: Sampling) -> None:
        if sampling.temperature != 1 and not self.abilities.renormalises:
            raise ServerError("The server's log-probs ignore the temperature.")

    def check_is_current(self) -> None:
        if self._server_version() != self._version:
            raise ServerUnavailable(f"{self._client.url} has restarted, or another trainer has changed its weights.")

    def complete(self, requests: Sequence[Request], sampling: Sampling, ending: Ending) -> list[Completion]:
        fixed = {"model": rules.ADAPTER_NAME if self._adapter else self._base_name, "return_token_ids": True}
        fixed |= {"return_tokens_as_token_ids": True, "add_special_tokens": False}
        pairs = [(request, seed) for request in requests for seed in request.seeds]
        bodies = [
            fixed | {"prompt": request.prompt} | rules.sampling_parameters(request, seed, sampling, ending)
            for request, seed in pairs
        ]
        choices = [answer["choices"][0] for answer in self._client.post_all("/v1/completions", bodies)]
        self.check_is_current()
        if any(choice["finish_reason"] not in ("stop", "length") for choice in choices):
            raise ServerUnavailable(f"{self._client.url} aborted a request.")
        try:
            return [
                rules.completion(request, choice["token_ids"], choice["logprobs"]["token_logprobs"], sampling, ending)
                for (request, _), choice in zip(pairs, choices, strict=True)
            ]
        except RuntimeError as error:
            raise ServerError(str(error)) from None

    def load_weights(self, buckets: Iterable[Bucket]) -> None:
        self._channel = self._channel or self._open_channel()
        self._client.post("/pause")
        self._channel.send(buckets)
        self._client.post("/resume")

    def load_adapter(self, adapter: Adapter) -> None:
        if self._adapter is None:
            without = self.complete([rules.PROBE], rules.PROBE_SAMPLING, rules.PROBE_ENDING)
            self._swap_adapter(adapter.exaggerated())
            try:
                rules.check_adapter_applied(
                    without, self.complete([rules.PROBE], rules.PROBE_SAMPLING, rules.PROBE_ENDING)
                )
            except RuntimeError as error:
                raise error if isinstance(error, ServerError) else ServerError(str(error)) from None
        self._swap_adapter(adapter)

    def reset_prefix_cache(self) -> None:
        if not self._client.post("/reset_prefix_cache")["success"]:
            raise ServerUnavailable(f"{self._client.url} could not clear its prefix cache: another client is using it.")

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        if self._folder is not None:
            self._folder.cleanup()

    def _claim(self) -> None:
        """Leave a mark that a restart or another trainer would remove, and end whatever a crashed one left running."""
        self._version = f"grpo-lightning-{uuid.uuid4().hex}"
        self._client.post("/update_weight_version", {"new_version": self._version})
        self._client.post("/pause")
        self._client.post("/resume")

    def _server_version(self) -> str:
        return self._client.get("/weight_info")["weight_version"]

    def _swap_adapter(self, adapter: Adapter) -> None:
        assert self._folder is not None
        previous, folder = self._adapter, Path(self._folder.name, uuid.uuid4().hex)
        adapter.save(folder)
        request = {"lora_name": rules.ADAPTER_NAME, "lora_path": str(folder.resolve()), "load_inplace": True}
        try:
            self._client.post("/v1/load_lora_adapter", request)
        except ServerError as error:
            raise type(error)(f"{error} The server must be able to read {folder}: see `shared_folder`.") from None
        self._adapter = folder
        if previous is not None:
            shutil.rmtree(previous)

    def _open_channel(self) -> Channel:
        if self._backend == "gloo" or (self._backend == "nccl" and self._device.type == "cuda"):
            return BroadcastChannel(self._client, self._backend, self._device, self._port)
        if self._folder is None or self._config["load_config"]["load_format"] == "dummy":
            raise ServerError("The server has no weight transfer that this trainer can use, and no `shared_folder`.")
        log.warning(
            "The server has no weight transfer that this trainer can use, so weights go, slowly, through files."
        )
        return FolderChannel(self._client, Path(self._folder.name).resolve())

    def _takes_adapter(self, policy: nn.Module, environment: dict[str, Any]) -> bool:
        if (needed := adapter_rank_limit(policy)) is None:
            return False
        offered = (self._config["lora_config"] or {}).get("max_lora_rank", 0)
        if offered < needed or not environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            log.warning("The server takes no adapter of this rank, so it gets merged weights, which is slower.")
        elif self._folder is None:
            log.warning("With no `shared_folder` for the adapter, the server gets merged weights, which is slower.")
        else:
            return True
        return False

    def _check_model(self, policy: nn.Module, name: str, card: dict[str, Any]) -> None:
        """Paths differ between machines, so only a name's last part counts."""
        served = {Path(card[key]).name for key in ("id", "root")}
        if name and Path(name).name not in served:
            raise ServerError(
                f"The server serves {card['root']!r}, not {name!r}. If they are the same model, give VLLMServerEngine"
                " the server's name as `model`."
            )
        layers = self._client.post("/collective_rpc", {"method": "get_model_inspection"}, HANDSHAKE_SECONDS)["results"][
            0
        ]
        widths = re.findall(r"embedding_dim=(\d+)", layers)
        width = getattr(causal_lm(policy).get_input_embeddings(), "embedding_dim", None)
        if widths and width and str(width) not in widths:
            raise ServerError(f"The server serves another model: its embeddings are {widths[0]} wide, not {width}.")


def _ties_head(model_config: dict[str, Any], policy: nn.Module) -> bool:
    """The server does not say, but it has the policy's config unless it has overridden that."""
    is_tied = getattr(causal_lm(policy).config, "tie_word_embeddings", False)
    overrides = model_config["hf_overrides"] if isinstance(model_config["hf_overrides"], dict) else {}
    return overrides.get("tie_word_embeddings", is_tied) and not model_config.get(
        "word_embeddings_untied_by_checkpoint"
    )


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
