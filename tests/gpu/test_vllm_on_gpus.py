"""vLLM's kernels, graphs, sleep and NCCL, which only a real GPU runs. Each case has processes of its own."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from tests import real_vllm, tiny
from tests.gpu.devices import ON_ONE_GPU
from tests.real_vllm import LONG_PROMPTS, PRIVATE, Server, free_port, train
from tests.runs import grpo, prompts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed.")]
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two GPUs.")
SMALL = {"gpu_memory_utilization": 0.1, "max_num_seqs": 16}


@pytest.fixture(autouse=True)
def _private():
    os.environ.update(PRIVATE)


def largest_gap(source, engine, lora, **options):
    module = {"peft_config": tiny.lora() if lora else None, "val_every_n_steps": 1}
    log, _ = train(source, engine, module, prompts(LONG_PROMPTS, val=["1"], prompts_per_step=2), **options)
    return max(log["sampling/sampling_logp_difference/mean"])


def test_an_adapter_trains_in_fp32_with_graphs(real):
    [gap] = real.on_ranks(lambda: largest_gap(real_vllm.model(), VLLMEngine(**SMALL), lora=True, **ON_ONE_GPU), 1)
    assert gap < 0.1


def test_pushes_survive_sleep_and_a_second_engine_gets_the_memory_of_the_first(real):
    def as_in_a_notebook():
        gaps, free = [], []
        for lora in (False, True):
            engine = VLLMEngine(enable_sleep_mode=True, enforce_eager=True, **SMALL)
            gaps.append(largest_gap(real_vllm.model(), engine, lora, precision="bf16-mixed", **ON_ONE_GPU))
            engine.llm.wake_up()
            free.append(torch.cuda.mem_get_info()[0] / torch.cuda.mem_get_info()[1])
            engine.llm.sleep(level=1)
            del engine
            gc.collect()
        return max(gaps), free[0] - free[1]

    [(gap, lost_share)] = real.on_ranks(as_in_a_notebook, 1)
    assert gap < 0.1
    assert lost_share < SMALL["gpu_memory_utilization"] / 2


@needs_two_gpus
def test_tensor_parallelism_with_graphs(real):
    def run():
        layout = {"accelerator": "cuda", "strategy": "ddp", "devices": 2, "precision": "bf16-mixed"}
        return largest_gap(real_vllm.model(), VLLMEngine(tensor_parallel_size=2, **SMALL), lora=False, **layout)

    assert max(real.on_ranks(run)) < 0.1


@needs_two_gpus
def test_a_server_gets_whole_weights_through_nccl(real):
    folder, port = tiny.saved(real_vllm.model(), Path("base").resolve()), free_port()
    engine = VLLMServerEngine(f"http://127.0.0.1:{port}", devices=[1], gpu_memory_utilization=0.1)
    command = engine._serving.command(grpo(folder).model, torch.bfloat16, on_gpus=True)
    arguments = ["-m", "vllm.entrypoints.cli.main", *command.arguments, "--enforce-eager"]
    gpu_server = Server(arguments, port, "server.log", **command.environment, VLLM_TARGET_DEVICE="cuda")
    try:
        gpu_server.wait()
        assert real.run(lambda: largest_gap(folder, engine, lora=False, precision="bf16-mixed", **ON_ONE_GPU)) < 0.1
    finally:
        gpu_server.kill()
