"""Works out how many completions can be decoded at once within a memory limit."""

from typing import Any

import torch
from torch import nn
from transformers.cache_utils import CacheLayerMixin

from grpo_lightning._common.models import causal_lm, vocabulary_size
from grpo_lightning.policy.linears import copied_bytes
from grpo_lightning.policy.recurrent import recurrent_layers
from grpo_lightning.policy.types import Capacity

# The default limit ignores how much memory is free, so that a resumed run forms the same batches and the same rounding.
CPU_GIGABYTES = 4.0
SHARE_OF_A_GPU = 0.25
# A row's logits, log-probs and probabilities, and their running sum in fp64.
BYTES_PER_LOGIT = 24
# Enough tokens to keep a GPU busy, and few compared with a training pass.
PREFILL_TOKENS = 4096
# A prompt stays cached until its longest completion ends, which takes about twice as long as its average completion.
PROMPT_OVERSTAY = 2


def default_gigabytes(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_GIGABYTES
    return SHARE_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory / 1e9


def capacity_within(
    gigabytes: float,
    model: nn.Module,
    *,
    prompts: int,
    group_size: int,
    prompt_length: int,
    completion_length: int,
    shares_prompts: bool,
    slot_length: int = 0,
    state_bytes: int = 0,
    new_length: int | None = None,
) -> Capacity:
    """What the decoder may hold at once within `gigabytes`.

    Args:
        gigabytes: The memory limit.
        model: The model that decodes.
        prompts: The number of prompts.
        group_size: The most completions of one prompt.
        prompt_length: The most tokens in a prompt.
        completion_length: The most tokens in a completion.
        shares_prompts: Whether a prompt's keys are stored once. Otherwise each row keeps a copy.
        slot_length: The tokens to reserve for each prompt, if they fit, so that other lengths can reuse a CUDA graph.
        state_bytes: The size of the recurrent states of one prompt or row.
        new_length: The most tokens of a prompt to compute, if its other tokens are known from an earlier turn.
    """
    token = bytes_per_token(model)
    row, prompt = token * completion_length + BYTES_PER_LOGIT * vocabulary_size(model), token * prompt_length
    # Checking a CUDA graph takes a copy of the rows' states.
    row, prompt = row + state_bytes * (2 if causal_lm(model).device.type == "cuda" else 1), prompt + state_bytes
    if not shares_prompts:
        row, prompt = row + prompt, 0
    budget = round(gigabytes * 1e9)
    if budget < row + prompt:
        raise ValueError(
            f"Generating one completion needs {(row + prompt) / 1e9:.2g} GB, but the limit is {gigabytes:.2g} GB."
            " Raise TorchEngine's `decoding_gigabytes`, or lower `max_completion_length`."
        )

    slot_length = slot_length if shares_prompts and row + token * slot_length + state_bytes <= budget else 0
    prompt = max(prompt, token * slot_length + state_bytes)
    copies = copied_bytes(model) if shares_prompts else 0
    copies_weights = copies <= (budget - row - prompt) / 2
    budget -= copies if copies_weights else 0
    slots = budget // (group_size * row // PROMPT_OVERSTAY + prompt)
    slots = max(1, min(slots, prompts, (budget - row) // max(prompt, 1)))
    per_pass = max(1, PREFILL_TOKENS // (new_length or prompt_length))
    return Capacity((budget - slots * prompt) // row, slots, per_pass, copies_weights, slot_length)


def bytes_per_token(model: nn.Module) -> int:
    """The size of one token's keys and values, over all layers."""
    language_model = causal_lm(model)
    config, device = language_model.config.get_text_config(), language_model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else language_model.dtype
    keyless = {number for number, layer in recurrent_layers(config).items() if not isinstance(layer, CacheLayerMixin)}
    # Gemma 4's layers differ in the number and size of their heads.
    layers = (
        config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * config.num_hidden_layers
    )
    return 2 * dtype.itemsize * sum(_key_size(layer) for number, layer in enumerate(layers) if number not in keyless)


def _key_size(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    sizes = [getattr(layer, name, None) for name in ("qk_head_dim", "head_dim")]
    head_size = next(filter(None, sizes), None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * head_size
