import math
from functools import partial

import numpy as np
import pytest
import torch

from grpo_lightning import Reward
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rewards.reward_set import RewardSet

ROWS = [{"prompt": "p", "answer": 1, "completion": "withheld"}, {"prompt": "q", "answer": 2, "completion": "withheld"}]


def score(reward):
    return RewardSet([reward]).score(ROWS, ["a", "b"], [[1], [2]]).flatten().tolist()


def test_trls_calling_convention():
    given = {}
    score(Reward(lambda **arguments: given.update(arguments) or [0, 0], kwargs={"scale": 3}))
    inputs = {"prompts": ["p", "q"], "completions": ["a", "b"], "completion_ids": [[1], [2]]}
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
        ([1], "1 scores for 2 completions"),
        (1.0, "a float for 2"),
        (None, "a NoneType for 2"),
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
            RewardSet([Reward(lambda answer, scale=1: [], kwargs=kwargs)]).check_columns(["prompt", "answer"])
