"""Records what a release promises: its public names, and small files that it wrote.

With that release installed, run `python -m tests.releases.record tests/releases/COMMIT`. It uses only public names.
"""

import inspect
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file

from grpo_lightning import GRPOModule, Objective, PromptDataModule, Reward, Sampling
from grpo_lightning.cli import main
from tests import tiny
from tests.ranks import on_ranks, spread, whole_weights
from tests.runs import hashed, trainer

PACKAGES = ("", ".callbacks", ".cli", ".data", ".engines", ".objective", ".rewards", ".strategies")
# Each run is saved after its first step, inside a rollout that the second step trains on again.
RUNS = {"full": (False, None), "lora": (True, None), "zero3": (True, "zero3"), "fsdp2": (False, "fsdp2")}
RUNS["dynamic"] = True, None
ROWS = [{"prompt": prompt, "topic": f"topic {number}"} for number, prompt in enumerate(tiny.PROMPTS)]
CONFIG = {
    "model": {
        "model": "model",
        "rewards": [{"class_path": "Reward", "init_args": {"fn": "tests.runs.hashed", "weight": 2}}],
        "peft_config": {"r": 2, "target_modules": ["v_proj"]},
        "objective": {"beta": 0.1},
        "sampling": {"num_generations": 3, "max_completion_length": 8},
        "engine": {"class_path": "TorchEngine"},
        "learning_rate": 0.01,
    },
    "data": {"train": tiny.PROMPTS, "val": tiny.PROMPTS[:2], "prompts_per_step": 3},
    "trainer": {
        "default_root_dir": "run",
        "max_steps": 3,
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "callbacks": [{"class_path": "AlignedCheckpoint", "init_args": {"filename": "last", "every_n_train_steps": 2}}],
    },
}


def signatures():
    """Each public function, class and method of ours, with the name, kind and default of each argument."""
    found = {}
    for package in [import_module(f"grpo_lightning{name}") for name in PACKAGES]:
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = _arguments(value)
            if hasattr(value, "use"):
                found[f"{path}.use"] = _arguments(value.use)
    return found | {"grpo_lightning.GRPOModule.load_from_checkpoint": _arguments(GRPOModule.load_from_checkpoint)}


def _arguments(function):
    def described(parameter):
        default = parameter.default
        is_plain = default is None or isinstance(default, bool | int | float | str)
        shown = "" if default is parameter.empty else f"={default!r}" if is_plain else f"={type(default).__name__}()"
        return f"{parameter.kind.name.lower()} {parameter.name}{shown}"

    return list(map(described, inspect.signature(function).parameters.values()))


def coarse(completion_ids):
    return [float(score > 0.7) for score in hashed(completion_ids)]


def module_of(name):
    rounds = {"dynamic_sampling_rounds": 2} if name == "dynamic" else {}
    return GRPOModule(
        "model",
        [Reward(coarse if rounds else hashed, weight=2)],
        peft_config=tiny.narrow_lora() if RUNS[name][0] else None,
        objective=Objective(beta=0.1, num_iterations=2, use_adaptive_entropy=True, entropy_target=9, **rounds),
        sampling=Sampling(num_generations=3, max_completion_length=8),
        learning_rate=0.01,
        lr_scheduler_type="cosine",
    )


def train(name, ckpt_path=None, **options):
    """The weights after the run's four steps."""
    strategy = RUNS[name][1]

    def work():
        module, layout = module_of(name), spread(strategy) if strategy else {}
        fitting = trainer(max_steps=4, accumulate_grad_batches=2, **layout, **options)
        fitting.fit(module, datamodule=PromptDataModule(ROWS, prompts_per_step=3), ckpt_path=ckpt_path)
        return whole_weights(module.model)

    return on_ranks(work)[0] if strategy else work()


def command(*arguments):
    with mock.patch.object(sys, "argv", ["grpo-lightning", *arguments]):
        main()


def _record_runs():
    tiny.saved(tiny.shallow(hidden_size=16, intermediate_size=16), "model")
    for name in RUNS:
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False)
        save_file(train(name, callbacks=[saver], enable_checkpointing=True), f"{name}.safetensors")
        Path("saved/1.ckpt").rename(f"{name}.ckpt")
        shutil.rmtree("saved")
    for script in Path("zero3.ckpt").glob("*.py"):  # DeepSpeed's own, which nothing reads.
        script.unlink()

    # A run folder as a kill in the third step leaves it, and the export of the same run when it is left to finish.
    Path("run.yaml").write_text(yaml.safe_dump(CONFIG))
    command("fit", "--config", "run.yaml")
    Path("run/model").rename("export")
    Path("export/README.md").unlink()
    shutil.rmtree("run")
    step = GRPOModule.training_step
    killed = mock.patch.object(GRPOModule, "training_step", lambda m, *a: 1 / 0 if m.global_step == 2 else step(m, *a))
    try:
        with killed:
            command("fit", "--config", "run.yaml")
    except ZeroDivisionError:
        Path("run/model").rmdir()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("signatures.json").write_text(json.dumps(signatures(), indent=1) + "\n")
        _record_runs()
        shutil.copytree(folder, target)
