"""The fixtures import what they need, because xdist's main process reads this file before it starts the workers."""

import gc
import logging
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

gc.set_threshold(50_000)  # Imports and tiny steps make many objects and little garbage.
# Tiny models run faster on one thread. Without the variable, Lightning's launchers would undo this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# vLLM reads these when it is first imported, which TRL does as the tests are collected.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")


def pytest_configure(config):
    """Only `pytest -m gpu` sees the machine's GPUs: a process that has used one cannot fork ranks."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM would take an empty one for a GPU that comes later.
        # Even with `enforce_eager`, each of vLLM's processes would compile its sampler.
        os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1")


def pytest_collection_finish():
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

    from grpo_lightning.policy import paths

    # Every run probes its path, and on forked ranks each token of that gathers every layer.
    os.register_at_fork(after_in_child=lambda: setattr(paths, "PROBE_COMPLETION_LENGTH", 2))
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    # Lightning moves a metric to its device each time it is logged, which is a noticeable part of a tiny step on a CPU.
    move = _ResultMetric.to
    _ResultMetric.to = lambda self, *args, **kwargs: move(self, *args, **kwargs) if torch.cuda.is_available() else self
    gc.freeze()  # Every full collection would otherwise walk the libraries' millions of objects.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning's launchers leave variables behind that would make the next run wait for ranks that never come."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    return tiny.saved(tiny.shallow(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    from tests import tiny

    return tiny.saved(tiny.classifier(num_hidden_layers=1), tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def offline():
    import wandb

    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    os.environ.update({f"WANDB_{name}DIR": str(Path.cwd()) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
    yield
    wandb.teardown()
