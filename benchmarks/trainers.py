"""The same few steps with each trainer, on the CPU: fp32, AdamW, clipping at 1, no gradient checkpointing."""

import tempfile
from typing import Any

import datasets
import lightning as L
from transformers import TrainerCallback

from benchmarks.workloads import LEARNING_RATE, MODEL, NUM_GENERATIONS, PROMPTS_PER_STEP, Meter, Workload
from grpo_lightning import GRPOModule, Objective, PromptDataModule, Sampling


def run_grpo_lightning(workload: Workload, rows: list[dict[str, Any]], accumulation: int, meter: Meter) -> None:
    class Marks(L.Callback):
        def on_train_start(self, *_: Any) -> None:
            meter.mark()

        def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
            if trainer.global_step == len(meter.marks):
                meter.mark()

    module = GRPOModule(
        MODEL,
        [meter.reward],
        peft_config=workload.peft_config(),
        objective=Objective(beta=workload.beta),
        sampling=Sampling(num_generations=NUM_GENERATIONS, max_completion_length=workload.max_completion_length),
        learning_rate=LEARNING_RATE,
    )
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=1.0,
        callbacks=[Marks()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=PromptDataModule(rows, prompts_per_step=PROMPTS_PER_STEP, shuffle=False))


def run_trl(workload: Workload, rows: list[dict[str, Any]], accumulation: int, meter: Meter) -> None:
    from trl import GRPOConfig, GRPOTrainer

    class Marks(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            meter.mark()

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            max_steps=len(rows) // PROMPTS_PER_STEP,
            per_device_train_batch_size=PROMPTS_PER_STEP * NUM_GENERATIONS // accumulation,
            gradient_accumulation_steps=accumulation,
            num_generations=NUM_GENERATIONS,
            max_completion_length=workload.max_completion_length,
            beta=workload.beta,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model=MODEL,
            reward_funcs=meter.reward,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=workload.peft_config(),
            callbacks=[Marks()],
        ).train()


TRAINERS = {"grpo-lightning": run_grpo_lightning, "trl": run_trl}
