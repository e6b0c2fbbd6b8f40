"""The `vllm serve` command that suits a model."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch
from torch import nn

from grpo_lightning.engines.vllm_rules import engine_dtype
from grpo_lightning.policy.quantization import quantization_of
from grpo_lightning.policy.split import causal_lm
from grpo_lightning.transfer.adapter import adapter_rank_limit
from grpo_lightning.transfer.buckets import keeps_head_tied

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

    def command(self, policy: nn.Module, dtype: torch.dtype, on_gpus: bool) -> Command:
        """Only the policy's structure is read, so it may have no weights."""
        base = causal_lm(policy)
        environment = {"VLLM_SERVER_DEV_MODE": "1"}
        options = {
            "--host": "127.0.0.1",
            "--port": urlsplit(self.url).port or 80,
            "--dtype": str(engine_dtype(policy, dtype)).removeprefix("torch."),
            "--gpu-memory-utilization": self.gpu_memory_utilization,
            "--max-model-len": self.max_model_len,
            "--quantization": quantization_of(policy).get("quant_method"),
            "--logprobs-mode": "processed_logprobs",
            "--generation-config": "vllm",
            "--weight-transfer-config": json.dumps({"backend": "nccl" if on_gpus else "gloo"}),
            "--worker-extension-cls": None if on_gpus else GLOO_EXTENSION,
        }
        flags = []
        if on_gpus:
            devices = self.devices or [torch.cuda.device_count() - 1]  # NCCL refuses the first rank's own GPU.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            names = [visible[index] if any(visible) and index < len(visible) else str(index) for index in devices]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
            options["--tensor-parallel-size"] = len(devices)
        if rank_limit := adapter_rank_limit(policy):
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
            flags += ["--enable-lora", "--max-lora-rank", str(rank_limit)]
        if getattr(base.config, "tie_word_embeddings", False) and not keeps_head_tied(policy):
            # The checkpoint has no head of its own to load, so the first push brings everything.
            options |= {"--hf-overrides": json.dumps({"tie_word_embeddings": False}), "--load-format": "dummy"}
        valued = [str(part) for option in options.items() if option[1] is not None for part in option]
        name = self.model or base.name_or_path or "MODEL"
        return Command(environment, ["serve", name, *valued, *flags, *self.serve_args])
