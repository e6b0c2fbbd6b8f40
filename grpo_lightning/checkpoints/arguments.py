"""GRPOModule's arguments as plain data, and back. Functions and objects are left out, so a checkpoint runs no code."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftConfig, PeftModel

from grpo_lightning.engines import Sampling
from grpo_lightning.objective import Objective
from grpo_lightning.policy.loading import ModelSource

# A secret, and a permission that whoever loads the checkpoint must give for themselves.
NEVER_SAVED = ("token", "trust_remote_code")
# Stands for an object that has no plain form.
UNSAVED = "<not saved>"


def describe(
    source: ModelSource, peft_config: PeftConfig | None, options: Mapping[str, Any], code: Mapping[str, Any]
) -> dict[str, Any]:
    """Of the arguments in `code`, only that they were given is kept."""
    if isinstance(source.built, PeftModel):
        peft_config = source.built.active_peft_config
    init_kwargs = {name: value for name, value in source.init_kwargs.items() if name not in NEVER_SAVED}
    described = {
        "model": source.location,
        "tokenizer": source.tokenizer_location,
        "model_init_kwargs": init_kwargs,
        "peft_config": peft_config and peft_config.to_dict(),
        **options,
        **{name: UNSAVED for name, value in code.items() if value},
    }
    return json.loads(json.dumps(described, default=_plain))


def restore(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments: those `given`, and the saved ones for the rest."""
    for name, value in saved.items():
        if name not in given and UNSAVED in (value.values() if name == "objective" else [value]):
            raise ValueError(f"A checkpoint holds no code. Give `{name}` again.")
    arguments: dict[str, Any] = dict(saved) | {
        "objective": given.get("objective") or Objective(**saved["objective"]),
        "sampling": Sampling(**saved["sampling"]),
        "val_sampling": Sampling(**saved["val_sampling"]) if saved.get("val_sampling") else None,
        "peft_config": saved["peft_config"] and PeftConfig.from_peft_type(**saved["peft_config"]),
    }
    if isinstance(given.get("model"), torch.nn.Module):
        arguments["model_init_kwargs"] = {}
    if "quantization_config" in given:
        options = arguments["model_init_kwargs"].items()
        arguments["model_init_kwargs"] = {name: value for name, value in options if name != "quantization_config"}
    if isinstance(given.get("model"), PeftModel):
        arguments["peft_config"] = None
    if not (given.get("tools") or given.get("environment_factory")):
        arguments = {name: value for name, value in arguments.items() if not name.startswith("tool_")}
    if given.get("optimizer") is not None:
        arguments["learning_rate"] = None
    if given.get("lr_scheduler") is not None:
        arguments |= {"lr_scheduler_type": "constant", "warmup_ratio": 0.0}
    arguments |= given

    if not arguments["model"]:
        raise ValueError("This run's model was built in memory. Give `model` and `tokenizer` again.")
    if unsaved := [name for name, value in (arguments["model_init_kwargs"] or {}).items() if value == UNSAVED]:
        raise ValueError(f"A checkpoint cannot hold {unsaved}. Give `model_init_kwargs` again.")
    return arguments


def settings(objective: Objective) -> dict[str, Any]:
    """With each function's name in its place."""
    return {
        name: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for name, value in vars(objective).items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Objective | Sampling):
        return vars(value)
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.item() if hasattr(value, "item") else UNSAVED
