import json
import re
import sys
from pathlib import Path

import pytest
import wandb

from grpo_lightning.cli import main
from grpo_lightning.cli.report_runs import read_runs
from tests.cli.test_command import FOLDER, _project, run  # noqa: F401 (a fixture)


def report(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", "report", str(folder)])
        main()
    return (Path(folder) / "report.html").read_text()


def test_a_runs_report_is_whole_and_holds_text_as_text():
    run()
    row = {"prompt": "</pre><img src=x>", "completion": "<script>1</script>{{ 6 * 7 }}\x1b", "reward": 99}
    with (FOLDER / "completions.jsonl").open("a") as file:
        file.write(json.dumps(row | {"split": "train", "step": 2}) + '\n{"being writ')
    with (FOLDER / "metrics.csv").open("a") as file:
        file.write("3,0.")
    page = report(FOLDER)
    assert re.findall("<figcaption>(.*?)<", page) == [
        *("Reward", "Reward: length", "KL from the reference", "Entropy", "Tokens per completion"),
        *("Share of completions that were cut off", "Share of groups whose rewards all tie"),
        *("Gradient norm", "Seconds per phase"),
    ]
    assert re.findall("<summary><b>(.*?)<", page) == ["Step 0", "Step 2"]
    assert r"&lt;script&gt;1&lt;/script&gt;{{ 6 * 7 }}\x1b" in page
    assert {source[:5] for source in re.findall(r'<[^>]*(?:src=|href=(?!"#))"?([^" ]*)', page)} == {"data:"}


@pytest.mark.parametrize("interval", [2, 3])  # With 2, the last validation runs after `fit` has ended.
def test_curves_and_completions_agree_on_the_steps_of_the_validations(interval, capsys):
    run("--model.val_every_n_steps", interval)
    rows = list(map(json.loads, (FOLDER / "completions.jsonl").read_text().splitlines()))
    [results] = read_runs([FOLDER])
    assert results.curves["val/reward"].steps == sorted({row["step"] for row in rows if row["split"] == "val"})
    assert results.steps == 3
    before, (_, after) = results.held_out_before, results.held_out_after
    assert f"{before:.3f} before, {after:.3f} after" in capsys.readouterr().out
    assert report(FOLDER).count('<span class="kind">held out</span>') == 3


@pytest.mark.parametrize("interval", [2, 3])
def test_repeating_a_finished_run_adds_no_step_to_its_curves(interval):
    run("--model.val_every_n_steps", interval)
    [first], completions = read_runs([FOLDER]), (FOLDER / "completions.jsonl").read_text()
    for _ in range(2):
        run("--model.val_every_n_steps", interval)
    [repeated] = read_runs([FOLDER])
    assert repeated.curves["val/reward"] == first.curves["val/reward"]
    assert repeated.steps == 3
    assert (FOLDER / "completions.jsonl").read_text() == completions


def test_a_folder_with_no_run():
    with pytest.raises(FileNotFoundError, match="no folder absent"):
        report("absent")


def test_check_tries_a_run_out_and_writes_nothing(capsys):
    before = set(Path().iterdir())
    run("--config", "zero3", "--data.shuffle", "false", "--trainer.devices", 8, command="check")
    shown = capsys.readouterr().out
    assert "7 training prompts, and 3 held out" in shown
    assert "in 4 tokens:\n\n<bos>1+2\n" in shown
    assert re.search(r"length: \d+, \d+, \d+", shown)
    assert "4 prompts x 3 completions of at most 8 tokens. Micro-batches on each rank: 2. Steps in the run: 3" in shown
    assert "In all, at the peak" in shown
    assert set(Path().iterdir()) - {Path("__pycache__")} == before


def test_check_finds_what_fit_would():
    with pytest.raises(ValueError, match="`last_number` cannot be called"):
        run("--model.rewards", "[grpo_lightning.rewards.last_number]", command="check")


def test_the_data_options_in_yaml():
    Path("sums.csv").write_text("Question;Answer\n1+2;3\n3+4;7\n")
    Path("more.yaml").write_text(
        """
        model: {val_sampling: {num_generations: 1, max_completion_length: 3}}
        data:
          train: sums.csv
          val: {easy: sums.csv, hard: [{question: "007"}]}
          prompt_template: "{question}"
          chat: true
        """
    )
    run("--config", "more.yaml", "--trainer.max_steps", 1)
    rows = list(map(json.loads, (FOLDER / "completions.jsonl").read_text().splitlines()))
    assert {(row["set"], row["prompt"]) for row in rows if "set" in row} == {
        ("easy", "1+2"),
        ("easy", "3+4"),
        ("hard", "007"),
    }
    assert re.findall('class="kind">(held out, .*?)<', report(FOLDER)).count("held out, easy") == 2


@pytest.mark.usefixtures("offline")
def test_a_resumed_command_starts_no_other_wandb_run():
    for arguments in (["--trainer.max_steps", 1], ["--trainer.max_steps", 2, "--ckpt_path", "last"]):
        run("--trainer.logger", "WandbLogger", *arguments)
        wandb.finish()
    started = {folder.name.rpartition("-")[2] for folder in Path("wandb").glob("offline-run-*")}
    assert started == {(FOLDER / "wandb_id").read_text()}
