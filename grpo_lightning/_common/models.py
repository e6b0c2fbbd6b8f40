"""Facts about a transformers model, with or without an adapter."""

import json
import re
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto


def causal_lm(model: nn.Module) -> Any:
    """The transformers model inside `model`. Adapters live in its layers, so they still apply."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def class_name(model: nn.Module) -> str:
    """The name of the transformers model's class, ignoring the subclass that FSDP2 creates."""
    return next(kind for kind in type(causal_lm(model)).__mro__ if "FSDP" not in kind.__name__).__name__


def auto_class_for(config: Any) -> Any:
    """The auto class that loads the architecture named in `config`, which inference servers load too.

    For some models, such as Qwen3.5 and Mistral 3, that architecture includes a vision tower.
    """
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    wrapper = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_named = wrapper not in (None, causal) and (causal is None or wrapper in (config.architectures or ()))
    return AutoModelForImageTextToText if is_named and not config.is_encoder_decoder else AutoModelForCausalLM


def decoder_name(model: Any) -> str:
    """The name of the submodule that holds the language model's layers, such as "model" or "model.language_model"."""
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def tower_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that text does not use: the image and audio towers, and their projectors."""
    whole = causal_lm(model)
    for_text = {*whole.get_decoder().parameters(), *(whole.get_output_embeddings() or nn.Module()).parameters()}
    return [parameter for parameter in whole.parameters() if parameter not in for_text]


def misplaced(report: Any) -> list[str]:
    """The weights that the `report` of `load_adapter` lists as missing or unused.

    PEFT saves trained embeddings under several names, so their unused copies do not count.
    """
    unused = [name for name in report.unexpected_keys if not re.search(r"\.(modules_to_save|token_adapter)\.", name)]
    return [*report.missing_keys, *unused]


def vocabulary_size(model: nn.Module) -> int:
    return causal_lm(model).config.get_text_config().vocab_size


def quantization_of(model: nn.Module) -> dict[str, Any]:
    """The base model's quantization settings, or {} if it has none. The key "quant_method" names the library."""
    config = getattr(causal_lm(model).config, "quantization_config", None) or {}
    return config if isinstance(config, dict) else json.loads(config.to_json_string(use_diff=False))
