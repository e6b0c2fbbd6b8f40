"""Answers an option that does not exist with the one that the user meant, in Python or in a config."""

import inspect
import pkgutil
from collections.abc import Collection
from functools import wraps
from typing import Any, TypeVar

from grpo_lightning._common.arguments import nearest
from grpo_lightning._common.trl_options import COUNTERPARTS

ClassT = TypeVar("ClassT", bound=type)

# The class that takes each section of a config. They are imported only when there is a mistake to explain.
SECTIONS = {
    "model": "grpo_lightning.GRPOModule",
    "model.sampling": "grpo_lightning.Sampling",
    "model.objective": "grpo_lightning.Objective",
    "data": "grpo_lightning.PromptDataModule",
    "trainer": "lightning.Trainer",
    "model.peft_config": "peft.LoraConfig",
}
# Names that other libraries use. Each is answered with its synonym wherever that synonym is an option.
SYNONYMS = {
    "learning_rate": "lr",
    "lr": "learning_rate",
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
    "output_dir": "dirpath",
    "push_to_hub": "hub_model_id",
    "run_name": "name",
}


def explains_unknown_options(kind: ClassT) -> ClassT:
    """Make a class's constructor say what to write in place of each keyword that it does not take."""
    constructor = vars(kind)["__init__"]
    known = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def checking(self: Any, *args: Any, **kwargs: Any) -> None:
        if unknown := [name for name in kwargs if name not in known]:
            lines = [
                f"{kind.__name__} has no option `{name}`.{advice(name, known, in_python=True)}" for name in unknown
            ]
            raise TypeError("\n".join(lines))
        constructor(self, *args, **kwargs)

    vars(checking)["__signature__"] = inspect.signature(constructor)  # Lightning reads it without unwrapping.
    kind.__init__ = checking  # type: ignore[misc]
    return kind


def advice(name: str, neighbours: Collection[str], in_python: bool) -> str:
    """Sentences to append to a message that refuses the option `name`.

    Args:
        name: The option as the user wrote it.
        neighbours: The options that exist in the place where the user wrote it.
        in_python: Spell the answer as a call, and not as a key of a config.
    """
    spell = _as_call if in_python else str
    if name in SYNONYMS and SYNONYMS[name] in neighbours:
        return f" Use `{SYNONYMS[name]}`."
    if name in COUNTERPARTS:
        key, note = COUNTERPARTS[name]
        answer = f" That is TRL's name. Use `{spell(key)}`." if key else " That is an option of TRL's."
        return f"{answer} {note}".rstrip()
    keys = {option: f"{section}.{option}" for section in reversed(SECTIONS) for option in options_of(section)}
    if name in keys and name not in neighbours:
        return f" It belongs in `{spell(keys[name])}`."
    if name in inspect.signature(pkgutil.resolve_name("transformers:TrainingArguments")).parameters:
        return " That is an option of TRL's, and it has no counterpart here."
    # Among so many options, only a close match is likely to be the one that was meant.
    meant = nearest(name, [*neighbours, *keys], similarity=0.8) or nearest(name, neighbours)
    if meant is None:
        return ""
    return f" Did you mean `{meant if meant in neighbours else spell(keys[meant])}`?"


def options_of(section: str) -> list[str]:
    return list(inspect.signature(pkgutil.resolve_name(SECTIONS[section])).parameters)


def _as_call(key: str) -> str:
    section, _, option = key.rpartition(".")
    return f"{SECTIONS[section].rpartition('.')[2] if section else 'Trainer.fit'}({option}=...)"
