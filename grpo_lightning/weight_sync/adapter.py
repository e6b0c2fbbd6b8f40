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
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.distributed.weights import gather, held_values
from grpo_lightning.weight_sync.buckets import adapted_modules, checkpoint_name
from grpo_lightning.weight_sync.towers import towers

FACTOR = re.compile(r"\.lora_(A|B)\.[^.]+\.weight$")
COPIED_SETTINGS = ("r", "lora_alpha", "use_rslora")
PREFIX = "base_model.model."
MERGE_INSTEAD = (
    "To send merged weights instead, give VLLMEngine `enable_lora=False`, or add `--no-enable-lora` to"
    " VLLMServerEngine's `serve_args` and start the server again."
)
# The values that vLLM's `max_lora_rank` may take.
RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)
# For these models, vLLM cannot reload the base weights while LoRA is on. So their adapter is always merged.
NO_PUSH_UNDER_LORA = ("granitemoehybrid", "gpt_oss")


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    weights: dict[str, Tensor]

    @property
    def kinds(self) -> list[str]:
        """The kinds of adapted layer: their names with `*` for each number, such as `model.layers.*.mlp.up_proj`."""
        return sorted(set(map(_kind, self.weights)))

    def exaggerated(self, kind: str) -> "Adapter":
        """A test adapter, with large random weights in one kind of layer and zeros in all other layers."""
        generator = torch.Generator().manual_seed(0)

        def noise(weight: Tensor) -> Tensor:
            return (torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5).to(weight)

        weights = {name: noise(x) if _kind(name) == kind else torch.zeros_like(x) for name, x in self.weights.items()}
        unscaled = {"lora_alpha": self.config["r"], "alpha_pattern": self.config["rank_pattern"], "use_rslora": False}
        return Adapter(self.config | unscaled, weights)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "adapter_model.safetensors")


def _kind(weight: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", weight.removeprefix(PREFIX).rsplit(".", 2)[0])


class AdapterReader:
    """Reads a model's adapter for vLLM. It finds the weights once, because that takes longer than sending them.

    vLLM adapts only the language model, so layers in a tower are left out. The remaining layers get their names in the
    base model's checkpoint, because vLLM expects those names whichever class the trainer has loaded.
    """

    def __init__(self, model: Any) -> None:
        config, adapter, parts = model.active_peft_config, model.active_adapter, towers(model)
        self._factors: dict[str, Tensor] = {}
        self._in_vision_tower: dict[str, Tensor] = {}
        ranks, alphas, targets = {}, {}, set()
        for path, layer in adapted_modules(model).items():
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            if modality := next((kind for start, kind in parts.items() if path.startswith(start)), None):
                self._in_vision_tower |= {path: up} if modality == "image" else {}
                continue
            names = [checkpoint_name(model, path, (layer.out_features, layer.in_features))]
            if _gives_values_too(model, path):
                names.append(names[0].removesuffix("k_proj") + "v_proj")
            for name in names:
                self._factors |= {f"{PREFIX}{name}.lora_A.weight": down, f"{PREFIX}{name}.lora_B.weight": up}
                targets.add(name.rpartition(".")[2])
                if (layer.r[adapter], layer.lora_alpha[adapter]) != (config.r, config.lora_alpha):
                    ranks[name], alphas[name] = layer.r[adapter], layer.lora_alpha[adapter]
        self._config = {name: getattr(config, name) for name in COPIED_SETTINGS}
        self._config |= {"rank_pattern": ranks, "alpha_pattern": alphas, "target_modules": sorted(targets)}

    def check_spares_tower(self, ranks: Ranks) -> None:
        """Raise if the adapter changes the vision tower, in a run with images. Every rank must call this.

        A frozen LoRA layer whose B matrix is 0 changes nothing, and is allowed.
        """
        if not self._in_vision_tower:
            return
        factors = self._in_vision_tower.items()
        if acting := ranks.join([name for name, up in factors if up.requires_grad or held_values(up).any()]):
            raise ValueError(
                f"The adapter changes the vision tower, as in `{acting[0]}`, but vLLM applies adapters only"
                f" to the language model. {MERGE_INSTEAD}"
            )

    def read(self, dtype: torch.dtype) -> Adapter:
        """The adapter's current weights, on the CPU. Every rank must call this."""
        # Copy each tensor, because one may be saved under two names and safetensors refuses shared storage.
        weights = {name: gather(weight, "cpu").to(dtype, copy=True) for name, weight in self._factors.items()}
        return Adapter(self._config, weights)


def _gives_values_too(model: nn.Module, layer: str) -> bool:
    """Whether this is a Gemma 4 `k_proj` that also computes the values. vLLM holds a copy of it as `v_proj`."""
    parent, _, name = layer.rpartition(".")
    has_no_values = name == "k_proj" and getattr(causal_lm(model).get_submodule(parent), "v_proj", None) is None
    return has_no_values and getattr(causal_lm(model).config.get_text_config(), "attention_k_eq_v", False)


def adapter_rank_limit(model: nn.Module) -> int | None:
    """The `max_lora_rank` at which vLLM can apply the model's adapter, or None if the adapter has to be merged.

    vLLM can apply a single plain LoRA on linear layers other than the head, if no other weight is trained.
    """
    if not isinstance(model, PeftModel) or len(model.peft_config) > 1:
        return None
    if causal_lm(model).config.model_type in NO_PUSH_UNDER_LORA and not quantization_of(model):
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
    """Check that vLLM can reproduce a quantized base, which is never sent, and can apply the adapter to it."""
    if not (options := quantization_of(model)):
        return
    if adapter_rank_limit(model) is None:
        raise ValueError(
            "On a quantized base, vLLM needs a plain LoRA on linear layers: no DoRA, `modules_to_save`, biases, head"
            " or embeddings. Change the adapter, or use TorchEngine."
        )
    was_saved_quantized = getattr(getattr(causal_lm(model), "hf_quantizer", None), "pre_quantized", False)
    scheme = options.get("bnb_4bit_quant_type"), options.get("bnb_4bit_use_double_quant")
    if not was_saved_quantized and (scheme != ("nf4", True) or options.get("llm_int8_skip_modules")):
        raise ValueError(
            'vLLM quantizes every layer with `bnb_4bit_quant_type="nf4"` and `bnb_4bit_use_double_quant=True`. Give'
            " `quantization_config` the same values, or start from a model that was saved quantized."
        )
