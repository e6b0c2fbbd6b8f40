"""What takes a GPU's memory, and whether `check` says so."""

import re
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_lightning import Sampling
from grpo_lightning.checkpoint_io.weights import base_fingerprint
from grpo_lightning.engines import VLLMEngine
from tests import tiny
from tests.gpu.devices import ON_ONE_GPU
from tests.runs import fit, grpo, prompts, weights

# Large enough that `check`, which prints hundredths of a GB, can tell the parts apart.
WIDE = {"hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8}


def test_the_fingerprint_of_a_base_widens_only_a_small_part_at_a_time(gpu):
    class Sums(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.sum, torch.ops.aten._to_copy):
                self.largest = max(self.largest, args[0].numel())
            return op(*args, **kwargs or {})

    model = tiny.trained_adapter(tiny.shallow(**WIDE))
    frozen = weights(model, trainable=False).values()

    def measure():
        model.cuda()
        with Sums() as sums:
            return base_fingerprint(model), sums.largest

    fingerprint, largest = gpu.run(measure)
    assert fingerprint == sum(weight.bfloat16().view(torch.int16).long().sum().item() for weight in frozen)
    assert 0 < largest <= max(weight.numel() for weight in frozen) / 4


def build(**options):
    short = Sampling(num_generations=2, max_completion_length=2)
    return grpo(tiny.shallow(**WIDE), sampling=short, optimizer=None, **options)


def estimated(precision="bf16-mixed", **options):
    """The bytes on each line of the report."""
    from grpo_lightning.cli.check import TRAINER_OPTIONS, check, trial_trainer  # Not above: it needs jsonargparse.

    given = {"accelerator": "cuda", "precision": precision, "accumulate_grad_batches": 2, "max_steps": 2}
    given |= {"check_val_every_n_epoch": 1}
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.print", lines.append)
        check(build(**options), prompts(), trial_trainer(dict.fromkeys(TRAINER_OPTIONS) | given))
    return {name: float(size) * 1e9 for name, size in re.findall(r"  (\S.*?) +([\d.]+) GB", "\n".join(lines))}


def test_check_counts_the_16_bit_copies_of_the_weights(pretend):
    def peak():
        fit(build(), precision="bf16-mixed", **ON_ONE_GPU)
        return torch.cuda.max_memory_allocated()

    estimate = pretend.run(estimated)
    assert estimate["16-bit copies of the weights"] == pytest.approx(estimate["Weights"] / 2, abs=1e7)
    assert estimate["In all, at the peak"] == pytest.approx(pretend.run(peak), rel=0.1)
    assert "16-bit copies of the weights" not in pretend.run(partial(estimated, "32-true"))


@pytest.mark.parametrize("sleeps", [False, True])
def test_check_counts_the_share_of_vllm(pretend, sleeps):
    engine = VLLMEngine(gpu_memory_utilization=0.4, enable_sleep_mode=sleeps)
    estimate = pretend.run(partial(estimated, engine=engine), gigabytes=10)
    assert (estimate["vLLM"], estimate["This GPU has"]) == (4e9, 10e9)
    assert estimate["In all, at the peak"] > estimate["vLLM"] + estimate["Weights"]
    # While it sleeps, the training pass has its memory.
    assert ("A training pass" in estimate) != sleeps
