"""Ctrl-C, a closed terminal, errors and hangs: the last finished step is saved, and the run continues exactly."""

import logging
import os
import pty
import signal
import subprocess
import threading
import time
from functools import cache
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from grpo_lightning import Objective, Reward
from grpo_lightning._common import interrupts
from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.checkpoint_io.reading import read_header
from grpo_lightning.distributed import meetings
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rollout.tool_agent import EnvironmentFailure
from tests import tiny
from tests.ranks import Job, on_ranks, spread, whole_weights
from tests.rollout.talking import chats, talker
from tests.runs import assert_identical, fit, grpo, hashed, prompts, weights

STEPS = 4
LAYOUTS = [None, "zero3"]
LAST = "saved/last.ckpt"


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(meetings, "TICK_SECONDS", 0.1)
    # Whoever started the tests may have had these ignored, as `nohup` does.
    handlers = signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, handlers[0]), signal.signal(signal.SIGHUP, handlers[1])


def is_last_rank():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def train(strategy, trouble=None, callbacks=(), ckpt_path=None, folder="saved", **reward_options):
    """`trouble` runs in the reward of the third step, on the last rank."""

    def judge(completion_ids):
        if trouble and module.global_step == 2 and module.trainer.training and is_last_rank():
            trouble()
        return hashed(completion_ids)

    options = {"objective": Objective(beta=0.1), "optimizer": None, "learning_rate": 0.01, "val_every_n_steps": 2}
    module = grpo(rewards=[Reward(judge, **reward_options)], **options)
    run = {"callbacks": [*callbacks, AlignedCheckpoint(folder, every_n_train_steps=99)], "enable_checkpointing": True}
    run |= spread(strategy) if strategy else {}
    fit(module, prompts([*tiny.PROMPTS, "1", "2"], val=["1"]), ckpt_path, max_steps=STEPS, **run)
    return whole_weights(module.model)


def launch(strategy, work):
    return on_ranks(work, 2 if strategy else 1)


def failure(work):
    """The lines that Python would print last."""
    with pytest.raises(Exception) as raised:  # noqa: PT011 (its kind is in what is returned)
        work()
    return [f"{raised.typename}: {raised.value}", *getattr(raised.value, "__notes__", [])]


@cache
def unbroken(strategy):
    return launch(strategy, lambda: train(strategy, folder="unbroken"))[0]


def check_continues(strategy, step):
    assert read_header(LAST)["global_step"] == step
    assert_identical(launch(strategy, lambda: train(strategy, ckpt_path="last"))[0], unbroken(strategy))


def send(*numbers):
    for number in numbers:
        signal.raise_signal(number)


def fail(*_):
    raise ConnectionError("the judge is down")


def logged(work):
    """What `work` has logged by the time it ends, however it does."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("grpo_lightning").addHandler(handler)
    try:
        work()
    except SystemExit as stop:
        lines.append(stop.code)
    return lines


@pytest.mark.parametrize("strategy", LAYOUTS)
@pytest.mark.parametrize(
    ("number", "name", "status"), [(signal.SIGINT, "Ctrl-C", 130), (signal.SIGHUP, "SIGHUP", None)]
)
def test_a_signal_lets_the_step_finish_and_says_how_to_continue(strategy, number, name, status):
    *_, line, code = launch(strategy, lambda: logged(lambda: train(strategy, lambda: send(number))))[0]
    assert line.startswith(
        f"{name} stopped the run after step 3. Step 3 is safe in {Path(LAST).resolve()}. To continue"
    )
    assert code == status
    check_continues(strategy, 3)


def test_a_second_ctrl_c_leaves_at_once():
    def twice():
        send(signal.SIGINT, signal.SIGINT)
        Path("went on").touch()

    assert (
        "Ctrl-C stopped the run at once. No step is saved yet."
        in launch(None, lambda: logged(lambda: train(None, twice)))[0]
    )
    assert not Path("went on").exists()
    assert not Path(LAST).exists()


@pytest.mark.parametrize("strategy", LAYOUTS)
def test_a_step_whose_reward_lost_a_child_process_to_the_signal_is_not_trained_on(strategy):
    def run_tests():
        child = subprocess.Popen(["sleep", "60"])
        child.send_signal(signal.SIGKILL)
        send(signal.SIGINT)
        child.wait()

    *_, line, _ = launch(strategy, lambda: logged(lambda: train(strategy, run_tests)))[0]
    assert line.startswith("Ctrl-C stopped the run after step 2. Step 2 is safe")
    check_continues(strategy, 2)


def test_nor_is_one_whose_reward_would_be_skipped_for_failing_after_the_signal():
    launch(None, lambda: train(None, lambda: fail(send(signal.SIGINT)), on_failure="skip"))
    check_continues(None, 2)


def test_a_pipe_whose_reader_dies_of_the_same_ctrl_c_does_not_stop_the_save():
    def run():
        reader, writer = os.pipe()
        os.dup2(writer, 1), os.dup2(writer, 2)

        def interrupt():
            threading.Timer(0.02, os.close, [reader]).start()
            send(signal.SIGINT)

        return train(None, interrupt, [LambdaCallback(on_train_batch_end=lambda *_: os.write(1, b" "))])

    assert launch(None, run)[0].code == 130
    check_continues(None, 3)


def test_a_run_under_nohup_trains_on():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert_identical(launch(None, lambda: train(None, lambda: send(signal.SIGHUP)))[0], unbroken(None))


def test_a_closed_terminal_does_not_stop_the_save():
    def run():
        window, terminal = pty.openpty()
        os.dup2(terminal, 1)

        def close():
            os.close(window)
            send(signal.SIGHUP)

        printing = LambdaCallback(on_train_batch_end=lambda *_: os.write(1, b"."))
        return train(None, close, [printing])

    assert isinstance(launch(None, run)[0], SystemExit)
    check_continues(None, 3)


@pytest.mark.parametrize("strategy", [*LAYOUTS, "ddp", "fsdp2"])
def test_a_reward_that_raises_on_one_rank(strategy):
    for error, last_line in launch(strategy, lambda: failure(lambda: train(strategy, fail))):
        assert "The reward `judge` raised ConnectionError: the judge is down" in error
        assert f"stopped the run after step 2. Step 2 is safe in {Path(LAST).resolve()}. To continue" in last_line
    check_continues(strategy, 2)


@pytest.mark.parametrize("strategy", LAYOUTS)
@pytest.mark.parametrize(
    ("hook", "batch", "step"),
    [
        ("on_train_batch_start", 4, 2),
        ("on_train_batch_end", 4, 2),
        ("on_train_batch_end", 5, 3),
        ("on_validation_end", 3, 2),
        ("on_train_epoch_end", 5, 3),
    ],
)
def test_a_callback_that_raises_on_one_rank(strategy, hook, batch, step):
    def raises(trainer, *_):
        if trainer.fit_loop.total_batch_idx == batch and is_last_rank():
            fail()

    callbacks = [LambdaCallback(**{hook: raises})]
    for error, last_line in launch(strategy, lambda: failure(lambda: train(strategy, callbacks=callbacks))):
        assert "the judge is down" in error
        assert f"Step {step} is safe" in last_line
    check_continues(strategy, step)


@pytest.mark.parametrize("strategy", LAYOUTS)
def test_an_environment_that_raises_on_one_rank(strategy):
    def run():
        class Page:
            def reset(self):
                if module.global_step == 1 and is_last_rank():
                    fail()

            def read(self) -> str:
                """Reads the page."""
                return "1"

        module = talker(tiny.shallow(), tools=None, environment_factory=Page)
        options = {"callbacks": [AlignedCheckpoint("saved")], "enable_checkpointing": True}
        fit(module, chats(), **options, **spread(strategy) if strategy else {})

    for error, last_line in launch(strategy, lambda: failure(run)):
        assert EnvironmentFailure.__name__ in error
        assert "Step 1 is safe" in last_line
    assert read_header(LAST)["global_step"] == 1


def test_half_an_update_is_never_saved():
    def break_the_optimizer(trainer, *_):
        if trainer.global_step == 2:
            trainer.optimizers[0].register_step_post_hook(fail)

    _, last_line = failure(lambda: train(None, callbacks=[LambdaCallback(on_train_batch_start=break_the_optimizer)]))
    assert last_line.endswith("because the weights were in the middle of an update. No step is saved yet.")
    assert not Path(LAST).exists()


def test_an_error_says_so_if_checkpointing_is_off():
    lines = failure(lambda: fit(grpo(), callbacks=[LambdaCallback(on_train_batch_end=fail)]))
    assert lines[-1].endswith("Checkpointing is off, so nothing was saved.")


def test_the_same_module_trains_on_after_an_error():
    expected, module = grpo(), grpo()
    fit(expected, max_steps=3)
    once = LambdaCallback(on_after_backward=lambda trainer, _: trainer.global_step == 2 and fail())
    failure(lambda: fit(module, max_steps=3, callbacks=[once, AlignedCheckpoint("saved")], enable_checkpointing=True))
    fit(module, max_steps=3, ckpt_path=LAST)
    assert_identical(weights(module.model), weights(expected.model))


def retry_for_ever():
    while True:
        try:
            threading.Event().wait()
        except Exception:
            continue


@pytest.mark.parametrize("strategy", LAYOUTS)
def test_a_sync_reward_that_never_returns_is_named_after_its_timeout(strategy):
    for error, _ in launch(strategy, lambda: failure(lambda: train(strategy, retry_for_ever, timeout=1))):
        assert RewardError.__name__ in error
        assert "`judge` raised TimeoutError: it had not finished within its `timeout` of 1 s" in error
    check_continues(strategy, 2)


def test_without_a_timeout_a_slow_reward_is_shown_and_waited_for(monkeypatch):
    monkeypatch.setattr("grpo_lightning.rewards.reward.DEFAULT_TIMEOUT", 0.2)
    with pytest.warns(UserWarning, match=r"(?s)The reward `judge` has not returned after 0.2 s.*time.sleep\(1\)"):
        trained = train(None, lambda: time.sleep(1))
    assert_identical(trained, unbroken(None))


@pytest.mark.parametrize("strategy", LAYOUTS)
def test_a_reward_that_hangs_does_not_block_sigterm_to_any_rank(strategy):
    def hang():
        Path("hangs").touch()
        retry_for_ever()

    job, deadline = Job(lambda: train(strategy, hang), 2 if strategy else 1), time.monotonic() + 60
    while not Path("hangs").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    assert all(isinstance(outcome, SystemExit) for outcome in job.results())
    check_continues(strategy, 2)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward"], ids=["between passes", "inside one"])
def test_a_rank_that_keeps_the_others_waiting_is_named_with_its_stack(hook, monkeypatch):
    monkeypatch.setattr(meetings, "PATIENCE_SECONDS", 2)

    def dawdle(trainer, *_):
        if trainer.fit_loop.total_batch_idx == 2 and is_last_rank():
            time.sleep(4)

    first, _ = launch("zero3", lambda: logged(lambda: train("zero3", callbacks=[LambdaCallback(**{hook: dawdle})])))
    [line] = [line for line in first if "in dawdle" in line]
    assert line.startswith("Rank 1 has kept the others waiting for 2 s.")
