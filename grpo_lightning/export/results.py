"""The measured figures that a model card shows, each with the step at which it was measured."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

# A top-level key of the checkpoint. With a `state_dict`, Lightning would allow only one HFExport per Trainer.
CHECKPOINT_KEY = "hf_export"
TRAINING_METRIC = re.compile(r"reward|rewards/.+/mean|distillation/kl", re.DOTALL)


@dataclass
class Results:
    """Figures by metric name. A step is the number of optimizer steps that the weights had been trained for.

    Attributes:
        validations: The figures of the validation before training and of the latest validation, by step.
        training: The figures of the latest training step, under the number of that step.
        has_chats: Whether the prompts were chats or plain text. None if that is unknown.
    """

    validations: dict[int, dict[str, float]] = field(default_factory=dict)
    training: dict[int, dict[str, float]] = field(default_factory=dict)
    has_chats: bool | None = None

    def add_validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        if figures := _finite({name: value for name, value in metrics.items() if name.startswith("val")}):
            known = self.validations | {step: figures}
            self.validations = {at: known[at] for at in sorted(known) if at in (0, max(known))}

    def add_training(self, step: int, metrics: Mapping[str, Any]) -> None:
        figures = _finite({name: value for name, value in metrics.items() if TRAINING_METRIC.fullmatch(name)})
        if figures and step >= max(self.training, default=0):
            self.training = {step: figures}

    def save(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = asdict(self)

    @classmethod
    def saved_in(cls, checkpoint: Mapping[str, Any]) -> "Results":
        """A checkpoint without HFExport's figures may still hold the held-out reward that the command line recorded."""
        if CHECKPOINT_KEY in checkpoint:
            return cls(**checkpoint[CHECKPOINT_KEY])
        results = cls()
        for step, reward in checkpoint.get("callbacks", {}).get("RunRecord", {}).get("held_out", {}).items():
            results.add_validation(step, {"val/reward": reward})
        return results


def _finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: number for name, value in metrics.items() if math.isfinite(number := float(value))}
