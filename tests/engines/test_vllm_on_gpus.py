"""Sleep and NCCL, which no CPU can show. Run these alone, with `pytest -m gpu`: the other tests put vLLM on the CPU."""

from pathlib import Path

import pytest
import torch

from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from tests import real_vllm, tiny
from tests.real_vllm import LONG_PROMPTS, PRIVATE, Server, free_port, train
from tests.runs import grpo, prompts

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")
@pytest.mark.parametrize("lora", [False, True])
def test_pushed_weights_survive_sleep_on_a_gpu(lora, monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    engine = VLLMEngine(enable_sleep_mode=True, enforce_eager=True, gpu_memory_utilization=0.1)
    options = {"peft_config": tiny.lora() if lora else None, "val_every_n_steps": 1}
    data = prompts(LONG_PROMPTS, val=["1"], prompts_per_step=2)
    log, _ = train(real_vllm.model(), engine, options, data, accelerator="gpu", devices=1, precision="bf16-mixed")
    assert max(log["sampling/sampling_logp_difference/mean"]) < 0.1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="Needs two GPUs.")
def test_nccl():
    folder, port = tiny.saved(real_vllm.model(), Path("base").resolve()), free_port()
    engine = VLLMServerEngine(f"http://127.0.0.1:{port}", devices=[1], gpu_memory_utilization=0.1)
    command = engine._serving.command(grpo(folder).model, torch.bfloat16, on_gpus=True)
    arguments = ["-m", "vllm.entrypoints.cli.main", *command.arguments, "--enforce-eager"]
    gpu_server = Server(arguments, port, "server.log", **command.environment, VLLM_TARGET_DEVICE="cuda")
    try:
        gpu_server.wait()
        log, _ = train(folder, engine, accelerator="gpu", devices=1, precision="bf16-mixed")
    finally:
        gpu_server.kill()
    assert max(log["sampling/sampling_logp_difference/mean"]) < 0.1
