"""`grpo-lightning check`."""

import math
from collections.abc import Mapping
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.exceptions import _TunerExitException
from typing_extensions import override

from grpo_lightning.data import PromptDataModule
from grpo_lightning.engines import TorchEngine, VLLMEngine
from grpo_lightning.engines.protocol import Engine
from grpo_lightning.memory import estimate
from grpo_lightning.module import GRPOModule
from grpo_lightning.objective.advantages import tied
from grpo_lightning.preflight import total_steps
from grpo_lightning.rollout import Rollout
from grpo_lightning.tables import print_table, visible

# What shapes a step, or could be refused. The rest would start other ranks or write files.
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


def check(module: GRPOModule, data: PromptDataModule, options: Mapping[str, Any]) -> None:
    """Try a run out, from the options that `fit` takes: its data, a prompt, a scored group, and its size."""
    engine = module.engine
    if not isinstance(engine, TorchEngine):
        print(f"This check samples with TorchEngine. It does not try {type(engine).__name__}.")
        module.engine = TorchEngine()
    trainer = L.Trainer(
        **{name: options[name] for name in TRAINER_OPTIONS},
        devices=1,
        callbacks=[_Trial(data, engine)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(module, datamodule=data)


class _Trial(L.Callback):
    """Runs once every check of `fit` has passed, and ends it before any step."""

    def __init__(self, data: PromptDataModule, engine: Engine) -> None:
        self._data, self._engine = data, engine

    @override
    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        data, size = self._data, pl_module.sampling.num_generations
        held_out = sum(len(batch.indices) for batch in data.val_batches)
        amount = "A stream of" if data.is_streaming else f"{len(data.train_prompts):,}"
        print(f"\n{amount} training prompts, and {held_out:,} held out. Columns: {data.train_prompts.columns}")

        with trainer.precision_plugin.forward_context():
            rollout = pl_module._submit(0, pl_module._prompt_indices(0)[:1])().estimate_advantages(pl_module.objective)
            memory = estimate(
                pl_module._policy,
                self._engine,
                prompts=data.prompts_per_step,
                passes=trainer.accumulate_grad_batches,
                prompt_length=len(rollout.prompts[0]),
                sampling=pl_module.sampling,
                has_reference=pl_module.objective.beta > 0,
            )
        text = pl_module.tokenizer.decode(rollout.prompts[0])
        print(f"\nThe first prompt, as the model gets it, in {len(rollout.prompts[0])} tokens:\n\n{visible(text)}\n")
        print_table("Its completions", rollout.table(), size)
        print("\n".join(_remarks(rollout)))

        steps = total_steps(trainer)
        print(
            f"\nA step: {data.prompts_per_step} prompts x {size} completions of at most"
            f" {pl_module.sampling.max_completion_length} tokens. Micro-batches on each rank:"
            f" {trainer.accumulate_grad_batches}. Steps in the run: {'no limit' if steps is None else f'{steps:,}'}."
        )
        print("\n".join(_memory_lines(memory, self._engine, pl_module.device)))
        raise _TunerExitException  # The one way to leave `fit` at once and in good order.


def _memory_lines(memory: dict[str, int], engine: Engine, device: torch.device) -> list[str]:
    amounts = memory | {"In all, at the peak": sum(memory.values())}
    if device.type == "cuda":
        amounts["This GPU has"] = torch.cuda.get_device_properties(device).total_memory
    lines = ["\nMemory on one device, unsharded, with such prompts and every completion at its limit:"]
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
    return [*remarks, f"{cut_off} of {len(rollout.samples)} completions were cut off at `max_completion_length`."]
