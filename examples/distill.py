"""Distils SmolLM2-360M-Instruct into the 135M model, on a CPU. Run `python -m examples.distill`.

The small model answers questions, and the large model gives its log-prob for each token of the answers. There are no
rewards, and one completion for each prompt is enough.
"""

import lightning as L
from peft import LoraConfig

from examples.shelves import ITEMS
from grpo_lightning import GRPOModule, Objective, PromptDataModule, Sampling

QUESTIONS = ("What is a {} for?", "What is a {} made of?", "Where can I buy a {}?", "How do I look after a {}?")
HELD_OUT = 12


def questions(items: list[str]) -> list[str]:
    return [question.format(item) for item in items for question in QUESTIONS]


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    steps: int = 24,
) -> None:
    module = GRPOModule(
        model,
        rewards=[],
        teacher=teacher,
        objective=Objective(distillation_coef=1.0),
        sampling=Sampling(num_generations=1, max_completion_length=32),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        learning_rate=3e-4,
    )
    data = PromptDataModule(questions(ITEMS[HELD_OUT:]), questions(ITEMS[:HELD_OUT]), prompts_per_step=24, chat=True)
    trainer = L.Trainer(
        max_steps=steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        default_root_dir="runs/distill",
    )
    [before] = trainer.validate(module, data, verbose=False)
    trainer.fit(module, datamodule=data)
    [after] = trainer.validate(module, data, verbose=False)
    name = "val/distillation/kl"
    print(f"Held-out KL to the teacher, for each token: {before[name]:.3f} before, {after[name]:.3f} after")


if __name__ == "__main__":
    main()
