"""Teaches SmolLM2-135M-Instruct to ask a tool before it answers, on a CPU. Run `python -m examples.shelves`.

Only the tool knows which shelf an item is on, so the model has to call the tool to earn the reward.
"""

import zlib
from typing import Any

import lightning as L
from peft import LoraConfig

from grpo_lightning import GRPOModule, PromptDataModule, Sampling
from grpo_lightning.callbacks import CompletionLogger
from grpo_lightning.rewards import last_number

STOCK = """
kettle ladder candle bucket mirror pillow basket helmet carpet bottle wallet pencil guitar camera blanket shovel
spoon rope lamp clock brush towel plate chair knife soap glue tape drill fork broom vase
hose tent drum flag comb belt scarf whistle magnet sponge wrench funnel razor saddle anchor lantern
"""
ITEMS = STOCK.split()
HELD_OUT = 8

# SmolLM2's own chat template does not support tools. A model such as Qwen needs no custom template.
CHAT_TEMPLATE = """<|im_start|>system
{% for tool in tools %}Tool {{ tool.function.name }}: {{ tool.function.description }}{% endfor %}<|im_end|>
{% for message in messages %}<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{{ message.content }}{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def find(item: str) -> int:
    """Gives the shelf that an item is on.

    Args:
        item: What to look for.
    """
    if item not in [*ITEMS, "hammer"]:
        raise LookupError("no such item")
    return 10 + zlib.crc32(item.encode()) % 90


def row(item: str) -> dict[str, Any]:
    """The prompt includes one worked example. With it, the small model sometimes succeeds, which GRPO needs."""
    call = {"type": "function", "function": {"name": "find", "arguments": {"item": "hammer"}}}
    prompt = [
        {"role": "user", "content": "Find the hammer."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(find("hammer"))},
        {"role": "assistant", "content": f"Shelf {find('hammer')}."},
        {"role": "user", "content": f"Find the {item}."},
    ]
    return {"prompt": prompt, "answer": find(item)}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 10) -> None:
    module = GRPOModule(
        model,
        rewards=[last_number],
        tools=[find],
        sampling=Sampling(max_completion_length=56, max_tool_calling_iterations=1),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        learning_rate=3e-4,
    )
    rows = list(map(row, ITEMS))
    data = PromptDataModule(rows[HELD_OUT:], rows[:HELD_OUT], chat_template_kwargs={"chat_template": CHAT_TEMPLATE})
    trainer = L.Trainer(
        max_steps=steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        check_val_every_n_epoch=steps + 1,  # No validation during `fit`.
        default_root_dir="runs/shelves",
        callbacks=[CompletionLogger(every_n_steps=3)],
    )
    [before] = trainer.validate(module, data, verbose=False)
    trainer.fit(module, datamodule=data)
    [after] = trainer.validate(module, data, verbose=False)
    print(f"Held-out reward: {before['val/reward']:.3f} before, {after['val/reward']:.3f} after")


if __name__ == "__main__":
    main()
