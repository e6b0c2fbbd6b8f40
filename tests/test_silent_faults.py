"""Faults that waste a run without a crash, by kind. For scale see test_exact.py, and for resume test_resume.py."""

import copy
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from grpo_lightning import Objective, Sampling
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.engines import TorchEngine
from grpo_lightning.objective.loss import token_losses
from grpo_lightning.policy.policy import Policy
from grpo_lightning.training.health import SamplerMismatchError
from tests import tiny
from tests.runs import Recorder, assert_identical, fit, grpo, prompts, update_error, weights

GAP = "sampling/sampling_logp_difference/max"
WIDE = Sampling(num_generations=16, max_completion_length=8)


def completions_of(model=None, data=None, **options):
    recorder = Recorder()
    fit(grpo(model, [recorder], **options), data, max_steps=1)
    return recorder.rollouts[0][1]


class TestTokens:
    def test_every_stop_token_ends_a_completion_and_none_is_forced(self):
        completions = completions_of(sampling=WIDE)
        stops = {tiny.EOS, tiny.END}
        assert {completion[-1] for completion in completions if len(completion) < 8} == stops
        assert not any(stops & set(completion[:-1]) for completion in completions)
        assert any(completion[-1] not in stops for completion in completions)

    def test_a_pad_token_that_equals_eos_changes_nothing(self):
        modules = [grpo(tokenizer=tiny.tokenizer(pad_token=pad)) for pad in ("<pad>", "<eos>", None)]
        for module in modules:
            fit(module)
        assert_identical(weights(modules[0].model), weights(modules[1].model))
        assert_identical(weights(modules[0].model), weights(modules[2].model))

    def test_the_sampled_ids_reach_the_loss_though_their_text_loses_some(self, monkeypatch):
        trained, compute = [], Policy.logprobs

        def spy(self, groups, *options):
            trained.extend(completion for group in groups for completion in group.completions)
            return compute(self, groups, *options)

        monkeypatch.setattr(Policy, "logprobs", spy)
        sampled = completions_of(sampling=WIDE)
        assert any(tiny.PAD in completion[:-1] for completion in sampled)
        assert sorted(trained) == sorted(sampled)

    def test_a_reward_cannot_edit_what_is_trained(self):
        def vandal(completion_ids, prompts):
            for token_ids in completion_ids:
                token_ids.clear()
            return [0.0] * len(prompts)

        recorder = Recorder()
        with pytest.warns(UserWarning, match="`vandal` never varies"):
            fit(grpo(rewards=[vandal, recorder]), max_steps=1)
        assert recorder.rollouts[0][1] == completions_of()


class TestSamplerIsThePolicy:
    @pytest.mark.parametrize("family", tiny.FAMILIES)
    def test_both_sides_give_the_same_logprobs(self, family):
        sampling = Sampling(num_generations=4, max_completion_length=12, temperature=0.6, top_p=0.8, top_k=12)
        log = fit(grpo(tiny.model(family), sampling=sampling)).logger
        assert len(log[GAP]) == 2
        assert max(log[GAP]) < 1e-4

    @pytest.mark.parametrize("fast_path", [True, False])
    def test_the_checkpoints_generation_settings_do_not_apply(self, fast_path):
        model = tiny.shallow()
        settings = {"repetition_penalty": 5.0, "top_k": 1, "temperature": 0.1, "min_new_tokens": 6, "do_sample": True}
        model.generation_config.update(**settings)
        assert completions_of(model, fast_path=fast_path) == completions_of()
        assert model.generation_config.repetition_penalty == 5.0

    def test_an_engine_with_other_weights_stops_the_run_before_the_step(self):
        class Stale(TorchEngine):
            def connect(self, policy):
                super().connect(Policy(tiny.shallow(seed=1)))

        module = grpo(engine=Stale())
        with pytest.raises(SamplerMismatchError, match="stale or other weights"):
            fit(module)
        assert_identical(weights(module.model), weights(tiny.shallow()))
        assert fit(grpo(engine=Stale(), max_logprob_gap=None)).global_step == 2


class TestModelMode:
    @pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
    def test_dropout_is_off_so_the_first_step_has_no_kl_and_a_ratio_of_one(self, peft_config):
        frozen = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.0)}
        objective = Objective(beta=0.1, num_iterations=2, epsilon=1e-5)
        log = fit(grpo(tiny.model("gpt2"), peft_config=peft_config, objective=objective, **frozen)).logger
        assert log["kl"] == pytest.approx([0, 0], abs=1e-6)
        assert log["clip_ratio/region_mean"] == [0, 0]

    @pytest.mark.parametrize("fast_path", [True, False])
    @pytest.mark.parametrize("checkpointing", [True, False])
    def test_checkpointing_recomputes_only_when_asked_and_after_validation_too(self, checkpointing, fast_path):
        module = grpo(tiny.shallow().eval(), gradient_checkpointing=checkpointing, fast_path=fast_path)
        passes, _ = [], module._policy.path  # The check of the fast path has passes of its own.
        module.model.model.layers[0].self_attn.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        fit(module, prompts(val=["1"]), val_check_interval=2, num_sanity_val_steps=1)
        assert sum(passes) == 2 * 2 * (2 if checkpointing else 1)

    @pytest.mark.parametrize("fast_path", [True, False])
    def test_generation_keeps_its_cache_under_checkpointing(self, fast_path):
        model = tiny.model(use_cache=False)
        model.gradient_checkpointing_enable()
        widths = []
        model.model.embed_tokens.register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
        fit(grpo(model, fast_path=fast_path), max_steps=1)
        assert widths.count(1) > len(widths) / 2


PRECISIONS = {
    "32-true": lambda: {"precision": "32-true"},
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "16-mixed": lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))]},
}


class TestPrecision:
    @pytest.mark.parametrize("precision", PRECISIONS)
    @pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
    def test_every_trainable_tensor_moves_at_the_default_rate(self, precision, peft_config):
        """Generation and the reference run without gradients inside the same autocast region as the loss."""
        module = grpo(peft_config=peft_config, objective=Objective(beta=0.1), optimizer=None)
        start = weights(module.model)
        fit(module, accumulate_grad_batches=1, **PRECISIONS[precision]())
        assert [name for name, weight in weights(module.model).items() if torch.equal(weight, start[name])] == []

    @pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
    def test_mixed_precision_takes_a_step_of_the_right_size(self, precision):
        class Replay(TorchEngine):
            def generate(self, *arguments):
                if not hasattr(self, "completions"):
                    self.completions = super().generate(*arguments)
                return copy.deepcopy(self.completions)

        engine = Replay()
        exact, mixed = grpo(engine=engine), grpo(engine=engine)
        fit(exact, max_steps=1)
        fit(mixed, max_steps=1, **PRECISIONS[precision]())
        assert 0 < update_error(weights(tiny.shallow()), weights(mixed.model), weights(exact.model)) < 0.1

    def test_bf16_weights_get_a_warning_and_keep_fp32_where_it_matters(self, monkeypatch):
        dtypes = set()

        def spy(inputs, objective):
            losses = token_losses(inputs, objective)
            numbers = [value for name, value in vars(inputs).items() if name not in ("token_ids", "hidden_states")]
            dtypes.update(values.dtype for values in (*numbers, losses) if torch.is_tensor(values))
            return losses

        monkeypatch.setattr("grpo_lightning.module.token_losses", spy)
        module = grpo(objective=Objective(beta=0.1))
        with pytest.warns(UserWarning, match="no fp32 master"):
            fit(module, precision="bf16-true")
        assert module.model.dtype == torch.bfloat16
        assert dtypes == {torch.float32}
        assert torch.equal(module.model.model.rotary_emb.inv_freq, tiny.shallow().model.rotary_emb.inv_freq)

    def test_lora_on_a_bf16_base_trains_in_fp32_with_no_warning(self, model_folder):
        module = grpo(model_folder, peft_config=tiny.lora(), model_init_kwargs={"dtype": "bfloat16"})
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*master")
            fit(module, precision="bf16-mixed")
        assert {weight.dtype for weight in weights(module.model).values()} == {torch.float32}
        assert {weight.dtype for weight in weights(module.model, trainable=False).values()} == {torch.bfloat16}


class TestFrozenMeansFrozen:
    @pytest.mark.filterwarnings("ignore:Trainable weights are")
    @pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
    @pytest.mark.parametrize("kind", ["full", "fresh", "trained"])
    def test_base_weights_and_the_reference_stay_bit_identical(self, kind, precision):
        reference, logits = ReferencePolicy(), []

        class Watch(L.Callback):
            def on_train_batch_start(self, *_):
                with reference.use() as model:
                    logits.append(model(input_ids=torch.tensor([[1, 7, 8, 9]])).logits)

        module = grpo(
            tiny.trained_adapter() if kind == "trained" else None,
            peft_config=tiny.lora() if kind == "fresh" else None,
            objective=Objective(beta=0.1),
            optimizer=None,
            learning_rate=0.01,
            weight_decay=0.1,
        )
        if kind == "full":
            module.model.model.embed_tokens.requires_grad_(False)
        dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
        frozen = {name: weight.to(dtype) for name, weight in weights(module.model, trainable=False).items()}

        log = fit(module, max_steps=4, precision=precision, callbacks=[reference, Watch()]).logger
        assert log["kl"][-1] > 1e-3
        assert_identical(weights(module.model, trainable=False), frozen)
        assert all(torch.equal(later, logits[0]) for later in logits)


class TestRewards:
    @pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
    def test_a_reward_of_the_prompt_alone_teaches_nothing_and_says_so(self, scale_rewards):
        def by_prompt(prompts):
            return [0.1 * len(prompt) for prompt in prompts]

        module = grpo(rewards=[by_prompt], objective=Objective(scale_rewards=scale_rewards))
        with pytest.warns(UserWarning, match="`by_prompt` never varies") as caught:
            log = fit(module, max_steps=7).logger
        assert sum("never varies" in str(warning.message) for warning in caught) == 1
        assert set(log["frac_reward_zero_std"]) == {1}
        assert_identical(weights(module.model), weights(tiny.shallow()))

    def test_a_step_whose_completions_are_all_masked_changes_nothing(self):
        model = tiny.shallow(eos_token_id=None)
        objective = Objective(mask_truncated_completions=True, beta=0.1)
        module = grpo(model, tokenizer=tiny.tokenizer(eos_token=None), objective=objective)
        with pytest.warns(UserWarning, match="Raise `max_completion_length`"):
            log = fit(module).logger
        assert log["completions/clipped_ratio"] == [1, 1]
        assert_identical(weights(module.model), weights(tiny.shallow()))

    def test_a_gradient_that_is_not_finite_is_never_applied(self):
        module = grpo(optimizer=None, learning_rate=0.01, weight_decay=0.1)
        module.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
        with pytest.warns(UserWarning, match="is skipped"), pytest.raises(FloatingPointError, match="5 steps in a row"):
            fit(module, max_steps=10, gradient_clip_val=1.0)
        assert_identical(weights(module.model), weights(tiny.shallow()))


class TestSeeds:
    def test_the_seed_alone_decides_the_samples(self):
        data = {"train": ["1+2"] * 3}
        torch.manual_seed(1)
        first = completions_of(data=prompts(**data))
        torch.manual_seed(2)
        assert completions_of(data=prompts(**data)) == first
        assert completions_of(data=prompts(**data), seed=1) != first
        assert first[0:3] != first[3:6] != first[6:9]

    def test_each_step_draws_anew(self):
        recorder = Recorder()
        fit(grpo(rewards=[recorder], optimizer=None, learning_rate=0), prompts(["1+2"]))
        assert recorder.rollouts[0][1] != recorder.rollouts[1][1]

    def test_the_seed_decides_a_new_adapter(self):
        first, again, other = (weights(grpo(peft_config=tiny.lora(), seed=seed).model) for seed in (0, 0, 1))
        assert_identical(first, again)
        assert not all(torch.equal(first[name], other[name]) for name in first)
