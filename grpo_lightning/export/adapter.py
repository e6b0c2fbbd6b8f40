"""An adapter that acts on its base as that is on disk, and in the class that servers build from it."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from grpo_lightning._common.models import auto_class_for, causal_lm, misplaced, quantization_of
from grpo_lightning.export.base import StoredBase
from grpo_lightning.export.read_back import check_placed, check_same, reading_back

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# These start the adapter as a part that they take out of the base.
SPLITTING_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# The dimension of each factor whose size is the rank.
RANK_DIMENSIONS = {".lora_A.weight": 0, ".lora_B.weight": 1, ".lora_embedding_A": 0, ".lora_embedding_B": 1}


def compared_layers(model: Any) -> dict[str, Any]:
    """The layers that are compared with the base on disk: the first and last with LoRA, or all if they were split."""
    layers = [
        (name, layer)
        for name, layer in causal_lm(model).named_modules()
        if isinstance(layer, LoraLayer) and layer.lora_A and hasattr(layer.get_base_layer(), "weight")
    ]
    if quantization_of(model):
        return {}
    return dict(layers if _splits_base(model.active_peft_config) else layers[:1] + layers[-1:])


def check_can_undo_split(model: Any) -> None:
    """PEFT can repeat an exact PiSSA or OLoRA when it loads the adapter, but none of the others."""
    config = model.active_peft_config
    is_repeatable = not _splits_base(config) or config.init_lora_weights.lower() in ("pissa", "olora")
    if not is_repeatable and not StoredBase(causal_lm(model), config.revision).has_weights:
        raise ValueError(
            f"{config.init_lora_weights!r} takes a part out of the base, which an exported adapter can put back only if"
            " the base is at the top of its folder or hub repository, as safetensors. Give HFExport `merge=True`."
        )


def write_adapter(model: Any, folder: Path) -> None:
    stored = StoredBase(causal_lm(model), model.active_peft_config.revision)
    model.save_pretrained(str(folder), save_embedding_layers=stored.is_resized or "auto")
    if list(model.peft_config) != ["default"] or model.active_peft_config.is_prompt_learning:
        return  # Those have layouts of their own, which stay as PEFT writes them.
    with reading_back(folder):
        config, written = type(model.active_peft_config).from_pretrained(str(folder)), load_file(folder / WEIGHTS_FILE)
        weights = {name: weight.clone() for name, weight in written.items()}
        trained = get_peft_model_state_dict(model, save_embedding_layers=False)
        check_same(trained, {name: weights[name] for name in trained.keys() & weights.keys()})

        if _splits_base(config):
            _make_plain_lora(config, weights, compared_layers(model), stored)
        else:
            _warn_of_a_changed_base(config, compared_layers(model), stored)
        _untie(config, weights, model.active_peft_config)
        old, new = stored.renaming
        if old != new or auto_class_for(causal_lm(model).config) is not AutoModelForCausalLM:
            weights = {name.replace(PREFIX + old, PREFIX + new, 1): weight for name, weight in weights.items()}
            # With whole names, loading it onto the language model alone is an error, and does not silently do nothing.
            config.target_modules = {_renamed(name, old, new) for name in model.base_model.targeted_module_names}
            config.auto_mapping = config.layers_to_transform = config.layers_pattern = None
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})
        config.save_pretrained(str(folder), auto_mapping_dict=config.auto_mapping)
        _check_loads(stored.skeleton(), config, folder)


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _splits_base(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(SPLITTING_INITS)


def _make_plain_lora(config: Any, weights: dict[str, Tensor], layers: dict[str, Any], stored: StoredBase) -> None:
    """Doubles the rank, to also subtract what was taken out of the base. vLLM would never take that out itself."""
    undone = {}
    for name, layer in layers.items():
        rest, rank = layer.get_base_layer().weight.detach(), layer.r["default"]
        if (whole := stored.weight(f"{name}.weight", rest)) is None:
            raise FileNotFoundError("its base has no safetensors, so only PEFT can load it and repeat its split")
        taken = whole.to(rest.dtype).float() - rest.float()
        left, sizes, right = torch.svd_lowrank(taken.T if layer.fan_in_fan_out else taken, 2 * rank + 8, niter=4)
        roots = (sizes[:rank] / layer.scaling["default"]).sqrt()
        undone[f"{PREFIX}{name}.lora_A.weight"] = (right[:, :rank] * roots).T
        undone[f"{PREFIX}{name}.lora_B.weight"] = -left[:, :rank] * roots
    for name, weight in weights.items():
        for dimension in [dimension for ending, dimension in RANK_DIMENSIONS.items() if name.endswith(ending)]:
            weights[name] = torch.cat([weight, undone.get(name, torch.zeros_like(weight))], dimension).contiguous()
    growth = 2**0.5 if config.use_rslora else 2
    config.r, config.lora_alpha, config.init_lora_weights = 2 * config.r, growth * config.lora_alpha, True
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}


def _warn_of_a_changed_base(config: Any, layers: dict[str, Any], stored: StoredBase) -> None:
    """As after an earlier adapter was merged into it. LoftQ changes it on purpose, and does so again when loaded."""
    for name, layer in layers.items() if getattr(config, "init_lora_weights", None) != "loftq" else ():
        weight = layer.get_base_layer().weight
        if (whole := stored.weight(f"{name}.weight", weight)) is not None and not whole.to(weight.dtype).equal(weight):
            warnings.warn(
                f"The base's `{name}` differs from that in {stored.name}, so the exported adapter gives the trained"
                " model only on the base as you changed it. To export the whole model, set `merge`.",
                stacklevel=1,
            )
            return


def _untie(config: Any, weights: dict[str, Tensor], trained_config: Any) -> None:
    """PEFT ties the factors of the head and the embeddings by shared memory, which sharding or a move to a GPU ends."""
    heads = getattr(trained_config, "target_modules_to_tie", None) or ()
    embedded = [weight.T for name, weight in sorted(weights.items()) if ".lora_embedding_" in name][::-1]
    for head in heads:
        own = [weights[f"{PREFIX}{head}.lora_{factor}.weight"] for factor in "AB"]
        if not all(map(torch.equal, own, embedded)):
            targets, config.ensure_weight_tying = config.target_modules, False
            config.target_modules = f"(?:{targets})|{head}" if isinstance(targets, str) else {*targets, head}


def _check_loads(skeleton: Any, config: Any, folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # They are about the skeleton, such as its having no weights.
        loaded = get_peft_model(skeleton, config, low_cpu_mem_usage=True)
        options = {"torch_device": "cpu", "low_cpu_mem_usage": True, "strict_adapter_check": "ignore"}
        report = loaded.load_adapter(str(folder), "default", **options)
    check_placed(misplaced(report))
