"""A LoRA adapter in the form that vLLM loads."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors.torch import save_file
from torch import Tensor, nn

from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.distributed.weights import gather
from grpo_lightning.weight_sync.buckets import adapted_modules

FACTOR = re.compile(r"\.lora_(A|B)\.[^.]+\.weight$")
COPIED_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# The values that vLLM's `max_lora_rank` may take.
RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    weights: dict[str, Tensor]

    def exaggerated(self) -> "Adapter":
        """One with the same names that must visibly change the model's answers."""
        generator = torch.Generator().manual_seed(0)
        noise = {name: torch.randn(weight.shape, generator=generator) for name, weight in self.weights.items()}
        return Adapter(self.config, {name: (0.05 * noise[name]).to(weight) for name, weight in self.weights.items()})

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "adapter_model.safetensors")


class AdapterReader:
    """Finds the adapter's weights once: walking a model takes longer than sending them."""

    def __init__(self, model: Any) -> None:
        config = model.active_peft_config
        self._config = {name: getattr(config, name) for name in COPIED_SETTINGS}
        self._config["target_modules"] = sorted({name.rpartition(".")[2] for name in adapted_modules(model)})
        named = model.named_parameters()
        self._factors = {FACTOR.sub(r".lora_\1.weight", name): weight for name, weight in named if FACTOR.search(name)}

    def read(self, dtype: torch.dtype) -> Adapter:
        """On the CPU. Every rank must ask for it."""
        return Adapter(self._config, {name: gather(weight, "cpu").to(dtype) for name, weight in self._factors.items()})


def adapter_rank_limit(model: nn.Module) -> int | None:
    """The `max_lora_rank` at which vLLM can apply the model's adapter, or None if it has to be merged.

    That takes one plain LoRA, on linear layers other than the head, which is all that is trained.
    """
    if not isinstance(model, PeftModel) or len(model.peft_config) > 1:
        return None
    config, head = model.active_peft_config, model.get_output_embeddings()
    if (
        type(config) is not LoraConfig
        or config.layer_replication
        or config.init_lora_weights not in (True, False, "gaussian")
    ):
        return None
    for layer in adapted_modules(model).values():
        if not isinstance(layer, LoraLayer) or isinstance(layer, ParamWrapper):
            return None
        if layer is head or layer.lora_variant or not isinstance(layer.get_base_layer(), nn.Linear):
            return None
    if config.lora_bias or any(p.requires_grad and not FACTOR.search(name) for name, p in model.named_parameters()):
        return None
    rank = max([config.r, *(config.rank_pattern or {}).values()])
    return next((limit for limit in RANK_LIMITS if limit >= rank), None)


def check_quantized_base(model: nn.Module) -> None:
    """A quantized base is never sent, so vLLM has to arrive at the same one, and apply the adapter itself."""
    if not (options := quantization_of(model)):
        return
    if adapter_rank_limit(model) is None:
        raise ValueError(
            "On a quantized base, vLLM needs a plain LoRA on linear layers: no DoRA, `modules_to_save`, biases, head or"
            " embeddings. Use one, or TorchEngine."
        )
    was_saved_quantized = getattr(getattr(causal_lm(model), "hf_quantizer", None), "pre_quantized", False)
    scheme = options.get("bnb_4bit_quant_type"), options.get("bnb_4bit_use_double_quant")
    if not was_saved_quantized and (scheme != ("nf4", True) or options.get("llm_int8_skip_modules")):
        raise ValueError(
            'vLLM quantizes every layer with `bnb_4bit_quant_type="nf4"` and `bnb_4bit_use_double_quant=True`. Give'
            " `quantization_config` the same, or start from a model that was saved quantized."
        )
