"""Overriding the steps of the algorithm, and adding parameters."""

import datetime
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from examples.length_baseline import LengthBaseline
from examples.value_head import WithValueHead
from grpo_lightning import GRPOModule, Objective, Rollout, Sample
from grpo_lightning.engines import TorchEngine
from tests import tiny
from tests.gpu.devices import ON_ONE_GPU, Pretend
from tests.oracle import Oracle, advantages
from tests.ranks import RankFailure, on_ranks, spread, stored_share, whole_weights
from tests.rollout import talking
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
    trainer,
    update_error,
    weights,
)

REUSED = Objective(beta=0.1, num_iterations=2)
ROWS = [{"prompt": prompt, "day": datetime.date(2026, 1, at + 1), "at": at} for at, prompt in enumerate(tiny.PROMPTS)]


def coarse(completion_ids):
    """Some groups tie, so their advantages are 0."""
    return [float(score > 0.7) for score in hashed(completion_ids)]


def anywhere(strategy, work):
    return on_ranks(lambda: work(**spread(strategy)))[-1] if strategy else work()


def check_advantages(kind, gains_of):
    recorder = Recorder()
    module = grpo(None, [recorder], kind, objective=REUSED)
    start, oracle = weights(module.model), Oracle(module.model, REUSED, SAMPLING, LEARNING_RATE)
    fit(module, max_steps=4)
    for rollout in recorder.rollouts:
        oracle.train(*rollout, gains=gains_of(*rollout[1:]))
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_the_examples_are_short():
    for name in ("length_baseline", "value_head"):
        assert len((Path(__file__).parents[1] / f"examples/{name}.py").read_text().splitlines()) < 40


def test_the_example_of_another_estimator_meets_the_oracle():
    def gains(completions, rewards):
        groups = [range(at - at % 3, at - at % 3 + 3) for at in range(len(rewards))]
        weighted = [sum(rewards[at] * len(completions[at]) for at in group) for group in groups]
        tokens = [sum(len(completions[at]) for at in group) for group in groups]
        return [reward - total / count for reward, total, count in zip(rewards, weighted, tokens, strict=True)]

    check_advantages(LengthBaseline, gains)


def test_advantages_for_each_token_meet_the_oracle():
    class OnlyOddTokens(GRPOModule):
        def compute_advantages(self, inputs):
            by_token = torch.full((*inputs.lengths.shape, inputs.lengths.max()), torch.nan)
            for prompt, group in enumerate(inputs.token_ids):
                for member, token_ids in enumerate(group):
                    by_token[prompt, member, : len(token_ids)] = torch.tensor(token_ids) % 2
            return super().compute_advantages(inputs)[..., None] * by_token

    def gains(completions, rewards):
        usual = advantages(rewards, 3, REUSED)
        return [gain * (torch.tensor(token_ids) % 2) for gain, token_ids in zip(usual, completions, strict=True)]

    check_advantages(OnlyOddTokens, gains)


class Headed(WithValueHead):
    """With parameters of every kind: in a layer, in a container and on the module itself."""

    def configure_model(self):
        if not hasattr(self, "value_head"):
            torch.manual_seed(0)
            self.shifts = nn.ParameterList([torch.zeros(1)])
            self.scale = nn.Parameter(torch.tensor(0.5))
        super().configure_model()

    def compute_loss(self, inputs):
        return super().compute_loss(inputs) + (self.scale * inputs.logprobs - self.shifts[0]).square() / 100


class HeadedOracle(Oracle):
    def __init__(self, module, start):
        super().__init__(module.model, module.objective, SAMPLING, LEARNING_RATE)
        self.own = {name: w.double().requires_grad_() for name, w in start.items() if not name.startswith("model.")}
        self.optimizer.add_param_group({"params": list(self.own.values())})

    def extra_loss(self, prompt, completion, gain):
        output = self.policy(input_ids=torch.tensor([prompt + completion]), output_hidden_states=True)
        states, logits = (tensor[0, len(prompt) - 1 : -1] for tensor in (output.hidden_states[-1], output.logits))
        values = states @ self.own["value_head.weight"][0] + self.own["value_head.bias"]
        logprobs = logits.log_softmax(-1)[range(len(completion)), completion]
        return 0.1 * (values - gain).square() + (self.own["scale"] * logprobs - self.own["shifts.0"]).square() / 100

    def weights(self):
        return {f"model.{name}": weight for name, weight in weights(self.policy).items()} | self.own


class TestParametersOfItsOwn:
    @pytest.mark.parametrize(
        ("strategy", "options"),
        [
            (None, {}),
            (None, {"fast_path": False}),
            (None, {"peft_config": tiny.lora(), "gradient_checkpointing": True}),
            *((strategy, {}) for strategy in ("ddp", "zero2", "zero3", "fsdp2")),
        ],
    )
    def test_the_example_with_a_head_meets_the_oracle(self, model_folder, strategy, options):
        """The third step has three completions for four passes on each rank, so some passes are fillers."""

        def train(**layout):
            recorder, started = Recorder(coarse), {}
            module = grpo(model_folder, [recorder], Headed, **options)
            module.on_train_epoch_start = lambda: started.update(whole_weights(module))
            log = fit(module, max_steps=3, accumulate_grad_batches=4, **layout).logger
            return recorder.rollouts, started, whole_weights(module), stored_share(module.value_head), log.rows

        ranks = on_ranks(lambda: train(**spread(strategy))) if strategy else [train()]
        _, start, trained, stored, rows = ranks[0]
        oracle = HeadedOracle(grpo(model_folder, **options), start)
        for step in range(3):
            parts = [rollouts[step] for rollouts, *_ in ranks if step < len(rollouts)]
            oracle.train(*([item for part in parts for item in part[column]] for column in range(3)))
        assert update_error(start, trained, oracle.weights()) < TOLERANCE
        own = [{name: weights[name] for name in oracle.own} for weights in (start, trained)]
        assert update_error(*own, oracle.own) < TOLERANCE
        assert all(row["value_loss"] > 0 for row in rows)
        assert stored < 0.6 if strategy == "zero3" else stored <= 1
        assert_identical(trained, ranks[-1][2])

    @pytest.mark.parametrize("strategy", [None, "zero3", "fsdp2"])
    def test_they_are_saved_resumed_and_loaded(self, model_folder, strategy):
        def train(ckpt_path, **layout):
            options = {"optimizer": None, "learning_rate": 0.01, "peft_config": tiny.narrow_lora()}
            module = grpo(model_folder, kind=Headed, objective=REUSED, value_coef=0.3, **options)
            savers = {} if ckpt_path else saving(every_n_train_steps=1)
            fit(module, max_steps=3, ckpt_path=ckpt_path, **savers, **layout)
            return whole_weights(module)

        unbroken = anywhere(strategy, lambda **layout: train(None, **layout))
        assert_identical(unbroken, anywhere(strategy, lambda **layout: train("saved/1.ckpt", **layout)))
        loaded = Headed.load_from_checkpoint("saved/3.ckpt", rewards=[hashed])
        assert_identical(unbroken, weights(loaded))
        assert loaded.value_coef == 0.3
        plain = GRPOModule.load_from_checkpoint("saved/3.ckpt", rewards=[hashed])
        assert_identical(weights(loaded.model), weights(plain.model))

    @pytest.mark.parametrize("strategy", [None, "zero3", "fsdp2"])
    def test_they_train_on_the_pretend_gpu(self, model_folder, strategy):
        def train(**layout):
            module = grpo(model_folder, kind=Headed)
            fit(module, precision="bf16-mixed", gradient_clip_val=None if strategy == "fsdp2" else 1.0, **layout)
            return whole_weights(module)["scale"].item()

        gpu = Pretend()
        if strategy is None:
            assert gpu.run(lambda: train(**ON_ONE_GPU)) != 0.5
        else:
            first, second = gpu.on_ranks(lambda: train(accelerator="cuda", **spread(strategy)))
            assert first == second != 0.5

    def test_a_checkpoint_without_them_is_refused(self, model_folder):
        fit(grpo(model_folder), **saving())
        with pytest.raises(ValueError, match="lacks 4 weights"):
            Headed.load_from_checkpoint("saved/2.ckpt", rewards=[hashed])


class Watching(GRPOModule):
    """Overrides every step, and changes nothing."""

    def generate(self, prompts):
        self.seen = getattr(self, "seen", {"advantages": [], "losses": []})
        return super().generate(prompts)

    def compute_rewards(self, rollout):
        return super().compute_rewards(rollout)

    def compute_advantages(self, inputs):
        self.seen["advantages"].append(inputs)
        return super().compute_advantages(inputs)

    def compute_loss(self, inputs):
        self.seen = getattr(self, "seen", {"advantages": [], "losses": []})
        self.seen["losses"].append(inputs)
        return super().compute_loss(inputs)


def test_overrides_that_only_call_super_change_nothing():
    plain, watching = grpo(objective=REUSED), grpo(kind=Watching, objective=REUSED)
    for module in (plain, watching):
        fit(module, max_steps=6, accumulate_grad_batches=4)
    assert_identical(weights(plain.model), weights(watching.model))


@pytest.mark.parametrize("resumes", [False, True])
def test_the_inputs_hold_the_tokens_the_text_and_the_columns(resumes):
    def build():
        return grpo(None, [coarse], Watching, objective=replace(REUSED, dynamic_sampling_rounds=2))

    module, tokenizer = build(), tiny.tokenizer()
    fit(module, prompts(ROWS), **saving(every_n_train_steps=1))
    [inputs] = module.seen["advantages"]
    assert module._queue.current.replaced
    assert inputs.prompts == [tiny.PROMPTS[at] for at in inputs.columns["at"]]
    assert inputs.completions == [tokenizer.batch_decode(own, skip_special_tokens=True) for own in inputs.token_ids]
    if resumes:
        fit(module := build(), prompts(ROWS), ckpt_path="saved/1.ckpt")
    assert module.seen["losses"]
    for inputs in module.seen["losses"]:
        assert inputs.prompts == [tiny.PROMPTS[day.day - 1] for day in inputs.columns["day"]]
        token_ids = [own.tolist() for own in inputs.token_ids.split(inputs.lengths)]
        assert inputs.completions == tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        assert inputs.hidden_states.shape == (sum(inputs.lengths), 32)


def test_the_tokens_of_a_tools_answer_are_not_among_the_inputs():
    fit(module := talking.talker(kind=Watching), talking.chats(), max_steps=1)
    assert any(sample.observations for sample in module._queue.current.samples)
    assert [len(inputs.token_ids) for inputs in module.seen["losses"]] == [
        len(inputs.logprobs) for inputs in module.seen["losses"]
    ]


def test_generate_may_change_the_prompts_without_changing_the_data():
    class Hinting(GRPOModule):
        def generate(self, prompts):
            for row in prompts.rows if prompts.split == "train" else ():
                row["prompt"][0]["content"] += "+0"
            return super().generate(prompts)

    def spy(prompts, completion_ids):
        seen.add(prompts[0][0]["content"])
        return hashed(completion_ids)

    seen, chats = set(), [tiny.chat("1")]
    fit(grpo(None, [spy], Hinting), prompts(chats, val=chats))
    assert seen == {"1", "1+0"}


def test_generate_may_bring_samples_of_its_own():
    class Imitating(GRPOModule):
        def generate(self, prompts):
            samples = [Sample("1", [1, 7], str(token), [token, 2], [0.0, 0.0]) for token in (8, 9)]
            return Rollout(prompts.rows, samples)

    recorder = Recorder()
    module = grpo(None, [recorder], Imitating, max_logprob_gap=None, sampling=replace(SAMPLING, num_generations=2))
    start, oracle = weights(module.model), Oracle(module.model, Objective(), module.sampling, LEARNING_RATE)
    fit(module, prompts(["1"]), max_steps=1)
    oracle.train(*recorder.rollouts[0])
    assert recorder.rollouts[0][1] == [[8, 2], [9, 2]]
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_compute_rewards_may_add_a_reward_which_training_and_validation_count():
    class Brief(GRPOModule):
        def compute_rewards(self, rollout):
            return super().compute_rewards(rollout) | {"brevity": -rollout.lengths}

    def brevity(completion_ids):
        return [-len(token_ids) for token_ids in completion_ids]

    modules = grpo(kind=Brief), grpo(None, [hashed, brevity])
    logs = [fit(module, prompts(val=["1"]), max_steps=3).logger for module in modules]
    assert_identical(*(weights(module.model) for module in modules))
    assert logs[0]["val/rewards/brevity/mean"] == logs[1]["val/rewards/brevity/mean"] != []


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("generate", lambda rollout: rollout.samples, "must return a Rollout"),
        ("generate", lambda rollout: replace(rollout, samples=rollout.samples[1:]), "equally many samples"),
        ("generate", lambda rollout: rollout.samples[0].token_ids.append(7) or rollout, "`sampler_logprobs`"),
        ("compute_rewards", lambda scores: scores["hashed"], "a dict of scores"),
        ("compute_rewards", lambda scores: {"a": scores["hashed"].flatten()}, r"shape \[3, 3\]"),
        ("compute_rewards", lambda scores: {"a": scores["hashed"] / 0}, "a finite number or NaN"),
        ("compute_advantages", lambda values: values.flatten(), r"`compute_advantages` must return.*\[3, 3, 8\]"),
        ("compute_advantages", lambda values: values / 0, "not finite"),
        ("compute_loss", lambda losses: losses.mean(), "`compute_loss` must give the loss for each"),
        ("compute_loss", lambda losses: losses.detach(), "no gradient"),
    ],
)
def test_a_wrong_result_is_refused_by_the_methods_name(name, spoil, message):
    kind = type("Spoiled", (GRPOModule,), {name: lambda self, given: spoil(getattr(GRPOModule, name)(self, given))})
    with pytest.raises((TypeError, ValueError), match=message):
        fit(grpo(kind=kind))


def test_other_prompts_than_an_overlapping_engine_has_begun_on_are_refused():
    class Hinting(GRPOModule):
        def generate(self, prompts):
            return super().generate(replace(prompts, rows=[{"prompt": "1"}] * len(prompts.rows)))

    engine = TorchEngine()
    engine.overlap = True
    with pytest.raises(ValueError, match="Switch `overlap` off"):
        fit(grpo(kind=Hinting, engine=engine))


def test_generate_is_not_the_generate_of_transformers():
    with pytest.raises(TypeError, match=r"use `Trainer\.predict`"):
        grpo().generate("1+2")


@pytest.mark.parametrize("passes_on", [False, True])
def test_a_subclass_that_fixes_some_arguments_loads_from_its_checkpoint(model_folder, passes_on):
    class Fixed(GRPOModule):
        def __init__(self, model, bonus=0, **options):
            super().__init__(model, [hashed], sampling=SAMPLING, peft_config=tiny.lora(), **options)
            self.save_hyperparameters()

    class Closed(Fixed):
        def __init__(self, model, bonus=0):
            super().__init__(model, bonus, seed=5)

    module = Fixed(model_folder, 3, seed=5) if passes_on else Closed(model_folder, 3)
    fit(module, **saving())
    loaded = type(module).load_from_checkpoint("saved/2.ckpt")
    assert (loaded.hparams.bonus, loaded.seed) == (3, 5)
    assert_identical(weights(module), weights(loaded))
    trainer().validate(loaded, datamodule=prompts(val=["1"]), verbose=False)


class Disagreeing(GRPOModule):
    def compute_rewards(self, rollout):
        return {name: scores * (self.global_rank == 0) for name, scores in super().compute_rewards(rollout).items()}

    def compute_advantages(self, inputs):
        return super().compute_advantages(inputs) * (self.global_rank == 0)


def test_all_ranks_use_the_first_ranks_scores_and_advantages():
    def train(**layout):
        fit(module := grpo(None, [coarse], Disagreeing, objective=Objective(dynamic_sampling_rounds=2)), **layout)
        return weights(module.model)

    assert update_error(weights(tiny.shallow()), anywhere("ddp", train), train()) < TOLERANCE


def test_ranks_that_generate_from_different_prompts_are_refused():
    class Hinting(GRPOModule):
        def generate(self, prompts):
            prompts.rows[0]["prompt"] += str(self.global_rank)
            return super().generate(prompts)

    with pytest.raises(RankFailure, match="different tokens on different ranks"):
        anywhere("ddp", lambda **layout: fit(grpo(kind=Hinting), **layout))


def test_a_loss_that_needs_real_values_does_not_depend_on_the_fillers():
    class Relative(GRPOModule):
        def compute_loss(self, inputs):
            self.fillers += inputs.is_filler
            return super().compute_loss(inputs) + 0.01 * inputs.logprobs / inputs.reference_logprobs / inputs.advantages

    whole, cut = modules = [grpo(kind=Relative, objective=REUSED) for _ in range(2)]
    for module, accumulation in zip(modules, (1, 4), strict=True):
        module.fillers = 0
        fit(module, prompts(["1+2"]), accumulate_grad_batches=accumulation)
    assert (whole.fillers, cut.fillers) == (0, 2)
    assert update_error(weights(tiny.shallow()), weights(cut.model), weights(whole.model)) < TOLERANCE


def test_layers_that_configure_model_makes_get_a_state_dicts_weights(model_folder):
    class Late(GRPOModule):
        def setup(self, stage):
            self.value_head = nn.Linear(32, 1)

    trained, fresh = (grpo(model_folder, kind=Headed) for _ in range(2))
    fit(trained)
    fresh.load_state_dict(trained.state_dict(), strict=False)  # As `ddp_notebook` brings them back.
    assert_identical(weights(trained), weights(fresh))
    with pytest.raises(ValueError, match="make its own layers in `configure_model`"):
        grpo(model_folder, kind=Late).load_state_dict(trained.state_dict())
