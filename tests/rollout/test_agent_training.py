"""The guarantees hold for an agent whose episodes have different numbers of sequences."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_lightning import GRPOModule, Objective
from grpo_lightning.cli.export import export
from grpo_lightning.engines import TorchEngine
from grpo_lightning.policy.history import History
from grpo_lightning.policy.policy import Policy
from tests import tiny, vision
from tests.ranks import on_ranks, spread, whole_weights
from tests.rollout.agents import SAMPLING, Diary, EpisodeOracle, playing, score_of, wander, wanderer
from tests.runs import TOLERANCE, assert_identical, fit, grpo, hashed, prompts, saving, update_error, weights
from tests.test_layouts import check_same_as_one_process

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05, loss_type="grpo")
GAP = "sampling/sampling_logp_difference/max"


@pytest.mark.parametrize(
    ("family", "objective"),
    [(family, OFF_POLICY) for family in ("llama", "mistral", "gpt_oss", "gemma4_text", "lfm2", "bloom")]
    + [("llama", replace(OFF_POLICY, loss_type=name, beta=0.0)) for name in ("dapo", "dr_grpo", "luspo")]
    + [("llama", replace(OFF_POLICY, importance_sampling_level="sequence"))],
)
def test_the_update_is_the_oracles(family, objective):
    model = tiny.model(family, **{"router_aux_loss_coef": 0.0} if family == "gpt_oss" else {})
    module = playing(diary := Diary(), model, objective=objective)
    oracle, start = EpisodeOracle(module), weights(module.model)
    log = fit(module, max_steps=4).logger
    for episodes in diary.rollouts([3, 3]):
        oracle.train(episodes, list(map(score_of, episodes)))
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    assert max(log[GAP]) < 1e-4
    assert len({len(sample.sequence_starts) for sample in module._queue.current.samples}) > 1

    first = diary.rollouts([3])[0]
    splits = [not before.token_ids[-1] % 2 for replies in first for before in replies[:-1]]
    assert log["episodes/mean_turns"][0] == pytest.approx(sum(map(len, first)) / 9)
    assert log["episodes/split_frequency"][0] == pytest.approx(sum(splits) / len(splits))
    assert log["episodes/mean_sequences"][0] == pytest.approx(1 + sum(splits) / 9)


def test_an_agent_of_one_call_is_no_agent():
    def once(policy, prompt):
        policy.generate(prompt)

    def texts(completions, completion_ids):
        return [len(text) + score for text, score in zip(completions, hashed(completion_ids), strict=True)]

    plain, through_agent = grpo(rewards=[texts], sampling=SAMPLING), playing(once, rewards=[texts])
    logs = [fit(module).logger for module in (plain, through_agent)]
    assert_identical(weights(through_agent.model), weights(plain.model))
    assert logs[0]["completions/clipped_ratio"] == logs[1]["completions/clipped_ratio"]
    assert not logs[1]["rewards/once/mean"]


@pytest.mark.parametrize(("strategy", "gathers"), [("zero3", True), ("zero3", False), ("fsdp2", True), ("ddp", True)])
def test_on_two_ranks(strategy, gathers):
    def build():
        return playing(wanderer, objective=OFF_POLICY, engine=TorchEngine(gathers))

    check_same_as_one_process(strategy, build, steps=6, case="wanderer")


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_a_resume_from_every_step(strategy):
    def train(**options):
        module = playing(wanderer, objective=OFF_POLICY)
        fit(module, max_steps=4, **options, **spread(strategy) if strategy else {})
        return whole_weights(module.model)

    def compare():
        unbroken = train(**saving(every_n_train_steps=1))
        for step in (1, 2, 3):
            assert_identical(train(ckpt_path=f"saved/{step}.ckpt"), unbroken)

    on_ranks(compare) if strategy else compare()


def test_a_run_is_exported_without_its_agent(model_folder):
    module = playing(wanderer, model_folder, agent_timeout=5)
    fit(module).save_checkpoint("last.ckpt")
    export(ckpt_path=Path("last.ckpt"), dirpath=Path("exported"))
    assert_identical(weights(AutoModelForCausalLM.from_pretrained("exported")), weights(module.model))
    with pytest.raises(ValueError, match="Give `agent` again"):
        GRPOModule.load_from_checkpoint("last.ckpt", rewards=[])


def test_a_step_that_runs_out_of_memory_is_cut_between_episodes(monkeypatch):
    def logprobs(policy, groups, *arguments):
        if torch.is_grad_enabled() and sum(len(group.completions) for group in groups) > 5:
            raise torch.OutOfMemoryError
        return compute(policy, groups, *arguments)

    whole, cut, compute = playing(wanderer), playing(wanderer), Policy.logprobs
    start = weights(whole.model)
    fit(whole, accumulate_grad_batches=1)
    monkeypatch.setattr(Policy, "logprobs", logprobs)
    fit(cut, accumulate_grad_batches=1)
    assert update_error(start, weights(cut.model), weights(whole.model)) < TOLERANCE


class Counted:
    """The tokens that reach a model's embeddings, with and without gradients, once its checks are over."""

    def __init__(self, module):
        assert module._policy.can_continue
        self.tokens = {True: 0, False: 0}
        module.model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, _, inputs):
        self.tokens[torch.is_grad_enabled()] += inputs[0].numel()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("keeps_all", [True, False])
def test_each_token_is_computed_once_in_generation_and_once_in_training(family, keeps_all):
    """An agent that drops its first reply starts a new sequence, which shares the prompt all the same."""

    async def play(policy, prompt):
        replies = [await policy.generate(prompt, max_tokens=3)]
        for turn in range(7):
            kept = replies[-1].token_ids if keeps_all or turn else []
            replies.append(await policy.generate([*replies[-1].prompt_ids, *kept, 7, 8, 9, 10], max_tokens=3))
        return replies

    module = playing(diary := Diary(play), tiny.model(family))
    counted = Counted(module)
    log = fit(module, max_steps=1, accumulate_grad_batches=1).logger
    calls = [reply.prompt_ids + reply.token_ids[:-1] for episode in diary.rollouts([3])[0] for reply in episode]
    distinct = len({tuple(call[:end]) for call in calls for end in range(1, len(call) + 1)})
    assert counted.tokens[True] == distinct
    # A group's completions are decoded apart, even while they are the same.
    assert distinct <= counted.tokens[False] < 1.1 * distinct < sum(map(len, calls)) / 4
    assert log[GAP][0] < 1e-4


@pytest.mark.parametrize("family", tiny.RECURRENT_FAMILIES)
@pytest.mark.parametrize("concurrency", [None, 4])
def test_recurrent_layers_go_on_from_the_last_prompts_state(family, concurrency):
    """With fewer episodes at once, a pass has prompts of different turns."""

    async def play(policy, prompt):
        replies = [await policy.generate(prompt, max_tokens=2)]
        for _ in range(6 + replies[0].token_ids[0] % 3):
            replies.append(await policy.generate([*replies[-1].prompt_ids, *replies[-1].token_ids, 7, 8], max_tokens=2))
        return replies

    module = playing(diary := Diary(play), tiny.model(family), agent_concurrency=concurrency)
    module.objective = Objective(
        router_aux_loss_coef=0.0 if hasattr(module.model.config, "router_aux_loss_coef") else None
    )
    counted = Counted(module)
    assert max(fit(module, max_steps=1).logger[GAP]) < 1e-4
    assert counted.tokens[False] < 1.5 * sum(len(replies[-1].prompt_ids) for replies in diary.rollouts([3])[0])


def test_earlier_turns_that_do_not_fit_are_computed_again():
    roomy, tight = playing(wanderer), playing(wanderer, engine=TorchEngine(decoding_gigabytes=8e-6))
    fit(roomy)
    with pytest.warns(UserWarning, match="do not all fit"):
        fit(tight)
    assert_identical(weights(tight.model), weights(roomy.model))


def test_a_model_whose_kept_turns_differ_computes_them_again(monkeypatch, caplog):
    find = History.find
    monkeypatch.setattr(History, "find", lambda *arguments: 0 * find(*arguments))
    assert max(fit(playing(wanderer)).logger[GAP]) < 1e-4
    message = "computes all earlier turns again in each turn, which is slower: its decoded log-probs differ"
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_sharded_model_is_gathered_once_a_rollout(strategy):
    def train():
        gathers, unsharded = [], Policy.unsharded
        Policy.unsharded = lambda *arguments: gathers.append(1) or unsharded(*arguments)
        return min(fit(playing(wanderer), **spread(strategy)).logger["episodes/mean_turns"]), len(gathers)

    for turns, gathers in on_ranks(train):
        assert turns > 1
        assert gathers == 2


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3", "qwen3_5"])
def test_an_episode_with_images_in_some_of_its_sequences(family):
    async def looker(policy, prompt):
        first = await policy.generate(prompt, max_tokens=3)
        second = await policy.generate([*prompt, first.message, *tiny.chat("2")], max_tokens=3)
        aside = await policy.generate(tiny.chat("3"), max_tokens=3)
        again = await policy.generate([*tiny.chat("4"), aside.message, *prompt], max_tokens=3)
        assert second.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids
        return score_of([first, second, aside, again])

    def train(**options):
        module = playing(looker, vision.model(family), tokenizer=vision.processor(family), **options)
        log = fit(module, prompts(vision.rows())).logger
        assert max(log[GAP]) < 1e-4
        assert max(log["episodes/failure_frequency"]) == 0
        assert module._policy.can_continue == options["fast_path"]
        return weights(module.model)

    start = weights(vision.model(family))
    assert update_error(start, train(fast_path=True), train(fast_path=False)) < TOLERANCE


def test_a_subclass_sees_whole_episodes():
    class Own(GRPOModule):
        def compute_advantages(self, inputs):
            return super().compute_advantages(inputs)[..., None].expand(-1, -1, int(inputs.lengths.max()))

        def compute_loss(self, inputs):
            lengths.extend([] if inputs.is_filler else inputs.lengths)
            return super().compute_loss(inputs)

    lengths, plain, own = [], playing(wanderer), playing(diary := Diary(wander), kind=Own)
    start = weights(plain.model)
    for module in (plain, own):
        fit(module, max_steps=1, accumulate_grad_batches=12)
    assert sorted(lengths) == sorted(sum(len(one.token_ids) for one in replies) for replies in diary.rollouts([3])[0])
    assert update_error(start, weights(own.model), weights(plain.model)) < TOLERANCE
