"""The guarantees hold under the modern objectives, a user's own, and dynamic sampling."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import lightning as L
import pytest
import torch

from grpo_lightning import GRPOModule, Objective, Reward
from grpo_lightning.callbacks import ReferencePolicy
from grpo_lightning.cli.export import export
from grpo_lightning.policy.routing import balance_coefficient
from tests import tiny
from tests.oracle import Oracle
from tests.ranks import on_ranks, spread, whole_weights
from tests.runs import (
    LEARNING_RATE,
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
from tests.test_exact import NoisyEngine
from tests.test_layouts import check_same_as_one_process
from tests.test_resume import without_time

MANUAL = Path(__file__).parents[1] / "docs" / "objective.md"
EVERYTHING = Objective(
    loss_type="cispo",
    beta=0.1,
    num_iterations=2,
    steps_per_rollout=2,
    dynamic_sampling_rounds=2,
    top_entropy_quantile=0.5,
    use_adaptive_entropy=True,
    entropy_target=9,
    entropy_coef_delta=0.1,
    off_policy_mask_threshold=0.1,
)


def rare(completion_ids):
    """About half of all groups tie."""
    return [float(score > 0.8) for score in hashed(completion_ids)]


def following():
    return ReferencePolicy(sync_ref_model=True, ref_model_sync_steps=2)


@pytest.mark.parametrize(("strategy", "family"), [("ddp", "llama"), ("zero3", "mixtral"), ("fsdp2", "mixtral")])
def test_everything_at_once_on_two_ranks(strategy, family):
    def build():
        module = grpo(tiny.model(family), [rare], objective=EVERYTHING, gradient_checkpointing=True)
        module._reference = following()
        return module

    log = check_same_as_one_process(strategy, build, steps=5)["log"]
    assert max(log["dynamic_sampling/replaced_groups"]) > 0


@pytest.mark.parametrize(("lora", "streams"), [(False, False), (True, True)])
def test_everything_at_once_resumes_from_every_step(lora, streams):
    def run(callbacks=(), **options):
        module = grpo(rewards=[rare], objective=EVERYTHING, peft_config=tiny.lora() if lora else None)
        rows = datasets.Dataset.from_dict({"prompt": [str(number) for number in range(7 + 30 * streams)]})
        data = prompts(rows.to_iterable_dataset() if streams else rows, prompts_per_step=2)
        log = fit(module, data, max_steps=9, callbacks=[following(), *callbacks], **options).logger
        return weights(module.model), without_time(log.rows)

    expected, rows = run(**saving(every_n_train_steps=1))
    for step in range(1, 9):
        trained, later_rows = run(ckpt_path=f"saved/{step}.ckpt")
        assert_identical(trained, expected)
        assert later_rows == rows[step:]


def test_a_step_whose_last_backward_pass_fails_has_not_counted():
    class Fails(L.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.fit_loop.total_batch_idx == 9:
                raise MemoryError

    def run(**options):
        stream = datasets.Dataset.from_dict({"prompt": list(map(str, range(40)))}).to_iterable_dataset()
        module = grpo(rewards=[rare], objective=EVERYTHING)
        return without_time(fit(module, prompts(stream, prompts_per_step=2), max_steps=9, **options).logger.rows)

    saver = saving(save_on_exception=True)
    with pytest.raises(MemoryError):
        run(**saver | {"callbacks": [Fails(), *saver["callbacks"]]})
    assert run(ckpt_path="saved/4.ckpt") == run()[4:]


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_following_reference_resumes_sharded(strategy):
    def run(callbacks=(), **options):
        module = grpo(objective=Objective(beta=0.5), peft_config=tiny.narrow_lora())
        fit(module, max_steps=4, callbacks=[following(), *callbacks], **spread(strategy), **options)
        return whole_weights(module.model)

    assert_identical(*on_ranks(lambda: [run(**saving(every_n_train_steps=1)), run(ckpt_path="saved/1.ckpt")])[0])


def test_a_reference_follows_an_adapter():
    recorder = Recorder()
    module = grpo(rewards=[recorder], objective=Objective(beta=0.5), peft_config=tiny.lora())
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    fit(module, max_steps=5, callbacks=[following()])
    for step, rollout in enumerate(recorder.rollouts, start=1):
        oracle.train(*rollout)
        for own, trained in zip(oracle.reference.parameters(), oracle.policy.parameters(), strict=True):
            own.copy_(0.4 * own + 0.6 * trained.detach() if step % 2 == 0 else own)
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE


def test_a_reference_that_could_not_follow_is_refused():
    with pytest.raises(ValueError, match="nothing reads the reference"):
        fit(grpo(), callbacks=[following()])
    options = {"objective": Objective(beta=0.1), "peft_config": tiny.lora()}
    fit(grpo(**options)).save_checkpoint("still.ckpt")
    with pytest.raises(ValueError, match="no adapter to move"):
        fit(grpo(**options), max_steps=3, ckpt_path="still.ckpt", callbacks=[following()])


def test_a_dense_model_has_no_experts_to_balance():
    with pytest.raises(ValueError, match="this llama model does not report any"):
        fit(grpo(objective=Objective(router_aux_loss_coef=0.1)))


@pytest.mark.parametrize(("experts", "coefficient"), [(1, 0), (4, 0.5)])
def test_a_family_with_dense_and_sparse_models_balances_only_the_sparse(experts, coefficient):
    assert (
        balance_coefficient(tiny.config("mixtral", num_local_experts=experts, num_experts_per_tok=1), None)
        == coefficient
    )


def test_a_second_run_forgets_the_firsts_entropy():
    module = grpo(objective=Objective(use_adaptive_entropy=True, entropy_target=9))
    assert fit(module).logger["entropy_coef"] == fit(module).logger["entropy_coef"] == pytest.approx([0.005, 0.01])


def test_later_steps_of_a_rollout_and_the_masks_see_another_engines_logprobs():
    seen = []

    def spy(inputs):
        seen.extend(
            zip(
                inputs.sampler_logprobs.tolist(),
                inputs.corrections.log().tolist(),
                inputs.old_logprobs.tolist(),
                strict=True,
            )
        )
        return inputs.logprobs

    engine, objective = (
        NoisyEngine(),
        Objective(loss_fn=spy, steps_per_rollout=2, vllm_importance_sampling_mode="token_truncate"),
    )
    fit(grpo(engine=engine, objective=objective), accumulate_grad_batches=1)
    sampled, corrections, old = torch.tensor(seen).T
    assert sampled.tolist() == pytest.approx([value for own in engine.reported[0] for value in own], abs=1e-5)
    torch.testing.assert_close(corrections, old - sampled)


class TestDynamicSampling:
    def run(self, rounds, train, score=rare, steps=3):
        recorder = Recorder(score)
        module = grpo(rewards=[recorder], objective=Objective(dynamic_sampling_rounds=rounds))
        log = fit(module, prompts(train, shuffle=False), max_steps=steps).logger
        return module, log, recorder.rollouts

    def test_the_update_is_that_of_the_groups_that_stayed(self):
        module, log, draws = self.run(2, [str(number) for number in range(40)], steps=1)
        groups = [
            list(zip(*(part[at : at + 3] for part in draw), strict=True))
            for draw in draws
            for at in range(0, len(draw[0]), 3)
        ]
        last_round = len(groups) - len(draws[-1][0]) // 3
        kept = [
            one
            for place, group in enumerate(groups)
            if place >= last_round or len({one[2] for one in group}) > 1
            for one in group
        ]
        assert (len(kept), log["dynamic_sampling/replaced_groups"]) == (9, [len(groups) - 3])
        assert len({tuple(group[0][0]) for group in groups}) == len(groups) > 3
        assert log["dynamic_sampling/first_reward"] == [pytest.approx(sum(draws[0][2]) / 9)]

        oracle = Oracle(tiny.shallow(), module.objective, module.sampling, LEARNING_RATE)
        oracle.train(*map(list, zip(*kept, strict=True)))
        assert update_error(weights(tiny.shallow()), weights(module.model), weights(oracle.policy)) < TOLERANCE

    @pytest.mark.parametrize(("count", "replaced"), [(40, 6), (5, 2)])
    def test_it_ends_at_the_limit_or_with_the_prompts(self, count, replaced):
        with pytest.warns(UserWarning, match="never varies"):
            _, log, _ = self.run(
                2, list(map(str, range(count))), lambda completion_ids: [1] * len(completion_ids), steps=1
            )
        assert (log["dynamic_sampling/replaced_groups"], log["frac_reward_zero_std"]) == ([replaced], [1])

    def test_too_few_prompts_to_draw_from_are_pointed_out(self):
        with pytest.warns(UserWarning, match="no fresh prompts to use"):
            self.run(2, ["1", "2", "3"], hashed, steps=1)

    def test_a_stream_loses_and_repeats_no_prompt(self):
        stream = datasets.Dataset.from_dict({"prompt": list(map(str, range(90)))}).to_iterable_dataset()
        drawn = [int(tiny.tokenizer().decode(ids[1:])) for draw in self.run(2, stream)[2] for ids in draw[0][::3]]
        assert drawn == list(range(max(len(drawn), 10)))

    def test_notes_follow_their_completions(self):
        def noting(completion_ids, log_extra):
            log_extra("length", map(len, completion_ids))
            return rare(completion_ids)

        module = grpo(rewards=[noting], objective=Objective(dynamic_sampling_rounds=3))
        fit(module, max_steps=1)
        assert module._queue.current.replaced
        assert all(row["length"] == row["tokens"] for row in module._queue.current.table())


class TestYourOwn:
    def test_the_manuals_example_trains_in_python_and_yaml(self, model_folder, monkeypatch):
        from tests.cli.test_command import column, run

        section = MANUAL.read_text().partition("## Your own")[2]
        [code], [config] = (re.findall(f"```{kind}[^\n]*\n(.*?)```", section, re.DOTALL) for kind in ("python", "yaml"))
        assert len(code.splitlines()) <= 15
        Path("my_recipe.py").write_text(code)
        Path("own.yaml").write_text(config)
        monkeypatch.syspath_prepend(".")
        monkeypatch.delitem(sys.modules, "my_recipe", raising=False)
        Path("rows.csv").write_text("\n".join(["prompt", *tiny.PROMPTS]))
        options = ["--model.model", model_folder, "--model.rewards", "[tests.runs.hashed]", "--data.train", "rows.csv"]
        options += [
            "--model.sampling.max_completion_length",
            8,
            "--trainer.max_steps",
            2,
            "--model.learning_rate",
            0.01,
        ]
        run(*options, "--trainer.accelerator", "cpu", config="own.yaml")
        assert [value > 0 for _, value in column("loss_fn/dropped", "runs/own")] == [False, True]

        export(ckpt_path=Path("runs/own"), dirpath=Path("exported"))
        assert_identical(weights(grpo("exported").model), weights(grpo("runs/own/model").model))
        with pytest.raises(ValueError, match="Give `objective` again"):
            GRPOModule.load_from_checkpoint("runs/own/checkpoints/last.ckpt", rewards=[hashed])

    def test_functions_that_spell_out_the_defaults_give_the_same_update(self):
        def surrogate(inputs):
            ratio = (inputs.logprobs - inputs.old_logprobs).exp()
            losses = -torch.minimum(ratio * inputs.advantages, ratio.clamp(0.8, 1.2) * inputs.advantages)
            return losses / 0 if inputs.lengths == [1] and not inputs.advantages.any() else losses  # A filler.

        def standardised(inputs):
            rewards = inputs.weights["own"] * inputs.scores["own"]
            return rewards.sub_(inputs.rewards.mean(1, keepdim=True)) / (inputs.rewards.std(1, keepdim=True) + 1e-4)

        usual = Objective(beta=0.1, num_iterations=2)
        own = replace(usual, loss_fn=surrogate, advantage_fn=standardised)
        modules = [grpo(rewards=[Reward(hashed, "own", weight=2)], objective=objective) for objective in (own, usual)]
        for module in modules:
            fit(module, max_steps=4, accumulate_grad_batches=11)
        assert update_error(weights(tiny.shallow()), *(weights(module.model) for module in modules)) < TOLERANCE

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"loss_fn": lambda inputs: inputs.logprobs.mean()}, "Leave the averaging"),
            ({"loss_fn": lambda inputs: (inputs.logprobs, {"size": 3})}, "size for each of"),
            ({"loss_fn": lambda inputs: inputs.old_logprobs}, "has no gradient"),
            (
                {"loss_fn": lambda inputs: (inputs.logprobs, {str(inputs.lengths): inputs.entropy})},
                "the same metric names",
            ),
            ({"advantage_fn": lambda inputs: inputs.rewards.flatten()}, r"shape \[3, 3\], not \[9\]"),
            ({"advantage_fn": lambda inputs: inputs.rewards / 0}, "not finite"),
        ],
    )
    def test_a_wrong_result_is_explained(self, options, message):
        with pytest.raises(ValueError, match=message):
            fit(grpo(objective=Objective(**options)))
