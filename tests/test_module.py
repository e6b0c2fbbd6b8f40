"""GRPOModule as a user meets it."""

import itertools
import re
import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, TQDMProgressBar

from grpo_lightning import GRPOModule, Objective, Reward, Sampling
from tests import tiny
from tests.runs import Recorder, assert_identical, fit, grpo, hashed, prompts, trainer, weights


@pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
def test_reward_rises(peft_config):
    def digits(completions):
        return [sum(character.isdigit() for character in completion) / 6 for completion in completions]

    sampling = Sampling(num_generations=8, max_completion_length=6)
    module = grpo(
        tiny.model(), [digits], peft_config=peft_config, sampling=sampling, optimizer=None, learning_rate=0.01
    )
    data = prompts(val=["9+9", "dad", "b 1"])
    [before] = trainer().validate(module, datamodule=data, verbose=False)
    fit(module, data, max_steps=25, limit_val_batches=0)
    [after] = trainer().validate(module, datamodule=data, verbose=False)
    assert before["val/reward"] < 0.5
    assert after["val/reward"] > 0.8


def test_a_bare_trainer_trains_chats_from_a_folder(model_folder):
    seen = []

    def brevity(prompts, completions, **columns):
        seen.append((prompts[0], completions[0], sorted(columns)))
        return [-len(completion[0]["content"]) for completion in completions]

    module = GRPOModule(model_folder, [brevity], sampling=Sampling(max_completion_length=8))
    L.Trainer(max_steps=1, accelerator="cpu").fit(module, datamodule=prompts([{"prompt": tiny.chat("1"), "answer": 1}]))
    [(prompt, [message], columns)] = seen
    assert (prompt, message["role"], columns[:2]) == (tiny.chat("1"), "assistant", ["answer", "completion_ids"])
    assert columns[2:] == ["log_extra", "log_metric", "trainer_state"]


def test_metrics_come_once_a_step_under_trls_names():
    recorder = Recorder()
    rewards = [Reward(recorder, name="first", weight=2), Reward(hashed, weight=-0.5)]
    log = fit(grpo(rewards=rewards, objective=Objective(beta=0.1)), accumulate_grad_batches=4).logger
    lengths = {f"completions/{a}{b}_length" for a in ("mean", "min", "max") for b in ("", "_terminated")}
    clipping = {f"clip_ratio/{name}" for name in ("low_mean", "low_min", "high_mean", "high_max", "region_mean")}
    by_reward = {f"rewards/{name}/{statistic}" for name in ("first", "hashed") for statistic in ("mean", "std")}
    gaps = {f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max")}
    others = "step epoch loss kl entropy grad_norm learning_rate num_tokens step_time completions/clipped_ratio"
    others += " tokens_per_second time/generate time/reward time/reference time/train time/push"
    names = {"reward", "reward_std", "frac_reward_zero_std", *others.split()} | lengths | clipping | by_reward | gaps
    assert [row.keys() for row in log.rows] == [names, names]

    scores = torch.tensor([rollout[2] for rollout in recorder.rollouts])
    assert log["reward"] == pytest.approx(1.5 * scores.mean(1))
    assert log["rewards/first/std"] == pytest.approx(scores.std(1))


def test_entropy_is_the_mean_over_the_steps_tokens():
    recorder = Recorder()
    log = fit(grpo(rewards=[recorder]), max_steps=1, accumulate_grad_batches=3).logger
    model, entropies = tiny.shallow().eval(), []
    for prompt, completion, _ in zip(*recorder.rollouts[0], strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    assert log["entropy"] == pytest.approx([sum(entropies) / len(entropies)], rel=1e-5)


class TestValidation:
    def test_it_does_not_disturb_training(self):
        alone, validated = grpo(), grpo(val_every_n_steps=2)
        fit(alone, max_steps=7)
        log = fit(validated, prompts(val=["1", "2", "3", "4"]), max_steps=7, num_sanity_val_steps=2).logger
        assert [row["step"] for row in log.rows if "val/reward" in row] == [1, 3, 5]
        assert_identical(weights(alone.model), weights(validated.model))

    def test_it_scores_each_prompt_once_whatever_the_batch(self):
        results = []
        for size in (1, 3):
            recorder = Recorder()
            data = prompts(val=tiny.PROMPTS, prompts_per_step=size)
            results += trainer().validate(grpo(rewards=[recorder]), datamodule=data, verbose=False)
            scores = [score for rollout in recorder.rollouts for score in rollout[2]]
            assert len(scores) == 21
            assert results[-1]["val/reward"] == pytest.approx(sum(scores) / 21)
        assert results[0] == results[1]

    @pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
    def test_it_can_come_before_fit_in_inference_mode(self, model_folder, peft_config):
        options = {"peft_config": peft_config, "objective": Objective(beta=0.1)}
        alone, validated = grpo(model_folder, **options), grpo(model_folder, **options)
        trainer(inference_mode=True).validate(validated, datamodule=prompts(val=["1"]), verbose=False)
        fit(alone)
        fit(validated)
        assert_identical(weights(alone.model), weights(validated.model))

    def test_lightnings_callbacks_can_monitor_it(self):
        stopper = EarlyStopping("val/reward", mode="max", stopping_threshold=0.0)
        assert fit(grpo(val_every_n_steps=2), prompts(val=["1"]), max_steps=9, callbacks=[stopper]).global_step == 2


class TestProgressBar:
    def test_it_counts_optimizer_steps_and_leads_with_the_reward(self, capsys):
        fit(grpo(), max_epochs=2, accumulate_grad_batches=4, enable_progress_bar=True)
        frames = re.findall(r"Step (\d+)/(\d+) \|.*?\| [^,\r]*(?:, (\w+)=)?", capsys.readouterr().out)
        assert [step for step, _ in itertools.groupby(int(frame[0]) for frame in frames)] == list(range(7))
        assert frames[-1] == ("6", "6", "reward")

    def test_the_users_own_stays(self):
        bar = TQDMProgressBar(refresh_rate=7)
        assert fit(grpo(), callbacks=[bar], enable_progress_bar=True).progress_bar_callback is bar


def test_fast_dev_run_takes_a_whole_step():
    assert fit(grpo(), prompts(val=["1"]), fast_dev_run=True, accumulate_grad_batches=3).global_step == 1


def test_importing_and_building_touch_neither_cuda_nor_the_extras(model_folder):
    script = f"""
import sys, torch
torch.cuda._lazy_init = lambda: sys.exit("CUDA was initialised")
import grpo_lightning, grpo_lightning.callbacks
grpo_lightning.GRPOModule({model_folder!r}, [lambda completions: 0])
assert not {{"deepspeed", "vllm", "wandb", "trl"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_a_step_without_some_metric_does_not_repeat_the_last_value():
    log = fit(grpo(objective=Objective(num_iterations=2)), max_steps=4).logger
    assert [row["step"] for row in log.rows if "sampling/sampling_logp_difference/mean" in row] == [0, 2]


def test_a_model_or_sampling_assigned_between_fits_is_used():
    module = grpo()
    fit(module)
    module.model, module.sampling = tiny.model(seed=3), Sampling(num_generations=2, max_completion_length=2)
    assert max(fit(module).logger["completions/max_length"]) == 2
    assert not torch.equal(module.model.lm_head.weight, tiny.model(seed=3).lm_head.weight)


def test_a_model_that_runs_only_under_autocast():
    module = grpo(tiny.model().bfloat16(), peft_config=tiny.lora(modules_to_save=["lm_head"]))
    module.model.base_model.model.lm_head.modules_to_save.float()
    assert len(fit(module, precision="bf16-mixed").logger["reward"]) == 2


def test_an_adapter_remembers_its_bases_revision(model_folder):
    module = grpo(model_folder, peft_config=tiny.lora(), model_init_kwargs={"revision": "v2"})
    assert module.model.active_peft_config.revision == "v2"


def test_a_model_that_an_earlier_module_adapted_is_refused():
    model = tiny.model()
    grpo(model, peft_config=tiny.lora())
    with pytest.raises(ValueError, match="An adapter has been put into this model"):
        grpo(model)


def test_a_role_that_the_template_drops_is_refused():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}<assistant>"
    with pytest.raises(ValueError, match="drops a message with the role 'human'"):
        fit(grpo(tokenizer=tiny.tokenizer(chat_template=template)), prompts([[{"role": "human", "content": "1"}]]))
