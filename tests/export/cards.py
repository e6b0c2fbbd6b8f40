"""Reads a model card as a Markdown renderer does, and runs its code."""

import sys
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from grpo_lightning.cli import main
from tests import tiny

MARKDOWN = MarkdownIt("commonmark").enable("table")


class ReadCard:
    """`tables` maps the first title of each table to its rows, as {first cell: {column title: cell}}."""

    def __init__(self, source):
        self.text = source.decode() if isinstance(source, bytes) else Path(source, "README.md").read_text("utf-8")
        card = ModelCard(self.text)
        self.metadata, self.tokens, self.tables = card.data.to_dict(), MARKDOWN.parse(card.text), {}
        rows = []
        for before, token in zip(self.tokens, self.tokens[1:], strict=False):
            if token.type == "tr_open":
                rows.append([])
            elif before.type in ("th_open", "td_open"):
                rows[-1].append("".join(child.content for child in token.children))
            elif token.type == "table_close":
                (corner, *titles), *body = rows
                table = self.tables.setdefault(corner, {})
                table |= {name: dict(zip(titles, cells, strict=True)) for name, *cells in body}
                rows = []

    @property
    def settings(self):
        return {name: row["Value"] for name, row in self.tables["Setting"].items()}

    def held_out(self, label="Total reward"):
        return {title: float(cell) for title, cell in self.tables["On held-out prompts"][label].items()}

    def run_code(self, folder="."):
        [code] = [token.content for token in self.tokens if token.type == "fence"]
        with chdir(folder):
            exec(code, names := {})
        return names


def shown(value):
    """A card shows four significant digits."""
    return pytest.approx(float(value), rel=6e-4)


def fit_command(model_folder, **trainer):
    """Three steps of an epoch of four, so that only the last validation measures the final weights."""
    model = {
        "model": model_folder,
        "rewards": [{"class_path": "Reward", "init_args": {"fn": "tests.runs.hashed", "weight": 2}}],
        "peft_config": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
        "sampling": {"num_generations": 3, "max_completion_length": 8},
        "learning_rate": 0.1,
    }
    data = {"train": tiny.PROMPTS, "val": tiny.PROMPTS[:3], "prompts_per_step": 2}
    trainer = {"max_steps": 3, "accelerator": "cpu", "enable_progress_bar": False} | trainer
    Path("sums.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": trainer}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", "fit", "--config", "sums.yaml"])
        patch.setattr(sys, "path", list(sys.path))
        main()
