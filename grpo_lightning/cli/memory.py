"""Estimates a step's memory from the weights, and from the activations that a short forward pass saves."""

import math
from collections.abc import Iterable

import torch
from peft import PeftModel
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning.engines import Sampling, TorchEngine, VLLMEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.policy.capacity import bytes_per_token, default_gigabytes
from grpo_lightning.policy.head import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from grpo_lightning.policy.linears import copied_bytes
from grpo_lightning.policy.paths import FAST
from grpo_lightning.policy.policy import Policy
from grpo_lightning.policy.types import Group

TRIAL_TOKENS = 16


def estimate(
    policy: Policy,
    engine: Engine,
    *,
    prompts: int,
    passes: int,
    prompt_length: int,
    sampling: Sampling,
    has_reference: bool,
    frozen_models: Iterable[nn.Module] = (),
) -> dict[str, int]:
    """The peak bytes for each use of memory, assuming AdamW. Libraries and allocator overhead are not counted."""
    model, size, length = policy.model, sampling.num_generations, sampling.max_completion_length
    device, weights = causal_lm(model).device, _bytes(model.parameters())
    trained = _bytes(parameter for parameter in model.parameters() if parameter.requires_grad)
    always = {
        "Weights": weights,
        "The reference": weights if has_reference and not isinstance(model, PeftModel) else 0,
        "Gradients and optimizer": 3 * trained,
    }
    if frozen := _bytes(parameter for other in frozen_models for parameter in other.parameters()):
        always["Reward models and teacher"] = frozen

    completions = math.ceil(prompts * size / passes)
    logits = completions * length * vocabulary_size(model)
    prompt_copies = completions
    if policy.path is FAST:
        prompt_copies = math.ceil(completions / size)
        logits = min(logits, CPU_CHUNK_LOGITS if device.type == "cpu" else GPU_CHUNK_LOGITS)
    per_token, cast_weights = _kept_for_backward(policy)
    training = {"16-bit copies of the weights": cast_weights} if torch.is_autocast_enabled(device.type) else {}
    training["A training pass"] = per_token * (prompt_copies * prompt_length + completions * length) + 2 * 4 * logits

    generating: dict[str, int] = {}
    if isinstance(engine, TorchEngine):
        decoding = copied_bytes(model) + bytes_per_token(model) * prompts * (prompt_length + size * length)
        decoding += policy.state_bytes * prompts * (1 + size)
        generating["Decoding"] = min(decoding, round((engine.decoding_gigabytes or default_gigabytes(device)) * 1e9))
    elif isinstance(engine, VLLMEngine) and device.type == "cuda":
        share = round(engine._memory_share * torch.cuda.get_device_properties(device).total_memory)
        (generating if engine._sleeps else always)["vLLM"] = share
    return always | max(training, generating, key=lambda phase: sum(phase.values()))


def _kept_for_backward(policy: Policy) -> tuple[int, int]:
    """The bytes that a forward pass saves for the backward pass: an amount per token, and a fixed amount.

    The fixed amount is autocast's copies of the weights. Both are measured with two passes of different lengths.
    """

    def kept(tokens: int) -> int:
        saved: list[Tensor] = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
            policy.logprobs([Group([0] * tokens, [[0]])], 1.0)
        return _bytes([*saved, *policy.model.parameters()]) - _bytes(policy.model.parameters())

    short, long = kept(TRIAL_TOKENS), kept(2 * TRIAL_TOKENS)
    return (long - short) // TRIAL_TOKENS, max(0, 2 * short - long)


def _bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
