"""Writes an adapter that works on the base model as it is stored on disk, in the class that inference servers build."""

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
# These initializations split the base weights: they subtract a low-rank part and start the adapter from that part.
SPLITTING_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# For each LoRA matrix, the dimension whose size is the rank.
RANK_DIMENSIONS = {".lora_A.weight": 0, ".lora_B.weight": 1, ".lora_embedding_A": 0, ".lora_embedding_B": 1}


def compared_layers(model: Any) -> dict[str, Any]:
    """The LoRA layers to compare with the base on disk: all if the base was split, or else the first and the last."""
    layers = [
        (name, layer)
        for name, layer in causal_lm(model).named_modules()
        if isinstance(layer, LoraLayer) and layer.lora_A and hasattr(layer.get_base_layer(), "weight")
    ]
    if quantization_of(model):
        return {}
    return dict(layers if _splits_base(model.active_peft_config) else layers[:1] + layers[-1:])


def check_can_undo_split(model: Any) -> None:
    """PEFT can repeat the split of exact PiSSA and OLoRA at load time. Any other split needs the stored base."""
    config = model.active_peft_config
    is_repeatable = not _splits_base(config) or config.init_lora_weights.lower() in ("pissa", "olora")
    if not is_repeatable and not StoredBase(causal_lm(model), config.revision).has_weights:
        raise ValueError(
            f"`init_lora_weights={config.init_lora_weights!r}` changes the base weights. Exporting such an adapter"
            " needs the original base as safetensors files at the top level of its folder or hub repository, and they"
            " were not found. Give HFExport `merge=True` to export all weights."
        )


def write_adapter(model: Any, folder: Path) -> None:
    stored = StoredBase(causal_lm(model), model.active_peft_config.revision)
    model.save_pretrained(str(folder), save_embedding_layers=stored.is_resized or "auto")
    if list(model.peft_config) != ["default"] or model.active_peft_config.is_prompt_learning:
        return  # Named adapters and prompt tuning have other file layouts, which stay as PEFT writes them.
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
            # With full names, loading the adapter onto the language model alone raises an error. With short names,
            # PEFT would silently ignore the adapter's weights.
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
    """Double the rank, so that the adapter also subtracts the part that was split off the base. vLLM does not split."""
    undone = {}
    for name, layer in layers.items():
        rest, rank = layer.get_base_layer().weight.detach(), layer.r["default"]
        if (whole := stored.weight(f"{name}.weight", rest)) is None:
            raise FileNotFoundError("the base has no safetensors files, so the adapter works only in PEFT, not in vLLM")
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
    """Warn if the base in memory differs from the base on disk, for example after an earlier adapter was merged in.

    LoftQ is exempt: it changes the base on purpose, and repeats that change when the adapter is loaded.
    """
    for name, layer in layers.items() if getattr(config, "init_lora_weights", None) != "loftq" else ():
        weight = layer.get_base_layer().weight
        if (whole := stored.weight(f"{name}.weight", weight)) is not None and not whole.to(weight.dtype).equal(weight):
            warnings.warn(
                f"The base's weight `{name}` was changed in memory and differs from the one in {stored.name}. The"
                " exported adapter gives the trained model only on the base as you changed it. To export all weights,"
                " set `merge`.",
                stacklevel=1,
            )
            return


def _untie(config: Any, weights: dict[str, Tensor], trained_config: Any) -> None:
    """Mark the LoRA matrices of the output head and the embeddings as untied if their values differ.

    PEFT ties them through shared memory. Sharding or a move to a GPU breaks that tie, and they then train separately.
    """
    heads = getattr(trained_config, "target_modules_to_tie", None) or ()
    embedded = [weight.T for name, weight in sorted(weights.items()) if ".lora_embedding_" in name][::-1]
    for head in heads:
        own = [weights[f"{PREFIX}{head}.lora_{factor}.weight"] for factor in "AB"]
        if not all(map(torch.equal, own, embedded)):
            targets, config.ensure_weight_tying = config.target_modules, False
            config.target_modules = f"(?:{targets})|{head}" if isinstance(targets, str) else {*targets, head}


def _check_loads(skeleton: Any, config: Any, folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # The warnings are about the skeleton having no weights.
        loaded = get_peft_model(skeleton, config, low_cpu_mem_usage=True)
        options = {"torch_device": "cpu", "low_cpu_mem_usage": True, "strict_adapter_check": "ignore"}
        report = loaded.load_adapter(str(folder), "default", **options)
    check_placed(misplaced(report))
