"""Explains the entries of an adapter's `target_modules` that match no layer of the model."""

import re
from collections.abc import Collection

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo_lightning._common.arguments import did_you_mean

ALL_LINEAR = "all-linear"
MOST_LISTED_LAYERS = 12


class Targets:
    """`target_modules` as the user gave them, compared with the model before PEFT changes either of them.

    Attributes:
        unmatched: The entries that match no module. A single string is one entry, and is a regular expression.
        matches_nothing: Whether there are entries, and all of them are unmatched.
    """

    def __init__(self, model: nn.Module, targets: str | Collection[str] | None) -> None:
        modules, self._targets, self._model_name = dict(model.named_modules()), targets, type(model).__name__
        adaptable = (name for name, layer in modules.items() if isinstance(layer, nn.Linear | Conv1D | nn.Embedding))
        self._layers = list(dict.fromkeys(name.rpartition(".")[2] for name in adaptable))
        if isinstance(targets, str):
            entries = [targets]
            matched = (
                entries if targets.lower() == ALL_LINEAR or any(map(_compiled(targets).fullmatch, modules)) else []
            )
        else:
            entries = sorted(targets or ())
            matched = [entry for entry in entries if any(f".{name}".endswith(f".{entry}") for name in modules)]
        self.unmatched = [entry for entry in entries if entry not in matched]
        self.matches_nothing = bool(entries) and not matched

    def explain(self, entries: list[str]) -> str:
        """A message about some of the `unmatched` entries, with the fix for the first."""
        listed = ", ".join(self._layers[:MOST_LISTED_LAYERS]) + (", ..." if self._layers[MOST_LISTED_LAYERS:] else "")
        return (
            f"`target_modules` has {', '.join(map(repr, entries))}, but no layer of {self._model_name} matches."
            f"{self._fix(entries[0])} The model's layers are called {listed}."
        )

    def _fix(self, entry: str) -> str:
        names = re.split(r"[,\s]+", entry)
        if entry == ALL_LINEAR:
            return f' Give "{ALL_LINEAR}" as a plain string, not in a list.'
        if isinstance(self._targets, str) and set(names) <= set(self._layers):
            return f" A single string is read as a regular expression for a layer's full name. Give a list: {names}."
        return did_you_mean(entry, [*self._layers, ALL_LINEAR]) or f' To adapt every linear layer, use "{ALL_LINEAR}".'


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"`target_modules` is a single string, so it is read as a regular expression, but {pattern!r} is not a"
            f" valid one: {error}. Correct it, or give a list of layer names."
        ) from None
