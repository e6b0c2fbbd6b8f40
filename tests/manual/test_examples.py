"""Follows each page of the manual from top to bottom, in an empty folder, on tiny models."""

import ast
import json
import runpy
import shlex
import sys
import types
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import yaml

from grpo_lightning.cli import main
from tests import tiny
from tests.manual import models
from tests.manual.pages import PAGES, ROOT, blocks

LANGUAGES = {"python": ast.parse, "yaml": yaml.safe_load, "bash": shlex.split, "json": json.loads}
MY_RUN = """
model:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  rewards: [grpo_lightning.rewards.last_number]
  peft_config: {r: 4, target_modules: all-linear}
  sampling: {num_generations: 2, max_completion_length: 8}
data: {train: prompts.jsonl, val: held_out.jsonl, prompts_per_step: 2}
trainer: {max_steps: 2}
"""


@pytest.fixture(scope="module")
def model_folders(tmp_path_factory):
    models.save_all(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def _readers_folder(model_folders, monkeypatch):
    """The files that pages take for granted."""
    for name, count in {"prompts": 8, "held_out": 2, "test": 2}.items():
        rows = [{"prompt": tiny.chat(f"{name}: what is {n} + 2?"), "answer": str(n + 2)} for n in range(count)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("my_run.yaml").write_text(models.shrunk(MY_RUN, model_folders))
    for config in (ROOT / "configs").glob("*.yaml"):  # A file here wins over the shipped config of that name.
        Path(config.stem).write_text(models.shrunk(config.read_text(), model_folders))
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_own_modules()


def forget_own_modules():
    for file in Path().glob("*.py"):
        sys.modules.pop(file.stem, None)


def run_command(line):
    forget_own_modules()  # As in a new process.
    words = shlex.split(line, comments=True)
    with mock.patch.object(sys, "argv", words[words[:1] == ["python"] :]):
        try:
            if words[:1] == ["python"]:
                runpy.run_path(words[1], run_name="__main__")
            elif words:
                assert words[0] == "grpo-lightning", f"The tests cannot run `{line}`."
                main()
        except SystemExit as end:
            if end.code:
                pytest.fail(f"`{line}` failed: {end.code}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_well_formed(page):
    for block in blocks(page):
        assert block.language in [*LANGUAGES, "text", "csv", "jsonl"], f"Name the language of {page}:{block.line}."
        LANGUAGES.get(block.language, str)(block.code)


@pytest.mark.usefixtures("_readers_folder", "offline")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, model_folders, request):
    if (Path(__file__).parent / "setups" / f"{(name := page.stem.replace('-', '_'))}.py").exists():
        import_module(f"tests.manual.setups.{name}").prepare(request)
    script = types.ModuleType("readers_script")
    request.getfixturevalue("monkeypatch").setitem(sys.modules, script.__name__, script)
    for block in blocks(page):
        code = models.shrunk(block.code, model_folders)
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(code, encoding="utf-8")
        elif block.is_run and block.language == "python":
            exec(compile("\n" * (block.line - 1) + code, page, "exec"), vars(script))
        elif block.is_run and block.language == "yaml":
            Path(config := f"line_{block.line}.yaml").write_text(code, encoding="utf-8")
            folder = f"--trainer.default_root_dir runs/line_{block.line}"
            run_command(f"grpo-lightning fit --config my_run.yaml --config {config} {folder}")
            assert Path(f"runs/line_{block.line}/metrics.csv").exists()
        elif block.is_run and block.language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
