"""The text of a model card: the base model, the results, the rewards, the settings and how to load the model.

A card may be published, so it shows only the settings that are named here. It shows no prompt and no full local path.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from peft import PeftModel

from grpo_lightning._common import secrets
from grpo_lightning._common.models import causal_lm, quantization_of
from grpo_lightning.export.base import is_hub_id
from grpo_lightning.export.readme import joined
from grpo_lightning.export.results import Results
from grpo_lightning.export.usage import Usage

LIBRARIES = ("grpo-lightning", "lightning", "torch", "transformers", "peft")
ADAPTER_OPTIONS = ("r", "lora_alpha", "target_modules", "modules_to_save", "use_dora", "use_rslora")
SCHEDULE_OPTIONS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_ratio", "warmup_steps")
RUN_OPTIONS = ("prompts_per_step", "num_prompts", "seed", "curriculum", "agent", "tools")
MAIN_OBJECTIVE_OPTIONS = ("loss_type", "beta", "epsilon", "scale_rewards", "num_iterations")
SAMPLING_GROUPS = ("sampling", "val_sampling")
REWARD_MEAN = "rewards/(.+)/mean"
# The metrics of a GRPO run that the card shows, without "val/", and the label of each.
LABELS = {
    "reward": "Total reward",
    REWARD_MEAN: "Reward {}",
    "distillation/kl": "KL divergence from the teacher",
    "([^/]+)/reward": "Total reward on the set {}",
}


@dataclass(frozen=True)
class Optimizer:
    """The class names of the optimizer and its scheduler, and the learning rate before the schedule is applied."""

    name: str
    learning_rate: float | None
    scheduler: str | None


@dataclass(frozen=True)
class GRPORun:
    """A GRPOModule's `hyper_parameters`, and the `settings` that its checkpoints hold."""

    hyperparameters: Mapping[str, Any]
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Card:
    """All that a card says, except for the results, which a later validation can add to.

    Attributes:
        base: The hub id or folder of the base model. It is empty if the model was built in memory.
        adapter: The settings of the adapter that was trained. It is empty if the model's own weights were trained.
        run: None for a LightningModule other than GRPOModule.
    """

    usage: Usage
    base: str
    step: int
    optimizer: Optimizer | None = None
    run: GRPORun | None = None
    adapter: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, usage: Usage, step: int, optimizer: Optimizer | None, run: GRPORun | None) -> "Card":
        base = str(getattr(causal_lm(model), "name_or_path", None) or "")
        return cls(usage, base, step, optimizer, run, _adapter_settings(model) if isinstance(model, PeftModel) else {})

    def text(self, results: Results) -> str:
        sections = [self._introduction(), self._usage(results), self._results(results), self._rewards(results)]
        sections += [self._settings(), _versions()]
        return joined(self._front_matter(), "\n\n".join(filter(None, sections)) + "\n\n")

    @property
    def _run_settings(self) -> Mapping[str, Any]:
        return self.run.settings if self.run else {}

    @property
    def _is_distillation_alone(self) -> bool:
        settings = self._run_settings
        return bool(settings.get("teacher")) and not (settings.get("rewards") or settings.get("agent"))

    def _front_matter(self) -> dict[str, Any]:
        tags = ["grpo", "reinforcement-learning"] if self.run and not self._is_distillation_alone else []
        tags += ["distillation"] * bool(self._run_settings.get("teacher"))
        tags += ["grpo-lightning" if self.run else "pytorch-lightning"]
        tags += ["lora"] * (self.usage.is_adapter and self.adapter.get("peft_type") == "LORA")
        entries = {
            "base_model": self.base if is_hub_id(self.base) else None,
            "library_name": "peft" if self.usage.is_adapter else "transformers",
            "pipeline_tag": self.usage.pipeline_tag,
            "tags": tags,
        }
        return {name: value for name, value in entries.items() if value}

    def _introduction(self) -> str:
        method = (
            "on-policy distillation" if self._is_distillation_alone else "GRPO" if self.run else "PyTorch Lightning"
        )
        name = f"{_code(Path(self.base).name)} fine-tuned" if self.base else "A model trained"
        form = "all weights of the model" + ", with the trained adapter merged in" * bool(self.adapter)
        lines = [f"- Base model: {_model_name(self.base)}"]
        start = self.run.hyperparameters.get("model") if self.run else None
        if self.adapter and start and Path(start).name != Path(self.base).name:
            lines.append(f"- Adapter that training started from: {_model_name(start)}")
        if teacher := self._run_settings.get("teacher"):
            lines.append(f"- Teacher: {_model_name(teacher)}")
        lines.append(f"- Optimizer steps: {self.step}")
        lines.append(f"- Contents: {'an adapter, which needs the base model' if self.usage.is_adapter else form}")
        return f"# {name} with {method}\n\n" + "\n".join(lines)

    def _usage(self, results: Results) -> str:
        code = self.usage.code(results.has_chats, self.run.hyperparameters["sampling"] if self.run else {})
        if code is None:
            return ""
        fence = "`" * max(3, _longest_backtick_run(code) + 1)
        return f"## Use the model\n\n{fence}python\n{secrets.scrubbed(code)}\n{fence}"

    def _results(self, results: Results) -> str:
        columns = {step: self._labelled(figures, "val/") for step, figures in results.validations.items()}
        columns = {step: figures for step, figures in columns.items() if figures}
        parts = ["## Results"]
        if columns:
            titles = [self._title_of(step) for step in columns]
            parts.append(_figures("On held-out prompts" if self.run else "Validation", titles, list(columns.values())))
            if self.run and 0 not in columns:
                parts.append("The held-out prompts were not all evaluated before training.")
            if self.step not in columns:
                parts.append(f"No validation of these weights (step {self.step}) was recorded.")
        elif self.run:
            parts.append("No validation was recorded, so there is no held-out reward.")
        else:
            parts.append("No validation metric (one whose name starts with `val`) was recorded.")
        for step, figures in results.training.items():
            parts.append(_figures("On training prompts", [f"Batch of step {step}"], [self._labelled(figures, "")]))
        return "\n\n".join(parts)

    def _title_of(self, step: int) -> str:
        if step == self.step:
            return f"These weights (step {step})"
        return f"Earlier weights (step {step})" if step else "Before training (step 0)"

    def _labelled(self, figures: Mapping[str, float], prefix: str) -> dict[str, float]:
        if self.run is None:
            return {_cell(name): value for name, value in figures.items()}
        return {
            label.format(*map(_cell, found.groups())): value
            for pattern, label in LABELS.items()
            for name, value in figures.items()
            if (found := re.fullmatch(prefix + pattern, name, re.DOTALL))
        }

    def _rewards(self, results: Results) -> str:
        """The rewards that an agent or a subclass computes are not among the settings, but they were logged."""
        weights = {name: f"{weight:g}" for name, weight in dict(self._run_settings.get("rewards") or {}).items()}
        for figures in results.training.values() if self.run else ():
            for found in filter(None, (re.fullmatch(REWARD_MEAN, name, re.DOTALL) for name in figures)):
                weights.setdefault(found[1], "not recorded")
        rows = [(_cell(name), weight) for name, weight in weights.items()]
        return "## Rewards\n\n" + _table(["Reward", "Weight"], rows) if rows else ""

    def _settings(self) -> str:
        main = self._optimizer_settings()
        others: dict[str, Any] = {}
        if self.run is not None:
            saved, settings = self.run.hyperparameters, self.run.settings
            main |= {name: settings[name] for name in RUN_OPTIONS if settings.get(name) not in (None, [], "")}
            main["revision"] = (saved.get("model_init_kwargs") or {}).get("revision")
            for name, value in saved["objective"].items():
                # `settings` has the name of a function, where the hyperparameters have a placeholder.
                (main if name in MAIN_OBJECTIVE_OPTIONS else others)[f"objective.{name}"] = settings.get(name, value)
            main |= {f"{group}.{name}": x for group in SAMPLING_GROUPS for name, x in (saved.get(group) or {}).items()}
        main |= {f"peft_config.{name}": value for name, value in self.adapter.items()}
        parts = ["## Settings", _settings_table(main)] if main else []
        if others:
            summary = "<summary>The objective's other settings</summary>"
            parts.append(f"<details>\n{summary}\n\n{_settings_table(others)}\n\n</details>")
        return "\n\n".join(parts)

    def _optimizer_settings(self) -> dict[str, Any]:
        saved, optimizer = self.run.hyperparameters if self.run else {}, self.optimizer
        schedule = {name: saved[name] for name in SCHEDULE_OPTIONS if saved.get(name)}
        if optimizer is None:
            return {"learning_rate": saved.get("learning_rate")} | schedule if self.run else {}
        if optimizer.scheduler and schedule in ({}, {"lr_scheduler_type": "constant"}):  # The user built the scheduler.
            schedule = {"lr_scheduler": optimizer.scheduler}
        rates = {"learning_rate": optimizer.learning_rate, "weight_decay": saved.get("weight_decay")}
        return {"optimizer": optimizer.name} | rates | schedule


def _adapter_settings(model: Any) -> dict[str, Any]:
    config = model.active_peft_config
    settings = {name: value for name in ADAPTER_OPTIONS if (value := getattr(config, name, None)) is not False}
    if isinstance(targets := settings["target_modules"], set | list):  # PEFT may list each layer by its full name.
        settings["target_modules"] = sorted({name.rpartition(".")[2] for name in targets})
    quantization = quantization_of(model).get("bnb_4bit_quant_type") if hasattr(causal_lm(model), "config") else None
    return {"peft_type": getattr(config.peft_type, "value", config.peft_type)} | settings | {"base_4bit": quantization}


def _versions() -> str:
    def version(library: str) -> str:
        try:
            return metadata.version(library)
        except metadata.PackageNotFoundError:  # It runs from a source folder and is not installed.
            return "unknown"

    return "## Library versions at export\n\n" + "\n".join(f"- {library} {version(library)}" for library in LIBRARIES)


def _model_name(name: str) -> str:
    """Only the last part of a local path is shown, and no part of a server's address."""
    if "://" in name:
        return "a model on a server"
    if is_hub_id(name):
        return f"[{_code(name)}](https://huggingface.co/{name})"
    return f"a local model in a folder named {_code(Path(name).name)}" if name else "a model that was built in memory"


def _figures(corner: str, titles: list[str], columns: list[dict[str, float]]) -> str:
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(f"{one[label]:.4g}" if label in one else "not recorded" for one in columns)] for label in labels]
    return _table([corner, *titles], rows)


def _settings_table(settings: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return _cell(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain))

    rows = [(_cell(name), shown(secrets.hidden(value))) for name, value in settings.items() if value is not None]
    return _table(["Setting", "Value"], rows)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else type(value).__name__


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _cell(text: str) -> str:
    """A bar ends a table's cell even inside a code span, unless an odd number of backslashes comes before it."""
    return re.sub(r"(\\*)\|", r"\1\1\\|", _code(text))


def _code(text: str) -> str:
    """A user's text as a Markdown code span on one line, in which neither Markdown nor HTML is interpreted."""
    text = " ".join(secrets.scrubbed(text).split()).encode(errors="replace").decode()
    ticks, gap = "`" * (_longest_backtick_run(text) + 1), " " * ("`" in text or not text)
    return f"{ticks}{gap}{text}{gap}{ticks}"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
