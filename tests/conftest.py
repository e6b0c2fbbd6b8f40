import logging
import os

import pytest
import torch

from tests import tiny

# Tiny models run faster on one thread. Without the variable, Lightning's launchers would undo this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.saved(tiny.model(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return tiny.saved(tiny.classifier(), tmp_path_factory.mktemp("classifier"))
