"""Whenever a save is cut short, the last good checkpoint is whole and is found."""

import contextlib
import itertools
import os
import resource
import signal
from functools import cache
from pathlib import Path

import pytest

from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.checkpoint_io import files
from grpo_lightning.distributed.ranks import Ranks
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import assert_identical, fit, grpo


class Killed(BaseException):
    pass


def write_folder(path, text):
    path.mkdir()
    for name in ("shard", "meta.pt"):
        (path / name).write_text(text)


@pytest.mark.parametrize("keeps_previous", [False, True])
@pytest.mark.parametrize("old_is_a_file", [False, True])
def test_a_kill_before_any_file_operation_of_a_folders_replacement(old_is_a_file, keeps_previous):
    for allowed in itertools.count():
        folder = Path(str(allowed))
        folder.mkdir()
        final, draft = folder / "last.ckpt", folder / ".last.ckpt.partial"
        final.write_text("old") if old_is_a_file else write_folder(final, "old")
        write_folder(draft, "new")
        done = []

        def limited(operation, allowed=allowed, done=done):
            def run(*args, **kwargs):
                if len(done) == allowed:
                    raise Killed
                done.append(operation)
                return operation(*args, **kwargs)

            return run

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, limited(getattr(os, name)))
            files._commit(draft, final, keeps_previous)

        found = files.newest([folder])
        contents = [path.read_text() for path in (found.iterdir() if found.is_dir() else [found, found])]
        assert contents in (["old", "old"], ["new", "new"])
        if len(done) < allowed:
            break
    assert allowed > 2
    assert contents == ["new", "new"]
    assert sorted(path.name for path in folder.iterdir()) == ["last.ckpt", *["last.previous.ckpt"] * keeps_previous]


def train(strategy, saver=None, ckpt_path=None):
    module = grpo(optimizer=None, learning_rate=0.01)
    callbacks = [saver("saved", "last", every_n_train_steps=1, enable_version_counter=False)] if saver else []
    options = {"callbacks": callbacks, "enable_checkpointing": bool(saver)} | spread(strategy)
    return fit(module, max_steps=3, ckpt_path=ckpt_path, **options).logger["step"], whole_weights(module.model)


@cache
def unbroken_weights(strategy):
    return on_ranks(lambda: train(strategy))[0][1]


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp2"])
@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_a_save_that_fails_half_way(strategy, fault):
    """A limit on file sizes fails the write, or by default kills the writer."""

    class Failing(AlignedCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            if trainer.global_step == 2 and trainer.is_global_zero and trainer.ckpt_path is None:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
            super()._save_checkpoint(trainer, filepath)

    with pytest.raises(
        RankFailure, match=r"(?s)could not be written.*Step 1 is safe" if fault == "full disk" else None
    ):
        on_ranks(lambda: train(strategy, Failing))
    steps, resumed = on_ranks(lambda: train(strategy, Failing, "last"))[0]
    assert steps == [1, 2]
    assert_identical(resumed, unbroken_weights(strategy))
    assert {path.name for path in Path("saved").iterdir()} == {"last.ckpt", "last.previous.ckpt"}


def test_last_passes_over_a_checkpoint_of_weights_alone():
    run = fit(grpo())
    run.save_checkpoint("saved/whole.ckpt", weights_only=False)
    run.save_checkpoint("saved/weights.ckpt", weights_only=True)
    assert files.newest([Path("saved")]).name == "whole.ckpt"


def test_ranks_that_do_not_share_the_folder_are_refused(monkeypatch):
    monkeypatch.setattr(files, "NETWORK_DELAY_SECONDS", 0)

    def on_its_own_disk():
        Path(os.environ["RANK"]).mkdir()
        os.chdir(os.environ["RANK"])
        files.check_shared(Path("saved"), Ranks(int(os.environ["RANK"]), 2))

    with pytest.raises(RankFailure, match="Rank 1 does not share saved"):
        on_ranks(on_its_own_disk)
