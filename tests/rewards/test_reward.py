import asyncio
import json
import math
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from grpo_lightning import Reward
from grpo_lightning.callbacks import CompletionLogger
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rewards.reward_set import RewardSet
from tests import tiny
from tests.ranks import on_ranks, spread
from tests.runs import fit, grpo, hashed

ROWS = [{"prompt": "p", "answer": 1, "completion": "withheld"}, {"prompt": "q", "answer": 2, "completion": "withheld"}]


def score(reward):
    return RewardSet([reward]).score(ROWS, ["a", "b"], [[1], [2]])[0].flatten().tolist()


def test_trls_calling_convention():
    given = {}
    score(Reward(lambda **arguments: given.update(arguments) or [0, 0], kwargs={"scale": 3}))
    inputs = {"prompts": ["p", "q"], "completions": ["a", "b"], "completion_ids": [[1], [2]]}
    assert all(given.pop(tool, 0) != 0 for tool in ("trainer_state", "log_metric", "log_extra"))
    assert given == inputs | {"answer": [1, 2], "scale": 3}


def test_a_function_without_kwargs_gets_only_what_it_names():
    assert score(lambda answer: answer) == [1, 2]


@pytest.mark.parametrize(
    "scores", [[1, 0], (True, False), np.array([1.0, 0.0]), torch.tensor([1, 0]), [np.True_, torch.tensor(0.0)]]
)
def test_any_kind_of_number_is_a_score(scores):
    assert score(lambda: scores) == [1, 0]


def test_none_and_nan_mean_not_scored():
    assert all(map(math.isnan, score(lambda: [None, math.nan])))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "1 score for 2 completions"),
        (1.0, "a float for 2"),
        (None, "None for 2"),
        ("12", "a str for 2"),
        ([0, "1"], "'1' for completion 1"),
        ([[1], [2]], r"\[1\] for completion 0"),
        ([math.inf, 0], "inf for completion 0"),
        ([0, -1e300], r"-1e\+300 for completion 1"),
    ],
)
def test_a_bad_result_names_the_reward(result, message):
    with pytest.raises(RewardError, match=f"`judge` returned {message}"):
        score(Reward(lambda: result, name="judge"))


def test_an_exception_names_the_reward_and_keeps_its_cause():
    with pytest.raises(RewardError, match="`judge` raised ZeroDivisionError") as caught:
        score(Reward(lambda: 1 / 0, name="judge"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_names_come_from_the_function_and_never_collide():
    def length(completions, scale=1):
        return []

    class Judge:
        def __call__(self):
            return []

    assert RewardSet([length, partial(length, scale=2), Judge()]).names == ["length", "length_2", "Judge"]


def test_kwargs_that_do_not_fit_are_refused_early():
    for kwargs, message in (({"scael": 2}, "unexpected keyword argument 'scael'"), ({"answer": 2}, "supplies too")):
        with pytest.raises(ValueError, match=message):
            RewardSet([Reward(lambda answer, scale=1: [], kwargs=kwargs)]).check_data(
                Prompts([{"prompt": "1", "answer": 2}], "rows")
            )


async def slow(answer, seconds=0.01):
    await asyncio.sleep(seconds)
    return answer


def test_async_rewards_run_together_and_beside_plain_ones():
    arrived, everyone = [], threading.Event()

    async def waiting(answer):
        arrived.append(1)
        while len(arrived) < 3:
            await asyncio.sleep(0.001)
        everyone.set()
        return answer

    def plain(answer):
        arrived.append(1)
        assert everyone.wait(10)
        return answer

    rewards = RewardSet([plain, Reward(waiting, timeout=10), Reward(partial(waiting), timeout=10)])
    assert rewards.score(ROWS, ["a", "b"], [[1], [2]])[0].flatten().tolist() == [1, 1, 1, 2, 2, 2]


def test_async_rewards_run_inside_a_notebooks_loop_and_behind_a_wrapper():
    async def cell():
        return score(slow), score(lambda answer: slow(answer))

    assert asyncio.run(cell()) == ([1, 2], [1, 2])


def test_a_timeout_stops_the_run_by_default():
    with pytest.raises(RewardError, match=r"`slow` raised TimeoutError: .* `timeout` of 0.05 s"):
        score(Reward(slow, kwargs={"seconds": 100}, timeout=0.05))
    with pytest.raises(RewardError, match=r"`waits` raised TimeoutError: .* `timeout` of 0.05 s"):
        score(Reward(lambda completions: threading.Event().wait(), name="waits", timeout=0.05))


def test_failures_are_skipped_on_request_but_not_for_ever():
    outcomes = iter([0] * 4 + [1] + [0] * 5)
    reward = Reward(lambda: [1 / next(outcomes)] * 2, name="judge", on_failure="skip")
    with pytest.warns(UserWarning, match="`judge` raised ZeroDivisionError.* left unscored"):
        assert [math.isnan(score(reward)[0]) for _ in range(9)] == [True] * 4 + [False] + [True] * 4
    with pytest.raises(RewardError, match="5 times in a row"):
        score(reward)


@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_trls_tools(strategy):
    def noting(prompts, completion_ids, trainer_state, log_metric, log_extra):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("prompt_length", np.array(list(map(len, prompts))))
        return hashed(completion_ids)

    def run(**options):
        callbacks = [CompletionLogger("rows.jsonl", every_n_steps=1)]
        return fit(grpo(rewards=[noting]), max_steps=4, callbacks=callbacks, **options).logger["progress"]

    assert (on_ranks(lambda: run(**spread(strategy)))[0] if strategy else run()) == [0, 0.25, 0.5, 0.75]
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    assert [row["prompt_length"] for row in rows] == [len(row["prompt"]) for row in rows]
    assert len(rows) == 30


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda log_extra: log_extra("a", [1]), "1 values of `a` for 2"),
        (lambda log_metric: log_metric("kl", 1), "`kl`"),
    ],
)
def test_notes_that_would_mislead_are_refused(function, message):
    with pytest.raises(RewardError, match=message):
        score(function)


def test_trls_own_rewards_work_unchanged():
    theirs = pytest.importorskip("trl.rewards")
    rewards = [
        theirs.accuracy_reward,
        theirs.think_format_reward,
        theirs.get_soft_overlong_punishment(2, 2),
    ]
    rows, completions = [{"prompt": tiny.chat("1"), "solution": "$3$"}], [r"<think>a</think>\boxed{3}", r"\boxed{4}"]
    chats = [[{"role": "assistant", "content": text}] for text in completions]
    RewardSet(rewards).check_data(Prompts(rows, "rows"))
    scores, notes = RewardSet(rewards).score(rows, chats, [[1], [2, 3]])
    assert scores.tolist() == [[[1, 1, -0.5], [0, 0, -1]]]
    assert notes.columns["solution"] == ["$3$"] * 2
