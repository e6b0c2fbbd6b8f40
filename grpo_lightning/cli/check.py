"""`grpo-lightning check`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import lightning as L
import torch
from typing_extensions import override

from grpo_lightning._common.tables import print_table, visible
from grpo_lightning._compat.lightning import leave_fit
from grpo_lightning.checkpoint_io.weights import FROZEN_MODELS
from grpo_lightning.cli.memory import estimate
from grpo_lightning.data import PromptDataModule
from grpo_lightning.engines import TorchEngine, VLLMEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.module import GRPOModule
from grpo_lightning.objective.advantages import checked_advantages, tied
from grpo_lightning.rollout.run import total_steps
from grpo_lightning.rollout.types import Rollout

# `check` passes on these Trainer options, which affect steps or are checked. Others could start ranks or write files.
TRAINER_OPTIONS = (
    "accelerator",
    "precision",
    "accumulate_grad_batches",
    "max_steps",
    "max_epochs",
    "limit_train_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_val_batches",
)


def trial_trainer(options: Mapping[str, Any]) -> L.Trainer:
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    shaping = {name: options[name] for name in TRAINER_OPTIONS}
    return L.Trainer(**shaping, **quiet, enable_model_summary=False, num_sanity_val_steps=0, devices=1)


def check(module: GRPOModule, data: PromptDataModule, trainer: Any) -> None:
    """Try out a config without training: show a prompt, its scored completions and the memory that is needed."""
    engine = module.engine
    if not isinstance(engine, TorchEngine):
        print(f"This check samples with TorchEngine. It does not try {type(engine).__name__}.")
        module.engine = TorchEngine()
    trainer.callbacks.append(_Trial(data, engine))
    trainer.fit(module, datamodule=data)


class _Trial(L.Callback):
    """Runs after all the checks of `fit` have passed, and ends `fit` before its first step."""

    def __init__(self, data: PromptDataModule, engine: Engine) -> None:
        self._data, self._engine = data, engine

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        data, size = self._data, pl_module.sampling.num_generations
        held_out = sum(len(batch.indices) for batch in data.held_out["val"])
        amount = "A stream of" if data.is_streaming else f"{len(data.train_prompts):,}"
        print(f"\n{amount} training prompts, and {held_out:,} held out. Columns: {data.train_prompts.columns}")

        with trainer.precision_plugin.forward_context():
            prompts = pl_module._queue.prompts(pl_module._run)
            first = replace(prompts, rows=prompts.rows[:1], seeds=prompts.seeds[:1], indices=prompts.indices[:1])
            rollout = pl_module._generate_and_score(first)
            rollout.advantages = checked_advantages(pl_module.compute_advantages(rollout.outcome), rollout.outcome)
            prompt_ids = rollout.samples[0].prompt_ids
            memory = estimate(
                pl_module._policy,
                self._engine,
                prompts=data.prompts_per_step,
                passes=trainer.accumulate_grad_batches,
                prompt_length=len(prompt_ids),
                sampling=pl_module.sampling,
                has_reference=pl_module.objective.beta > 0,
                frozen_models=[child for name, child in pl_module.named_children() if name in FROZEN_MODELS],
            )
        text = pl_module.tokenizer.decode(prompt_ids)
        print(f"\nThe first prompt, as the model gets it, in {len(prompt_ids)} tokens:\n\n{visible(text)}\n")
        print_table("Its completions", rollout.table(), size)
        print("\n".join(_remarks(rollout)))

        steps = total_steps(trainer)
        print(
            f"\nA step: {data.prompts_per_step} prompts x {size} completions of at most"
            f" {pl_module.sampling.max_completion_length} tokens. Micro-batches on each rank:"
            f" {trainer.accumulate_grad_batches}. Steps in the run: {'no limit' if steps is None else f'{steps:,}'}."
        )
        print("\n".join(_memory_lines(memory, self._engine, pl_module.device)))
        raise leave_fit()


def _memory_lines(memory: dict[str, int], engine: Engine, device: torch.device) -> list[str]:
    amounts = memory | {"In all, at the peak": sum(memory.values())}
    if device.type == "cuda":
        amounts["This GPU has"] = torch.cuda.get_device_properties(device).total_memory
    lines = ["\nEstimated memory on one device, for prompts of this length and completions of the greatest length:"]
    lines += [f"  {name:<34}{amount / 1e9:7.2f} GB" for name, amount in amounts.items()]
    if isinstance(engine, VLLMEngine) and device.type != "cuda":
        lines.append(f"On a GPU, vLLM also takes {engine._memory_share:.0%} of the memory.")
    return lines


def _remarks(rollout: Rollout) -> list[str]:
    remarks = []
    for name, scores in rollout.scores.items():
        shown = ", ".join("-" if math.isnan(score) else f"{score:.3g}" for score in scores[0].tolist())
        remarks.append(f"{name}: {shown}{' (all the same, which teaches nothing)' if torch.all(tied(scores)) else ''}")
    cut_off = sum(sample.truncated for sample in rollout.samples)
    limits = "`max_completion_length`" + " or `max_turns`" * any(sample.turns > 1 for sample in rollout.samples)
    return [*remarks, f"{cut_off} of {len(rollout.samples)} completions were cut off at {limits}."]
