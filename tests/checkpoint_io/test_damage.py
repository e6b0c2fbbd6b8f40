"""A damaged checkpoint is never trained on, and the one before it takes its place."""

import os
import random
import shutil
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

from grpo_lightning import GRPOModule
from grpo_lightning.callbacks import AlignedCheckpoint
from grpo_lightning.checkpoint_io import files
from grpo_lightning.checkpoint_io.integrity import damage_in
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread, whole_weights
from tests.runs import assert_identical, fit, grpo, hashed, saving

LAST = Path("saved/last.ckpt")


def train(strategy, steps, ckpt_path="last", **options):
    def run():
        module = grpo(optimizer=None, learning_rate=0.01)
        saver = AlignedCheckpoint("saved", "last", every_n_train_steps=1, enable_version_counter=False, **options)
        layout = {"callbacks": [saver], "enable_checkpointing": True} | (spread(strategy) if strategy else {})
        return fit(module, max_steps=steps, ckpt_path=ckpt_path, **layout).logger["step"], whole_weights(module.model)

    return on_ranks(run)[0] if strategy else run()


@cache
def recorded(strategy):
    """The folder of a run of three steps, and its weights."""
    trained = train(strategy, 3)[1]
    return Path("saved").rename("recorded").resolve(), trained


def copied(strategy):
    folder, trained = recorded(strategy)
    shutil.copytree(folder, "saved")
    return trained


def largest_file(path):
    return max([path] if path.is_file() else path.rglob("*"), key=lambda one: one.is_file() and one.stat().st_size)


def zero_out(path):
    with largest_file(path).open("r+b") as file:
        file.seek(largest_file(path).stat().st_size // 2)
        file.write(bytes(4096))


DAMAGES = {
    "zeros": zero_out,
    "cut short": lambda path: os.truncate(largest_file(path), 20_000),
    "empty": lambda path: os.truncate(largest_file(path), 0),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_previous_one_is_used_with_a_warning(damage):
    expected = copied(None)
    DAMAGES[damage](LAST)
    with pytest.warns(UserWarning, match=r"last\.ckpt is damaged: .* The earlier \S*last\.previous\.ckpt is used"):
        steps, trained = train(None, 3)
    assert steps == [2]
    assert_identical(trained, expected)
    assert {path.name for path in LAST.parent.iterdir()} == {"last.ckpt", "last.previous.ckpt", "last.ckpt.damaged"}


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
@pytest.mark.parametrize("damage", [zero_out, lambda path: largest_file(path).unlink()], ids=["zeros", "a lost file"])
def test_so_it_is_of_a_sharded_one(strategy, damage):
    expected = copied(strategy)
    damage(LAST)
    steps, trained = train(strategy, 3)
    assert steps == [2]
    assert_identical(trained, expected)


@pytest.mark.parametrize("damage", DAMAGES)
def test_one_that_is_asked_for_by_name_is_an_error_that_names_it(damage):
    copied(None)
    DAMAGES[damage](LAST)
    with pytest.raises(ValueError, match=r"last\.ckpt is damaged"):
        train(None, 4, LAST)
    with pytest.raises(ValueError, match=r"last\.ckpt is damaged"):
        GRPOModule.load_from_checkpoint(LAST, model=tiny.shallow(), tokenizer=tiny.tokenizer(), rewards=[hashed])
    assert LAST.exists()


def test_a_run_never_starts_afresh_because_all_are_damaged():
    copied("zero3")
    for path in LAST.parent.iterdir():
        zero_out(path)
    with pytest.raises(RankFailure, match=r"last\.ckpt is damaged"):
        train("zero3", 4)


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_any_changed_bit_of_any_tensor_is_found(strategy):
    copied(strategy)
    chance, file = random.Random(0), largest_file(LAST)
    whole = file.read_bytes()
    assert damage_in(LAST) is None
    with zipfile.ZipFile(file) as archive:
        tensors = [(entry.header_offset, archive.read(entry)) for entry in archive.infolist() if entry.file_size]
    for offset, content in chance.choices(tensors, k=30):
        changed = bytearray(whole)
        changed[whole.index(content, offset + 30) + chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        file.write_bytes(changed)
        assert damage_in(LAST)


def test_the_previous_one_can_be_done_without():
    train(None, 3, keep_previous=False)
    assert list(LAST.parent.iterdir()) == [LAST]


def test_the_newest_is_that_of_the_latest_step_whatever_the_dates():
    fit(grpo(), max_steps=12, accumulate_grad_batches=1, **saving(every_n_train_steps=2))
    for date, path in enumerate(sorted(LAST.parent.iterdir())):  # As a download leaves them.
        os.utime(path, (date, date))
    assert [path.stem for path in files.checkpoints_in(LAST.parent)] == ["12", "10", "8", "6", "4", "2"]


def test_a_save_needs_no_temporary_folder(monkeypatch):
    copied(None)
    Path("no folder").touch()
    monkeypatch.setattr("tempfile.tempdir", "no folder")
    train(None, 4)
    assert torch.load(LAST)["global_step"] == 4


def test_a_disk_that_is_too_small_is_reported_at_the_start(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.warns(UserWarning, match=r"need about 0\.00022\d GB, and the disk of \S*saved has only 0\.0001 GB"):
        train(None, 1)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 2),
        ({"save_last": True}, 4),
        ({"save_last": True, "keep_previous": False}, 3),
        ({"save_last": "link"}, 2),
        ({"save_last": True, "save_top_k": 0}, 2),
        ({"save_last": True, "save_top_k": 2, "monitor": "step", "mode": "max"}, 5),
    ],
)
def test_the_disk_warning_counts_the_checkpoints_that_exist_during_a_save(monkeypatch, options, most):
    counts, commit, usage = [], files._commit, shutil.disk_usage(".")

    def count_and_commit(*arguments):
        counts.append(sum(not path.is_symlink() for path in Path("saved").iterdir()))
        commit(*arguments)

    monkeypatch.setattr(files, "_commit", count_and_commit)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    module, saver = grpo(), AlignedCheckpoint("saved", every_n_train_steps=1, **options)
    with pytest.warns(UserWarning, match="checkpoints need about") as caught:
        fit(module, max_steps=4, callbacks=[saver], enable_checkpointing=True)
    size = 12 * sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    assert max(counts) == most
    assert any(f"need about {most * size / 1e9:.3g} GB" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("start", ["saved/1.ckpt", None], ids=["gone back", "begun again"])
def test_steps_that_a_run_has_abandoned_are_not_the_newest(start):
    def run(steps, ckpt_path):
        saver = AlignedCheckpoint(
            "saved", "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False
        )
        options = {"callbacks": [saver], "enable_checkpointing": True}
        return fit(grpo(), max_steps=steps, ckpt_path=ckpt_path, **options).logger["step"]

    run(6, None)
    run(3, start)
    assert run(4, "last") == [3]
    assert run(5, "last") == [4]
    assert Path("saved/6.ckpt").exists()


def test_a_lost_file_of_zero3_is_found_whichever_it_is():
    copied("zero3")
    for file in list(LAST.rglob("*.pt")):
        aside = file.rename("aside")
        assert damage_in(LAST)
        aside.rename(file)
