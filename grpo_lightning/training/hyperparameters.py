"""Converts GRPOModule's arguments to plain data and back. Objects are left out, so a checkpoint holds no code."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.parsing import collect_init_args
from peft import PeftConfig, PeftModel

from grpo_lightning._common import secrets
from grpo_lightning.checkpoint_io.schema import is_plain
from grpo_lightning.engines import Sampling
from grpo_lightning.objective import Objective
from grpo_lightning.policy.loading import ModelSource, absolute

# These arguments are also attributes of the module, and a user may assign new values to them.
ATTRIBUTES = (
    *("objective", "sampling", "val_sampling", "seed", "max_logprob_gap", "val_every_n_steps"),
    *("learning_rate", "weight_decay", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_ratio", "warmup_steps"),
)
OTHER_OPTIONS = (
    "fast_path",
    "gradient_checkpointing",
    "tool_timeout",
    "tool_concurrency",
    "agent_timeout",
    "agent_concurrency",
    "train_vision_tower",
    "processor_kwargs",
)
# These hold code, so a checkpoint records only that they were given.
CODE = ("tools", "environment_factory", "agent", "teacher")
# The token is a secret, and whoever loads a checkpoint must decide for themselves whether to trust remote code.
NEVER_SAVED = ("token", "trust_remote_code")
# LightningCLI adds these, and no constructor takes them.
CLI_NOTES = ("_instantiator", "_class_path")
# The placeholder for a value that cannot be saved as plain data.
UNSAVED = "<not saved>"


class Hyperparameters:
    """Must be created in GRPOModule's constructor: like `save_hyperparameters`, it reads the caller's arguments.

    Attributes:
        fixed: The arguments that a subclass's constructor sets itself, and does not take from its caller.
    """

    def __init__(self, module: torch.nn.Module, source: ModelSource) -> None:
        constructor: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        [own] = collect_init_args(constructor, [], classes=(type(module),))
        # `explains_unknown_options` adds one stack frame between this constructor and a subclass's constructor.
        of_subclasses = collect_init_args(constructor.f_back.f_back, [], inside=True, classes=(type(module),))
        adapter = source.built.active_peft_config if isinstance(source.built, PeftModel) else own["peft_config"]
        described = {
            "model": source.location,
            "tokenizer": source.tokenizer_location,
            "model_init_kwargs": {
                name: x for name, x in source.init_kwargs.items() if name not in NEVER_SAVED and _is_no_secret(name, x)
            },
            "peft_config": adapter and adapter.to_dict(),
            **{name: own[name] for name in OTHER_OPTIONS},
            **{name: UNSAVED for name in CODE if own[name]},
            **({"teacher": absolute(own["teacher"])} if isinstance(own["teacher"], str) else {}),
        }
        self._names, self._described = set(own), _as_json(described)
        defaults = inspect.unwrap(constructor.f_locals["__class__"].__init__).__kwdefaults__
        if inspect.getfullargspec(type(module).__init__).varargs:
            del own["model"], own["rewards"]  # They may have been passed on by position.
        given = {name for name, value in own.items() if name not in defaults or value != defaults[name]}
        self.fixed = sorted(given - of_subclasses[-1].keys()) if of_subclasses else []

    def describe(self, module: Any) -> dict[str, Any]:
        """GRPOModule's current arguments, and any that a subclass has saved with `save_hyperparameters`."""
        of_subclass = {name: x for name, x in module.hparams.items() if name not in {*self._names, *CLI_NOTES}}
        return _plain(of_subclass) | self._described | _as_json({name: getattr(module, name) for name in ATTRIBUTES})

    def save(self, checkpoint: dict[str, Any], module: Any) -> None:
        checkpoint["hyper_parameters"] = self.describe(module)
        if "datamodule_hyper_parameters" in checkpoint:
            checkpoint["datamodule_hyper_parameters"] = _plain(checkpoint["datamodule_hyper_parameters"])


def _is_no_secret(name: str, value: Any) -> bool:
    return not is_plain(value) or repr(secrets.hidden(value, name)) == repr(value)


def _plain(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Objects and secrets are left out. Whoever loads the checkpoint has to give them again."""
    return {
        name: value if is_plain(value) and _is_no_secret(name, value) else UNSAVED
        for name, value in hyperparameters.items()
    }


def restore(cls: type, saved: Mapping[str, Any], fixed: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `cls`: everything in `given`, plus any other saved arguments that `cls` accepts."""
    parameters = inspect.signature(cls).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "rewards" not in given and ("rewards" in parameters or (passes_on and "rewards" not in fixed)):
        raise TypeError("A checkpoint holds no code. Pass `rewards=[...]` to `load_from_checkpoint` again.")
    unwanted = set(given) | _replaced_by(given)
    wanted = [name for name in saved if name in parameters or (passes_on and name not in fixed)]
    arguments = {name: saved[name] for name in wanted if name not in unwanted}
    for name, value in arguments.items():
        if value == UNSAVED or (isinstance(value, dict) and UNSAVED in value.values()):
            raise ValueError(f"A checkpoint holds no code, objects or secrets. Give `{name}` again.")
    if arguments.get("model") == "":
        raise ValueError("This run's model was built in memory. Give `model` and `tokenizer` again.")
    if "quantization_config" in given and (options := arguments.get("model_init_kwargs")):
        arguments["model_init_kwargs"] = {name: x for name, x in options.items() if name != "quantization_config"}
    kinds: dict[str, Any] = {"objective": Objective, "sampling": Sampling, "val_sampling": Sampling}
    kinds["peft_config"] = PeftConfig.from_peft_type
    built = {name: kind(**arguments[name]) for name, kind in kinds.items() if arguments.get(name)}
    return arguments | built | dict(given)


def _replaced_by(given: Mapping[str, Any]) -> set[str]:
    """The names of the saved arguments that would conflict with the arguments in `given`."""
    conditions = {
        ("model_init_kwargs",): isinstance(given.get("model"), torch.nn.Module),
        ("peft_config",): isinstance(given.get("model"), PeftModel),
        ("tool_timeout", "tool_concurrency"): not (given.get("tools") or given.get("environment_factory")),
        ("agent_timeout", "agent_concurrency"): given.get("agent") is None,
        ("learning_rate",): given.get("optimizer") is not None,
        ("lr_scheduler_type", "warmup_ratio", "warmup_steps"): given.get("lr_scheduler") is not None,
        ("lr_scheduler_kwargs",): given.get("lr_scheduler") is not None or "lr_scheduler_type" in given,
        ("warmup_ratio",): "warmup_steps" in given,
        ("warmup_steps",): "warmup_ratio" in given,
    }
    return {name for names, holds in conditions.items() if holds for name in names}


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, Objective | Sampling):
            return vars(value)
        if isinstance(value, set):
            return sorted(value)
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        return value.item() if hasattr(value, "item") else UNSAVED

    return json.loads(json.dumps(values, default=convert))
