"""What can befall a run's folder between two commands, or during one."""

import json
import os
import re
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.cli.test_command import FOLDER, _project, column, run, saved_weights  # noqa: F401 (a fixture)
from tests.ranks import Job
from tests.runs import assert_identical

TROUBLE = """
import os, signal, time

def troubled(completions, trainer_state):
    trouble = os.environ.get("TROUBLE") if trainer_state.global_step == 2 else None
    if trouble == "raise":
        raise ConnectionError("the judge is down")
    while trouble == "wait":
        open("waiting", "w").close()
        time.sleep(0.05)
    return length(completions)
"""
TROUBLED = "--model.rewards", "[my_rewards.troubled]"


@pytest.fixture(autouse=True)
def _trouble(_project):  # noqa: F811
    with Path("my_rewards.py").open("a") as file:
        file.write(TROUBLE)


def test_the_same_command_continues_after_an_error(capsys):
    run(*TROUBLED, "--trainer.default_root_dir", "unbroken")
    os.environ["TROUBLE"] = "raise"
    with pytest.raises(RuntimeError, match=r"Step 2 is safe .* run the same `grpo-lightning fit` command again"):
        run(*TROUBLED)
    del os.environ["TROUBLE"]
    run(*TROUBLED)
    assert "Continuing from" in capsys.readouterr().out
    assert_identical(saved_weights(), saved_weights("unbroken"))
    assert column("reward") == column("reward", "unbroken")


def test_a_busy_folder_is_refused_and_a_dead_runs_lock_is_not():
    os.environ["TROUBLE"] = "wait"
    first, deadline = Job(lambda: run(*TROUBLED), 1, backend=None), time.monotonic() + 60
    del os.environ["TROUBLE"]
    try:
        while not Path("waiting").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        config = (FOLDER / "config.yaml").read_text()
        with pytest.raises(FileExistsError, match=f"Another run is using runs/sums: process {first.processes[0].pid}"):
            run("--model.learning_rate", 0.5)
        assert (FOLDER / "config.yaml").read_text() == config
    finally:
        first.kill()
    assert (FOLDER / ".lock").exists()
    run(*TROUBLED)
    assert not (FOLDER / ".lock").exists()


def test_the_model_is_exported_when_only_the_checkpoint_does_not_fit():
    def with_a_small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))  # The weights take 38 kB.
        with pytest.raises(OSError, match=r"(?s)last\.ckpt could not be written.*the trained model is in runs/sums"):
            run("--model.peft_config", "null")

    Job(with_a_small_disk, 1, backend=None).results()
    assert (FOLDER / "model/model.safetensors").exists()
    assert list((FOLDER / "checkpoints").iterdir()) == []


def test_the_same_command_passes_over_a_damaged_checkpoint():
    run()
    run("--ckpt_path", "last", "--trainer.max_steps", 5)
    expected, rewards = saved_weights(), column("reward")
    (FOLDER / "checkpoints/last.ckpt").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"last\.ckpt is damaged"):
        run("--trainer.max_steps", 5)
    assert_identical(saved_weights(), expected)
    assert column("reward") == rewards


@pytest.mark.parametrize(
    "saved_again",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: ("sep=;\n" + text.replace(",", ";").replace(".", ",")).encode("cp1252"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: (text + ",,,\nmean,1,2\n").encode(),
        lambda text: re.sub(r"(?m)^([^,]*),(.*)$", r"\2,\1", text.replace("step", " Step", 1)).encode(),
    ],
    ids=["BOM and CRLF", "semicolons", "UTF-16", "a row of sums", "other columns first"],
)
def test_metrics_that_a_spreadsheet_saved_again(saved_again):
    run()
    rewards, metrics = column("reward"), FOLDER / "metrics.csv"
    metrics.write_bytes(saved_again(metrics.read_text()))
    run("--ckpt_path", "last", "--trainer.max_steps", 4)
    assert column("reward")[:-1] == rewards
    assert column("reward")[-1][0] == 3


def test_metrics_that_cannot_be_read_are_kept():
    run()
    (FOLDER / "metrics.csv").write_text(notes := "my,notes\n1,2\n")
    with pytest.warns(UserWarning, match="has no `step` column"):
        run("--ckpt_path", "last", "--trainer.max_steps", 4)
    assert (FOLDER / "metrics.unread.csv").read_text() == notes


def test_replaced_prompts_are_reported():
    run()
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt[::-1]}) for prompt in tiny.PROMPTS))
    with pytest.warns(UserWarning, match=r"The prompts of \S*prompts\.jsonl.? differ from those"):
        run("--ckpt_path", "last", "--trainer.max_steps", 4)
    assert torch.load(FOLDER / "checkpoints/last.ckpt")["global_step"] == 4


def test_the_same_prompts_in_another_file_are_not(recwarn):
    run()
    Path("prompts.csv").write_text("\n".join(["prompt", *tiny.PROMPTS]))
    run("--ckpt_path", "last", "--trainer.max_steps", 4, "--data.train", "prompts.csv")
    assert [warning for warning in recwarn if "differ" in str(warning.message)] == []
