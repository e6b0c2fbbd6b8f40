"""The update equals the oracle's, in size as well as direction, however a step is cut."""

import math
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse

import pytest
import torch

from grpo_lightning import Objective, Reward, Sampling
from grpo_lightning.engines import TorchEngine
from grpo_lightning.policy.policy import Policy
from tests import tiny
from tests.oracle import Oracle
from tests.runs import (
    LEARNING_RATE,
    TOLERANCE,
    Recorder,
    assert_identical,
    fit,
    grpo,
    hashed,
    is_timing,
    prompts,
    update_error,
    weights,
)

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05, epsilon_high=0.1)


def check_against_oracle(model=None, score=hashed, rollouts=2, accumulation=2, **options):
    recorder = Recorder(score)
    module = grpo(model, [recorder], **options)
    oracle = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE)
    start = weights(module.model)

    steps = rollouts * module.objective.num_iterations
    log = fit(module, max_steps=steps, accumulate_grad_batches=accumulation).logger
    assert len(recorder.rollouts) == rollouts
    for rollout in recorder.rollouts:
        oracle.train(*rollout)

    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    return log, oracle


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_full_fine_tuning_of_every_family(family, caplog):
    check_against_oracle(tiny.model(family), objective=OFF_POLICY)
    fallbacks = [record for record in caplog.records if record.name.startswith("grpo_lightning")]
    assert len(fallbacks) == (family in tiny.PLAIN_FAMILIES)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "bloom", "qwen3_5_text", "lfm2", "gemma4_text"])
def test_lora_with_checkpointing(family):
    options = {"peft_config": tiny.lora(), "gradient_checkpointing": True}
    check_against_oracle(tiny.model(family), objective=OFF_POLICY, **options)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "mixtral"])
def test_the_plain_path_when_asked_for(family):
    check_against_oracle(tiny.model(family), objective=OFF_POLICY, fast_path=False, gradient_checkpointing=True)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
        {"init_lora_weights": False},
        {"bias": "all"},
    ],
    ids=str,
)
def test_adapters_that_reach_the_head_or_cannot_be_switched_off(options):
    check_against_oracle(tiny.model(attention_bias=True), objective=OFF_POLICY, peft_config=tiny.lora(**options))


def test_a_trained_adapter_is_its_own_reference():
    log, _ = check_against_oracle(tiny.trained_adapter(tiny.model()), objective=OFF_POLICY)
    assert log["kl"][0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo"])
@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize("mask", [False, True])
def test_losses_and_scalings_through_a_short_last_step(loss_type, scale_rewards, mask):
    objective = Objective(loss_type=loss_type, scale_rewards=scale_rewards, mask_truncated_completions=mask, beta=0.1)
    check_against_oracle(objective=objective, rollouts=3, accumulation=3)


@pytest.mark.parametrize("corrected", [False, True])
def test_logged_loss_kl_and_clipping(corrected):
    objective = Objective(beta=0.05, num_iterations=3, epsilon=0.05, use_bias_correction_kl=corrected)
    sampling = Sampling(num_generations=7, max_completion_length=8, temperature=1.3)
    log, oracle = check_against_oracle(objective=objective, sampling=sampling)
    assert max(log["clip_ratio/region_mean"]) > 0.1
    for name in ("loss", "kl", "clip_ratio/region_mean"):
        assert log[name] == pytest.approx([step[name] for step in oracle.history], abs=1e-5)


def test_unscored_completions_stay_out_of_the_baseline():
    def sometimes(completion_ids):
        return [None if score < 0.4 else 5 + score for score in hashed(completion_ids)]

    with pytest.warns(UserWarning, match="returned None"):
        check_against_oracle(score=sometimes, objective=Objective(beta=0.1), rollouts=3)


def test_weighted_rewards_add_up():
    def length(completion_ids):
        return [len(token_ids) if len(token_ids) % 2 else None for token_ids in completion_ids]

    recorder = Recorder()
    module = grpo(rewards=[Reward(recorder, weight=2), Reward(length, weight=-0.25)])
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    fit(module, max_steps=1)
    [(prompt_ids, completions, scores)] = recorder.rollouts
    totals = [2 * first - 0.25 * (second or 0) for first, second in zip(scores, length(completions), strict=True)]
    oracle.train(prompt_ids, completions, totals)
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_a_head_in_many_chunks(monkeypatch):
    monkeypatch.setattr("grpo_lightning.policy.head.CPU_CHUNK_LOGITS", 4 * len(tiny.VOCABULARY))
    options = {"peft_config": tiny.lora(target_modules=["q_proj", "lm_head"]), "objective": OFF_POLICY}
    check_against_oracle(tiny.model("granite"), **options)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_on_another_cut_with_its_base_frozen(family):
    modules = [
        grpo(tiny.model(family), peft_config=tiny.lora(exclude_modules=["out_proj"], lora_dropout=0)) for _ in range(3)
    ]
    start, *cuts = (module.model for module in modules)
    for module, parts in zip(modules[1:], (1, 5), strict=False):
        fit(module, accumulate_grad_batches=parts)
        assert_identical(weights(module.model, trainable=False), weights(start, trainable=False))
    assert update_error(*map(weights, (start, *cuts))) < TOLERANCE


@cache
def cut_into(parts):
    recorder = Recorder()
    module = grpo(rewards=[recorder], objective=OFF_POLICY)
    log = fit(module, prompts(), max_epochs=2, accumulate_grad_batches=parts).logger
    return weights(module.model), recorder.rollouts, log


@pytest.mark.parametrize("accumulation", [2, 3, 5, 16])
def test_accumulation_only_cuts_the_step(accumulation):
    """16 micro-batches are more than a step has completions."""
    (expected, expected_rollouts, expected_log), (actual, rollouts, log) = cut_into(1), cut_into(accumulation)
    assert len(rollouts) == 6
    assert rollouts == expected_rollouts
    assert update_error(weights(tiny.shallow()), actual, expected) < TOLERANCE
    assert log["step"] == list(range(12))
    for name in filterfalse(is_timing, expected_log.rows[0]):
        assert log[name] == pytest.approx(expected_log[name], abs=1e-4), name


class NoisyEngine(TorchEngine):
    """Reports log-probs that are a little off, as another engine's are."""

    is_the_policy = False

    def __init__(self):
        super().__init__()
        self.reported = []

    def generate(self, requests, sampling, stop_ids):
        completions = [
            replace(
                one,
                logprobs=[
                    value + 0.2 * math.sin(token * 2) for value, token in zip(one.logprobs, one.token_ids, strict=True)
                ],
            )
            for one in super().generate(requests, sampling, stop_ids)
        ]
        self.reported.append([one.logprobs for one in completions])
        return completions


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_importance_sampling_modes(mode):
    bounds = {"vllm_importance_sampling_clip_min": 0.85, "vllm_importance_sampling_clip_max": 1.15}
    recorder, engine = Recorder(), NoisyEngine()
    module = grpo(
        rewards=[recorder], engine=engine, objective=replace(OFF_POLICY, vllm_importance_sampling_mode=mode, **bounds)
    )
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    log = fit(module, max_steps=4, accumulate_grad_batches=11).logger
    for rollout, reported in zip(recorder.rollouts, engine.reported, strict=True):
        oracle.train(*rollout, reported)
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    assert 0.1 < log["sampling/frac_modified_importance_sampling_ratio"][0] < 0.9
    assert (
        log["sampling/importance_sampling_ratio/max"][0] <= 1.15 < log["sampling/raw_importance_sampling_ratio/max"][0]
    )


def mostly_tied(completion_ids):
    """Only the second of a step's groups can vary."""
    return [score if 3 <= place < 6 else 1.0 for place, score in enumerate(hashed(completion_ids))]


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
@pytest.mark.parametrize("accumulation", [1, 5])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_tied_groups_are_skipped_only_where_that_is_exact(loss_type, accumulation, beta, monkeypatch):
    passed, compute = [], Policy.logprobs

    def counting(self, groups, *args):
        passed.extend(own for group in groups for own in group.completions if group.prompt != [0, 0])
        return compute(self, groups, *args)

    monkeypatch.setattr(Policy, "logprobs", counting)
    objective = replace(OFF_POLICY, beta=beta, loss_type=loss_type)
    log, oracle = check_against_oracle(score=mostly_tied, objective=objective, accumulation=accumulation)
    assert len(passed) == 4 * (9 if beta else 3)
    assert max(log["clip_ratio/region_mean"]) > 0
    for name in ("loss", "clip_ratio/region_mean"):
        assert log[name] == pytest.approx([step[name] for step in oracle.history], abs=1e-5)


def test_a_step_in_which_everything_ties_still_moves_by_momentum_and_checks_the_sampler():
    """The third step has one group, which ties."""

    def run(**options):
        module = grpo(rewards=[mostly_tied], optimizer=partial(torch.optim.SGD, lr=LEARNING_RATE, momentum=0.9))
        return fit(module, **options).logger, weights(module.model)

    (_, first), (_, second), (log, third) = (run(max_steps=steps) for steps in (1, 2, 3))
    coasted = {name: weight + 0.9 * (weight - first[name]) for name, weight in second.items()}
    assert update_error(second, third, coasted) < TOLERANCE
    assert log["grad_norm"][2] == 0
    assert len(log["sampling/sampling_logp_difference/mean"]) == len(log["entropy"]) == 3
