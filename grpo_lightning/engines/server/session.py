"""The first rank's connection to a running server. After the server restarts, a new session is needed."""

import ipaddress
import json
import logging
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import nn

from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.engines import vllm_images as images
from grpo_lightning.engines import vllm_rules as rules
from grpo_lightning.engines.ending import Ending
from grpo_lightning.engines.protocol import Completion, Request
from grpo_lightning.engines.sampling import Sampling
from grpo_lightning.engines.server.channels import BroadcastChannel, Channel, FolderChannel
from grpo_lightning.engines.server.client import IMAGES_ROUTE, TEXT_ROUTE, Client, ServerError, ServerUnavailable
from grpo_lightning.engines.server.placement import GPU, check_apart
from grpo_lightning.policy.vision import Vision
from grpo_lightning.weight_sync.adapter import MERGE_INSTEAD, Adapter, adapter_rank_limit
from grpo_lightning.weight_sync.buckets import Bucket, keeps_head_tied

log = logging.getLogger(__name__)

# The timeout for calls that a healthy server answers at once.
HANDSHAKE_SECONDS = 120


@dataclass(frozen=True)
class Abilities:
    """What every rank needs to know about the server."""

    takes_adapter: bool
    ties_head: bool
    dtype: torch.dtype
    renormalises: bool
    max_model_len: int
    modalities: frozenset[str]


class Session:
    """Checks that the server can sample from `policy`, and then marks the server as belonging to this run."""

    def __init__(
        self, client: Client, policy: nn.Module, name: str | None, folder: Path | None, port: int, gpus: Sequence[GPU]
    ) -> None:
        self._client, self._port, self._device = client, port, causal_lm(policy).device
        try:
            card = client.get("/v1/models")["data"][0]
            info = client.get("/server_info?config_format=json")
            self._config, self._base_name = info["vllm_config"], card["id"]
        except (LookupError, TypeError):
            raise ServerError(f"Something answers at {client.url}, but it is no vLLM server. Check `url`.") from None
        self._backend = (self._config["weight_transfer_config"] or {}).get("backend")
        # A quantized base is never sent, so only its adapter travels, through files.
        uses_nccl = self._backend == "nccl" and bool(gpus) and not quantization_of(policy)
        if gpus and self._config["device_config"]["device"] != "cpu":
            check_apart(gpus, info, _is_local(client.url), uses_nccl)
        if uses_nccl and find_spec("vllm") is None:
            raise ServerError(
                "The trainer sends weights with vLLM's NCCL code, so the trainer's machine needs vLLM too. Install it"
                " with `pip install vllm`."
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
        self._vision: Vision | None = None

        model_config = self._config["model_config"]
        self.abilities = Abilities(
            takes_adapter=self._takes_adapter(policy, info["vllm_env"]),
            ties_head=_ties_head(model_config, policy),
            dtype=getattr(torch, model_config["dtype"].removeprefix("torch.")),
            renormalises=model_config["logprobs_mode"] == "processed_logprobs",
            max_model_len=card["max_model_len"],
            modalities=images.modalities(self._limit_per_prompt),
        )
        try:
            rules.check_can_reload(policy, on_cpu=self._config["device_config"]["device"] == "cpu")
        except ValueError as error:
            raise ServerError(str(error)) from None
        if self.abilities.ties_head and not keeps_head_tied(policy):
            raise ServerError("The server ties its head to its embeddings, but the adapter trains the two separately.")
        if (method := quantization_of(policy).get("quant_method")) and model_config["quantization"] != method:
            raise ServerError(f"The policy's base model is quantized with {method}, but the server's model is not.")
        if not method and "mxfp4" in str(model_config["quantization"]):
            raise ServerError(
                "The server's experts are quantized in MXFP4, so it cannot load the policy's weights. Save the"
                " dequantized model with `save_pretrained`, and give that folder as `model`."
            )
        if model_config["logprobs_mode"].endswith("logits"):
            raise ServerError("The server returns logits, not log-probs.")
        self._claim()

    def check_sampling(self, sampling: Sampling) -> None:
        if sampling.temperature != 1 and not self.abilities.renormalises:
            raise ServerError("The server's log-probs ignore the temperature.")

    def expect_images(self, vision: Vision, settings: Mapping[str, Any]) -> None:
        """Check that the server processes images as the trainer does. `settings` override the saved processor's."""
        if not self._limit_per_prompt("image"):
            raise ServerError("The prompts have images, but the server accepts only text.")
        served = self._config["model_config"]["multimodal_config"]["mm_processor_kwargs"] or {}
        own = images.settings_of(vision.processor.image_processor) | json.loads(json.dumps(settings))
        names = {*settings, *served} & vision.processor.image_processor.valid_kwargs.__annotations__.keys()
        if other := sorted(name for name in names if served.get(name) != own.get(name)):
            raise ServerError(
                f"The server's processor has other values of {other} than the trainer's, so the two would see"
                " different images."
            )
        self._vision = vision
        self._probe()  # Fails early if the server lacks the route for images.

    def check_is_current(self) -> None:
        if self._server_version() != self._version:
            raise ServerUnavailable(f"{self._client.url} has restarted, or another trainer has changed its weights.")

    def complete(self, requests: Sequence[Request], sampling: Sampling, ending: Ending) -> list[Completion]:
        fixed = {"model": rules.ADAPTER_NAME if self._adapter else self._base_name, "return_token_ids": True}
        bodies = [fixed | body for request in requests for body in self._bodies(request, sampling, ending)]
        answers = self._client.post_all(IMAGES_ROUTE if self._vision else TEXT_ROUTE, bodies)
        self.check_is_current()
        if any(answer["choices"][0]["finish_reason"] not in ("stop", "length") for answer in answers):
            raise ServerUnavailable(f"{self._client.url} aborted a request.")
        asked = [request for request in requests for _ in request.seeds]
        try:
            return [self._completion(*pair, sampling, ending) for pair in zip(asked, answers, strict=True)]
        except RuntimeError as error:
            raise ServerError(str(error)) from None

    def _bodies(self, request: Request, sampling: Sampling, ending: Ending) -> list[dict[str, Any]]:
        token_ids, pictures = images.vllm_prompt(request, self._vision)
        options = [rules.sampling_parameters(request, seed, sampling, ending) for seed in request.seeds]
        if self._vision is None:
            prompt = {"prompt": token_ids, "return_tokens_as_token_ids": True, "add_special_tokens": False}
            return [prompt | own for own in options]
        parts = [{"type": "image_url", "url": images.as_data(picture)} for picture in pictures]
        return [{"token_ids": token_ids, "content_parts": parts, "sampling_params": own} for own in options]

    def _completion(self, request: Request, answer: Any, sampling: Sampling, ending: Ending) -> Completion:
        (choice,) = answer["choices"]
        if self._vision is None:
            logprobs = choice["logprobs"]["token_logprobs"]
        else:
            images.check_same_prompt(request, answer["prompt_token_ids"])
            logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return rules.completion(request, choice["token_ids"], logprobs, sampling, ending)

    def load_weights(self, buckets: Iterable[Bucket]) -> None:
        self._channel = self._channel or self._open_channel()
        self._client.post("/pause")
        self._channel.send(buckets)
        if self._vision is not None:
            self._client.post("/reset_encoder_cache")  # That cache holds image features from the old weights.
        self._client.post("/resume")

    def load_adapter(self, adapter: Adapter) -> None:
        if self._adapter is None:
            try:
                rules.check_adapter_applied(adapter, self._swap_adapter, self._probe)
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
        """Set a weight version that a restart or another trainer would change, and abort any leftover requests."""
        self._version = f"grpo-lightning-{uuid.uuid4().hex}"
        self._client.post("/update_weight_version", {"new_version": self._version})
        self._client.post("/pause")
        self._client.post("/resume")

    def _probe(self) -> list[Completion]:
        return self.complete([rules.PROBE], rules.PROBE_SAMPLING, rules.PROBE_ENDING)

    def _limit_per_prompt(self, modality: str) -> int:
        config = self._config["model_config"].get("multimodal_config")
        if not config or config["language_model_only"]:
            return 0
        limit = (config["limit_per_prompt"].get(modality) or {}).get("count")
        return 1 if limit is None else limit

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
            unread = f"The server must be able to read {folder}: see `shared_folder`."
            fix = f"vLLM cannot adapt some layers. {MERGE_INSTEAD}" if "target modules" in str(error) else unread
            raise type(error)(f"{error} {fix}") from None
        self._adapter = folder
        if previous is not None:
            shutil.rmtree(previous)

    def _open_channel(self) -> Channel:
        if self._backend == "gloo" or (self._backend == "nccl" and self._device.type == "cuda"):
            return BroadcastChannel(self._client, self._backend, self._device, self._port)
        if self._folder is None or self._config["load_config"]["load_format"] == "dummy":
            raise ServerError(
                "The server offers no weight transfer (NCCL or gloo) that this trainer can use. Sending files instead"
                " needs a `shared_folder`, and a server that was not started with `--load-format dummy`."
            )
        log.warning(
            "The server offers no weight transfer (NCCL or gloo) that this trainer can use, so weights are sent"
            " through files, which is slow. `grpo-lightning serve` starts a server that has one."
        )
        return FolderChannel(self._client, Path(self._folder.name).resolve())

    def _takes_adapter(self, policy: nn.Module, environment: dict[str, Any]) -> bool:
        if (needed := adapter_rank_limit(policy)) is None:
            return False
        offered = (self._config["lora_config"] or {}).get("max_lora_rank", 0)
        if offered < needed or not environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            log.warning(
                "The server cannot load a LoRA adapter of this rank, so it gets merged weights, which is slower."
                " `grpo-lightning serve` starts a server that can, unless `serve_args` has `--no-enable-lora`."
            )
        elif self._folder is None:
            log.warning(
                "The server gets merged weights, which is slower than sending only the adapter. To send the adapter,"
                " give VLLMServerEngine a `shared_folder` that both machines can reach."
            )
        else:
            return True
        return False

    def _check_model(self, policy: nn.Module, name: str, card: dict[str, Any]) -> None:
        """Check that the server has the policy's model. Paths vary by machine, so only their last parts count."""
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
    """Whether the server ties its head. It does not report this, so use the policy's config and any overrides."""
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
