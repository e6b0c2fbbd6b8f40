"""Runs a function on real ranks. By default they are forked from this process, so the imports are paid for once."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path

import torch
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.distributed.tensor.experimental
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from grpo_lightning.strategies import DeepSpeedStrategy

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]
SHARDED = ["zero3", "fsdp2"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
# Lightning skips inference mode on the backend named "gloo". Under this name it behaves as it does on GPUs.
GLOO_LIKE_NCCL = "cpu:gloo"

# `make gpu-check` runs on whatever is installed.
HAS_DEEPSPEED = find_spec("deepspeed") is not None
if HAS_DEEPSPEED:
    # DeepSpeed does these in every new process, and they take two seconds.
    import cpuinfo
    import deepspeed
    import deepspeed.module_inject.auto_ep_layer
    import deepspeed.runtime.quantization.config
    import deepspeed.runtime.superoffload.superoffload_stage3
    import deepspeed.runtime.zero.muon.muon_optimizer

    cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().copy
    assert deepspeed.ops.__compatible_ops__


class RankFailure(Exception):
    """Holds the tracebacks of the ranks that raised."""


def spread(name, devices=2, **zero_options):
    """The Trainer's options for a strategy. Without a persistence threshold of 0, a tiny model is never partitioned."""
    if name.startswith("zero"):
        sizes = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
        zero = {"stage": int(name[-1])} | sizes | zero_options
        name = DeepSpeedStrategy(config={"zero_optimization": zero})
    return {"strategy": ModelParallelStrategy() if name == "fsdp2" else name, "devices": devices}


def _run_rank(work, rank, count, backend, prepare, folder):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(count), MASTER_PORT="0")
    torch.set_num_threads(1)  # Rebuilds torch's thread pool, for which the loader's threads would otherwise race.
    with suppress(AttributeError, OSError):  # Only for speed: by default, each message preempts its sender.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    tempfile.tempdir = folder  # `os._exit` cleans nothing up.
    torch.set_printoptions(threshold=4, edgeitems=1)  # ZeRO-3 formats every weight for a message that it drops.
    gc.freeze()  # A collection would otherwise copy the parent's whole heap.
    try:
        if prepare is not None:
            prepare()
        if backend is not None:
            dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)
        outcome = {"result": work()}
        if backend is not None:
            dist.barrier()
    except SystemExit as stop:
        outcome = {"result": stop}
    except BaseException:
        outcome = {"error": f"Rank {rank}: {traceback.format_exc(limit=-6)}"}
    torch.save(outcome, f"{folder}/{rank}")
    os._exit(int("error" in outcome))


class Job:
    """`work` running on every rank. Each calls `prepare` first, and then joins the others unless `backend` is None."""

    def __init__(self, work, count=2, backend=GLOO_LIKE_NCCL, prepare=None, start_method="fork"):
        self._folder = tempfile.TemporaryDirectory()
        context, shared = multiprocessing.get_context(start_method), (count, backend, prepare, self._folder.name)
        self.processes = [context.Process(target=_run_rank, args=(work, rank, *shared)) for rank in range(count)]
        for process in self.processes:
            process.start()

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def results(self, timeout=90):
        """What each rank returned, or None for one that was killed."""
        deadline = time.monotonic() + timeout
        try:
            while self.is_running and time.monotonic() < deadline:
                time.sleep(0.02)
            has_hung = self.is_running
        finally:
            self.kill()
        files = [Path(self._folder.name, str(rank)) for rank in range(len(self.processes))]
        outcomes = [torch.load(file, "cpu", weights_only=False) if file.exists() else {} for file in files]
        errors = "\n".join(outcome.get("error", "") for outcome in outcomes).strip()
        if has_hung:
            raise TimeoutError(f"A rank was still running after {timeout} s.\n{errors}")
        if errors:
            raise RankFailure(errors)
        return [outcome.get("result") for outcome in outcomes]


def on_ranks(work, count=2, backend=GLOO_LIKE_NCCL):
    return Job(work, count, backend).results()


def whole_weights(model, trainable=True):
    """Gathered with the libraries' own calls."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad == trainable:
            with deepspeed.zero.GatheredParameters([parameter]) if HAS_DEEPSPEED else nullcontext():
                whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
                weights[name] = whole.detach().clone()
    return weights


def stored_share(model):
    """The part of the model's weights that this rank keeps."""

    def sizes(parameter):
        if hasattr(parameter, "ds_tensor"):
            return parameter.ds_tensor.numel(), parameter.ds_numel
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).numel(), parameter.numel()

    stored, total = map(sum, zip(*map(sizes, model.parameters()), strict=True))
    return stored / total
