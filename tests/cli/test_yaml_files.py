"""A config means what its author typed, and can name several files of prompts."""

import sys
from pathlib import Path

import datasets
import pytest
import yaml

from grpo_lightning.cli import main
from grpo_lightning.cli.run_folder import CONFIG_HEADER
from grpo_lightning.cli.yaml_checks import yaml_slips

ROOT = Path(__file__).parents[2]
SEEN = []


def record(prompts):
    SEEN.extend(prompts)
    return [float(place) for place in range(len(prompts))]


def slips(text):
    Path("run.yaml").write_text(text)
    return "\n".join(yaml_slips(["fit", "--config", "run.yaml"]))


def fit(*arguments):
    SEEN.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", "fit", *arguments])
        patch.setattr(sys, "path", list(sys.path))
        main()
    return SEEN[::2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  objective: {beta: 0.04}\n  objective: {epsilon: 0.1}\n", "line 3, repeats the key `objective`"),
        ('data: {}\n"data": {}\n', "line 2, repeats the key `data` of line 1"),
        ("model:\n  rewards:\n  - {fn: a, kwargs: {x: 1, x: 2}}\n", "line 3, repeats the key `x`"),
        ('data:\n  system_prompt: "Put the answer in \\boxed{}"\n', r"line 2, has \\boxed .* `system_prompt`.* single"),
        ('data:\n  system_prompt: "Use \\sqrt{}"\n', "line 2, has an invalid backslash .* single quotes"),
    ],
)
def test_the_command_refuses_a_slip_in_any_config(text, message):
    Path("first.yaml").write_text("seed_everything: 1\n"), Path("run.yaml").write_text(text)
    with pytest.raises(SystemExit, match=f"run.yaml, {message}"):
        fit("--config", "first.yaml", "--config=run.yaml")


@pytest.mark.parametrize(
    "command", ["frac", "alpha", "vec", "epsilon", "times", "text", "right", "theta", "neq", "nu", "Pi", "Leftarrow"]
)
def test_latex_needs_single_quotes(command):
    assert f"line 2, has \\{command} in" in slips(f'a: ["x\n  $\\{command}$"]')
    assert slips(f'a: \'$\\{command}$\'\nb: "$\\\\{command}$"\nc: $\\{command}$\nd: |\n  "\\{command}"') == ""


@pytest.mark.parametrize(
    "text",
    [
        r'a: "Question:\nnow answer\n\tthe end\r\nnothing\ne.g. \ni) \t\n \e[0m \u00e9"',
        "a: &a {x: 1}\nb: &b {y: 1}\nc: {<<: *a, <<: *b, x: 2}\n",
        "a: &a [*a]\n1: x\n'1': y\n",
        CONFIG_HEADER + r'data: {system_prompt: "Put the answer in \boxed{}"}',
        "",
    ],
)
def test_what_is_meant_is_left_alone(text):
    assert slips(text) == ""


def test_shipped_and_released_configs_pass():
    paths = [*(ROOT / "configs").rglob("*.yaml"), *(ROOT / "tests/releases").rglob("*.yaml")]
    assert [slip for path in paths for slip in yaml_slips(["--config", str(path)])] == []


def test_a_section_in_a_file_of_its_own_or_on_the_command_line():
    Path("data.yaml").write_text("chat: true\nchat: false\n")
    assert "data.yaml, line 2" in slips("data: data.yaml\n")
    assert "data.yaml, line 2" in next(yaml_slips(["--data", "data.yaml"]))
    assert "--data, line 1" in next(yaml_slips(["--data", "{chat: true, chat: false}"]))


@pytest.mark.parametrize(
    ("train", "arguments", "expected"),
    [
        (["b.csv", "a.csv", {"path": "folder", "split": "train[1:]"}], [], ["2", "1", "4"]),
        ([{"prompt": "5\n5", "a": None}, "6"], [], ["5\n5", "6", "5\n5"]),
        ("a.csv", ["--data.train", "[b.csv, a.csv]"], ["2", "1", "2"]),
        ("a.csv", ["--data.train", "[b.csv, '*.csv']"], ["2", "1", "2"]),
        ("a.csv", ["--data.train", '["b.csv", "a.csv"]'], ["2", "1", "2"]),
        ("a.csv", ["--data.train", "*.csv"], ["1", "2", "1"]),
    ],
)
def test_several_files_are_trained_on_and_continued_from(model_folder, monkeypatch, train, arguments, expected):
    monkeypatch.setitem(sys.modules, "recording", sys.modules[__name__])
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    Path("a.csv").write_text("prompt\n1\n"), Path("b.csv").write_text("prompt\n2\n")
    datasets.Dataset.from_dict({"prompt": ["3", "4"]}).to_parquet("folder/train.parquet")
    sampling = {"num_generations": 2, "max_completion_length": 2}
    config = {
        "model": {"model": model_folder, "rewards": ["recording.record"], "sampling": sampling},
        "data": {"train": train, "prompts_per_step": 1, "shuffle": False},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    assert fit("--config", "run.yaml", *arguments) == expected[:2]
    assert fit("--config", "run.yaml", *arguments) == []
    assert fit("--config", "runs/run/config.yaml", "--trainer.max_steps=3", "--ckpt_path=last") == expected[2:]
