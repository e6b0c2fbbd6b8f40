"""Times the same work in each library, on a saved model with random weights. The first step is not timed."""

import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from grpo_lightning import Sampling
from grpo_lightning._common.modes import without_cudnn_attention
from grpo_lightning.engines import TorchEngine, VLLMEngine
from grpo_lightning.policy.paths import FAST
from tests import tiny
from tests.runs import fit, grpo, prompts

STEPS = 3
MICRO_BATCHES = 4
VLLM_MEMORY_SHARE = 0.3


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    shape: dict[str, int]
    lora: bool
    prompts: int = 8
    generations: int = 8
    prompt_tokens: int = 128
    completion_tokens: int = 256
    device: str = "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which matrix products are computed."""
        has_bf16 = self.device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16

    @property
    def loading(self) -> dict[str, Any]:
        return {"dtype": self.dtype if self.lora else torch.float32}

    @property
    def adapter(self) -> LoraConfig | None:
        return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if self.lora else None

    @property
    def texts(self) -> list[str]:
        draws = map(random.Random, range(self.prompts))
        return ["".join(draw.choices("0123456789", k=self.prompt_tokens - 1)) for draw in draws]


class Timing(NamedTuple):
    """One library's result. `note` says how it ran, such as whether it used the fast path and CUDA graphs."""

    tokens_per_second: float | None
    step_seconds: float | None
    note: str = ""


def ours(case: Case, folder: str) -> Timing:
    module, timing = _train(case, folder, TorchEngine())
    has_graphs = "CUDA graphs" if case.device == "cuda" and module.engine._graphs.is_on else "no graphs"
    return timing._replace(note=f"fast path, {has_graphs}" if module._policy.path is FAST else "plain path")


def ours_with_vllm(case: Case, folder: str, **llm_options: Any) -> Timing:
    return _train(case, folder, VLLMEngine(gpu_memory_utilization=VLLM_MEMORY_SHARE, **llm_options))[1]


def _train(case: Case, folder: str, engine: Any) -> tuple[Any, Timing]:
    sampling = Sampling(num_generations=case.generations, max_completion_length=case.completion_tokens)
    options = {"peft_config": case.adapter, "model_init_kwargs": case.loading, "sampling": sampling, "optimizer": None}
    module = grpo(folder, [drawn_at_random], engine=engine, **options)
    run = {"accelerator": case.device, "devices": 1, "max_steps": STEPS, "accumulate_grad_batches": MICRO_BATCHES}
    precision = "bf16-mixed" if case.dtype == torch.bfloat16 else "16-mixed"
    log = fit(module, prompts(case.texts, prompts_per_step=case.prompts), precision=precision, **run).logger
    length, generating, step = (
        statistics.mean(log[name][1:]) for name in ("completions/mean_length", "time/generate", "step_time")
    )
    return module, Timing(length * case.prompts * case.generations / generating, step)


def generate(case: Case, folder: str) -> Timing:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, **case.loading)
    model = (get_peft_model(model, adapter) if (adapter := case.adapter) else model).to(case.device).eval()
    token_ids = tiny.tokenizer()(case.texts, return_tensors="pt").input_ids.repeat_interleave(case.generations, 0)
    token_ids, length = token_ids.to(case.device), case.completion_tokens
    options = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "attention_mask": torch.ones_like(token_ids)}
    with torch.autocast(case.device, case.dtype), without_cudnn_attention():
        model.generate(input_ids=token_ids, max_new_tokens=2, **options).tolist()
        start = time.perf_counter()
        model.generate(input_ids=token_ids, min_new_tokens=length, max_new_tokens=length, **options).tolist()
    return Timing(len(token_ids) * length / (time.perf_counter() - start), None)


def trl(case: Case, folder: str, with_vllm: bool) -> Timing:
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.zeros(1, device=case.device).item()  # Waits for the device.
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            use_cpu=case.device == "cpu",
            bf16=case.dtype == torch.bfloat16,
            fp16=case.dtype == torch.float16,
            gradient_checkpointing=False,
            model_init_kwargs=case.loading,
            max_steps=STEPS,
            per_device_train_batch_size=case.prompts * case.generations // MICRO_BATCHES,
            gradient_accumulation_steps=MICRO_BATCHES,
            num_generations=case.generations,
            max_completion_length=case.completion_tokens,
            use_vllm=with_vllm,
            vllm_mode="colocate",
            vllm_gpu_memory_utilization=VLLM_MEMORY_SHARE,
            vllm_max_model_length=case.prompt_tokens + case.completion_tokens + 1,
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_dict({"prompt": case.texts})
        GRPOTrainer(folder, drawn_at_random, config, rows, peft_config=case.adapter, callbacks=[Clock()]).train()
    return Timing(None, (ends[-1] - ends[0]) / (STEPS - 1), "with vLLM" if with_vllm else "with `generate`")


def drawn_at_random(completions: list[str], **columns: Any) -> list[float | None]:
    """Random rewards never tie, so no completion is left out of the training pass."""
    return [random.random() for _ in completions]
