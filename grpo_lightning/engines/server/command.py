"""The `vllm serve` command that suits a model."""

import argparse
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import nn

from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.engines.server.placement import server_devices, visible_name
from grpo_lightning.engines.vllm_images import ONLY_IMAGES
from grpo_lightning.engines.vllm_rules import check_lora_dtype, engine_dtype, format_options
from grpo_lightning.weight_sync.adapter import adapter_rank_limit
from grpo_lightning.weight_sync.buckets import keeps_head_tied
from grpo_lightning.weight_sync.towers import towers

GLOO_EXTENSION = "grpo_lightning.engines.server.gloo_backend.Extension"


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    arguments: list[str]

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.environment.items()), "vllm", *self.arguments])


@dataclass(frozen=True)
class ServeOptions:
    """`VLLMServerEngine`'s arguments of the same names."""

    url: str
    model: str | None
    devices: Sequence[int] | None
    gpu_memory_utilization: float
    max_model_len: int | None
    serve_args: Sequence[str]

    def command(
        self, policy: nn.Module, dtype: torch.dtype, on_gpus: bool, processor_kwargs: Mapping[str, Any] | None = None
    ) -> Command:
        """The command that serves `policy`. Only its structure is read, so its weights need not be loaded."""
        base = causal_lm(policy)
        rank_limit = None if "--no-enable-lora" in self.serve_args else adapter_rank_limit(policy)
        if rank_limit and on_gpus:
            check_lora_dtype(self._dtype_in_serve_args)
        environment = {"VLLM_SERVER_DEV_MODE": "1"}
        options = {
            "--host": "127.0.0.1",
            "--port": urlsplit(self.url).port or 80,
            "--dtype": str(engine_dtype(policy, dtype, on_gpus, rank_limit is not None)).removeprefix("torch."),
            "--gpu-memory-utilization": self.gpu_memory_utilization,
            "--max-model-len": self.max_model_len,
            "--quantization": quantization_of(policy).get("quant_method"),
            "--logprobs-mode": "processed_logprobs",
            "--generation-config": "vllm",
            "--weight-transfer-config": json.dumps({"backend": "nccl" if on_gpus else "gloo"}),
            "--worker-extension-cls": None if on_gpus else GLOO_EXTENSION,
        }
        options |= {f"--{name.replace('_', '-')}": value for name, value in format_options(policy).items()}
        flags = []
        if "image" in towers(policy).values() and "--language-model-only" not in self.serve_args:
            flags.append("--enable-scale-out")
            options["--limit-mm-per-prompt"] = json.dumps(ONLY_IMAGES)
            options["--mm-processor-kwargs"] = json.dumps(processor_kwargs) if processor_kwargs else None
        if on_gpus:
            devices = server_devices(self.devices)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(visible_name, devices))
            options["--tensor-parallel-size"] = len(devices)
        if rank_limit:
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
            flags += ["--enable-lora", "--max-lora-rank", str(rank_limit)]
        if getattr(base.config, "tie_word_embeddings", False) and not keeps_head_tied(policy):
            # The checkpoint has no separate head to load, so start with dummy weights and let the first push send all.
            options |= {"--hf-overrides": json.dumps({"tie_word_embeddings": False}), "--load-format": "dummy"}
        valued = [str(part) for option in options.items() if option[1] is not None for part in option]
        name = self.model or base.name_or_path or "MODEL"
        return Command(environment, ["serve", name, *valued, *flags, *self.serve_args])

    @property
    def _dtype_in_serve_args(self) -> str | None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--dtype")
        return parser.parse_known_args(self.serve_args)[0].dtype
