import json
import random

import jsonschema
import numpy as np
import pytest

from grpo_lightning.rewards import (
    exact_match,
    last_number,
    length_penalty,
    math_answer,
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


@pytest.mark.parametrize("reward", [last_number, exact_match, math_answer])
@pytest.mark.parametrize(
    ("spellings", "wrong"),
    [
        (["1e-05", 1e-5, "0.00001"], "5"),
        (["1E+05", "100000", "100,000", "1,00,000"], "5"),
        (["7/2", "3 1/2", "3.5"], "5"),
        (["1/2", 0.5, r"\frac{1}{2}"], "2"),
        (["\N{MINUS SIGN}5", -5], "5"),
        (["1 000", "1\N{NARROW NO-BREAK SPACE}000", 1000], "0"),
        ([4.0, np.float64(4), np.float32(4), np.int64(4), "4.0", "4"], "0"),
        ([10**30, "1e30"], str(10**30 + 1)),
    ],
)
def test_every_spelling_of_a_number_is_that_number(reward, spellings, wrong):
    texts = [*map(str, spellings), wrong, f"The answer is {wrong}"]
    for gold in spellings:
        reward.column_checks["answer"](gold)
        assert reward(texts, [gold] * len(texts)) == [1] * len(spellings) + [0, 0], gold
        assert reward([str(gold)], [wrong]) == [0]


def test_last_number_pays_no_guess_and_no_piece():
    wrong = ["3 or 4 or 5", r"\boxed{4} or \boxed{5}", "3,5", r"2\sqrt{5}", "x^5", r"5\pi", "1/5", "5/0"]
    assert last_number(wrong, [5] * len(wrong)) == [0] * len(wrong)
    right = ["5 or 5.0", "0.05 or 5%", "5 cm^2", r"5^\circ", "**$5**", "1 week or 5 days"]
    assert last_number(right, [5] * len(right)) == [1] * len(right)


@pytest.mark.parametrize("gold", ["3,5", "3, 5", "(3, 5)", "3 or 5", r"2\sqrt{5}", "x + 5", "5x", "4:05", "5/0", [5]])
def test_last_number_refuses_a_gold_that_is_not_one_number(gold):
    with pytest.raises(ValueError, match="Write"):
        last_number.column_checks["answer"](gold)
    with pytest.raises(ValueError, match="Write"):
        last_number(["5"], [gold])


@pytest.mark.parametrize(
    ("reward", "column", "usable", "unusable"),
    [
        (last_number, "answer", ["5 kg", "2 + 3 = 5"], ["unknown", True]),
        (exact_match, "answer", ["3,5", "007", True], [["a"], {"a": 1}, np.array([1, 2])]),
        (regex_match, "pattern", [r"\d+"], ["(", 7, ["a"]]),
        (valid_json, "schema", [{"type": "object"}, "{}"], ["{", {"type": "integr"}, 7]),
    ],
)
def test_cells_are_checked(reward, column, usable, unusable):
    for cell in [*usable, None, "", float("nan")]:
        reward.column_checks[column](cell)
    for cell in unusable:
        with pytest.raises(ValueError, match="Write"):
            reward.column_checks[column](cell)


def chat(content, **more):
    return [{"role": "assistant", "content": content, **more}]


@pytest.mark.parametrize("reward", [last_number, exact_match, math_answer, valid_json])
@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("7 times 8?", "<think>54?</think>\n56", 1),
        ("7 times 8?", "<think>56</think>", 0),
        ("7 times 8?", "<think>56", 0),
        ("7 times 8?", "56<think>or not", 0),
        ("7 times 8? <think>\n", "56", 0),
        ("7 times 8? <think>\n", "54?</think>56", 1),
        ("Think in <think> tags. 7 times 8?", "56", 1),
        ([], chat("It could be 54, or perhaps 56", thinking_opened=True), 0),
        ([], chat("56", thinking_opened=True), 0),
        ([], chat("54?</think>56", thinking_opened=True), 1),
        ([], chat("56", reasoning_content="that is 4 times 14"), 1),
        ([], chat("", reasoning_content="56"), 0),
    ],
)
def test_thinking_is_never_graded(reward, prompt, completion, expected):
    assert reward([completion], [{} if reward is valid_json else "56"], prompts=[prompt]) == [expected]


def test_tags_are_plain_text_to_a_pattern_and_inside_json():
    assert regex_match(["<think>a</think>b"], "^<think>a") == valid_json(['["<think>", "</think>"]']) == [1]


@pytest.mark.parametrize("told", [False, True])
def test_the_format_knows_when_the_prompt_opened_the_thinking(told):
    texts = ["a</think><answer>4</answer>", "<think>a</think><answer>4</answer>", "<answer>4</answer>"]
    assert think_answer_format(texts, told, prompts=["2 + 2? <think>"] * 3) == [1, 0, 0]
    assert think_answer_format([chat(text, thinking_opened=True) for text in texts], told) == [1, 0, 0]


def test_exact_match():
    completions, answers = [" Paris\n", "paris", "007", "7", "x"], ["Paris", "Paris", "007", "007", None]
    assert exact_match(completions, answers) == [1, 0, 1, 0, None]
    assert exact_match(completions, answers, ignore_case=True) == [1, 1, 1, 0, None]


def test_exact_match_keeps_as_text_what_is_more_than_its_value():
    assert exact_match(["3.1", "3.10", "2/4", "8/2", "$5", "07"], ["3.10", "3.1", "1/2", 4, 5, 7]) == [0] * 6
    assert exact_match(["3.10", "2.50", "2/4"], ["3.10", 2.5, "2/4"]) == [1] * 3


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
