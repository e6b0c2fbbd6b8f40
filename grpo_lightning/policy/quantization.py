"""A 4-bit base under an adapter: QLoRA, through bitsandbytes."""

import inspect
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import BitsAndBytesConfig

from grpo_lightning._common.models import quantization_of

OPTIONS = tuple(name for name in inspect.signature(BitsAndBytesConfig).parameters if name != "kwargs")


def loading_options(init_kwargs: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The options of `from_pretrained`, with `config` added as `quantization_config`."""
    if config is None:
        return dict(init_kwargs)
    if "quantization_config" in init_kwargs:
        raise ValueError("`quantization_config` is given both as an argument and in `model_init_kwargs`. Give it once.")
    return {**init_kwargs, "quantization_config": plain_options(config)}


def plain_options(config: BitsAndBytesConfig | Mapping[str, Any]) -> dict[str, Any]:
    """The checked arguments of a `BitsAndBytesConfig`, as plain data that a checkpoint can hold."""
    if isinstance(config, Mapping):
        if unknown := sorted(config.keys() - set(OPTIONS)):
            raise ValueError(f"`quantization_config` has no {unknown}. It takes {', '.join(OPTIONS)}.")
        config = BitsAndBytesConfig(**config)
    if not isinstance(config, BitsAndBytesConfig) or not config.load_in_4bit:
        raise ValueError(
            "`quantization_config` must be a BitsAndBytesConfig, or a dict of its arguments, with `load_in_4bit` set"
            " to True. Other kinds of quantization are not supported."
        )
    if find_spec("bitsandbytes") is None:
        raise ImportError("A 4-bit base needs bitsandbytes. Install it with `pip install bitsandbytes`.")
    return {name: value for name, value in config.to_dict().items() if name in OPTIONS}


def prepare_for_training(model: nn.Module) -> None:
    if not quantization_of(model):
        return
    if not isinstance(model, PeftModel):
        raise ValueError("Quantized weights cannot be trained. Give `peft_config` to train an adapter on top of them.")
    for module in model.modules():
        # On some CPUs, a pass without gradients would repack the weights into a form that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
