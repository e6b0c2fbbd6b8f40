"""Counts the floating-point operations that a step needs, and measures how fast the hardware can do them."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoTokenizer

from benchmarks.meter import ON_GPU, Meter, now
from benchmarks.workloads import Rows, Workload
from grpo_lightning._compat.torch import onednn_linear
from grpo_lightning.policy import onednn
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.prefix_tree import PrefixTree
from grpo_lightning.policy.tokens import encode_prompt


def best_gigaflops() -> float:
    """The best GFLOP/s in a product of large square matrices. On a CPU, it tries both torch's default and oneDNN."""
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16) if ON_GPU else torch.randn(size, size)
    fastest = float("inf")
    for product in [F.linear, onednn_linear if onednn.suits(matrix) else F.linear] * 10:
        start = now()
        product(matrix, matrix)
        fastest = min(fastest, now() - start)
    return 2 * size**3 / fastest / 1e9


def needed_gigaflop(workload: Workload, rows: Rows, meter: Meter) -> float:
    """The GFLOP that the measured steps need in a Llama-like model.

    Shared text counts once in each pass, and nothing is recomputed. LoRA's own products are small, and are left out.
    """
    config, tokenizer = AutoConfig.from_pretrained(workload.model), AutoTokenizer.from_pretrained(workload.model)
    width, queries = config.hidden_size, config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    trunk = config.num_hidden_layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)

    token_ids = [encode_prompt(ChatTemplate(tokenizer), row["prompt"]) for row in rows]
    prompts, size = list(map(len, token_ids)), workload.prompts_per_step
    distinct = [
        at for start in range(0, len(rows), size) for at in PrefixTree(token_ids[start : start + size]).positions
    ]
    lengths = [length for step in meter.lengths for length in step]
    weights = trunk * (len(distinct) + sum(lengths)) + width * config.vocab_size * sum(lengths)
    pairs = float(sum(distinct))
    pairs += sum(own * (prompts[index // workload.num_generations] + own / 2) for index, own in enumerate(lengths))
    attention = 2 * config.num_hidden_layers * queries * pairs

    forwards = 3 if workload.beta else 2
    return 2 * (weights * (forwards + (1 if workload.lora else 2)) + attention * (forwards + 2)) / 1e9
