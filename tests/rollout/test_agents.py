"""What an agent can do with its policy, and what happens when an agent fails."""

import asyncio
import itertools
import signal
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch

from grpo_lightning import GRPOModule, LimitReached, Objective, Reward, RewardModel
from grpo_lightning._common import interrupts
from grpo_lightning.engines import VLLMServerEngine
from grpo_lightning.rollout import play
from grpo_lightning.rollout.failures import AgentError
from tests import tiny
from tests.ranks import on_ranks, spread
from tests.rollout.agents import SAMPLING, playing, wanderer
from tests.rollout.talking import double
from tests.runs import assert_identical, fit, hashed, prompts, saving, trainer, weights


def one_step(agent, data=None, **options):
    """The rollout of one prompt, and the step's metrics."""
    module = playing(agent, **options)
    log = fit(module, data or prompts(prompts_per_step=1), max_steps=1).logger
    return module._queue.current, {name: value for row in log.rows for name, value in row.items()}


def test_the_calls_of_all_episodes_are_batched():
    def agent(policy, prompt):
        for _ in range(3):
            prompt += policy.generate(prompt, max_tokens=2).text
        return len(prompt)

    module, sizes = playing(agent), []
    generate = module.engine.generate
    module.engine.generate = lambda requests, *rest: (
        sizes.append([len(one.seeds) for one in requests]) or generate(requests, *rest)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(play, "QUIET_SECONDS", 30)  # On a busy machine, a thread can be late.
        patch.setattr(play, "LONGEST_WAIT_SECONDS", 30)
        fit(module, max_steps=1)
    assert list(map(sum, sizes)) == [9, 9, 9]
    assert sizes[0] == [3, 3, 3]


@pytest.mark.parametrize("strategy", [None, "zero3"])
def test_a_slow_episode_holds_up_no_other(strategy):
    def train():
        numbers, finished = itertools.count(), threading.Event()

        def agent(policy, prompt):
            policy.generate(prompt, max_tokens=1)
            if not next(numbers):
                assert finished.wait(20)
            for _ in range(4):
                policy.generate(prompt, max_tokens=1)
            finished.set()
            return 1

        return fit(playing(agent), max_steps=1, **spread(strategy) if strategy else {}).logger["episodes/mean_turns"]

    assert (on_ranks(train)[0] if strategy else train()) == [5]


def test_how_the_calls_are_batched_changes_nothing():
    together, one_by_one = playing(wanderer), playing(wanderer, agent_concurrency=1)
    for module in (together, one_by_one):
        fit(module)
    assert_identical(weights(one_by_one.model), weights(together.model))


def test_calls_side_by_side_share_the_episodes_tokens():
    async def agent(policy, prompt):
        replies = await asyncio.gather(*(policy.generate(prompt, max_tokens=10) for _ in range(3)))
        lengths.append([len(reply.token_ids) for reply in replies])
        assert replies[0].token_ids != replies[1].token_ids
        return 1

    lengths, sampling = [], replace(SAMPLING, suppress_tokens=[tiny.EOS, tiny.END])
    rollout, _ = one_step(agent, sampling=sampling)
    assert lengths == [[10, 10, 4]] * 3
    assert [(sample.truncated, len(sample.sequence_starts)) for sample in rollout.samples] == [(True, 2)] * 3


def test_an_agent_gets_the_columns_that_it_names_and_its_groups_seed():
    def agent(policy, answer, seed):
        seen.append((answer.pop(), seed))
        policy.generate("1")
        return torch.tensor(0.5)

    seen, rows = [], [{"prompt": "1", "answer": [number], "policy": "?"} for number in (3, 4)]
    _, metrics = one_step(agent, prompts(rows, prompts_per_step=2))
    assert [len(set(values)) for values in (seen, *zip(*seen, strict=True))] == [2, 2, 2]
    assert metrics["rewards/agent/mean"] == 0.5


@pytest.mark.parametrize("is_chat", [False, True])
def test_rewards_get_the_episode_in_the_form_of_the_datas_prompt(is_chat):
    def agent(policy, prompt):
        first = policy.generate(prompt, max_tokens=3)
        later = [*prompt, first.message, *tiny.chat("+1")] if is_chat else [*first.prompt_ids, *first.token_ids, 21, 7]
        second = policy.generate(later, max_tokens=3)
        expected.append(
            [first.message, *tiny.chat("+1"), second.message] if is_chat else f"{first.text}+1{second.text}"
        )

    def listen(completions):
        assert sorted(map(repr, completions)) == sorted(map(repr, expected))
        return [1] * 3

    expected = []
    _, metrics = one_step(agent, prompts([tiny.chat("7") if is_chat else "7"], prompts_per_step=1), rewards=[listen])
    assert (metrics["reward"], metrics["episodes/split_frequency"]) == (1, 0)


def test_each_call_has_stop_strings_of_its_own():
    def agent(policy, prompt):
        replies.extend((stop, policy.generate(prompt, stop=stop, max_tokens=12)) for stop in [next(stops)] * 2)
        return 1

    replies, stops = [], itertools.cycle([list("0123456789"), list("abcde")])
    one_step(agent, prompts(), sampling=replace(SAMPLING, suppress_tokens=[*range(6)]))
    assert all(not set(stop) & set(reply.text[:-1]) for stop, reply in replies)
    assert all(reply.truncated != (reply.text[-1] in stop) for stop, reply in replies)
    assert max(len(reply.text) for _, reply in replies) > 1


@pytest.mark.parametrize(
    ("limits", "turns", "message"),
    [({"max_turns": 3}, 3, "max_turns"), ({"max_completion_length": 5}, 5, "max_completion"), ({}, 2, "no room")],
)
@pytest.mark.parametrize("reaction", ["returns", "raises", "retries"])
def test_limits_on_turns_and_tokens(limits, turns, message, reaction):
    async def agent(policy, prompt):
        turn = -1
        while True:
            turn += 1
            try:
                await policy.generate(prompt if limits or turn < 2 else "1" * 10**6, max_tokens=1)
            except LimitReached as error:
                messages.append(str(error))
                if reaction == "returns":
                    return 7
                if reaction == "raises":
                    raise

    messages = []
    _, metrics = one_step(agent, sampling=replace(SAMPLING, **limits))
    assert (metrics["episodes/mean_turns"], metrics["completions/clipped_ratio"]) == (turns, 1)
    assert (metrics["episodes/failure_frequency"], metrics["reward"]) == (0, 7 * (reaction == "returns"))
    assert message in messages[0]


def test_an_error_in_the_code_that_handles_a_limit_is_a_failure():
    def agent(policy, prompt):
        try:
            while True:
                policy.generate(prompt)
        except LimitReached:
            return {}["score"]

    with pytest.warns(UserWarning, match="An episode failed.*KeyError"):
        assert one_step(agent)[1]["episodes/failure_frequency"] == 1


def test_an_agent_that_shortens_a_refused_prompt_is_not_cut_off():
    def agent(policy, prompt):
        with pytest.raises(LimitReached):
            policy.generate("1" * 200)
        return len(policy.generate(prompt, max_tokens=2).text)

    _, metrics = one_step(agent)
    assert (metrics["episodes/failure_frequency"], metrics["completions/clipped_ratio"]) == (0, 0)


def test_a_reply_that_the_agent_gave_up_on_is_not_trained():
    async def agent(policy, prompt):
        first = asyncio.ensure_future(policy.generate(prompt, max_tokens=2))
        await asyncio.to_thread(has_begun.wait)
        first.cancel()
        await asyncio.sleep(0.01)
        has_given_up.release()
        return len((await policy.generate(prompt, max_tokens=1)).text)

    def slowly(requests, *rest):
        if not has_begun.is_set():
            has_begun.set()
            assert all(has_given_up.acquire(timeout=10) for _ in range(3))
        return generate(requests, *rest)

    module, has_begun, has_given_up = playing(agent), threading.Event(), threading.Semaphore(0)
    generate, module.engine.generate = module.engine.generate, slowly
    with pytest.warns(UserWarning, match="stopped waiting"):
        log = fit(module, prompts(prompts_per_step=1), max_steps=1).logger
    assert (log["episodes/mean_turns"], log["completions/max_length"]) == ([1], [1])


def test_a_wrong_result_later_in_the_run_costs_only_its_episode():
    def agent(policy, prompt):
        policy.generate(prompt, max_tokens=1)
        return "n/a" if module.global_step == 1 else 1

    module = playing(agent)
    assert fit(module, max_steps=3).logger["episodes/failure_frequency"] == [0, 1, 0]


def test_a_reward_model_reads_replies_that_follow_each_other():
    def agent(policy, prompt):
        first = policy.generate(prompt, max_tokens=2)
        more = policy.generate(first.prompt_ids + first.token_ids, max_tokens=2)
        expected.add((first.text + more.text, policy.generate(prompt, max_tokens=2).text))

    def listen(completions):
        assert {tuple(message["content"] for message in completion) for completion in completions} == expected
        return [0] * 3

    picky = (
        "{% if messages | length > 2 %}{{ raise_exception('Roles must alternate') }}{% endif %}" + tiny.CHAT_TEMPLATE
    )
    expected, scorer = set(), RewardModel(tiny.classifier(), tiny.tokenizer(chat_template=picky))
    _, metrics = one_step(agent, prompts([tiny.chat("7")], prompts_per_step=1), rewards=[listen, scorer])
    assert metrics["episodes/mean_turns"] == 3


def unlucky(how, is_async, honest=(1, 2)):
    """The first episode to start fails."""
    numbers = itertools.count()

    def agent(policy, prompt):
        if not (number := next(numbers)) and how == "before a call":
            raise KeyError("early")
        policy.generate(prompt)
        time.sleep(3 * (how == "hangs" and not number))
        return end(number)

    async def agent_later(policy, prompt):
        if not (number := next(numbers)) and how == "before a call":
            raise KeyError("early")
        await policy.generate(prompt)
        await asyncio.sleep(60 * (how == "hangs" and not number))
        return end(number)

    def end(number):
        if not number and how == "exits":
            sys.exit(3)
        if not number and how == "raises":
            raise ValueError("no answer \ud800")
        return (99, *honest)[number]

    return agent_later if is_async else agent


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("how", "shown"),
    [("raises", "ValueError: no answer"), ("before a call", "KeyError"), ("exits", "SystemExit"), ("hangs", "timeout")],
)
def test_a_failed_episode_is_counted_and_shown_and_ranks_last(how, shown, is_async):
    short = Reward(lambda completion_ids: list(map(len, completion_ids)), name="cost", weight=-0.01)
    brief = Reward(lambda completion_ids: [1 / len(own) for own in completion_ids], name="brief")
    rewards = [short, brief, Reward(lambda completions: [None] * 3, name="other_task")]
    with pytest.warns(UserWarning, match=f"An episode failed.*{shown}"):
        rollout, metrics = one_step(unlucky(how, is_async, honest=(-1, 2)), rewards=rewards, agent_timeout=1)
    [failed] = [row for row in rollout.table() if row["failure"]]
    assert shown in failed["failure"]
    assert (failed["reward"], failed["advantage"]) == (rollout.rewards.min(), rollout.advantages.min())
    assert failed["rewards/cost"] == rollout.lengths.max()
    assert rollout.scores["other_task"].isnan().all()
    assert metrics["episodes/failure_frequency"] == pytest.approx(1 / 3)
    assert metrics["episodes/timeout_frequency"] == pytest.approx((how == "hangs") / 3)


def test_a_failure_among_successes_is_no_success():
    class Generous(GRPOModule):
        def compute_rewards(self, rollout):
            return super().compute_rewards(rollout) | {"gift": torch.ones(1, 3)}

    rollout, _ = one_step(unlucky("raises", True, honest=(1, 1)), kind=Generous)
    assert sorted(rollout.rewards[0].tolist()) == [0, 2, 2]


def test_waiting_for_the_policy_is_not_the_agents_time():
    module = playing(wanderer, agent_timeout=0.5, agent_concurrency=2)
    generate = module.engine.generate
    module.engine.generate = lambda *arguments: time.sleep(0.6) or generate(*arguments)
    assert fit(module, prompts(prompts_per_step=1), max_steps=1).logger["episodes/failure_frequency"] == [0]


def test_an_agent_that_fails_from_the_start_stops_the_run_with_its_error():
    def agent(policy, prompt):
        return policy.generate(promt)  # noqa: F821

    with pytest.raises(AgentError, match=r"(?s)NameError: name 'promt'.*in agent"):
        fit(playing(agent))


@pytest.mark.parametrize("calls_first", [False, True])
def test_an_outage_costs_its_steps_and_stops_the_run_only_if_it_lasts(calls_first):
    class Own(GRPOModule):
        def compute_loss(self, inputs):
            return super().compute_loss(inputs)

    def agent(policy, prompt):
        is_down = module.global_step in outage
        reply = policy.generate(prompt) if calls_first or not is_down else None
        assert not is_down
        return hashed([reply.token_ids])[0]

    outage, options = range(2, 6), {"objective": Objective(beta=0.1, num_iterations=2), "kind": Own}
    module = playing(agent, **options)
    log = fit(module, max_steps=8, **saving(every_n_train_steps=1)).logger
    assert log["episodes/failure_frequency"] == [0, 0, 1, 1, 1, 1, 0, 0]
    unbroken, module = weights(module.model), playing(agent, **options)
    fit(module, max_steps=8, ckpt_path="saved/5.ckpt")
    assert_identical(weights(module.model), unbroken)

    outage, module = range(1, 99), playing(agent)
    with pytest.raises(AgentError, match="Every episode of 5 rollouts failed"):
        fit(module, max_steps=20)
    assert module.global_step == 5


def test_a_signal_does_not_wait_for_an_agent_that_hangs(monkeypatch):
    async def agent(policy, prompt):
        await policy.generate(prompt)
        interrupts.stop.request(signal.SIGTERM)
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.release()

    cancelled = threading.Semaphore(0)
    monkeypatch.setattr(play, "GRACE_SECONDS", 0.1)
    try:
        with pytest.raises(interrupts.StopRequested):
            trainer().validate(playing(agent), prompts(val=["1"]))
    finally:
        interrupts.stop.clear()
    assert all(cancelled.acquire(timeout=5) for _ in range(3))


def returning(value):
    def agent(policy, prompt):
        policy.generate(prompt, max_tokens=1)
        return value

    return agent


async def forgets_to_await(policy, prompt):
    policy.generate(prompt)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("play", {}, "must be a function"),
        (lambda: None, {}, "cannot be called: too many positional"),
        (lambda policy, question: None, {}, r"missing a required argument: 'question'.*\['prompt'\]"),
        (returning("Paris"), {}, "returned 'Paris'. Return a finite number"),
        (returning(None), {}, "returns no reward"),
        (forgets_to_await, {}, "and await that"),
        (lambda policy: policy.generate([]), {}, "must be a text, a list of token ids"),
        (lambda policy: policy.generate([999]), {}, "not among the model's 24"),
        (lambda policy: policy.generate("1", max_tokens=0), {}, "`max_tokens` must be"),
        (lambda policy: policy.generate("1", tools=[double]), {}, "must be a chat"),
        (lambda policy: policy.generate(tiny.chat("1"), tools=[double]), {}, "leaves out tools"),
        (lambda policy: policy.generate("1" * 200), {}, "leaves no room"),
        (wanderer, {"tools": [double]}, "calls its tools itself"),
        (wanderer, {"rewards": [Reward(hashed, name="wanderer")]}, "both called"),
        (wanderer, {"engine": VLLMServerEngine(overlap=True)}, "with an agent"),
        (None, {"rewards": [hashed], "agent_timeout": 1}, "no effect"),
        (None, {"rewards": [hashed], "sampling": replace(SAMPLING, max_turns=2)}, "no effect"),
    ],
)
def test_what_could_not_work_is_refused(agent, options, message):
    with pytest.raises((ValueError, TypeError, AgentError), match=message):
        fit(playing(agent, **options))


def test_dynamic_sampling_and_validation_with_a_reward_that_is_not_always_returned():
    def agent(policy, prompt):
        reply = policy.generate(prompt, max_tokens=4)
        return None if len(prompt) < 4 else hashed([reply.token_ids])[0]

    flat = Reward(lambda completions: [0.0] * len(completions), name="flat")
    module = playing(agent, rewards=[flat], objective=Objective(dynamic_sampling_rounds=2))
    data = prompts(["1", "2", "3", "12345"], val=["1", "12345", "2"], prompts_per_step=1)
    log = fit(module, data, max_epochs=1).logger
    assert max(log["dynamic_sampling/replaced_groups"]) > 0
    assert 0 < log["val/rewards/agent/mean"][0] == pytest.approx(3 * log["val/reward"][0])


def test_no_thread_outlives_its_rollout():
    def agent(policy, prompt):
        return len(policy.base_url + policy.generate(prompt).text)

    before = set(threading.enumerate())
    fit(playing(agent))
    for thread in {thread for thread in threading.enumerate() if thread.name != "rewards"} - before:
        thread.join(5)
        assert not thread.is_alive()
