"""Whole runs on a GPU, alone and under each strategy, end at the oracle's weights."""

from functools import partial
from importlib.util import find_spec
from inspect import signature
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from peft import PeftModel
from torchmetrics import CatMetric, SumMetric
from transformers import AutoModelForCausalLM, PreTrainedModel

from grpo_lightning import GRPOModule, Objective, RewardModel
from grpo_lightning.callbacks import HFExport
from grpo_lightning.engines import TorchEngine
from grpo_lightning.policy.paths import FAST
from tests import pretend_cuda, tiny, vision
from tests.gpu.devices import ON_ONE_GPU, needs_deepspeed, on_spawned_ranks
from tests.image_runs import seeing
from tests.oracle import Oracle
from tests.ranks import spread, whole_weights
from tests.runs import (
    LEARNING_RATE,
    SAMPLING,
    TOLERANCE,
    Recorder,
    assert_identical,
    fit,
    grpo,
    hashed,
    prompts,
    saving,
    update_error,
    weights,
)

WITH_REFERENCE = Objective(beta=0.1)
# As a share of the update. Rounding to bf16 gives about 0.02, and a wrong mask or scale 0.3 or more.
TOLERANCES = {"32-true": TOLERANCE, "bf16-mixed": 0.1}
NEWER_FAMILIES = ["qwen3_5_text", "lfm2", "granitemoehybrid", "gpt_oss", "gemma4_text"]
ZERO = {stage: pytest.param(f"zero{stage}", marks=needs_deepspeed) for stage in (2, 3)}


def run(gpu, strategy, work):
    """Each rank's result of `work`, which gets the Trainer's options."""
    if strategy is None:
        return [gpu.run(lambda: work(**ON_ONE_GPU))]
    return gpu.on_ranks(lambda: work(accelerator="cuda", **spread(strategy, gpu.ranks)))


def check_against_oracle(gpu, build, strategy=None, precision="32-true", is_fast=True, **trainer_options):
    """One step. `build` makes the module from its rewards."""

    def train(**layout):
        recorder = Recorder()
        module = build([recorder])
        fit(module, max_steps=1, precision=precision, **layout, **trainer_options)
        trained, frozen = whole_weights(module.model), whole_weights(module.model, trainable=False)
        return recorder.rollouts, trained, frozen, module._policy.path == FAST

    rollouts, (trained, *others), (frozen, *_), took_fast_path = zip(*run(gpu, strategy, train), strict=True)
    start = build([hashed])
    oracle = Oracle(start.model, start.objective, start.sampling, LEARNING_RATE)
    # Each rank has scored some of the groups.
    oracle.train(*(list(chain(*parts)) for parts in zip(*(own for [own] in rollouts), strict=True)))
    assert update_error(weights(start.model), trained, weights(oracle.policy)) < TOLERANCES[precision]
    assert set(took_fast_path) == {is_fast}
    for other in others:
        assert_identical(other, trained)
    for name, weight in weights(start.model, trainable=False).items():
        assert torch.equal(weight.to(frozen[name]), frozen[name])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("strategy", [None, "ddp", ZERO[3], "fsdp2"])
def test_a_step_of_a_model_given_by_name(gpu, strategy, lora, precision, model_folder):
    options = {"peft_config": tiny.narrow_lora() if lora else None, "gradient_checkpointing": lora}
    check_against_oracle(gpu, partial(grpo, model_folder, objective=WITH_REFERENCE, **options), strategy, precision)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma3_text", "mixtral", "gemma2", "mamba", *NEWER_FAMILIES])
def test_other_families(gpu, family, precision):
    def build(rewards):
        return grpo(tiny.model(family), rewards, objective=WITH_REFERENCE)

    check_against_oracle(gpu, build, precision=precision, is_fast=family in tiny.FAST_FAMILIES)


@pytest.mark.parametrize(
    ("family", "strategy", "precision"),
    [
        ("qwen2_5_vl", None, "bf16-mixed"),
        ("gemma3", None, "bf16-mixed"),
        ("qwen3_5", None, "32-true"),
        ("qwen3_vl", "fsdp2", "32-true"),
    ],
)
def test_images(gpu, family, strategy, precision):
    def build():
        return seeing(family, objective=WITH_REFERENCE, train_vision_tower=True)

    def train(**layout):
        module, recorder = build()
        fit(module, prompts(vision.rows(), prompts_per_step=4), max_steps=1, precision=precision, **layout)
        return recorder.rollouts[0], whole_weights(module.model), module._policy.path == FAST

    rollouts, (trained, *_), took_fast_path = zip(*run(gpu, strategy, train), strict=True)
    start = build()[0]
    oracle = Oracle(start.model, start.objective, start.sampling, LEARNING_RATE)
    oracle.train(*(list(chain(*parts)) for parts in zip(*rollouts, strict=True)))
    assert update_error(weights(start.model), trained, weights(oracle.policy)) < TOLERANCES[precision]
    takes_features = "mm_encoder_outputs" in signature(start.model.model.forward).parameters  # Not in 5.17.
    assert set(took_fast_path) == {takes_features}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_experts_on_the_kernel_that_transformers_picks(gpu, precision):
    """The oracle computes in fp64, which only the experts' plain loop takes."""

    def build(rewards):
        experts = {} if rewards == [hashed] else {"experts_implementation": None}
        return grpo(tiny.model("mixtral", **experts), rewards)

    check_against_oracle(gpu, build, precision=precision)


@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="bitsandbytes is not installed.")
@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_a_4_bit_base(gpu, strategy):
    folder = tiny.saved(tiny.shallow(hidden_size=64, intermediate_size=128), Path("base").resolve())
    quantized = tiny.FOUR_BITS | {"bnb_4bit_compute_dtype": "bfloat16"}

    def train(**layout):
        module = grpo(folder, peft_config=tiny.lora(), quantization_config=quantized, objective=WITH_REFERENCE)
        log = fit(module, precision="bf16-mixed", callbacks=[HFExport("export")], **layout).logger
        return log["kl"], log["sampling/sampling_logp_difference/mean"], module._policy.path == FAST

    (first_kl, second_kl), gaps, is_fast = run(gpu, strategy, train)[0]
    assert first_kl < 1e-4 < second_kl
    assert max(gaps) < 0.1
    assert is_fast
    assert Path("export/adapter_model.safetensors").exists()


def test_ranks_that_are_spawned_as_they_are_on_real_gpus(pretend, model_folder):
    prepare = partial(pretend_cuda.switch_on, devices=1)
    pretend.ranks, pretend.on_ranks = 1, lambda work: on_spawned_ranks(work, 1, pretend_cuda.BACKEND, prepare)
    check_against_oracle(pretend, partial(grpo, model_folder), "fsdp2")


def test_no_pass_asks_cudnn_for_attention(gpu, classifier_folder):
    def train():
        torch.backends.cuda.enable_cudnn_sdp(True)
        module = grpo(None, [RewardModel(classifier_folder)], fast_path=False, gradient_checkpointing=True)
        seen, attend = [], F.scaled_dot_product_attention

        def note(*args, **kwargs):
            seen.append(torch.backends.cuda.cudnn_sdp_enabled())
            return attend(*args, **kwargs)

        with mock.patch.object(F, "scaled_dot_product_attention", note):
            fit(module, max_steps=1, **ON_ONE_GPU)
        return set(seen), torch.backends.cuda.cudnn_sdp_enabled()

    assert gpu.run(train) == ({False}, True)


def test_16_bits_with_a_loss_scale(gpu):
    """The scale starts small here, so that the first step is not skipped."""

    def train():
        recorder = Recorder()
        module = grpo(rewards=[recorder], objective=WITH_REFERENCE)
        plugin = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=128))
        fit(module, max_steps=1, plugins=[plugin], **ON_ONE_GPU)
        return recorder.rollouts, weights(module.model)

    [rollout], trained = gpu.run(train)
    oracle = Oracle(tiny.shallow(), WITH_REFERENCE, SAMPLING, LEARNING_RATE)
    oracle.train(*rollout)
    assert update_error(weights(tiny.shallow()), trained, weights(oracle.policy)) < TOLERANCES["bf16-mixed"]


def test_a_gpu_without_flash_attention(pretend):
    pretend.run = partial(pretend.run, capability=(7, 5))
    check_against_oracle(pretend, lambda rewards: grpo(tiny.model("gemma3_text"), rewards), precision="bf16-mixed")


@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "pissa_niter_1"}], ids=str)
def test_the_seed_alone_decides_a_new_adapter(gpu, options, model_folder):
    def first_weights(global_seed):
        torch.manual_seed(global_seed)
        module, seen = grpo(model_folder, peft_config=tiny.lora(**options)), {}
        start = LambdaCallback(on_train_start=lambda *_: seen.update(weights(module.model)))
        fit(module, max_steps=1, callbacks=[start], **ON_ONE_GPU)
        return seen

    assert_identical(*gpu.run(lambda: [first_weights(1), first_weights(2)]))


def test_hub_kernels_are_off_by_default_and_else_in_their_training_mode(gpu, model_folder):
    """transformers picks them anew at each `train()` and `eval()`, and those for `eval()` may have no backward pass."""

    def train():
        module, modes, seen = grpo(model_folder, val_every_n_steps=1), [], []
        note = LambdaCallback(on_train_batch_start=lambda *_: seen.append((module.model.use_kernels, modes[-1])))
        with mock.patch.object(PreTrainedModel, "train", lambda model, mode=True: modes.append(mode) or model):
            fit(module, prompts(val=["1"]), callbacks=[note], num_sanity_val_steps=1, **ON_ONE_GPU)
        return seen

    assert set(gpu.run(train)) == {(False, True)}


@needs_deepspeed
def test_the_metrics_of_a_subclass_reach_the_gpu_under_zero3(gpu, model_folder):
    class Counting(GRPOModule):
        def __init__(self):
            super().__init__(model_folder, [hashed], sampling=SAMPLING)
            self.batches, self.unused = SumMetric(), CatMetric()

        def on_train_batch_start(self, *_):
            self.batches.update(1)

    def train(**layout):
        module, seen = Counting(), []
        read = LambdaCallback(on_train_end=lambda *_: seen.extend([module.batches.compute(), module.unused.compute()]))
        fit(module, max_steps=1, callbacks=[read], **layout)
        return float(seen[0]), len(seen[1])

    assert run(gpu, "zero3", train)[0] == (2 * gpu.ranks, 0)


@pytest.mark.parametrize("strategy", [ZERO[2], ZERO[3], "fsdp2"])
def test_a_built_adapter_that_generates_while_it_is_sharded(gpu, strategy):
    def build(rewards):
        adapter = tiny.trained_adapter(target_modules=["v_proj", "down_proj"])
        return grpo(adapter, rewards, objective=WITH_REFERENCE, engine=TorchEngine(ds3_gather_for_generation=False))

    check_against_oracle(gpu, build, strategy)


@needs_deepspeed
@pytest.mark.parametrize("name", ["deepspeed_stage_3", "deepspeed_stage_3_offload"])
def test_lightnings_own_deepspeed_strategies(gpu, name, model_folder):
    check_against_oracle(gpu, partial(grpo, model_folder, objective=WITH_REFERENCE), name)


@pytest.mark.parametrize("strategy", [None, "ddp", ZERO[3], "fsdp2"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_with_a_reward_model_is_validated_resumed_and_exported(
    gpu, strategy, lora, model_folder, classifier_folder
):
    def build():
        options = {"peft_config": tiny.narrow_lora() if lora else None, "val_every_n_steps": 2}
        objective = Objective(beta=0.1, num_iterations=2, entropy_coef=0.01, top_entropy_quantile=0.8)
        rewards = [RewardModel(classifier_folder), hashed]
        return grpo(model_folder, rewards, objective=objective, optimizer=None, learning_rate=0.01, **options)

    def train(callbacks, ckpt_path=None, **options):
        module, data = build(), prompts(val=tiny.PROMPTS[:3])
        fitted = fit(module, data, ckpt_path, max_steps=3, gradient_clip_val=1.0, callbacks=callbacks, **options)
        fitted.validate(module, datamodule=data, verbose=False)
        return whole_weights(module.model), fitted.logger["val/reward"]

    def train_twice(**layout):
        unbroken = train(**saving(every_n_train_steps=1), **layout)
        # The first step's checkpoint holds a rollout that the second step uses again.
        fresh_layout = layout | (spread(strategy, gpu.ranks) if strategy else {})
        return unbroken, train([HFExport("export")], "saved/1.ckpt", **fresh_layout)

    (unbroken, held_out), (resumed, resumed_held_out) = run(gpu, strategy, train_twice)[0]
    # Not bit for bit, because a GPU's sums can run in another order each time.
    assert update_error(weights(build().model), resumed, unbroken) < 10 * TOLERANCE
    assert len(held_out) == 2
    assert resumed_held_out == pytest.approx(held_out, abs=1e-4)

    exported = AutoModelForCausalLM.from_pretrained(model_folder if lora else "export")
    exported = PeftModel.from_pretrained(exported, "export", is_trainable=True) if lora else exported
    assert_identical(weights(exported), resumed)
    loaded = GRPOModule.load_from_checkpoint("saved/3.ckpt", rewards=[hashed])
    assert_identical(weights(loaded.model), unbroken)


def test_a_training_pass_of_a_qwen3_with_lora_never_waits_and_has_few_launches(pretend):
    def count(layers):
        marks, base = [], tiny.model("qwen3", num_hidden_layers=layers).bfloat16()

        def mark(*_):
            marks.append(torch.tensor(pretend_cuda.counts()[:2]))

        module = grpo(base, peft_config=tiny.lora(r=16), objective=WITH_REFERENCE)
        options = {"callbacks": [LambdaCallback(on_train_batch_start=mark)], "precision": "bf16-mixed"}
        fit(module, max_steps=1, accumulate_grad_batches=3, **options, **ON_ONE_GPU)
        return marks[2] - marks[1]  # The second of three micro-batches.

    one, two = pretend.run(lambda: [count(1), count(2)])
    launches, waits = (one + 27 * (two - one)).tolist()
    assert waits == 0
    assert launches <= 5600
