"""The command line with classes of one's own, and its `test` and `predict`."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.cli.test_command import FOLDER, _project, column, run, saved_weights  # noqa: F401 (a fixture)
from tests.runs import assert_identical

OWN_CLASSES = """
from grpo_lightning import GRPOModule, PromptDataModule, Sampling

class Digits(PromptDataModule):
    def __init__(self, count: int = 3, **options):
        super().__init__([str(digit) for digit in range(count)], val=["9"], **options)

class Closed(GRPOModule):
    def __init__(self, folder: str):
        rewards = [lambda completions: list(map(len, completions))]
        super().__init__(folder, rewards, sampling=Sampling(max_completion_length=4))
"""
HEADED = "examples.value_head.WithValueHead"


@pytest.fixture(autouse=True)
def _own_classes(monkeypatch):
    monkeypatch.delitem(sys.modules, "my_classes", raising=False)
    Path("my_classes.py").write_text(OWN_CLASSES)


def rewrite(**sections):
    config = yaml.safe_load(Path("sums.yaml").read_text())
    Path("sums.yaml").write_text(yaml.safe_dump(config | {name: edit(config[name]) for name, edit in sections.items()}))


def predicted(*arguments, path=FOLDER / "predictions.jsonl"):
    run("--data.test", "prompts.jsonl", *arguments, command="predict")
    return list(map(json.loads, Path(path).read_text().splitlines()))


def test_classes_in_a_config_get_the_run_folder_and_continue_it(capsys):
    rewrite(
        model=lambda flat: {"class_path": HEADED, "init_args": flat | {"value_coef": 0.2}},
        data=lambda _: {"class_path": "my_classes.Digits", "init_args": {"count": 5}},
    )
    run()
    assert [step for step, _ in column("value_loss")] == [0, 1, 2]
    assert "value_head.weight" in saved_weights()
    assert (FOLDER / "model/adapter_model.safetensors").exists()
    with pytest.raises(FileExistsError, match="value_coef"):
        run("--model.value_coef", 0.3)
    run(config=FOLDER / "config.yaml")
    assert "Nothing was trained" in capsys.readouterr().out
    run(command="check")
    assert "5 training prompts" in capsys.readouterr().out


def test_a_class_on_the_command_line_keeps_the_flat_configs_options():
    run("--model", "grpo_lightning.GRPOModule", "--trainer.default_root_dir", "named", "--seed_everything", 3)
    run("--seed_everything", 3)
    assert_identical(saved_weights(), saved_weights("named"))


def test_a_class_that_takes_none_of_our_arguments(model_folder):
    rewrite(model=lambda _: {"class_path": "my_classes.Closed", "init_args": {"folder": model_folder}})
    run()
    assert len(column("reward")) == 3
    with pytest.raises(SystemExit):
        predicted("--ckpt_path", FOLDER / "model")


def test_a_flat_section_in_a_file_of_its_own_stays_flat():
    rewrite(model=lambda flat: Path("model.yaml").write_text(yaml.safe_dump(flat)) and "model.yaml")
    run("--data", '{"prompts_per_step": 2}')
    saved = yaml.safe_load((FOLDER / "config.yaml").read_text())
    assert (saved["model"]["learning_rate"], saved["data"]["prompts_per_step"]) == (0.01, 2)


def test_predict_and_test_use_a_checkpoint_or_an_export(capsys):
    before = predicted()
    run("--model.learning_rate", 0.1)
    rows = predicted("--ckpt_path", "last")
    assert [row["prompt"] for row in rows[::3]] == tiny.PROMPTS
    assert all(row["rewards/length"] == len(row["completion"]) for row in rows)
    assert predicted("--ckpt_path", FOLDER / "model", "--output", "out/a.jsonl", path="out/a.jsonl") == rows != before
    assert "Wrote 21 completions to out/a.jsonl" in capsys.readouterr().out

    run("--data.test", "prompts.jsonl", "--ckpt_path", "last", command="test")
    printed = re.search(r"test/reward\s[^\d-]*([\d.]+)", capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(sum(row["reward"] for row in rows) / 21)


@pytest.mark.parametrize(("output", "message"), [("rows.csv", r"must end in \.jsonl"), ("prompts.jsonl", "already")])
def test_predict_refuses_another_format_and_a_file_that_is_not_its_own(output, message):
    with pytest.raises((ValueError, FileExistsError), match=message):
        predicted("--output", output)
