"""Real signals and real failures: the run is never lost, and no rank is left waiting."""

import csv
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.multiprocessing import ProcessExitedException

from grpo_lightning import Objective
from grpo_lightning.callbacks import AlignedCheckpoint, HFExport
from grpo_lightning.checkpoint_io.reading import read_checkpoint
from grpo_lightning.cli import main
from tests import tiny
from tests.ranks import LOOPBACK, Job, RankFailure, on_ranks, spread, whole_weights
from tests.runs import (
    LEARNING_RATE,
    TOLERANCE,
    Log,
    assert_identical,
    fit,
    grpo,
    hashed,
    prompts,
    update_error,
    weights,
)
from tests.test_resume import build

STEPS = 5  # The last opens the second epoch.
TRAIN = Path(__file__).parents[1] / "train.py"


def signal_in_step(step, number=signal.SIGTERM):
    """Signals the last rank once, after the first of that step's two micro-batches."""

    def send(trainer, _):
        if trainer.global_rank == trainer.world_size - 1 and trainer.fit_loop.total_batch_idx == 2 * (step - 1):
            os.kill(os.getpid(), number)

    return LambdaCallback(on_after_backward=send)


def train(strategy, *callbacks, ckpt_path=None, **options):
    module, _ = build()
    options |= {"enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks)}
    layout = spread(strategy) if strategy else {}
    data = prompts(tiny.PROMPTS[:5])
    run = fit(module, data, max_steps=STEPS, callbacks=list(callbacks), ckpt_path=ckpt_path, **layout, **options)
    return run.logger["step"], whole_weights(module.model)


@cache
def unbroken_weights(strategy):
    return on_ranks(lambda: train(strategy), 2 if strategy else 1)[0][1]


def check_continues(strategy, first_step, resume):
    steps, resumed = on_ranks(resume, 2 if strategy else 1)[0]
    assert steps == list(range(first_step, STEPS))
    assert_identical(resumed, unbroken_weights(strategy))


@pytest.mark.parametrize(
    ("strategy", "saver"),
    [(None, AlignedCheckpoint), ("ddp", ModelCheckpoint), ("zero3", AlignedCheckpoint), ("fsdp2", AlignedCheckpoint)],
)
def test_sigterm_to_one_rank_finishes_the_step_saves_and_exits(strategy, saver):
    exits = on_ranks(lambda: train(strategy, saver("saved"), signal_in_step(3)), 2 if strategy else 1)
    assert all(isinstance(outcome, SystemExit) for outcome in exits)
    check_continues(strategy, 3, lambda: train(strategy, saver("saved"), ckpt_path="last"))


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_sigkill(strategy):
    def saver():
        return AlignedCheckpoint("saved", every_n_train_steps=1)

    job = Job(lambda: train(strategy, saver(), signal_in_step(3, signal.SIGKILL)), 2 if strategy else 1)
    job.processes[-1].join(60)
    assert job.processes[-1].exitcode == -signal.SIGKILL
    job.kill()
    check_continues(strategy, 2, lambda: train(strategy, saver(), ckpt_path="last"))


@pytest.mark.parametrize("monitor", ["val/reward", "reward"])
def test_early_stopping_hears_once_of_an_epoch_at_whose_end_a_signal_came(monitor):
    class Signals(L.Callback):
        def on_validation_batch_start(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

        def on_after_backward(self, trainer, _):
            if monitor == "reward" and trainer.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    def run(folder, *callbacks, **options):
        watchers = [
            EarlyStopping(monitor, min_delta=10, patience=1),
            AlignedCheckpoint(folder, save_top_k=-1),
            AlignedCheckpoint(f"{folder}-by-step", every_n_train_steps=3, save_top_k=-1),
            *callbacks,
        ]
        data = prompts() if monitor == "reward" else prompts(val=["1"])
        return fit(grpo(), data, max_steps=12, callbacks=watchers, enable_checkpointing=True, **options).global_step

    with pytest.raises(SystemExit):
        run("saved", Signals())
    # Saved before the epoch's end, during it, and for the signal after it.
    checkpoints = ["saved-by-step/epoch=0-step=3.ckpt", "saved/epoch=0-step=3.ckpt", "saved/last.ckpt"]
    assert [run("saved", ckpt_path=path) for path in checkpoints] == [run("unbroken")] * 3 == [6] * 3


@pytest.mark.parametrize("saver", [AlignedCheckpoint, ModelCheckpoint])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_epoch_end"])
def test_the_best_checkpoint_is_still_known_after_a_signal_at_its_step(saver, hook):
    by_validation = hook == "on_validation_epoch_end"

    def run(signals, **options):
        def score(trainer, module, *_):
            step = trainer.global_step + (not by_validation)
            module.log("score", [0.0, 1.0, 9.0, 2.0, 3.0][step])
            if signals and step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

        when = {"save_on_train_epoch_end": False} if by_validation else {"every_n_train_steps": 1}
        best = saver("saved", "{step}", monitor="score", mode="max", **when)
        module = grpo(val_every_n_steps=1 if by_validation else 9)
        # As a subclass might. Lightning then sorts the callbacks again.
        own = module.configure_callbacks
        module.configure_callbacks = lambda: [*own(), LambdaCallback(**{hook: score})]
        fit(module, prompts(val=["1"]), max_steps=4, callbacks=[best], enable_checkpointing=True, **options)
        return best

    with pytest.raises(SystemExit):
        run(signals=True)
    best = run(signals=False, ckpt_path="saved/last.ckpt")
    assert (Path(best.best_model_path).name, best.best_model_score) == ("step=2.ckpt", 9)
    assert {path.name for path in Path("saved").iterdir()} == {"last.ckpt", "step=2.ckpt"}


@pytest.mark.parametrize(("step", "val_every_n_steps"), [(3, None), (2, 1)], ids=["epoch's end", "validation"])
@pytest.mark.parametrize(
    "saver",
    [
        partial(AlignedCheckpoint, save_last="link", monitor="epoch"),  # The first is the best.
        partial(AlignedCheckpoint, filename="last", save_weights_only=True, enable_version_counter=False),
        partial(ModelCheckpoint, save_last=True, save_weights_only=True, save_on_exception=True),
    ],
    ids=["link", "named last", "bare weights"],
)
def test_nothing_that_would_follow_the_step_writes_over_what_a_signal_saved(saver, step, val_every_n_steps):
    def run(*callbacks, **options):
        module, data = grpo(val_every_n_steps=val_every_n_steps), prompts(val=["1"] if val_every_n_steps else None)
        callbacks = [saver("saved"), *callbacks]
        return fit(module, data, max_steps=4, callbacks=callbacks, enable_checkpointing=True, **options)

    log = Log()
    with pytest.raises(SystemExit):
        run(signal_in_step(step), logger=log)
    newest = max(Path("saved").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert newest.name == ("last-resumable.ckpt" if saver.keywords.get("save_weights_only") else "last.ckpt")
    assert read_checkpoint(newest)["global_step"] == step
    run(ckpt_path="last", logger=log)
    assert [row["step"] for row in log.rows if "reward" in row] == [0, 1, 2, 3]
    # Nor does the resumed run leave only bare weights.
    assert any("optimizer_states" in torch.load(path) for path in Path("saved").iterdir())


def test_a_signal_in_the_last_step_keeps_its_validation_and_its_best_checkpoint():
    best = AlignedCheckpoint("saved", "{step}", monitor="step", mode="max")
    callbacks, log = [best, signal_in_step(2)], Log()
    with pytest.raises(SystemExit):
        fit(grpo(val_every_n_steps=1), prompts(val=["1"]), callbacks=callbacks, enable_checkpointing=True, logger=log)
    assert [row["step"] for row in log.rows if "val/reward" in row] == [0, 1]
    assert {path.name for path in Path("saved").iterdir()} == {"last.ckpt", "step=2.ckpt"}


@pytest.mark.parametrize(("val_every_n_steps", "last_step"), [(None, 6), (2, 4)])
def test_a_run_that_stops_early_in_the_signals_step_trains_no_further(val_every_n_steps, last_step):
    def run(*callbacks):
        stopper = EarlyStopping("val/reward", min_delta=10, patience=1)
        options = {"callbacks": [stopper, AlignedCheckpoint("saved"), *callbacks], "enable_checkpointing": True}
        module = grpo(val_every_n_steps=val_every_n_steps)
        return fit(module, prompts(val=["1"]), max_steps=12, ckpt_path="last", **options).global_step

    with pytest.raises(SystemExit):
        run(signal_in_step(last_step))
    assert run(HFExport("model")) == last_step
    assert Path("model/config.json").exists()


def test_the_step_is_safe_if_the_kill_comes_during_the_validation_that_follows_the_signal():
    def kill(trainer, *_):
        if trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def run(*callbacks, **options):
        options |= {"callbacks": [AlignedCheckpoint("saved"), *callbacks], "enable_checkpointing": True}
        return fit(grpo(val_every_n_steps=2), prompts(val=["1"]), max_steps=3, **options).logger.rows

    job = Job(lambda: run(signal_in_step(2), LambdaCallback(on_validation_batch_start=kill)), 1)
    job.results()
    assert job.processes[0].exitcode == -signal.SIGKILL
    rows = run(ckpt_path="last")
    assert ("val/reward" in rows[0], [row["step"] for row in rows if "reward" in row]) == (True, [2])


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(1)
        super().save_checkpoint(*args, **kwargs)


def test_the_notebook_launcher_reports_a_signal_and_the_run_continues():
    os.environ.update(LOOPBACK)

    def run(*callbacks, **options):
        options |= {"strategy": "ddp_notebook", "devices": 2, "logger": CSVLogger("logs", version=len(callbacks))}
        callbacks = [AlignedCheckpoint("saved"), *callbacks]
        fit(grpo(), max_steps=4, callbacks=callbacks, enable_checkpointing=True, ckpt_path="last", **options)

    def logged_steps(version):
        with Path(f"logs/lightning_logs/version_{version}/metrics.csv").open() as file:
            return [int(row["step"]) for row in csv.DictReader(file)]

    with pytest.raises(ProcessExitedException, match="SIGTERM"):
        run(signal_in_step(2), plugins=[AsyncCheckpointIO(SlowDisk())])
    run()
    assert (logged_steps(1), logged_steps(0)) == ([0, 1], [2, 3])


def test_the_notebook_launchers_ranks_save_if_the_signal_reaches_only_their_parent():
    def end_parent(trainer, _):
        if trainer.global_step == 1 and trainer.is_global_zero and os.getppid() == int(Path("parent").read_text()):
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)

    def run():
        os.environ.update(LOOPBACK)
        Path("parent").write_text(str(os.getpid()))
        callbacks = [AlignedCheckpoint("saved"), LambdaCallback(on_after_backward=end_parent)]
        fit(grpo(), max_steps=3, callbacks=callbacks, enable_checkpointing=True, strategy="ddp_notebook", devices=2)

    parent = multiprocessing.get_context("fork").Process(target=run)
    parent.start()
    parent.join(60)  # The ranks inherit the pipe that this waits on.
    assert parent.exitcode == -signal.SIGTERM
    assert read_checkpoint("saved/last.ckpt")["global_step"] == 2


def test_a_process_that_a_reward_forks_can_be_terminated():
    def with_a_checker(completion_ids):
        checker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        checker.start()
        time.sleep(0.3)
        checker.terminate()
        checker.join()
        assert checker.exitcode == -signal.SIGTERM
        return hashed(completion_ids)

    assert fit(grpo(rewards=[with_a_checker]), max_steps=1).global_step == 1


@pytest.fixture
def scontrol(monkeypatch):
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\nexit ${SCONTROL_STATUS:-0}\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")


def become_a_slurm_task():
    rank = str(dist.get_rank())
    job = {"SLURM_JOB_ID": "4711", "SLURM_JOB_NAME": "grpo", "SLURM_NTASKS": "2", "SLURM_NODELIST": "127.0.0.1"}
    os.environ.update(job, SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NTASKS_PER_NODE="2")
    assert SLURMEnvironment.detect()


@pytest.mark.usefixtures("scontrol")
class TestSlurm:
    def job(self, *callbacks):
        """The same call each time, as a requeued script makes it."""
        become_a_slurm_task()
        return train("zero3", *callbacks, default_root_dir="run")

    @pytest.mark.parametrize("checkpointing", [True, False])
    def test_a_requeued_job_continues(self, checkpointing):
        savers = [AlignedCheckpoint("saved")] if checkpointing else []
        exits = on_ranks(lambda: self.job(*savers, signal_in_step(3, signal.SIGUSR1)))
        assert all(isinstance(outcome, SystemExit) for outcome in exits)
        assert Path("scontrol.log").read_text() == "requeue 4711\n"
        check_continues("zero3", 3, lambda: self.job(*savers))
        assert not any(path.is_symlink() for path in Path("run").iterdir())

    def test_a_later_stop_is_where_it_continues(self):
        def job(*callbacks):
            become_a_slurm_task()
            return train("ddp", AlignedCheckpoint("saved", save_last=True), *callbacks, default_root_dir="run")

        on_ranks(lambda: job(signal_in_step(1, signal.SIGUSR1)))
        on_ranks(lambda: job(signal_in_step(STEPS)))
        assert read_checkpoint("run/hpc_ckpt_1.ckpt")["global_step"] == STEPS
        assert {path.name for path in Path("saved").glob("last*")} == {"last.ckpt", "last.previous.ckpt"}

    def test_a_job_that_cannot_be_requeued_trains_on(self, monkeypatch):
        monkeypatch.setenv("SCONTROL_STATUS", "1")
        steps, _ = on_ranks(lambda: self.job(AlignedCheckpoint("saved"), signal_in_step(3, signal.SIGUSR1)))[0]
        assert steps == list(range(STEPS))
        assert read_checkpoint("saved/last.ckpt")["global_step"] == 3

    def test_sigterm_still_stops_a_job_that_cannot_be_requeued(self, monkeypatch):
        monkeypatch.setenv("SCONTROL_STATUS", "1")
        exits = on_ranks(lambda: self.job(signal_in_step(3, signal.SIGUSR1), signal_in_step(3)))
        assert all(isinstance(outcome, SystemExit) for outcome in exits)

    @pytest.mark.parametrize("checkpointing", [True, False])
    def test_the_step_is_there_for_the_next_job_before_its_validation_begins(self, checkpointing):
        def job():
            become_a_slurm_task()
            look = LambdaCallback(on_validation_batch_start=lambda *_: found.extend(Path("run").glob("hpc_ckpt_*")))
            callbacks = [signal_in_step(2, signal.SIGUSR1), look, *[AlignedCheckpoint("saved")] * checkpointing]
            options = {"callbacks": callbacks, "enable_checkpointing": checkpointing, "default_root_dir": "run"}
            with pytest.raises(SystemExit):
                fit(grpo(val_every_n_steps=2), prompts(val=["1"]), max_steps=3, **options, **spread("ddp"))
            return [read_checkpoint(path)["global_step"] for path in found]

        found = []
        assert on_ranks(job) == [[2], [2]]


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_reward_that_raises_on_one_rank_is_named_on_all_and_the_run_is_saved(strategy):
    def run():
        def fragile(completion_ids):
            if dist.get_rank() == 1 and module.global_step == 1:
                raise KeyError("answer")
            return hashed(completion_ids)

        module = grpo(rewards=[fragile])
        saver = AlignedCheckpoint("saved", "failed", save_on_exception=True)
        with pytest.raises(RuntimeError, match="`fragile` raised KeyError") as raised:
            fit(module, callbacks=[saver], enable_checkpointing=True, **spread(strategy))
        return raised.typename

    assert on_ranks(run) == ["OtherRankError", "RewardError"]
    assert read_checkpoint("saved/failed.ckpt")["global_step"] == 1


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp2"])
def test_a_callback_that_raises_on_one_rank_ends_both_and_save_on_exception_works(strategy):
    class Fails(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_rank == 1 and trainer.global_step == 1:
                raise MemoryError("one rank only")

    with pytest.raises(RankFailure, match="one rank only"):
        on_ranks(lambda: train(strategy, Fails(), ModelCheckpoint("saved", save_on_exception=True)))
    assert {read_checkpoint(path)["global_step"] for path in Path("saved").iterdir()} == {1}


class TestTheCommandLine:
    """In `run`, Lightning starts the second rank itself. In `run_as_rank`, another launcher has, which is quicker."""

    TROUBLE = """
import os, signal, time, lightning

def length(completions):
    return [len(completion) for completion in completions]

class Trouble(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        trouble = os.environ.get("TROUBLE") if trainer.global_step == 1 else None
        if trouble in ("SIGTERM", "SIGUSR1") and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.Signals[trouble])
        if trouble == "raise":
            open(f"pid{trainer.global_rank}", "w").write(str(os.getpid()))
            trainer.strategy.barrier()
            time.sleep(600 * trainer.global_rank)  # As a rank that waits in NCCL does not notice the other's end.
            raise MemoryError("first rank only")
"""

    @pytest.fixture(autouse=True)
    def _project(self, model_folder):
        Path("trouble.py").write_text(self.TROUBLE)
        Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in tiny.PROMPTS))
        model = {"model": model_folder, "rewards": ["trouble.length"], "objective": {"beta": 0.1}}
        model["sampling"] = {"num_generations": 3, "max_completion_length": 8}
        model["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"lr": LEARNING_RATE}}
        trainer = {"max_steps": 4, "accumulate_grad_batches": 2, "accelerator": "cpu", "devices": 2}
        trainer |= {"default_root_dir": "run", "callbacks": [{"class_path": "trouble.Trouble"}]}
        data = {"train": "prompts.jsonl", "val": "prompts.jsonl"}
        Path("run.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": trainer}))

    def run(self, *arguments, trouble=""):
        command = [sys.executable, TRAIN, "fit", "--config", "run.yaml", *arguments]
        environment = os.environ | LOOPBACK | {"TROUBLE": trouble}
        with Path("output.txt").open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            return process.wait(200), Path("output.txt").read_text()
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise

    def run_as_rank(self, *arguments, trouble="", prepare=lambda: None):
        prepare()
        os.environ.update(TROUBLE=trouble)
        sys.argv = ["grpo-lightning", "fit", "--config", "run.yaml", *arguments]
        main()
        return "finished"

    def test_sigterm_ends_it_with_status_0_and_the_same_command_continues(self, model_folder):
        status, output = self.run("--config", "zero3", trouble="SIGTERM")
        assert (status, "stopped the run after step 2" in output) == (0, True), output
        assert on_ranks(lambda: self.run_as_rank("--config", "zero3")) == ["finished"] * 2
        self.check_ended_where_one_process_does(model_folder)

    def test_a_continued_run_ends_with_status_0_and_one_summary(self, model_folder):
        exits = on_ranks(lambda: self.run_as_rank("--config", "fsdp2", trouble="SIGTERM"))
        assert [stop.code for stop in exits] == [None, None]
        assert read_checkpoint("run/checkpoints/last.ckpt")["global_step"] == 2
        status, output = self.run("--config", "fsdp2")
        assert (status, output.count("Held-out reward")) == (0, 1), output
        assert "Continuing from" in output
        assert " before, " in output
        self.check_ended_where_one_process_does(model_folder)

    @pytest.mark.usefixtures("scontrol")
    def test_a_requeued_job_continues(self, model_folder):
        exits = on_ranks(lambda: self.run_as_rank(trouble="SIGUSR1", prepare=become_a_slurm_task))
        assert [stop.code for stop in exits] == [None, None]
        assert Path("scontrol.log").read_text() == "requeue 4711\n"
        # A job that started again from nothing would get the signal again.
        again = on_ranks(lambda: self.run_as_rank(trouble="SIGUSR1", prepare=become_a_slurm_task))
        assert again == ["finished"] * 2
        self.check_ended_where_one_process_does(model_folder)

    def check_ended_where_one_process_does(self, model_folder):
        def length(completions):
            return [len(completion) for completion in completions]

        alone = grpo(model_folder, [length], objective=Objective(beta=0.1))
        fit(alone, prompts(prompts_per_step=4), max_steps=4)
        assert update_error(weights(tiny.shallow()), weights(grpo("run/model").model), weights(alone.model)) < TOLERANCE

    def test_an_exception_on_the_first_rank_ends_the_one_that_it_started(self):
        status, output = self.run(trouble="raise")
        assert (status, "first rank only" in output) == (1, True), output
        time.sleep(0.5)
        other = int(Path("pid1").read_text())
        is_alive = psutil.pid_exists(other) and psutil.Process(other).status() != psutil.STATUS_ZOMBIE
        if is_alive:
            os.kill(other, signal.SIGKILL)
        assert not is_alive
