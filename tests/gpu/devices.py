"""Two places to run a test's work: on the pretend GPU, and on the machine's own. Results come back on the CPU."""

import os
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests import pretend_cuda
from tests.ranks import HAS_DEEPSPEED, Job

needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="DeepSpeed is not installed.")
ON_ONE_GPU = {"accelerator": "cuda", "devices": 1}


class Pretend:
    """Each run has a forked process of its own, because the pretend GPU cannot be switched off."""

    ranks = 2

    def __init__(self):
        if pretend_cuda.OBSTACLE:
            pytest.skip(pretend_cuda.OBSTACLE)
        pretend_cuda.build()

    def run(self, work, timeout=200, **card):
        [result] = Job(work, 1, None, partial(_alone_on_pretend_gpus, card)).results(timeout)
        return result

    def on_ranks(self, work, **card):
        prepare = partial(pretend_cuda.switch_on, **{"devices": self.ranks} | card)
        return Job(work, self.ranks, pretend_cuda.BACKEND, prepare).results(timeout=200)


class Real:
    """With one GPU, a strategy still runs, on one rank."""

    def __init__(self):
        if not torch.cuda.is_available():
            pytest.skip("It needs a GPU, which only `make gpu-check` lets the tests see.")
        self.ranks = min(2, torch.cuda.device_count())

    def run(self, work):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, work())

    def on_ranks(self, work, count=None):
        with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"):
            return on_spawned_ranks(work, count or self.ranks, "nccl", _take_own_gpu)


def on_spawned_ranks(work, count, backend, prepare):
    """A process that has used CUDA cannot fork, and a spawned one takes a closure only from cloudpickle."""
    pickled = partial(_call_pickled, pytest.importorskip("cloudpickle").dumps(work))
    return Job(pickled, count, backend, prepare, start_method="spawn").results(timeout=280)


def _alone_on_pretend_gpus(card):
    for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
        del os.environ[name]
    pretend_cuda.switch_on(**card)


def _take_own_gpu():
    os.environ["DS_ACCELERATOR"] = "cuda"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def _call_pickled(work):
    return pickle.loads(work)()
