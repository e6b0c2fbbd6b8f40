"""On the same rollouts, TRL arrives at the same weights."""

import copy

import datasets
import pytest
import trl

from grpo_lightning import Objective, Reward, Sampling
from grpo_lightning.callbacks import ReferencePolicy
from tests import tiny
from tests.runs import LEARNING_RATE, TOLERANCE, Recorder, fit, grpo, hashed, prompts, update_error, weights

SAMPLING = {"num_generations": 4, "max_completion_length": 8, "temperature": 0.8}
ROWS = tiny.PROMPTS[:4]
OFF_POLICY = {"num_iterations": 3}
TIGHT = OFF_POLICY | {"epsilon": 0.05, "epsilon_high": 0.1}
SAME_METRICS = ("reward", "num_tokens", "grad_norm", "completions/", "vespo/", "aux_loss", "entropy_coef")


def odd_lengths(completion_ids, **_):
    return [len(token_ids) if len(token_ids) % 2 else None for token_ids in completion_ids]


def train_ours(steps, objective, family="llama", rewards=(), **options):
    # TRL loads its reference from the model's folder, and knows a finished completion by one EOS or the pad token.
    quiet = {"attention_dropout": 0.0, "router_jitter_noise": 0.0}
    depth = 2 if family == "mixtral" else 1  # Its balancing loss pools the layers.
    tiny.saved(tiny.model(family, num_hidden_layers=depth, eos_token_id=tiny.EOS, **quiet), "model", pad_token="<eos>")
    recorder = Recorder()
    module = grpo("model", [recorder, *rewards], objective=Objective(**objective), sampling=Sampling(**SAMPLING))
    start, data = weights(module.model), prompts(ROWS, prompts_per_step=2, shuffle=False)
    log = fit(module, data, max_steps=steps, accumulate_grad_batches=3, **options).logger
    return start, weights(module.model), log, iter(copy.deepcopy(recorder.rollouts))


def trl_arguments(config, steps, accumulation=2, rewards=(), **options):
    options |= {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    options |= {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    functions = [lambda completion_ids, **_: hashed(completion_ids), *rewards]
    data = datasets.Dataset.from_dict({"prompt": ROWS})
    return "model", functions, config("trl", max_steps=steps, **SAMPLING, **options), data


def check_same_as_trl(ours, steps, **options):
    start, trained, log, rollouts = ours

    def replay(prompts, trainer):
        prompt_ids, completion_ids, _ = next(rollouts)
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    other = trl.GRPOTrainer(*trl_arguments(trl.GRPOConfig, steps, **options), rollout_func=replay)
    other.train()
    assert update_error(start, trained, weights(other.model)) < TOLERANCE
    if "multi_objective_aggregation" not in options:  # TRL then counts ties over the whole step.
        assert log["frac_reward_zero_std"][0] == other.state.log_history[0]["frac_reward_zero_std"]
    for name, value in other.state.log_history[0].items():
        if name.startswith(SAME_METRICS) and not name.startswith("rewards/"):
            assert log[name][0] == pytest.approx(value, rel=1e-4), name


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2} | TIGHT,
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.2, "use_bias_correction_kl": False},
        {"loss_type": "dapo", "scale_rewards": "batch", "mask_truncated_completions": True},
        {"loss_type": "cispo", "epsilon_high": 1.1} | OFF_POLICY,
        {"loss_type": "cispo", "importance_sampling_level": "sequence", "beta": 0.2} | OFF_POLICY,
        {"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 5.0} | OFF_POLICY,
        {"loss_type": "vespo", "vespo_k_pos": 1.5, "vespo_lambda_neg": 1.0} | OFF_POLICY,
        {"loss_type": "luspo", "importance_sampling_level": "sequence"} | TIGHT,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.2} | TIGHT,
        {"delta": 1.15} | TIGHT,
        {"off_policy_mask_threshold": 0.05, "epsilon": 0.9} | OFF_POLICY,
    ],
    ids=str,
)
def test_same_update_and_metrics(options):
    steps = 2 * options.get("num_iterations", 1)
    check_same_as_trl(train_ours(steps, options), steps, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"loss_type": "bnpo"}),
        ("llama", {"top_entropy_quantile": 0.3, "beta": 0.2}),
        ("llama", {"top_entropy_quantile": 0.6, "entropy_coef": 0.3}),
        (
            "llama",
            {"use_adaptive_entropy": True, "entropy_target": 9, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.5},
        ),
        ("mixtral", {}),
        ("mixtral", {"router_aux_loss_coef": 2.0}),
    ],
    ids=str,
)
def test_what_is_over_a_whole_step_here_and_over_a_micro_batch_there(family, options):
    options = options | {"num_iterations": 2}
    check_same_as_trl(train_ours(4, options, family), 4, accumulation=1, **options)


def test_normalising_each_reward():
    options = {"multi_objective_aggregation": "normalize_then_sum"} | TIGHT
    ours = train_ours(6, options, rewards=[Reward(odd_lengths, weight=-0.4)])
    check_same_as_trl(ours, 6, rewards=[odd_lengths], reward_weights=[1, -0.4], **options)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_several_steps_from_one_rollout(loss_type, monkeypatch):
    """TRL deals the completions out to the steps at random, and here whole groups go in order."""
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    options = {"loss_type": loss_type, "beta": 0.2, "epsilon": 0.05, "num_iterations": 2}
    check_same_as_trl(train_ours(6, options | {"steps_per_rollout": 2}), 6, steps_per_generation=4, **options)


def test_a_reference_that_follows_the_policy():
    following = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7}
    check_same_as_trl(train_ours(5, {"beta": 0.5}, callbacks=[ReferencePolicy(**following)]), 5, beta=0.5, **following)


def test_leave_one_out_is_trls_rloo():
    start, trained, _, rollouts = train_ours(
        2, {"baseline": "leave_one_out", "scale_rewards": "none", "loss_type": "luspo"}
    )
    other = trl.RLOOTrainer(*trl_arguments(trl.RLOOConfig, 2, beta=0.0))
    other._generate_single_turn = lambda *_: next(rollouts)[1]
    other.train()
    assert update_error(start, trained, weights(other.model)) < TOLERANCE
