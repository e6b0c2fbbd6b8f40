"""Decides which weights a checkpoint holds, and checks that a checkpoint's weights fit the module."""

from collections.abc import Collection
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from grpo_lightning.checkpoint_io.schema import Saved
from grpo_lightning.distributed import fsdp
from grpo_lightning.distributed.weights import held_values, ranks_sharing

# Weights are summed in chunks of this size, because a sum in int64 copies its input at 8 bytes an element.
SUMMED_AT_ONCE = 2**21
# The attributes of the LightningModule that hold frozen models.
FROZEN_MODELS = ("reward_models", "teacher_models")
OTHER_BASE = (
    "The checkpoint's adapter was trained on other base weights than this model has. If you merged or changed the"
    " base model in memory before training, pass that same model as `model`."
)


def leave_out_unchanging(module: nn.Module) -> None:
    """Leave frozen models and an adapter's base weights out of `module.state_dict()`.

    They can be loaded again from their source. This uses hooks, so that it also works when the module is nested in
    another module, as under `WeightAveraging`.
    """
    module.register_state_dict_post_hook(_drop_unchanging)
    module.register_load_state_dict_post_hook(_excuse_unchanging)


def _drop_unchanging(module: nn.Module, tensors: dict[str, Any], prefix: str, _: object) -> None:
    base = base_weights(model) if (model := dict(module.named_children()).get("model")) else set()
    for key in list(tensors):
        name = key.removeprefix(prefix)
        # A quantized weight has extra entries for its scales, such as "<name>.absmax".
        if name in base or f"{name.partition('.weight.')[0]}.weight" in base or _is_of_a_frozen_model(name):
            del tensors[key]


def _excuse_unchanging(module: Any, keys: Any) -> None:
    base = tuple(base_weights(module.model))
    keys.missing_keys[:] = [
        key for key in keys.missing_keys if not key.endswith(base) and not _is_of_a_frozen_model(key)
    ]


def _is_of_a_frozen_model(key: str) -> bool:
    return not set(key.split(".")).isdisjoint(FROZEN_MODELS)


def frozen_weights(model: nn.Module) -> set[str]:
    """The names of the model's frozen weights, with the prefix "model." that they have in the LightningModule."""
    named = model.named_parameters(prefix="model", remove_duplicate=False)
    return {name for name, parameter in named if not parameter.requires_grad}


def base_weights(model: nn.Module) -> set[str]:
    """The frozen weights under an adapter, which no checkpoint holds."""
    return frozen_weights(model) if isinstance(model, PeftModel) else set()


def base_fingerprint(model: nn.Module) -> int | None:
    """A checksum of an adapter's base weights, or None if none can be computed.

    It is the same in fp32 and bf16, and under any sharding.
    """
    if not isinstance(model, PeftModel):
        return None
    if isinstance(getattr(model.active_peft_config, "init_lora_weights", True), str):
        return None  # PiSSA and similar methods change the base, and the last bits differ between machines.
    fsdp.reshard(model)
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if any(p.dtype not in (torch.float32, torch.bfloat16) or getattr(p, "nvme_swapper", None) for p in frozen):
        return None
    return sum(ranks_sharing(model).gather(sum(map(_sum_of_bits, map(held_values, frozen)))))


def _sum_of_bits(weight: Tensor) -> int:
    parts = weight.flatten().split(SUMMED_AT_ONCE)
    return int(sum(part.bfloat16().view(torch.int16).sum(dtype=torch.int64) for part in parts))


def is_other_base(saved: int | None, model: nn.Module) -> bool:
    return saved is not None and base_fingerprint(model) not in (None, saved)


def match_saved_model(model: nn.Module, saved: Saved, strict: bool) -> None:
    """Freeze the weights that were frozen in the saved run. If `strict`, raise if the base weights differ."""
    if strict and is_other_base(saved["base_fingerprint"], model):
        raise ValueError(OTHER_BASE)
    for name, parameter in model.named_parameters(prefix="model"):
        parameter.requires_grad_(parameter.requires_grad and name not in saved["frozen"])


def missing_weights(saved: Collection[str], module: nn.Module) -> list[str]:
    """The trainable weights that `saved` lacks. A tied weight counts as present under any of its names."""
    named = dict(module.named_parameters(remove_duplicate=False))
    found = {id(parameter) for name, parameter in named.items() if name in saved}
    return [name for name, parameter in named.items() if parameter.requires_grad and id(parameter) not in found]


def leftover_weights(saved: Collection[str], module: nn.Module) -> list[str]:
    known = module.state_dict().keys() | dict(module.named_parameters(remove_duplicate=False)).keys()
    return [name for name in saved if name not in known]


def check_fits(saved: Collection[str], module: nn.Module, leftover: list[str]) -> None:
    for names, fault in ((missing_weights(saved, module), "lacks"), (leftover, "has an extra")):
        if names:
            raise ValueError(
                f"The checkpoint does not fit this model: it {fault} {len(names)} weights, such as `{names[0]}`. Pass"
                " the `model` and `peft_config` that it was trained with. A subclass has to make its own layers in"
                " `configure_model` or `__init__`."
            )
