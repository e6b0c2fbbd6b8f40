"""`grpo-lightning serve`: the vLLM server that a config's `VLLMServerEngine` needs."""

import os
import sys
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from grpo_lightning.engines import VLLMServerEngine
from grpo_lightning.engines.vllm_rules import check_can_quantize, file_options
from grpo_lightning.module import GRPOModule

DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}


def serve(module: GRPOModule, precision: Any) -> None:
    """Start the vLLM server for a run, from the options that `fit` takes."""
    engine, source = module.engine, module._source
    if not isinstance(engine, VLLMServerEngine):
        raise SystemExit("This config needs no server: its `model.engine` is not a VLLMServerEngine.")
    if find_spec("vllm") is None:
        raise SystemExit("`serve` needs vLLM. Install it with `pip install vllm`.")

    with init_empty_weights():
        policy: Any = AutoModelForCausalLM.from_config(source.config, trust_remote_code=source.trusts_remote_code)
    policy.tie_weights()
    if adapter := module._peft_config or source.saved_adapter:
        policy = get_peft_model(policy, adapter, low_cpu_mem_usage=True)
    check_can_quantize(policy)
    dtype = DTYPES[str(precision or "32").partition("-")[0]]
    command = engine._serving.command(policy, dtype, on_gpus=torch.cuda.is_available())
    for name, value in file_options(source.base_options).items():
        command.arguments.extend([f"--{name.replace('_', '-')}", *([] if value is True else [value])])

    print(command, flush=True)
    # In the environment, where neither a process list nor a log shows it.
    secret = {"VLLM_API_KEY": engine._api_key} if engine._api_key else {}
    arguments = [sys.executable, "-m", "vllm.entrypoints.cli.main", *command.arguments]
    os.execve(sys.executable, arguments, os.environ | command.environment | secret)
