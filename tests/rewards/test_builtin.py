import json
import random

import jsonschema
import pytest

from grpo_lightning.rewards import (
    exact_match,
    last_number,
    length_penalty,
    regex_match,
    repetition_penalty,
    think_answer_format,
    valid_json,
)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("7, or maybe 8", 7, 0),
        ("17", 7, 0),
        ("It is 7.0", "7", 1),
        ("$1,250", "so it is\n#### 1250", 1),
        ("1,2,3", 3, 1),
        ("about .5", 0.5, 1),
        ("so...5", 5, 1),
        ("-5", -5, 1),
        ("-5", 5, 0),
        ("pages 3-5", 5, 1),
        ("0.00001", 1e-5, 1),
        ("no idea", 7, 0),
        ("7", "unknown", None),
        ("7", None, None),
    ],
)
def test_last_number(text, answer, expected):
    assert last_number([text, [{"role": "assistant", "content": text}]], [answer, answer]) == [expected, expected]


def test_exact_match():
    completions, answers = [" Paris\n", "paris", "007", "7", "x"], ["Paris", "Paris", "007", "007", None]
    assert exact_match(completions, answers) == [1, 0, 1, 0, None]
    assert exact_match(completions, answers, ignore_case=True) == [1, 1, 1, 0, None]


def test_a_blank_cell_scores_nothing():
    assert exact_match(["", "nan"], ["", float("nan")]) == regex_match(["a", "a"], ["", None]) == [None, None]


def test_regex_match_takes_a_pattern_or_a_column_and_cannot_hang(monkeypatch):
    assert regex_match(["a #### 12", "12"], r"#### \d+$") == [1, 0]
    assert regex_match(["a", "a"], ["a", "b"]) == [1, 0]
    monkeypatch.setattr("grpo_lightning.rewards.builtin.REGEX_SECONDS", 0.05)
    assert regex_match(["a" * 80 + "!"], r"^(a|aa)+$") == [0]
    assert valid_json([json.dumps("a" * 80 + "!"), '"aa"'], {"pattern": r"^(a|aa)+$"}) == [0, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>\n", 1),
        ("<think></think><answer>4</answer>", 1),
        ("<think>a</think><answer> </answer>", 0),
        ("Well, <think>a</think><answer>4</answer>", 0),
        ("<think>a</think>so<answer>4</answer>", 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", 0),
        ("<answer>4</answer><think>a</think>", 0),
        ("<think>a</think><answer>4", 0),
        ("a</think><answer>4</answer>", 0),
    ],
)
def test_think_answer_format(text, expected):
    assert think_answer_format([text]) == [expected]
    assert think_answer_format([text.removeprefix("<think>")], prompt_opens_think=True) == [expected or text[0] == "a"]


def test_valid_json():
    schema = {"type": "object", "required": ["a"], "properties": {"a": {"type": "number"}}}
    texts = ['{"a": 1}', '{"a": "1"}', "[]", '{"a": NaN}', '{"a": 1} and so on', "[" * 100_000]
    assert valid_json(texts) == [1, 1, 1, 0, 0, 0]
    assert valid_json(texts, schema) == valid_json(texts, [json.dumps(schema)] * 6) == [1, 0, 0, 0, 0, 0]
    with pytest.raises(jsonschema.SchemaError):
        valid_json(["1"], {"type": "integr"})


def test_a_schema_never_fetches_anything(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(Exception, match="Unresolvable"):
        valid_json(["1"], {"$ref": (tmp_path / "other.json").as_uri()})


@pytest.mark.parametrize("seed", range(5))
def test_the_penalties_equal_trls(seed):
    theirs = pytest.importorskip("trl.rewards")
    draw = random.Random(seed)
    ids = [draw.choices(range(3), k=draw.randint(1, 30)) for _ in range(20)]
    assert length_penalty(ids, 12, 20) == pytest.approx(theirs.get_soft_overlong_punishment(20, 8)(ids))
    assert repetition_penalty(ids, seed + 1) == pytest.approx(theirs.get_repetition_penalty_reward(seed + 1)(ids))
