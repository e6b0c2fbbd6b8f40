"""On the same rollouts, TRL arrives at the same weights."""

import copy

import datasets
import pytest
from trl import GRPOConfig, GRPOTrainer

from grpo_lightning import Objective, Sampling
from tests import tiny
from tests.runs import LEARNING_RATE, TOLERANCE, Recorder, fit, grpo, hashed, prompts, update_error, weights

SAMPLING = {"num_generations": 4, "max_completion_length": 8, "temperature": 0.8}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2, "num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.2, "use_bias_correction_kl": False},
        {"loss_type": "dapo", "scale_rewards": "batch", "mask_truncated_completions": True},
    ],
    ids=str,
)
def test_same_update_and_metrics(options, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    # TRL loads its reference from the model's folder, and knows a finished completion by one EOS or the pad token.
    tiny.model(attention_dropout=0.0, eos_token_id=tiny.EOS).save_pretrained("model")
    tokenizer = tiny.tokenizer(pad_token="<eos>")
    steps, rows = 2 * options.get("num_iterations", 1), tiny.PROMPTS[:4]

    recorder = Recorder()
    module = grpo(
        "model", [recorder], tokenizer=tokenizer, objective=Objective(**options), sampling=Sampling(**SAMPLING)
    )
    start = weights(module.model)
    log = fit(module, prompts(rows, prompts_per_step=2, shuffle=False), max_steps=steps).logger

    rollouts = iter(copy.deepcopy(recorder.rollouts))

    def replay(prompts, trainer):
        prompt_ids, completion_ids, _ = next(rollouts)
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    config = GRPOConfig(
        output_dir=str(tmp_path),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **SAMPLING,
        **options,
    )
    trl = GRPOTrainer(
        "model",
        lambda completion_ids, **_: hashed(completion_ids),
        config,
        datasets.Dataset.from_dict({"prompt": rows}),
        processing_class=tokenizer,
        rollout_func=replay,
    )
    trl.train()

    assert update_error(start, weights(module.model), weights(trl.model)) < TOLERANCE
    first = trl.state.log_history[0]
    for name in ["reward", "reward_std", "frac_reward_zero_std", "num_tokens", "grad_norm"] + [
        name for name in first if name.startswith("completions/")
    ]:
        assert log[name][0] == pytest.approx(first[name], rel=1e-4), name
