"""Teaches SmolLM2-135M-Instruct a memory game against a simulated player, on a CPU. Run `python -m examples.suitcase`.

In each round the player packs one more thing, and the model has to name all that is packed, in order. The game ends at
its first mistake.
"""

import random
import re
from typing import Any

import lightning as L
from peft import LoraConfig

from examples.shelves import ITEMS
from grpo_lightning import AgentPolicy, GRPOModule, PromptDataModule, Sampling
from grpo_lightning.callbacks import CompletionLogger

ROUNDS = 4
HELD_OUT = 12


async def suitcase(policy: AgentPolicy, prompt: list[dict[str, Any]], things: list[str]) -> float:
    """Plays one game, and returns the share of the rounds that the model got right."""
    chat = list(prompt)
    for packed in range(1, ROUNDS + 1):
        reply = await policy.generate(chat, max_tokens=12)
        if re.findall(r"\w+", reply.text.lower()) != things[:packed]:
            return (packed - 1) / ROUNDS
        chat += [reply.message, *map(packs, things[packed : packed + 1])]
    return 1.0


def packs(thing: str) -> dict[str, str]:
    return {"role": "user", "content": f"Add the {thing}."}


def opening(thing: str) -> list[dict[str, str]]:
    """One worked game lets so small a model get a later round right now and then, which is all that GRPO needs."""
    start = "Take an empty suitcase. Add the {}."
    return [
        {"role": "user", "content": start.format("hammer")},
        {"role": "assistant", "content": "hammer"},
        packs("sock"),
        {"role": "assistant", "content": "hammer, sock"},
        {"role": "user", "content": start.format(thing)},
    ]


def games(items: list[str], count: int) -> list[dict[str, Any]]:
    draws = [random.Random(number).sample(items, ROUNDS) for number in range(count)]
    return [{"prompt": opening(things[0]), "things": things} for things in draws]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 20) -> None:
    module = GRPOModule(
        model,
        rewards=[],
        agent=suitcase,
        sampling=Sampling(max_completion_length=64),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        learning_rate=3e-4,
    )
    data = PromptDataModule(games(ITEMS[HELD_OUT:], 200), games(ITEMS[:HELD_OUT], 8))
    trainer = L.Trainer(
        max_steps=steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        default_root_dir="runs/suitcase",
        callbacks=[CompletionLogger(every_n_steps=5)],
    )
    [before] = trainer.validate(module, data, verbose=False)
    trainer.fit(module, datamodule=data)
    [after] = trainer.validate(module, data, verbose=False)
    print(f"Held-out reward: {before['val/reward']:.3f} before, {after['val/reward']:.3f} after")


if __name__ == "__main__":
    main()
