"""Facts about a transformers model, with or without an adapter."""

import json
from typing import Any

from peft import PeftModel
from torch import nn


def causal_lm(model: nn.Module) -> Any:
    """The transformers model inside `model`. Adapters live in its layers, so they still apply."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def vocabulary_size(model: nn.Module) -> int:
    return causal_lm(model).config.get_text_config().vocab_size


def quantization_of(model: nn.Module) -> dict[str, Any]:
    """How the base is quantized, with the library under "quant_method". Empty if it is not."""
    config = getattr(causal_lm(model).config, "quantization_config", None) or {}
    return config if isinstance(config, dict) else json.loads(config.to_json_string(use_diff=False))
