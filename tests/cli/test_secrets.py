"""No key or password is written to a run's folder, a logger or an error message."""

import json
import os
import traceback
from pathlib import Path

import pytest

from grpo_lightning import GRPOModule, Reward
from grpo_lightning._common import secrets
from grpo_lightning.cli.report import report
from tests.cli.test_command import FOLDER, _project, column, run  # noqa: F401 (a fixture)
from tests.runs import fit, grpo, hashed

JUDGE = """
def judge(completions, api_key, url, fails=False):
    open("given", "w").write(f"{api_key} {url}")
    if fails:
        raise ConnectionError(f"{url} has refused the key {api_key}") from KeyError({"key": api_key})
    return length(completions)
"""


@pytest.fixture(autouse=True)
def _judge(_project, monkeypatch):  # noqa: F811
    monkeypatch.setattr(secrets, "_known", set())
    with Path("my_rewards.py").open("a") as file:
        file.write(JUDGE)


def judged(api_key="key-SECRET-1", url="https://me:SECRET-2@judge.example/v1", **kwargs):
    reward = {"fn": "my_rewards.judge", "kwargs": {"api_key": api_key, "url": url} | kwargs}
    return "--model.rewards", json.dumps([reward])


def leaks(folder="runs"):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert paths
    return [path.name for path in paths if b"SECRET" in path.read_bytes()]


def test_none_is_in_the_folder_and_the_same_command_continues(capsys):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "runs/logs"}}
    options = *judged(), "--model.model_init_kwargs.token", "hf_SECRET", "--trainer.logger", json.dumps(logger)
    run(*options)
    report(FOLDER)
    assert Path("given").read_text() == "key-SECRET-1 https://me:SECRET-2@judge.example/v1"
    assert leaks() == []
    run(*options)
    assert "Nothing was trained" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"had a secret, which was left out .* write \$\{env:ITS_NAME\}"):
        run(config=FOLDER / "config.yaml")


def test_a_config_names_variables_and_continues_when_they_change():
    options = judged("${env:JUDGE_KEY}", "https://me:${env:JUDGE_PASS}@judge.example")
    with pytest.raises(ValueError, match="names the environment variable JUDGE_KEY, which is not set"):
        run(*options)
    os.environ.update(JUDGE_KEY="key-SECRET", JUDGE_PASS="SECRET-2")
    run(*options)
    os.environ.update(JUDGE_KEY="new-SECRET")
    run("--ckpt_path", "last", "--trainer.max_steps", 4, config=FOLDER / "config.yaml")
    assert Path("given").read_text() == "new-SECRET https://me:SECRET-2@judge.example"
    assert len(column("reward")) == 4
    assert leaks() == []


def test_none_is_in_an_error():
    with pytest.raises(RuntimeError, match="has refused the key <secret>") as raised:
        run(*judged(fails=True))
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_variable_that_is_named_like_one_is_one_under_any_option():
    os.environ.update(JUDGE_KEY="key-SECRET")
    with pytest.raises(RuntimeError, match="<secret> has refused"):
        run(*judged(url="${env:JUDGE_KEY}", fails=True))


def test_a_prompt_may_speak_of_a_secret():
    run("--data.prompt_template", "{prompt} <secret>", "--data.val", '[{"prompt": "<secret>", "password": "${env:X}"}]')
    assert len(column("reward")) == 3


def test_none_is_in_the_parsers_complaint(capsys):
    with pytest.raises(SystemExit):
        run("--model.rewards", '[{"fn": "my_rewards.absent", "kwargs": {"api_key": "key-SECRET"}}]')
    complaint = capsys.readouterr().err
    assert "absent" in complaint
    assert "SECRET" not in complaint


def test_from_python_none_is_in_a_checkpoint_or_a_warning(model_folder):
    class Judged(GRPOModule):
        def __init__(self, model, rewards, judge_url, **options):
            super().__init__(model, rewards, **options)
            self.save_hyperparameters()

    def judge(completions, api_key):
        raise PermissionError(f"{api_key} has expired")

    rewards = [hashed, Reward(judge, kwargs={"api_key": "key-SECRET"}, on_failure="skip")]
    options = {"judge_url": "https://me:SECRET@judge.example", "model_init_kwargs": {"token": "hf_SECRET"}}
    with pytest.warns(UserWarning, match="<secret> has expired"):
        fit(grpo(model_folder, rewards, Judged, **options)).save_checkpoint("runs/last.ckpt")
    assert leaks() == []


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"OPENAI_API_KEY": "abc", "hub_token": "abc"}, {"OPENAI_API_KEY": "<secret>", "hub_token": "<secret>"}),
        ({"headers": {"Authorization": "Bearer abc"}}, {"headers": {"Authorization": "<secret>"}}),
        (["postgres://me:p@ss@host/db"], ["postgres://me:<secret>@host/db"]),
        (["https://host/v1?key=abc&n=1"], ["https://host/v1?key=<secret>&n=1"]),
        ({"judge_token": "a1" * 9, "auth": ["me", "b2" * 9]}, {"judge_token": "<secret>", "auth": ["me", "<secret>"]}),
        ([f"https://ghp_{'c3' * 9}@host/a?sig=abc"], ["https://<secret>@host/a?sig=<secret>"]),
        ({"answer_key": "the_solution_column", "key": "answer", "url": "ssh://git@host/a"}, None),
        ({"eos_token": "<eos>", "max_tokens": "5", "token": True, "url": "http://host:8000/a@b"}, None),
    ],
)
def test_what_counts_as_one(options, shown):
    assert secrets.hidden(options) == (shown or options)
