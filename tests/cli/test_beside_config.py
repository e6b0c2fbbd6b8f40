"""A config in another folder finds its own files."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from grpo_lightning.cli import main

REWARDS = """
import json, pathlib

def seen(prompts, completions, **columns):
    pathlib.Path("seen.json").write_text(json.dumps({"prompts": prompts, "from": __file__} | {
        name: columns[name] for name in ("answer", "notes_file", "label") if name in columns
    }))
    return [len(completion) for completion in completions]
"""


@pytest.fixture(autouse=True)
def _project(model_folder):
    shutil.copytree(model_folder, "project/base")
    Path("project/far_rewards.py").write_text(REWARDS)
    Path("project/parts").mkdir()
    for name, prompt in {"rows.csv": "12", "parts/a.csv": "3", "parts/b.csv": "4"}.items():
        Path("project", name).write_text(f"prompt\n{prompt}a\n")
    yield
    sys.modules.pop("far_rewards", None)


def train(data, *arguments, reward="far_rewards.seen"):
    model = {"model": "base", "rewards": [reward], "sampling": {"num_generations": 2, "max_completion_length": 2}}
    config = {"model": model, "data": data, "trainer": {"max_steps": 1, "accelerator": "cpu"}}
    Path("project/run.yaml").write_text(yaml.safe_dump(config))
    command("fit", "--config", "project/run.yaml", *arguments)
    return json.loads(Path("seen.json").read_text())


@pytest.mark.parametrize(
    ("source", "prompts"),
    [
        ("rows.csv", {"12a"}),
        ("parts/*.csv", {"3a", "4a"}),
        (["rows.csv", "parts/a.csv"], {"12a", "3a"}),
        ({"first": "rows.csv", "second": ["parts/b.csv"]}, {"12a", "4a"}),
        (["base", "12"], {"base", "12"}),  # Prompts, though one is also a folder's name.
    ],
)
def test_the_model_the_rewards_and_the_data(source, prompts):
    assert set(train({"train": source})["prompts"]) == prompts
    assert yaml.safe_load(Path("runs/run/config.yaml").read_text())["model"]["model"] == "project/base"


def test_a_section_in_a_file_of_its_own():
    Path("project/parts/data.yaml").write_text("train: a.csv\n")
    assert set(train("parts/data.yaml")["prompts"]) == {"3a"}


def test_other_text_stays_text_even_if_a_file_has_that_name():
    reward = {"fn": "far_rewards.seen", "kwargs": {"notes_file": "rows.csv", "label": "rows.csv"}}
    seen = train({"train": [{"prompt": "base", "answer": "rows.csv"}]}, reward=reward)
    assert (seen["prompts"][0], seen["answer"][0], seen["label"]) == ("base", "rows.csv", "rows.csv")
    assert seen["notes_file"] == "project/rows.csv"


def test_the_current_folder_wins_with_a_warning():
    Path("rows.csv").write_text("prompt\n7a\n")
    Path("far_rewards.py").write_text(REWARDS)
    with pytest.warns(UserWarning, match="beside|belongs to") as caught:
        seen = train({"train": "rows.csv"})
    assert (seen["prompts"][0], Path(seen["from"]).parent) == ("7a", Path.cwd())
    assert {"rows.csv", "project/far_rewards.py"} <= {str(one.message).split()[0] for one in caught}


def test_a_path_on_the_command_line_is_relative_to_the_current_folder_alone():
    with pytest.raises(FileNotFoundError, match=r"rows\.csv"):
        train({"train": "rows.csv"}, "--data.val", "rows.csv")


def test_each_of_two_configs_finds_its_own_files():
    Path("other").mkdir()
    Path("other/rows.csv").write_text("prompt\n7a\n")
    Path("other/far_rewards.py").write_text(REWARDS)
    Path("other/more.yaml").write_text("data: {val: rows.csv}\n")
    seen = train({"train": "rows.csv"}, "--config", "other/more.yaml")
    data = yaml.safe_load(Path("runs/run/config.yaml").read_text())["data"]
    assert (data["train"], data["val"]) == ("project/rows.csv", "other/rows.csv")
    assert Path(seen["from"]).parent.name == "project"


def command(*arguments):
    """Run the command as a new process would, without the modules and the search path of an earlier run."""
    sys.modules.pop("far_rewards", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", *arguments])
        patch.setattr(sys, "path", [folder for folder in sys.path if not Path(folder).is_relative_to(Path.cwd())])
        main()


def test_a_copy_of_a_config_with_its_own_rewards_does_not_continue_the_original_run():
    shutil.move("project/base", "base")
    train({"train": ["12"]})
    shutil.copytree("project", "copy")
    with pytest.raises(FileExistsError, match="imported Python modules from project, and this command does not"):
        command("fit", "--config", "copy/run.yaml")


def test_the_saved_config_finds_the_modules_of_its_run(capsys):
    train({"train": "rows.csv"})
    Path("seen.json").unlink()
    command("fit", "--config", "runs/run/config.yaml", "--trainer.default_root_dir", "again")
    assert Path(json.loads(Path("seen.json").read_text())["from"]).parent.name == "project"
    assert (
        Path("again/config.yaml")
        .read_text()
        .splitlines()[1]
        .endswith(json.dumps({"project": str(Path.cwd() / "project")}))
    )
    command("fit", "--config", "runs/run/config.yaml")
    assert "Continuing from" in capsys.readouterr().out


def test_a_module_in_the_current_folder_does_not_silently_replace_that_of_a_run():
    train({"train": "rows.csv"})
    Path("far_rewards.py").write_text(REWARDS)
    with pytest.warns(UserWarning, match="belongs to runs/run"), pytest.raises(FileExistsError, match="Python modules"):
        command("fit", "--config", "runs/run/config.yaml")


@pytest.mark.parametrize("folder", ["project", "project/parts"])
def test_a_run_with_absolute_paths_continues_from_another_folder(folder, capsys, monkeypatch):
    options = ["--model.model", str(Path("project/base").resolve()), "--trainer.default_root_dir", f"{Path.cwd()}/out"]
    train({"train": ["12"]}, *options)
    config = Path("project/run.yaml").resolve()
    monkeypatch.chdir(folder)
    command("fit", "--config", str(config), *options)
    assert "Continuing from" in capsys.readouterr().out


def test_the_saved_config_keeps_the_order_in_which_folders_are_searched():
    Path("second").mkdir()
    for path in ("second/far_rewards.py", "project/only_here.py"):
        Path(path).write_text(REWARDS)
    Path("second/more.yaml").write_text("model: {rewards: [{fn: only_here.seen, name: other}, far_rewards.seen]}")
    with pytest.warns(UserWarning, match="belongs to"):
        train({"train": "rows.csv"}, "--config", "second/more.yaml")
    command("fit", "--config", "runs/run/config.yaml", "--trainer.default_root_dir", "again")
    assert Path(sys.modules["far_rewards"].__file__).parent.name == "second"
    del sys.modules["only_here"]


def test_a_package_that_is_hidden_by_an_installed_one_gets_a_warning():
    Path("project/json").mkdir()
    Path("project/json/__init__.py").write_text(REWARDS)
    with pytest.warns(UserWarning, match="json/__init__.py belongs to"), pytest.raises(SystemExit):
        train({"train": "rows.csv"}, reward="json.seen")


def test_a_misspelt_file_is_compared_with_those_beside_the_config():
    with pytest.warns(UserWarning, match="Did you mean `rows.csv`"), pytest.raises(FileNotFoundError):
        train({"train": "rosw.csv"})


def test_a_run_continues_however_its_config_is_spelled(capsys):
    train({"train": "rows.csv"})
    train({"train": "rows.csv"}, "--config", str(Path("project/run.yaml").resolve()))
    assert "Continuing from" in capsys.readouterr().out
