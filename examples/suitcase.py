"""Teaches SmolLM2-135M-Instruct a memory game against a simulated player, on a CPU. Run `python -m examples.suitcase`.

In each round the player packs one more item, and the model has to list all packed items in order. If the list is wrong,
the player gives the right list.
"""

import random
import re
from difflib import SequenceMatcher
from typing import Any

import lightning as L
from peft import LoraConfig

from examples.shelves import ITEMS
from grpo_lightning import AgentPolicy, GRPOModule, PromptDataModule, Sampling
from grpo_lightning.callbacks import CompletionLogger

SHOWN, ROUNDS = 2, 4
HELD_OUT = 12


async def suitcase(policy: AgentPolicy, prompt: list[dict[str, Any]], things: list[str]) -> float:
    """Plays one game, and returns how close the model's lists were to the right ones, from 0 to 1."""
    chat, verdict, total = list(prompt), "Right.", 0.0
    for packed in range(SHOWN + 1, SHOWN + ROUNDS + 1):
        chat.append({"role": "user", "content": f"{verdict} Add the {things[packed - 1]}."})
        reply = await policy.generate(chat, max_tokens=16)
        chat.append(reply.message)
        likeness = SequenceMatcher(None, re.findall(r"\w+", reply.text.lower()), things[:packed]).ratio()
        verdict = "Right." if likeness == 1 else f"No, it was: {', '.join(things[:packed])}."
        total += likeness
    return total / ROUNDS


def game(things: list[str]) -> dict[str, Any]:
    """One row of the data. The prompt includes the first two rounds, to show the model the form of an answer."""
    prompt = [
        {"role": "user", "content": f"Take a suitcase. Add the {things[0]}."},
        {"role": "assistant", "content": things[0]},
        {"role": "user", "content": f"Right. Add the {things[1]}."},
        {"role": "assistant", "content": f"{things[0]}, {things[1]}"},
    ]
    return {"prompt": prompt, "things": things}


def games(items: list[str], count: int) -> list[dict[str, Any]]:
    return [game(random.Random(number).sample(items, SHOWN + ROUNDS)) for number in range(count)]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 16) -> None:
    module = GRPOModule(
        model,
        rewards=[],
        agent=suitcase,
        sampling=Sampling(max_completion_length=80),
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
