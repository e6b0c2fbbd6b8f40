"""What the console says after an ordinary mistake, and in a normal run."""

import io
import logging
import os
import subprocess
import sys
import warnings
from contextlib import redirect_stderr
from pathlib import Path

import pandas
import pytest

from grpo_lightning.cli import main
from tests import tiny
from tests.ranks import LOOPBACK
from tests.runs import fit, grpo

CONFIG = """\
model:
  model: MODEL
  rewards: [own_rewards.length]
  peft_config: {r: 4, target_modules: all-linear}
  sampling: {num_generations: 2, max_completion_length: 4}
  learning_rate: 1.0e-4
data:
  train: rows.csv
  prompt_column: question
  val: held_out.csv
trainer:
  max_steps: 1
  accelerator: cpu
"""
REWARDS = """
def length(completions, answer):
    return [len(completion) for completion in completions]

def lacks_a_column(completions, answers):
    return answers

def divides(completions):
    return [1 / 0 for _ in completions]

def fails_in_training(completions, trainer_state):
    assert trainer_state.global_step < 1, "hf_" + "a" * 34
    return [len(completion) for completion in completions]
"""


@pytest.fixture(autouse=True)
def _project(model_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    Path("run.yaml").write_text(CONFIG.replace("MODEL", model_folder))
    Path("own_rewards.py").write_text(REWARDS)
    Path("empty.yaml").touch()
    arguments = "{model: m, rewards: [own_rewards.length], sampling: {num_generation: 2}}"
    Path("subclass.yaml").write_text(f"model: {{class_path: grpo_lightning.GRPOModule, init_args: {arguments}}}")
    Path("broken.py").write_text("import nump\n")
    for name in ("rows", "held_out"):
        Path(f"{name}.csv").write_text("question,answer\n" + "".join(f"{text},x\n" for text in tiny.PROMPTS[:4]))
    yield
    sys.modules.pop("own_rewards", None)


def run(command):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["grpo-lightning", *command.split()])
        main()


def complaint(command="fit --config run.yaml"):
    """What Python would print as the command ends."""
    with redirect_stderr(printed := io.StringIO()), pytest.raises((Exception, SystemExit)) as ending:
        run(command)
    if ending.type is SystemExit:
        assert ending.value.code == 2
    else:
        with redirect_stderr(printed := io.StringIO()):
            sys.excepthook(ending.type, ending.value, ending.tb)
    return printed.getvalue()


def check_is_short(text, *parts):
    assert text.startswith("error: ")
    assert sum(1 + len(line) // 100 for line in text.splitlines()) <= 10, text
    for part in parts:
        assert part in text


@pytest.mark.parametrize(
    ("right", "wrong", "parts"),
    [
        ("learning_rate", "learning_rat", ["run.yaml, line 6", "Did you mean `learning_rate`?"]),
        ("num_generations", "num_generation", ["line 5", "Did you mean `num_generations`?"]),
        ("trainer:", "trainner:", ["line 11", "Did you mean `trainer`?"]),
        ("learning_rate", "temperature", ["belongs in `model.sampling.temperature`"]),
        ("r: 4", "r: 4, lora_alfa: 2", ["LoraConfig", "Did you mean `lora_alpha`?"]),
        ("rewards: [", "reward_funcs: [", ["TRL's name. Use `model.rewards`"]),
        ("max_steps", "num_train_epochs", ["line 12", "Use `trainer.max_epochs`"]),
        ("max_steps: 1", "max_steps: many", ["line 12", "must be a whole number, not many"]),
        ("learning_rate: 1.0e-4", "objective: {loss_type: drgrpo}", ["Did you mean `dr_grpo`?"]),
        ("learning_rate: 1.0e-4", "val_sampling: {top_k: x}", ["`model.val_sampling.top_k` must be a whole number"]),
        ("  prompt_column", " prompt_column", ["run.yaml, line 9, is not valid YAML"]),
        ("  rewards: [own_rewards.length]\n", "", ["missing for `model.rewards`"]),
        ("[own_rewards.length]", "own_rewards.length", ["must be a list"]),
        ("own_rewards.length", "own_rewards.lenght", ["line 3", "Did you mean `length`?"]),
        ("own_rewards.length", "own_reward.length", ["Did you mean `own_rewards.length`?"]),
        ("own_rewards.length", "math_answer", ["Did you mean `grpo_lightning.rewards.math_answer`?"]),
        ("own_rewards.length", "own_rewards.py", ["That is a file"]),
        ("own_rewards.length", "{fn: own_rewards.length, wieght: 2}", ["Did you mean `weight`?"]),
        ("own_rewards.length", "{fn: own_rewards.lenght}", ["Did you mean `length`?"]),
        ("own_rewards.length", "broken.length", ["No module named 'nump'", 'broken.py", line 1']),
        ("own_rewards.length", "own_rewards.lacks_a_column", ["answers", "`answer`"]),
        ("own_rewards.length", "own_rewards.divides", ["ZeroDivisionError", "line 9", "1 / 0", "--traceback"]),
        ("accelerator: cpu", "callbacks: [grpo_lightning.HFExport]", ["`grpo_lightning.callbacks.HFExport`?"]),
        ("accelerator: cpu", "logger: wandb", ["{class_path: lightning.pytorch.loggers.WandbLogger"]),
        ("learning_rate: 1.0e-4", "optimizer: adamw_torch", ["{class_path: torch.optim.AdamW"]),
        ("accelerator: cpu", "callbacks: [{class_path: HFExport, merge: true}]", ["under `init_args"]),
        ("learning_rate: 1.0e-4", "val_sampling: {temperature: -1}", ["error: `temperature` must be"]),
        ("own_rewards.length", "{fn: own_rewards.length, weight: .nan}", ["weight", "must be a finite number"]),
        ("trainer:", "---\ntrainer:", ["Remove the `---`"]),
        ("accelerator: cpu", "accelerator: gpus", ["accelerator", "cpu"]),
        ("column: question", "column: questoin", ["Did you mean `question`?"]),
        ("rows.csv", "row.csv", ["rows.csv"]),
        ("num_generations: 2", "num_generations: 1", ["at least 2"]),
        ("learning_rate", "lr", ["Use `learning_rate`"]),
        ("max_completion_length", "max_new_tokens", ["Use `max_completion_length`"]),
        ("own_rewards.length", "'own_rewards:length'", ["Write it as `own_rewards.length`"]),
        ("own_rewards.length", "a-lab/reward-model", ["grpo_lightning.RewardModel"]),
        ("own_rewards.length", "{weight: 2}", ["line 3", "`fn`"]),
        ("learning_rate: 1.0e-4", "engine: vllm", ["grpo_lightning.engines.VLLMEngine"]),
        ("learning_rate: 1.0e-4", "lr_scheduler: cosine", ["`model.lr_scheduler_type: cosine`"]),
        ("learning_rate: 1.0e-4", "objective:", ["`model.objective` is empty"]),
        (
            "learning_rate: 1.0e-4",
            "optimizer: {class_path: torch.optim.SGD, init_args: {learning_rate: 1}}",
            ["Use `lr`"],
        ),
        (
            "learning_rate: 1.0e-4",
            "optimizer: {class_path: torch.optim.SGD, init_args: {lr: fast}}",
            ["lr", "a number", "fast"],
        ),
        ("accelerator: cpu", "callbacks: [{HFExport: {merge: true}}]", ["class_path: HFExport"]),
        ("own_rewards.length", "{class_path: own_rewards.length, init_args: {a: 1}}", ["{fn: own_rewards.length"]),
        ("own_rewards.length", "{fn: own_rewards.length, kwargs: 3}", ["`model.rewards.kwargs` must be a mapping"]),
        ("learning_rate: 1.0e-4", "optimizer: {lr: 1}", ["class_path"]),
        ("learning_rate: 1.0e-4", "optimizer: {class_path: torch.optim.Adam, init_args: {betas: [a, b]}}", ["betas"]),
        ("learning_rate: 1.0e-4", "lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR}", ["for `step_size`"]),
        ("learning_rate: 1.0e-4", "engine: http://127.0.0.1:9", ["an address as an argument"]),
        (
            "accelerator: cpu",
            "callbacks: {class_path: ModelCheckpoint, init_args: {train_time_interval: 1h}}",
            ["h:m:s"],
        ),
        ("learning_rate: 1.0e-4", "optimizer: {class_path: torch.nn.Linear}", ["subclass of", "Optimizer"]),
    ],
)
@pytest.mark.parametrize("path", ["run.yaml", "configs/run.yaml"])
def test_a_mistake_in_the_config_gets_a_few_lines_with_the_fix(right, wrong, parts, path):
    config = Path("run.yaml").read_text()
    assert config.count(right) == 1
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(config.replace(right, wrong))
    check_is_short(complaint(f"fit --config {path}"), *parts)
    assert not Path("runs/run/config.yaml").exists()


@pytest.mark.parametrize(
    ("command", "part"),
    [
        ("train --config run.yaml", "Did you mean `fit`?"),
        ("", "Give a command"),
        ("--config run.yaml fit", "Put the command first"),
        ("fit --config run.yaml --model Qwen/Qwen3-0.6B", "as `model.model`"),
        ("fit --config empty.yaml", "empty.yaml has no keys"),
        ("fit --config subclass.yaml", "Did you mean `num_generations`?"),
        ("fit run.yaml", "Write `--config run.yaml`"),
        ("fit --config rum.yaml", "Did you mean `run.yaml`?"),
        ("fit --config quikstart", "Did you mean `quickstart`?"),
        ("fit --config run.yaml --max_steps 3", "belongs in `trainer.max_steps`"),
        ("fit --config run.yaml --model.sampling.temprature=3", "Did you mean `temperature`?"),
        ("check --config run.yaml --output_dir x", "Use `trainer.default_root_dir`"),
        ("export --ckpt_path x --dirpath y --merje true", "Did you mean `merge`?"),
        ("export --ckpt_path x --dirpath y", "There is no checkpoint at x"),
    ],
)
def test_a_mistake_on_the_command_line_gets_a_few_lines_with_the_fix(command, part):
    check_is_short(complaint(command), part)


def test_a_config_for_trl_gets_an_answer_for_each_key():
    Path("trl.yaml").write_text("model_name_or_path: x\nbeta: 0.1\nuse_liger_kernel: true\n")
    text = complaint("fit --config trl.yaml")
    check_is_short(text, "Use `model.model`", "belongs in `model.objective.beta`", "not supported")


def test_the_traceback_is_shown_when_asked_for():
    text = complaint("fit --traceback --config run.yaml --model.rewards [own_rewards.divides]")
    assert "Traceback (most recent call last)" in text
    assert "in divides" in text


def test_the_traceback_of_a_run_that_has_begun_is_kept_without_its_secrets():
    text = complaint("fit --config run.yaml --model.rewards [own_rewards.fails_in_training] --trainer.max_steps 2")
    check_is_short(text, "The full traceback is in runs/run/traceback.txt", "assert trainer_state.global_step")
    kept = Path("runs/run/traceback.txt").read_text()
    assert "in fails_in_training" in kept
    assert "hf_aaa" not in kept + text


def test_a_normal_run_prints_only_what_concerns_the_user():
    """In a new process, because libraries print some things only once."""
    script = "from grpo_lightning.cli import main; main()"
    command = [sys.executable, "-c", script, "fit", "--config", "run.yaml", "--trainer.enable_progress_bar", "false"]
    ended = subprocess.run(command, env=os.environ, stdout=-1, stderr=subprocess.STDOUT, text=True, timeout=250)
    lines = [line for line in ended.stdout.splitlines() if line.strip() and line[0] not in " ┏┃┡│├└"]
    assert [line.split()[0] for line in lines] == [
        *("Starting", "Training", "Trained", "Held-out", "Model:", "Metrics:", "Report:", "Checkpoint:")
    ], ended.stdout
    assert "Trained for 1 step." in lines


def test_a_continued_run_says_so_and_warns_of_nothing(capsys):
    run("fit --config run.yaml")
    assert "Starting a new run in runs/run." in capsys.readouterr().out
    with warnings.catch_warnings(record=True) as caught:
        run("fit --config run.yaml --ckpt_path last --trainer.max_steps 2")
        run("validate --config run.yaml --ckpt_path last")
    printed = capsys.readouterr().out
    assert "last.ckpt, which was saved after step 1" in printed
    assert "Starting" not in printed
    assert [str(one.message) for one in caught if issubclass(one.category, UserWarning)] == []


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_evaluation_says_which_weights_it_uses(command, model_folder, capsys):
    def first_lines(option=""):
        capsys.readouterr()
        run(f"{command} --config run.yaml --data.test held_out.csv --trainer.enable_progress_bar false {option}")
        return capsys.readouterr().out

    assert "is ignored" not in first_lines()
    run("fit --config run.yaml")
    untrained = first_lines()
    assert untrained.startswith(f"Using the weights that the run starts from ({model_folder})")
    assert "runs/run/checkpoints/last.ckpt is ignored. To use it, add `--ckpt_path last`." in untrained
    assert first_lines("--ckpt_path last").startswith("Using the weights of the checkpoint runs/run/checkpoints/last")
    for path in ("runs/run", "runs/run/checkpoints"):
        assert first_lines(f"--ckpt_path {path}").startswith(
            "Using the weights of the checkpoint runs/run/checkpoints/"
        )
    for path in ("runs/run/model", "runs/run/model/adapter_model.safetensors"):
        assert first_lines(f"--ckpt_path {path}").startswith("Using the weights of the exported model in runs/run/")


def test_an_export_in_place_of_a_checkpoint_is_never_called_damaged():
    run("fit --config run.yaml --trainer.enable_checkpointing false")
    for command in ("validate --config run.yaml", "export --dirpath out"):
        check_is_short(complaint(f"{command} --ckpt_path runs/run"), "holds no checkpoint", "give runs/run/model to")
    weights = "runs/run/model/adapter_model.safetensors"
    check_is_short(complaint(f"fit --config run.yaml --ckpt_path {weights}"), "is an exported model")
    check_is_short(text := complaint(f"export --dirpath out --ckpt_path {weights}"), "is not a checkpoint")
    assert "delete" not in text


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_trainer_in_python_prints_no_advertisement_and_no_table(package, caplog, capsys, monkeypatch):
    """Lightning logs through whichever of its packages was imported last."""
    logger = logging.getLogger(f"{package}.utilities.rank_zero")
    monkeypatch.setattr("lightning_utilities.core.rank_zero.log", logger)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, logger.name):
        fit(grpo(), enable_model_summary=True, enable_checkpointing=True)
    assert "parameters on cpu" in caplog.text
    assert "Tip" not in caplog.text
    assert "StepMetrics" not in capsys.readouterr().out


def test_a_flag_gives_a_schedule_its_numbers():
    schedule = "--model.lr_scheduler_type cosine_with_min_lr --model.lr_scheduler_kwargs.min_lr 2e-5"
    run(f"fit --config run.yaml {schedule} --trainer.max_steps 2")
    rates = pandas.read_csv("runs/run/metrics.csv")["learning_rate"].dropna()
    assert list(rates) == pytest.approx([1e-4, 6e-5])


def test_the_summary_of_a_run_in_child_processes():
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{text},x\n" for text in tiny.PROMPTS))
    script = "from grpo_lightning.cli import main; main()"
    options = "--trainer.strategy ddp_fork --trainer.devices 2"
    command = [sys.executable, "-c", script, *f"fit --config run.yaml {options}".split()]
    ended = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=250)
    assert "Trained for 1 step." in ended.stdout, ended.stderr
    rewards = pandas.read_csv("runs/run/metrics.csv").set_index("step")["val/reward"].dropna()
    assert list(rewards.index) == [0, 1]
    assert f"Held-out reward: {rewards[0]:.3f} before, {rewards[1]:.3f} after" in ended.stdout


def test_a_run_with_only_a_teacher_reports_its_kl_in_the_summary_and_the_card(capsys):
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{text},x\n" for text in tiny.PROMPTS))
    teacher = tiny.saved(tiny.shallow(seed=1), "teacher")
    run(f"fit --config run.yaml --model.rewards [] --model.teacher {teacher} --model.objective.distillation_coef 1")
    before, after = pandas.read_csv("runs/run/metrics.csv")["val/distillation/kl"].dropna()
    assert f"Held-out KL from the teacher: {before:.3f} before, {after:.3f} after" in capsys.readouterr().out
    run("export --ckpt_path runs/run --dirpath exported")
    assert "No validation" not in Path("exported/README.md").read_text()
