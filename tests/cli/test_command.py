import csv
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from grpo_lightning.cli import main
from tests import tiny
from tests.rollout import talking
from tests.runs import assert_identical

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.yaml"
FOLDER = Path("runs/sums")
OWN_REWARDS = """
def length(completions, scale=1.0):
    return [scale * len(completion) for completion in completions]

class Constant:
    def __init__(self, value: float):
        self.value = value

    def __call__(self, completions):
        return [self.value] * len(completions)
"""


@pytest.fixture(autouse=True)
def _project(model_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    Path("my_rewards.py").write_text(OWN_REWARDS)
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in tiny.PROMPTS))
    model = {
        "model": model_folder,
        "rewards": ["my_rewards.length"],
        "peft_config": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
        "objective": {"beta": 0.1},
        "sampling": {"num_generations": 3, "max_completion_length": 8},
        "learning_rate": 0.01,
    }
    trainer = {"max_steps": 3, "accumulate_grad_batches": 2, "accelerator": "cpu", "enable_progress_bar": False}
    data = {"train": "prompts.jsonl", "val": tiny.PROMPTS[:3]}
    Path("sums.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": trainer}))


def run(*arguments, command="fit", config="sums.yaml"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", command, "--config", str(config), *map(str, arguments)])
        main()


def column(name, folder=FOLDER):
    with (Path(folder) / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def saved_weights(folder=FOLDER):
    return torch.load(Path(folder) / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def test_a_run_ends_by_saying_what_it_achieved_and_where_it_is(capsys):
    run()
    output = capsys.readouterr().out
    held_out = [value for _, value in column("val/reward")]
    assert f"Held-out reward: {held_out[0]:.3f} before, {held_out[-1]:.3f} after" in output
    assert all(Path(path).exists() for path in re.findall(r"(?:Model|Metrics|Checkpoint): (.*)", output))
    assert [step for step, _ in column("reward")] == [0, 1, 2]

    exported = AutoPeftModelForCausalLM.from_pretrained(FOLDER / "model")
    assert_identical({f"model.{k}": v for k, v in exported.named_parameters() if "lora_" in k}, saved_weights())
    assert AutoTokenizer.from_pretrained(FOLDER / "model").chat_template == tiny.CHAT_TEMPLATE


def test_the_saved_config_repeats_the_run():
    run()
    run("--trainer.default_root_dir", "again", config=FOLDER / "config.yaml")
    assert_identical(saved_weights("again"), saved_weights())


def test_the_quick_start_runs_with_another_model(model_folder, capsys):
    run("--model.model", model_folder, "--trainer.max_steps", 1, "--trainer.accelerator", "cpu", config=QUICKSTART)
    assert "before" in capsys.readouterr().out
    assert len(column("rewards/last_number/mean", "runs/quickstart")) == 1


def test_every_way_to_name_a_reward():
    rewards = [
        "my_rewards.length",
        {"fn": "my_rewards.length", "name": "short", "weight": 0.5, "kwargs": {"scale": -2}},
        {"class_path": "grpo_lightning.Reward", "init_args": {"fn": "my_rewards.length", "name": "long"}},
        {"class_path": "my_rewards.Constant", "init_args": {"value": 3}},
    ]
    with pytest.warns(UserWarning, match="`Constant` never varies"):
        run("--model.rewards", json.dumps(rewards), "--trainer.max_steps", 1)
    names = ("length", "short", "long", "Constant")
    length, short, long, constant = (column(f"rewards/{name}/mean")[0][1] for name in names)
    assert (short, long, constant) == pytest.approx((-2 * length, length, 3))
    assert column("reward")[0][1] == pytest.approx(length + 3)


def test_an_optimizer_and_a_scheduler_by_name():
    optimizer = ["--model.learning_rate", "null", "--model.optimizer", "torch.optim.SGD", "--model.optimizer.lr", 0.5]
    run(*optimizer, "--model.lr_scheduler", "torch.optim.lr_scheduler.ExponentialLR", "--model.lr_scheduler.gamma", 0.5)
    assert column("learning_rate") == [(0, 0.5), (1, 0.25), (2, 0.125)]


def test_last_continues_the_run_and_its_metrics(capsys):
    run("--trainer.default_root_dir", "unbroken", "--trainer.max_steps", 5)
    result = re.search("Held-out.*", capsys.readouterr().out)[0]
    run()
    run("--ckpt_path", "last", "--trainer.max_steps", 5)
    assert_identical(saved_weights(), saved_weights("unbroken"))
    assert column("reward") == column("reward", "unbroken")
    assert result in capsys.readouterr().out


@pytest.mark.parametrize("step", [1, 2])
def test_a_validation_that_a_resume_repeats_has_one_row(step):
    saving = {"every_n_train_steps": step, "save_top_k": -1, "filename": "{step}"}
    saver = {"class_path": "ModelCheckpoint", "init_args": saving}
    options = "--model.val_every_n_steps", 1, "--trainer.callbacks", json.dumps([saver])
    run(*options)
    unbroken = column("val/reward")
    for path in set((FOLDER / "checkpoints").iterdir()) - {FOLDER / f"checkpoints/step={step}.ckpt"}:
        path.unlink()
    run(*options)
    assert column("val/reward") == unbroken


def test_the_command_line_wins_over_the_checkpoint():
    run()
    changes = ["--model.learning_rate", 0.5, "--model.sampling.max_completion_length", 1]
    with pytest.warns(UserWarning, match="max_completion_length 8 -> 1"):
        run("--ckpt_path", "last", "--trainer.max_steps", 4, *changes)
    assert column("learning_rate")[-1] == (3, 0.5)
    assert column("completions/max_length")[-1] == (3, 1)


def test_last_never_starts_from_nothing():
    with pytest.raises(FileNotFoundError, match="found no checkpoint"):
        run("--ckpt_path", "last")
    assert not FOLDER.exists()


def test_a_finished_run_is_never_overwritten():
    run()
    rewards, before = column("reward"), saved_weights()
    run()
    with pytest.raises(FileExistsError, match=r"other settings \(model.learning_rate\).*--ckpt_path last"):
        run("--model.learning_rate", 0.5)
    assert column("reward") == rewards
    assert_identical(saved_weights(), before)


def test_validate_scores_a_checkpoint(capsys):
    run()
    capsys.readouterr()
    run("--ckpt_path", FOLDER / "checkpoints/last.ckpt", command="validate")
    printed = re.search(r"val/reward\s\W*([\d.]+)", capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(column("val/reward")[-1][1])


def test_either_seed_flag_gives_another_run():
    for folder, flags in (("a", []), ("b", ["--seed_everything", 1]), ("c", ["--model.seed", 1])):
        run("--trainer.default_root_dir", folder, *flags)
    assert column("reward", "a") != column("reward", "b") == column("reward", "c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model.objective.betta", "1"], "betta"),
        (["--model.sampling", "{num_generation: 4}"], "num_generation"),
        (["--model.peft_config.rank", "4"], "rank"),
        (["--model.objective.loss_type", "ppo"], "dr_grpo"),
        (["--model.rewards", "[my_rewards.absent]"], "absent"),
        (["--optimizer", "SGD"], "--optimizer"),
    ],
)
def test_an_unknown_option_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err.partition("error:")[2]
    assert not FOLDER.exists()


def test_every_option_has_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        run("--help")
    entries = re.findall(r"^  (--(?:model|data)\.\S+).*\n? +(\S.*)$", capsys.readouterr().out, flags=re.MULTILINE)
    assert len(entries) > 35
    assert [option for option, text in entries if text.startswith("(")] == []


def test_a_reward_model_in_yaml(classifier_folder):
    judge = {"class_path": "grpo_lightning.RewardModel", "init_args": {"model": classifier_folder, "name": "judge"}}
    run("--model.rewards", json.dumps(["my_rewards.length", judge]))
    assert len(column("rewards/judge/mean")) == 3
    run("--trainer.default_root_dir", "again", config=FOLDER / "config.yaml")
    assert column("rewards/judge/mean", "again") == column("rewards/judge/mean")


def test_text_in_yaml_stays_text():
    Path("my_rewards.py").write_text(
        OWN_REWARDS + "\ndef spy(prompts, **given):\n    spy.seen = prompts, given\n    return [0] * len(prompts)"
    )
    texts = {"marker": "#### ", "code": "007", "word": "no", "pattern": "[0-9]", "pair": "A: b"}
    model = {"rewards": [{"fn": "my_rewards.spy", "kwargs": texts}]}
    Path("more.yaml").write_text(yaml.safe_dump({"model": model, "data": {"train": ["42", "a: b"], "val": None}}))
    run("--config", "more.yaml", "--model.model_init_kwargs.dtype", "float32")
    prompts, given = sys.modules["my_rewards"].spy.seen
    assert set(prompts) == {"42", "a: b"}
    assert {name: given[name] for name in texts} == texts


def test_a_finished_run_says_that_it_trained_nothing(capsys):
    run()
    run()
    assert re.search(r"(?s)Continuing from .*Nothing was trained", capsys.readouterr().out)


def test_a_run_without_checkpoints_is_not_overwritten_either():
    run("--trainer.enable_checkpointing", "false")
    with pytest.raises(FileExistsError, match=r"model\.learning_rate"):
        run("--trainer.enable_checkpointing", "false", "--model.learning_rate", 0.5)


def test_a_saved_config_takes_a_new_seed():
    run("--seed_everything", 5)
    run("--seed_everything", 7, "--trainer.default_root_dir", "seven", config=FOLDER / "config.yaml")
    assert column("entropy") != column("entropy", "seven")


def test_a_function_given_as_a_class_is_pointed_to_the_right_form(capsys):
    with pytest.raises(SystemExit):
        run("--model.rewards", json.dumps([{"class_path": "my_rewards.length", "init_args": {"scale": 2}}]))
    assert "{fn: my_rewards.length, kwargs: {...}}" in capsys.readouterr().err


def test_the_same_command_with_a_starting_checkpoint_keeps_its_progress(capsys):
    run()
    command = ["--ckpt_path", FOLDER / "checkpoints/last.ckpt", "--trainer.default_root_dir", "longer"]
    run(*command, "--trainer.max_steps", 4)
    run(*command, "--trainer.max_steps", 4)
    assert "Continuing from longer/checkpoints/last.ckpt" in capsys.readouterr().out
    with pytest.raises(FileExistsError, match="holds a run with other settings"):
        run(*command, "--trainer.max_steps", 5)


@pytest.mark.parametrize(
    ("recipe", "metric"), [("dapo", "rewards/length_penalty/mean"), ("dr_grpo", "loss"), ("gspo", "loss")]
)
def test_a_published_recipe_goes_on_top_of_a_run(recipe, metric):
    run("--config", recipe, "--model.sampling.max_completion_length", 8)
    assert len(column(metric)) == len(column("rewards/length/mean")) == 3
    assert "kl" not in (FOLDER / "metrics.csv").read_text()


def test_tools_and_an_environment_from_yaml(capsys):
    tiny.tokenizer(talking.VOCABULARY, chat_template=talking.TEMPLATE.replace("[:10]", "[:14]")).save_pretrained(
        "talking"
    )
    options = ["--model.tokenizer", "talking", "--data.chat", "true", "--model.tools", "[tests.rollout.talking.double]"]
    options += [
        "--model.environment_factory",
        "tests.rollout.test_episodes.Door",
        "--model.sampling.stop_strings",
        '["007"]',
    ]
    run(*options, command="check")
    assert "Door: -1, -1, -1" in capsys.readouterr().out
    run(*options)
    assert column("rewards/Door/mean") == [(step, -1) for step in range(3)]
    assert max(value for _, value in column("tools/call_frequency")) > 0
    assert yaml.safe_load((FOLDER / "config.yaml").read_text())["model"]["sampling"]["stop_strings"] == ["007"]


@pytest.mark.parametrize("text", ["prompt\n1+2\n7\n", "prompt,answer\n1+2,3\n"])
def test_data_files_stay_names_in_the_saved_config_and_the_run_continues(text, capsys):
    Path("a.csv").write_text(text)
    Path("b.json").write_text('["7", "8"]')
    data = {"train": {"one": "a.csv", "two": ["a.csv", "b.json"]}, "val": "b.json", "weights": {"one": 1, "two": 2}}
    options = [word for name, value in data.items() for word in (f"--data.{name}", json.dumps(value).strip('"'))]
    run(*options)
    assert yaml.safe_load((FOLDER / "config.yaml").read_text())["data"].items() >= data.items()
    run(*options)
    assert "Nothing was trained" in capsys.readouterr().out
