"""Finds a model's vision and audio towers. vLLM builds only the towers for the kinds of input that it accepts."""

from torch import nn

from grpo_lightning._common.models import causal_lm, tower_parameters

MODALITIES = frozenset({"image", "audio"})


def towers(model: nn.Module) -> dict[str, str]:
    """The modality ("image" or "audio") of each tower or projector, by its name prefix in the model without PEFT."""
    base = causal_lm(model)
    if not any(getattr(base.config, f"{kind}_config", None) for kind in ("vision", "audio")):
        return {}
    in_towers, found = set(tower_parameters(model)), dict[str, str]()
    for name, module in base.named_modules():
        if not name.startswith(tuple(found)) and (own := set(module.parameters())) and own <= in_towers:
            found[f"{name}."] = "audio" if "audio" in name else "image"
    return found
