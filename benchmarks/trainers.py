"""Runs the same steps with each trainer.

Both use AdamW, gradient clipping at 1 and no gradient checkpointing. They compute in fp32 on a CPU and bf16 on a GPU.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import lightning as L
from transformers import AutoProcessor, TrainerCallback

from benchmarks.meter import ON_GPU, Meter
from benchmarks.workloads import PROCESSOR_OPTIONS, Rows, Workload
from grpo_lightning import GRPOModule, Objective, PromptDataModule, Sampling
from tests.runs import Log


def run_grpo_lightning(workload: Workload, rows: Rows, meter: Meter, warms_up: bool = True, **options: Any) -> Meter:
    """With `warms_up`, the one-time check of the fast path runs before the timing starts."""

    class Marks(L.Callback):
        def on_train_start(self, *_: Any) -> None:
            if warms_up:
                with trainer.precision_plugin.forward_context():
                    _ = module._policy.path
            meter.start()

        def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
            if trainer.global_step > len(meter.seconds):
                trainer.should_stop = meter.end_step(module.model)

    module = GRPOModule(
        workload.model,
        [meter.reward],
        peft_config=workload.peft_config(),
        objective=Objective(beta=workload.beta),
        sampling=Sampling(
            num_generations=workload.num_generations,
            max_completion_length=workload.max_completion_length,
            max_tool_calling_iterations=workload.max_tool_calling_iterations,
        ),
        tools=workload.tools,
        learning_rate=workload.learning_rate,
        seed=workload.seed,
        processor_kwargs=PROCESSOR_OPTIONS if workload.has_images else None,
        **options,
    )
    trainer = L.Trainer(
        accelerator="cuda" if ON_GPU else "cpu",
        devices=1,
        precision="bf16-mixed" if ON_GPU else "32-true",
        max_epochs=1,
        accumulate_grad_batches=workload.accumulation,
        gradient_clip_val=1.0,
        callbacks=[Marks()],
        logger=(log := Log()),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = PromptDataModule(rows, prompts_per_step=workload.prompts_per_step, shuffle=False)
    trainer.fit(module, datamodule=data)
    meter.logged = log.rows
    return meter


def run_trl(workload: Workload, rows: Rows, meter: Meter) -> Meter:
    from trl import GRPOConfig, GRPOTrainer

    class Marks(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            meter.start()

        def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
            control.should_training_stop |= meter.end_step(objects["model"])

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=not ON_GPU,
            bf16=ON_GPU,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            max_steps=len(rows) // workload.prompts_per_step,
            per_device_train_batch_size=workload.prompts_per_step * workload.num_generations // workload.accumulation,
            gradient_accumulation_steps=workload.accumulation,
            num_generations=workload.num_generations,
            max_completion_length=workload.max_completion_length,
            max_tool_calling_iterations=workload.max_tool_calling_iterations,
            beta=workload.beta,
            learning_rate=workload.learning_rate,
            seed=workload.seed,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        processor = AutoProcessor.from_pretrained(workload.model, **PROCESSOR_OPTIONS) if workload.has_images else None
        GRPOTrainer(
            model=workload.model,
            reward_funcs=meter.reward,
            args=config,
            processing_class=processor,
            tools=workload.tools,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=workload.peft_config(),
            callbacks=[Marks()],
        ).train()
    return meter


TRAINERS: dict[str, Callable[[Workload, Rows, Meter], Meter]] = {
    "grpo-lightning": partial(run_grpo_lightning, warms_up=False),
    "TRL": run_trl,
}
