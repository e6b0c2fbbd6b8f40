"""What a reward is given and may return, and what is checked before training."""

import array
import math
from collections import deque
from decimal import Decimal
from functools import partial
from pathlib import Path

import datasets
import pandas
import pytest

from grpo_lightning import Reward
from grpo_lightning.rewards import exact_match, last_number, math_answer
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rewards.reward_set import RewardSet
from tests.chats import assistant, talk, tokenizer, user
from tests.runs import fit, grpo, prompts


def scores_of(result):
    return (
        RewardSet([lambda completions: result]).score([{"prompt": "?"}], ["a", "b"], [[1], [2]])[0].flatten().tolist()
    )


@pytest.mark.parametrize(
    "result",
    [pandas.Series([1, 2], index=[5, 0]), range(1, 3), array.array("f", [1, 2]), deque([1, 2]), [Decimal(1), 2]],
    ids=lambda result: type(result).__name__,
)
def test_any_sequence_of_numbers_is_taken(result):
    assert scores_of(result) == scores_of(iter(result)) == [1, 2]


@pytest.mark.parametrize(
    "result", [{1, 2}, {1: 0, 2: 0}, b"12", "12", pandas.DataFrame({0: [5, 6], 1: [7, 8]})], ids=type
)
def test_what_only_looks_like_one_is_refused(result):
    with pytest.raises(RewardError, match="Return a"):
        scores_of(result)


def test_nan_is_reported_and_none_is_not(recwarn):
    assert math.isnan(scores_of([None, 1])[0])
    assert not recwarn
    with pytest.warns(UserWarning, match="`<lambda>` returned NaN"):
        scores_of([math.nan, -1])


def bonus(level, completions, **others):
    return [level] * len(completions)


@pytest.mark.parametrize("reward", [partial(bonus, level=2), partial(bonus, 2), Reward(bonus, kwargs={"level": 2})])
def test_a_column_never_replaces_a_bound_argument(reward):
    with pytest.raises(ValueError, match=r"`bonus` .*'level'"):
        fit(grpo(rewards=[reward]), prompts([{"prompt": "1", "level": "hard"}]))
    assert fit(grpo(rewards=[reward])).logger["rewards/bonus/mean"] == [2, 2]


@pytest.mark.parametrize("column", ["solution", "completion"])
def test_a_reward_can_be_pointed_at_another_column(column):
    rewards = [exact_match, Reward(last_number, columns={"answer": column})]
    run = talk(tokenizer(), [{"prompt": "?", "answer": "four", column: 4}], "4<eos>", rewards)
    assert (run.score("exact_match"), run.score("last_number")) == (0, 1)


@pytest.mark.parametrize(("columns", "kind"), [({"answer": "anser"}, "column"), ({"anser": "answer"}, "argument")])
def test_pointing_at_nothing_is_refused(columns, kind):
    with pytest.raises(ValueError, match=rf"has no such {kind}\. Did you mean `answer`\?"):
        fit(grpo(rewards=[Reward(last_number, columns=columns)]), prompts([{"prompt": "1", "answer": 1}]))


@pytest.mark.parametrize("reward", [last_number, partial(math_answer, seconds=9)])
def test_an_ambiguous_gold_answer_is_named_with_its_line_before_training(reward):
    Path("sums.csv").write_text('prompt,answer\n1,2\n2,\n3,"3,5"\n')
    with pytest.raises(ValueError, match=r"sums\.csv, line 4, has '3,5' as its `answer`"):
        talk(tokenizer(), [{"prompt": "1", "answer": 1}], rewards=[reward], val="sums.csv")


def test_gold_answers_are_checked_in_chats_streams_and_other_columns():
    stream = datasets.Dataset.from_list([{"prompt": "1", "gold": "3,5"}]).to_iterable_dataset()
    with pytest.raises(ValueError, match="'3,5' as its `gold`"):
        talk(tokenizer(), stream, rewards=[Reward(last_number, columns={"answer": "gold"})])
    with pytest.raises(ValueError, match=r"row 0 .* 'none' as its `answer`"):
        talk(tokenizer(), [{"messages": [user("?"), assistant("none")]}], rewards=[last_number])
