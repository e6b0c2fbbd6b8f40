"""`grpo-lightning serve`: the vLLM server that a config's `VLLMServerEngine` needs."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import get_peft_model

from grpo_lightning._compat.lightning import parse_devices
from grpo_lightning.engines import VLLMServerEngine
from grpo_lightning.engines.server.placement import GPU, UUIDS_VARIABLE, server_devices
from grpo_lightning.engines.vllm_images import changed_settings
from grpo_lightning.engines.vllm_rules import check_can_quantize, file_options
from grpo_lightning.module import GRPOModule
from grpo_lightning.policy.loading import ModelSource

log = logging.getLogger(__name__)

HALF_PRECISIONS = {"bf16": torch.bfloat16, "16": torch.float16}


def serve(module: GRPOModule, precision: Any, training_devices: Any) -> None:
    """Start the vLLM server for a run, from the options that `fit` takes."""
    engine, source = module.engine, module._models.source
    if not isinstance(engine, VLLMServerEngine):
        raise SystemExit("This config needs no server: its `model.engine` is not a VLLMServerEngine.")
    if find_spec("vllm") is None:
        raise SystemExit("`serve` needs vLLM. Install it with `pip install vllm`.")

    with init_empty_weights():
        policy: Any = source.auto_class.from_config(source.config, trust_remote_code=source.trusts_remote_code)
    policy.tie_weights()
    if adapter := module._models.peft_config or (source.saved_adapter and source.saved_adapter.config):
        policy = get_peft_model(policy, adapter, low_cpu_mem_usage=True)
    check_can_quantize(policy)
    serving, on_gpus = engine._serving, torch.cuda.is_available()
    if on_gpus:
        serving = replace(serving, devices=_own_devices(serving.devices, training_devices))
    command = serving.command(policy, _training_dtype(source, precision), on_gpus, _processor_kwargs(source))
    if on_gpus:
        command.environment[UUIDS_VARIABLE] = ",".join(GPU.at(index).uuid for index in serving.devices or ())
    for name, value in file_options(source.base_options).items():
        command.arguments.extend([f"--{name.replace('_', '-')}", *([] if value is True else [value])])

    print(command, flush=True)
    # The API key is passed in the environment, so that it does not appear in a process list or a log.
    secret = {"VLLM_API_KEY": engine._api_key} if engine._api_key else {}
    arguments = [sys.executable, "-m", "vllm.entrypoints.cli.main", *command.arguments]
    os.execve(sys.executable, arguments, os.environ | command.environment | secret)


def _processor_kwargs(source: ModelSource) -> dict[str, Any]:
    """The settings in which the run's processor differs from the base model's processor, which the server loads."""
    may_differ = source.processor_kwargs or source.saved_adapter or source.tokenizer_location
    if not may_differ or not hasattr(source.config, "vision_config") or source.processor is None:
        return {}
    return (
        changed_settings(source.processor, source.config.name_or_path or "", source.base_options)
        | source.processor_kwargs
    )


def _training_dtype(source: ModelSource, precision: Any) -> torch.dtype:
    """The dtype of the Trainer's precision if that has 16 bits, and otherwise the dtype that the model is loaded in."""
    loaded: Any = source.init_kwargs.get("dtype") or source.init_kwargs.get("torch_dtype")
    loaded = (source.config.dtype if loaded == "auto" else loaded) or torch.float32
    own = getattr(torch, loaded) if isinstance(loaded, str) else loaded
    return HALF_PRECISIONS.get(str(precision).partition("-")[0], own)


def _own_devices(given: Sequence[int] | None, training_devices: Any) -> list[int]:
    """The server's GPUs. Sharing one with training only warns, as `fit` may run elsewhere or see other GPUs."""
    count = torch.cuda.device_count()
    if missing := [index for index in given or () if not 0 <= index < count]:
        raise SystemExit(f"The engine's `devices` name GPU {missing[0]}, but this machine has GPUs 0 to {count - 1}.")
    if isinstance(training_devices, str) and training_devices != "auto":
        training_devices = parse_devices(training_devices)
    if not isinstance(training_devices, list):
        training_devices = range(count if training_devices in ("auto", -1) else training_devices)
    devices = server_devices(given, training_devices)
    if shared := sorted(set(devices) & set(training_devices)):
        log.warning(
            "The server uses GPU %d, and `fit` on this machine would use that GPU too. By default `fit` uses all GPUs,"
            " so list the other GPUs in `trainer.devices`.",
            shared[0],
        )
    return devices
