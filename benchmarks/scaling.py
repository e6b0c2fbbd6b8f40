"""Time and memory as a step grows. Run `python -m benchmarks.scaling` on an idle machine."""

import tempfile
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaConfig

from benchmarks.arithmetic import needed_gigaflop
from benchmarks.meter import Meter, in_new_process, print_header, print_row
from benchmarks.trainers import run_grpo_lightning
from benchmarks.workloads import MODEL, Workload, gsm8k, option_parser
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import encode_prompt

SMALL = Workload(worked_examples=0, max_completion_length=32, beta=0.0, lora=True)
# Gradient accumulation grows with the number of completions, as a user would set it.
GROWN = {
    "base": SMALL,
    "10x the prompts": replace(SMALL, prompts_per_step=20, accumulation=20),
    "10x the group size": replace(SMALL, num_generations=80, accumulation=20),
    "10x the prompt length": replace(SMALL, worked_examples=3),
}
VOCABULARY = 150_000


def grow_a_step(problems: list[dict[str, str]], steps: int) -> None:
    print_header("step", "prompt tokens", "GFLOP needed", "seconds", "GFLOP/s", "peak GB")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name, workload in GROWN.items():
        rows = workload.prompts(problems, steps)
        meter = in_new_process(run_grpo_lightning, workload, rows, Meter())
        length = sum(len(encode_prompt(ChatTemplate(tokenizer), row["prompt"])) for row in rows) // len(rows)
        work, seconds = needed_gigaflop(workload, rows, meter) / steps, sum(meter.seconds) / steps
        print_row(name, length, round(work), seconds, work / seconds, meter.gigabytes)


def grow_the_completions(problems: list[dict[str, str]]) -> None:
    """Uses a small random model with a large vocabulary, which almost never samples its stop token."""
    print_header("completion length", "tokens trained", "their logits, GB", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
        config = LlamaConfig.from_dict({"vocab_size": VOCABULARY, "max_position_embeddings": 8192, **shape})
        model = AutoModelForCausalLM.from_config(config)
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        for length in (256, 4096):
            workload = Workload(0, length, 0.0, False, folder, prompts_per_step=1, num_generations=4, accumulation=1)
            meter = in_new_process(run_grpo_lightning, workload, workload.prompts(problems, 1), Meter())
            tokens = sum(meter.lengths[0])
            print_row(length, tokens, tokens * VOCABULARY * 4 / 1e9, meter.seconds[0], meter.gigabytes)


def main() -> None:
    options = option_parser(__doc__, steps=1).parse_args()
    problems = gsm8k(options.gsm8k)
    grow_a_step(problems, options.steps)
    grow_the_completions(problems)


if __name__ == "__main__":
    main()
