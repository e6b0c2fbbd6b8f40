"""Makes the pictures of docs/curves.md from real runs: `python -m benchmarks.curves`.

Supervised training first teaches a tiny model to name the largest of three digits, but only some of the time. GRPO then
trains that model once with good settings, and once for each common mistake. Finished runs are reused, so delete their
folder to train them again.
"""

import argparse
import io
import json
import random
import re
import sys
from itertools import permutations
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml
from matplotlib.figure import Figure
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from grpo_lightning.cli import main as grpo_lightning
from grpo_lightning.cli.report_charts import Line, colours, draw
from grpo_lightning.cli.report_runs import read_runs

DIGITS = range(1, 10)
TRIPLES = list(permutations(DIGITS, 3))
HELD_OUT_PROMPTS = 24
TOKEN = r" ?\w+| ?[^\w ]"
SUPERVISED_STEPS = 600

# What each run changes in the `model` section of the healthy run's config.
RUNS: dict[str, dict[str, Any]] = {
    "healthy": {},
    "hacked": {
        "rewards": [
            "benchmarks.curves.mentions_answer",
            {"class_path": "grpo_lightning.Reward", "init_args": {"fn": "benchmarks.curves.correct", "weight": 0.0}},
        ]
    },
    "high_lr": {"learning_rate": 1e-2},
    "tied": {"rewards": ["benchmarks.curves.after_hashes"]},
    "cut_off": {"sampling": {"num_generations": 8, "max_completion_length": 12}},
}
# The runs and the metrics that each picture shows.
PICTURES = {
    "healthy": (["healthy"], ["reward", "entropy", "frac_reward_zero_std"]),
    "hacked": (["healthy", "hacked"], ["reward", "rewards/correct/mean", "completions/mean_length"]),
    "high_lr": (["healthy", "high_lr"], ["reward", "entropy", "frac_reward_zero_std"]),
    "tied": (["healthy", "tied"], ["reward", "frac_reward_zero_std", "grad_norm"]),
    "cut_off": (["healthy", "cut_off"], ["reward", "completions/clipped_ratio", "completions/mean_length"]),
    "loss": (["healthy"], ["reward", "loss"]),
}
PICTURE_FOLDER = Path(__file__).parents[1] / "docs" / "pictures"


def correct(completions: list[str], answer: list[str]) -> list[float]:
    """1 if the right answer is the only number in the completion."""
    return [float(re.findall(r"\d+", text) == [right]) for text, right in zip(completions, answer, strict=True)]


def mentions_answer(completions: list[str], answer: list[str]) -> list[float]:
    """1 if the right answer is any of the numbers in the completion. A model can hack this reward."""
    return [float(right in re.findall(r"\d+", text)) for text, right in zip(completions, answer, strict=True)]


def after_hashes(completions: list[str], answer: list[str]) -> list[float]:
    """1 if the completion ends in "#### 7", a format that this model never writes."""
    return [float(text.endswith(f"#### {right}")) for text, right in zip(completions, answer, strict=True)]


def question(triple: tuple[int, ...]) -> str:
    return "What is the largest of {}, {} and {}?".format(*triple)


def unsure_reply(right: int, dice: random.Random) -> str:
    """Training text for the base model. It hesitates, is often wrong, and sometimes offers several guesses."""
    guesses = [right if dice.random() < 0.3 else dice.choice(DIGITS)]
    while dice.random() < 0.2 and len(guesses) < 8:
        guesses.append(dice.choice(DIGITS))
    hesitations = " Let me think." * dice.choice([1, 2, 2, 2, 3, 3, 3, 3])
    return f"{hesitations} The answer is {' or '.join(map(str, guesses))}."


def make_base_model(folder: Path) -> None:
    dice = random.Random(0)
    triples = dice.choices(TRIPLES, k=32 * SUPERVISED_STEPS)
    texts = [question(triple) + unsure_reply(max(triple), dice) for triple in triples]
    vocabulary = ["<eos>", *sorted({token for text in texts for token in re.findall(TOKEN, text)})]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocabulary)}, unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(TOKEN), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")

    torch.manual_seed(0)
    shape: Any = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model: Any = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **shape))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=SUPERVISED_STEPS, pct_start=0.1)
    for start in range(0, len(texts), 32):
        batch = tokenizer([f"{text}<eos>" for text in texts[start : start + 32]], padding=True, return_tensors="pt")
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"The base model has {model.num_parameters():,} parameters.")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(folder: Path, name: str) -> None:
    rows = [json.dumps({"prompt": question(triple), "answer": str(max(triple))}) + "\n" for triple in TRIPLES]
    random.Random(0).shuffle(rows)
    (folder / "val.jsonl").write_text("".join(rows[:HELD_OUT_PROMPTS]))
    (folder / "train.jsonl").write_text("".join(rows[HELD_OUT_PROMPTS:]))
    model = {
        "model": str(folder / "base"),
        "rewards": ["benchmarks.curves.correct"],
        "sampling": {"num_generations": 8, "max_completion_length": 48},
        "learning_rate": 3e-4,
        "val_every_n_steps": 20,
    }
    config = {
        "model": model | RUNS[name],
        "data": {"train": str(folder / "train.jsonl"), "val": str(folder / "val.jsonl"), "prompts_per_step": 8},
        "trainer": {
            "default_root_dir": str(folder / name),
            "max_steps": 100,
            "accelerator": "cpu",
            "gradient_clip_val": 1.0,
            "enable_progress_bar": False,
        },
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    with mock.patch.object(sys, "argv", ["grpo-lightning", "fit", "--config", str(path)]):
        grpo_lightning()


def draw_picture(folder: Path, runs: list[str], metrics: list[str], path: Path) -> None:
    """One chart for each metric, drawn as the report draws it. Held-out values are dashed."""
    results = read_runs([folder / name for name in runs])
    figure = Figure((3.1 * len(metrics), 2.7), dpi=100, layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        lines = [
            Line(run.name + ", held out" * is_held_out, run.curves[name], colour, is_held_out)
            for run, colour in zip(results, colours(len(runs)), strict=True)
            for is_held_out, name in ((False, metric), (True, f"val/{metric}"))
            if name in run.curves and (not is_held_out or metric.startswith("reward"))
        ]
        draw(axes, lines)
        axes.set_title(metric, fontsize=11, family="monospace")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(image := io.BytesIO(), format="png")
    Image.open(image).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/curves"), help="Where the runs are written.")
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    if not (folder / "base").exists():
        make_base_model(folder / "base")
    for name in RUNS:
        if not (folder / name / "model").exists():
            train(folder, name)
    for name, (runs, metrics) in PICTURES.items():
        draw_picture(folder, runs, metrics, PICTURE_FOLDER / f"{name}.png")


if __name__ == "__main__":
    main()
