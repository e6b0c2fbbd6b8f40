"""Each ordinary mistake in a reward gets a short message that names the cause and the fix."""

import json
import re
import textwrap
from functools import partial

import pytest

from grpo_lightning import Reward
from grpo_lightning.data.prompts import Prompts
from grpo_lightning.rewards import CodeTests, last_number, length_penalty
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rewards.reward_set import RewardSet
from tests.chats import assistant, user

ONE_CALL = r"scores all completions in one call.*for completion in completions"
GET_TEXT = r'list of messages, not a string\. Get its text with `completion\[-1\]\["content"\]`'


def use(reward, chat=False, **columns):
    rows = [{"prompt": [user("2 + 2?")] if chat else "2 + 2?", "answer": "4"} | columns]
    rewards = RewardSet([reward])
    rewards.check_data(Prompts(rows, "`train`"))
    completions = [[assistant(text)] if chat else text for text in "45"]
    return rewards.score(rows, completions, [[1], [2]])[0].flatten().tolist()


def message_of(reward, kind=RewardError, **options):
    with pytest.raises(kind) as caught:
        use(reward, **options)
    return short(str(caught.value))


def short(message):
    assert sum(len(textwrap.wrap(line, 80)) for line in message.splitlines()) <= 5, message
    return message


def each(function):
    return lambda completions: list(map(function, completions))


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda completions, answers: 0, r"'answers' is not a column of the data\. Did you mean `answer`\?"),
        (lambda completions, gold, **kwargs: 0, r"'gold' is not a column.*\['prompt', 'answer'\].*columns=\{\"gold\""),
        (lambda completion, answer: 0, rf"'completion' gets no value\. Did you mean `completions`\?.*{ONE_CALL}"),
        (lambda prompt, completions: 0, r"Did you mean `prompts`\?"),
        (lambda responses, answer: 0, r"'responses' gets no value.*name the argument `completions`"),
        (lambda completions, /: 0, r"positional.only.*passed by keyword"),
        (length_penalty, r"'free_tokens' .*kwargs=\{\"free_tokens\": VALUE\}"),
        (Reward(length_penalty, kwargs={"free_token": 1, "max_tokens": 2}), r"'free_token'\. .* mean `free_tokens`\?"),
        (partial(length_penalty, free_token=1, max_tokens=2), r"'free_token'\. Did you mean `free_tokens`\?"),
        (Reward(lambda scale, **kwargs: 0, kwargs={"scael": 2}), r"'scael'\. Did you mean `scale`\?"),
        (Reward(lambda completions: 0, kwargs={"scale": 2}), r"'scale'\. The function has no options"),
    ],
)
def test_a_wrong_signature_is_explained_before_training(reward, expected):
    assert re.search(f"cannot be called: .*{expected}", message_of(reward, ValueError))


def test_a_column_named_completion_can_be_passed_as_the_message_says():
    def reward(completion):
        return completion

    assert 'columns={"completion": "completion"}' in message_of(reward, ValueError, completion=7)
    assert use(Reward(reward, columns={"completion": "completion"}), completion=7) == [7, 7]


def test_a_misspelt_option_that_kwargs_would_swallow_is_pointed_out(recwarn):
    def reward(completions, scale=1, **kwargs):
        return [scale * kwargs.get("bonus", 1)] * 2

    assert use(Reward(reward, kwargs={"bonus": 3})) == use(partial(reward, scale=3)) == [3, 3]
    assert not recwarn
    with pytest.warns(UserWarning, match=r"may ignore an option: .*'scael'\. Did you mean `scale`\?"):
        assert use(Reward(reward, kwargs={"scael": 2})) == [1, 1]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (1, rf"an int for 2 completions\. .*{ONE_CALL}"),
        (True, rf"a bool for 2 completions\. .*{ONE_CALL}"),
        (None, r"None for 2 completions\. Is a `return` missing\? Return a list"),
        (["1", "0"], r"'1' for completion 0\. .*convert it with `float"),
        ([1], r"1 score for 2 completions\. .*put None in its place"),
    ],
)
def test_a_wrong_result_is_explained(result, expected):
    assert re.search(f"returned {expected}", message_of(lambda completions: result))


@pytest.mark.parametrize(
    "function",
    [
        lambda completion: completion.strip(),
        lambda completion: completion[0].lower(),
        lambda completion: completion["content"],
        lambda completion: completion + "!",
        partial(re.search, r"\d"),
        json.loads,
        float,
    ],
)
def test_a_chat_that_is_taken_for_a_string_is_explained(function):
    assert re.search(GET_TEXT, message_of(each(function), chat=True))


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (each(lambda completion: completion[0]["content"]), r"is a string, not a list of messages.*`chat=True`"),
        (lambda completions: completions.strip(), ONE_CALL),
        (lambda completions, **kwargs: kwargs["answers"], r"KeyError: 'answers'\. .*Did you mean `answer`\?"),
        (lambda completions, answers=None: list(answers), r"`answers` is None, .*Did you mean `answer`\?"),
    ],
)
def test_other_wrong_guesses_about_the_inputs_are_explained(reward, expected):
    assert re.search(expected, message_of(reward))


@pytest.mark.parametrize("function", [lambda _: {}["key"], lambda _: [].size, lambda _: len(1), lambda _: 1 / 0])
def test_an_unrelated_error_gets_no_advice(function):
    with pytest.raises(RewardError) as caught:
        use(each(function), chat=True)
    assert str(caught.value).endswith(f": {caught.value.__cause__}")


def test_a_skipped_failure_gets_the_advice_too():
    with pytest.warns(UserWarning, match=rf"{GET_TEXT}\. The completions of this call are left unscored"):
        use(Reward(each(float), on_failure="skip"), chat=True)


def test_a_missing_column_of_tests_is_explained():
    message = message_of(CodeTests(), ValueError, test_list=["assert f() == 1"])
    assert "the column `tests`, but the data has no such column. Did you mean `test_list`? Set `column`" in message


def test_a_class_is_refused_with_the_fix():
    assert "Create an instance: `CodeTests(...)`" in message_of(CodeTests, TypeError)


@pytest.mark.parametrize(("count", "ending"), [(3, "row 1, row 2."), (50, "row 19, and perhaps more.")])
def test_many_unusable_rows_share_one_explanation(count, ending):
    with pytest.raises(ValueError, match=r"`train`, row 0 .* has 'Paris' as its `answer`") as caught:
        RewardSet([last_number]).check_data(Prompts([{"prompt": "?", "answer": "Paris"}] * count, "`train`"))
    assert str(caught.value).count("Paris") == 1
    assert str(caught.value).endswith(ending)
