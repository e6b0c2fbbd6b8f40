import math
import random

import pytest
import torch

from grpo_lightning import Objective
from grpo_lightning.objective.advantages import group_relative, total_rewards
from tests import oracle

SCALINGS = ["group", "batch", "none"]


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("seed", range(20))
def test_the_formula_with_unscored_completions(scaling, seed):
    draw, objective = (
        random.Random(seed),
        Objective(scale_rewards=scaling, baseline=["mean", "leave_one_out"][seed % 2]),
    )
    size = draw.randint(2, 7)
    rewards = [draw.choice([None, 0.0, 1.0, draw.gauss(0, 100)]) for _ in range(size * draw.randint(1, 4))]
    table = torch.tensor([math.nan if reward is None else reward for reward in rewards], dtype=torch.float64)
    actual = group_relative(table.view(-1, size), objective)
    assert actual.flatten().tolist() == pytest.approx(oracle.advantages(rewards, size, objective), abs=1e-9)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("size", [3, 7, 10])
def test_equal_rewards_give_exactly_zero(scaling, size):
    rewards = torch.tensor([0.1, 0.7, 1e9 / 3, -1e-7], dtype=torch.float64)[:, None].expand(-1, size)
    assert not group_relative(rewards, Objective(scale_rewards=scaling)).any()


def test_a_total_is_unscored_only_if_every_reward_is():
    scores = torch.tensor([[1, 2], [math.nan, 2], [math.nan, math.nan]])
    assert total_rewards(scores, torch.tensor([3, 0.5])).tolist() == pytest.approx([4, 1, math.nan], nan_ok=True)


def test_trls_booleans_name_scalings():
    assert [Objective(scale_rewards=value).scale_rewards for value in (True, False)] == ["group", "none"]
