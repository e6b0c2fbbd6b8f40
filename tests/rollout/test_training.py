"""The guarantees hold for rollouts of several turns."""

from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from grpo_lightning import GRPOModule, Objective
from grpo_lightning.cli.export import export
from grpo_lightning.engines import TorchEngine
from grpo_lightning.rollout.types import token_group
from tests import tiny
from tests.oracle import Oracle
from tests.rollout.talking import SAMPLING, TEMPLATE, chats, talker, written
from tests.runs import LEARNING_RATE, TOLERANCE, assert_identical, fit, hashed, saving, update_error, weights
from tests.test_layouts import check_same_as_one_process

OFF_POLICY = Objective(beta=0.1, num_iterations=2, epsilon=0.05, loss_type="grpo")


class Opening:
    """An environment that adds a different text to each completion's prompt."""

    made = 0

    def reset(self):
        Opening.made += 1
        return "1" * (Opening.made % 3) + "2"


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("mistral", {}), ("mixtral", {}), ("bloom", {}), ("gpt2", {"environment_factory": Opening})],
)
def test_the_update_is_the_oracles_on_the_models_tokens_alone(family, options):
    rollouts = []

    def recording(prompts, completion_ids, completions):
        tools = list(module._parts.toolbox.all_schemas)
        prompt_ids = module.tokenizer.apply_chat_template(prompts, tools, add_generation_prompt=True, return_dict=False)
        rollouts.append((prompt_ids, completion_ids, hashed(completion_ids), None, list(map(written, completion_ids))))
        turns.update(sum(message["role"] == "assistant" for message in completion) for completion in completions)
        return hashed(completion_ids)

    turns, sampling = set(), replace(SAMPLING, num_generations=6)
    module = talker(tiny.model(family, seed=1), [recording], objective=OFF_POLICY, sampling=sampling, **options)
    oracle, start = Oracle(module.model, module.objective, module.sampling, LEARNING_RATE), weights(module.model)
    log = fit(module, chats(), max_steps=4).logger
    for rollout in rollouts:
        oracle.train(*rollout)
    assert update_error(start, weights(module.model), weights(oracle.policy)) < TOLERANCE
    assert len(turns) >= 3
    assert max(log["sampling/sampling_logp_difference/max"]) < 1e-4
    assert log["completions/mean_length"][0] == pytest.approx(sum(map(sum, rollouts[0][-1])) / 18)
    assert max(len(token_ids) for rollout in rollouts for token_ids in rollout[1]) <= SAMPLING.max_completion_length


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_group_whose_openings_are_truncated_at_different_places(fast_path):
    module = talker(environment_factory=Opening, fast_path=fast_path)
    with pytest.warns(UserWarning, match="lose their start, where"):
        log = fit(module, chats(max_prompt_length=7, long_prompts="truncate")).logger
    assert [tiny.BOS] in [token_group(group).prompt for group in module._queue.current.groups]
    assert max(log["sampling/sampling_logp_difference/max"]) < 1e-4


def test_a_run_with_limits_on_its_tools_is_exported_without_them(model_folder):
    module = talker(model_folder, tokenizer=model_folder, tool_timeout=5, tool_concurrency=2)
    module.tokenizer.chat_template = TEMPLATE
    fit(module, chats()).save_checkpoint("last.ckpt")
    export(ckpt_path=Path("last.ckpt"), dirpath=Path("exported"))
    assert_identical(weights(AutoModelForCausalLM.from_pretrained("exported")), weights(module.model))


@pytest.mark.parametrize(("strategy", "gathers"), [("zero3", True), ("zero3", False), ("fsdp2", True)])
def test_ranks_whose_rollouts_take_unequally_many_turns(strategy, gathers):
    """The third step has one prompt, so one rank has no rollout at all."""

    def turns(completions, log_metric):
        for count in {sum(message["role"] == "assistant" for message in completion) for completion in completions}:
            log_metric(f"saw/{count}", 1)
        return [0.0] * len(completions)

    def build():
        sampling = replace(SAMPLING, max_completion_length=40)
        return talker(
            tiny.shallow(),
            [hashed, turns],
            objective=Objective(beta=0.1),
            engine=TorchEngine(gathers),
            sampling=sampling,
        )

    log = check_same_as_one_process(strategy, build, chats, steps=3, case="turns")["log"]
    assert all(log[f"saw/{count}"] for count in (1, 2, 3))


def test_a_resume_in_the_middle_of_a_rollouts_steps():
    unbroken, resumed = talker(objective=OFF_POLICY), talker(objective=OFF_POLICY)
    fit(unbroken, chats(val=[tiny.chat("1")]), max_steps=4, **saving(every_n_train_steps=1))
    fit(resumed, chats(val=[tiny.chat("1")]), max_steps=4, ckpt_path="saved/1.ckpt")
    assert_identical(weights(resumed.model), weights(unbroken.model))
    with pytest.raises(ValueError, match="Give `tools` again"):
        GRPOModule.load_from_checkpoint("saved/1.ckpt", rewards=[hashed])
