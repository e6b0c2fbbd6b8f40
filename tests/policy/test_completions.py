"""Rewards see what the model wrote."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_lightning import Reward, RewardModel
from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.completions import CompletionReader
from grpo_lightning.rewards import last_number, math_answer, regex_match, think_answer_format
from tests import tiny
from tests.chats import SHAPES, assistant, talk, template, tokenizer, user

ROWS = [{"prompt": [user("4 times 9?")], "answer": "36"}]
START = {"defaults": {"role": "assistant"}, "start_anchor": "<open>assistant\n"}
CALLS = {"open": "<call>", "close": "</call>", "content": "json"}
# As Gemma 4 writes, and as gpt-oss does.
ASIDE = {
    "reasoning_content": {"open": "<aside>", "close": "</aside>"},
    "content": {"close": "<shut>"},
    "tool_calls": CALLS,
}
LANES = {
    "thinking": {"open": "<lane>analysis<body>", "close": "<shut>"},
    "content": {"open": "<lane>final<body>", "close": "<over>", "optional": False},
}


def test_only_what_frames_a_text_or_a_turn_is_left_out():
    reader = CompletionReader(ChatTemplate(tiny.tokenizer()), frozenset({tiny.EOS}))
    token_ids = [7, tiny.PAD, tiny.VOCABULARY.index("<user>"), 8, tiny.EOS]
    assert reader.read("?", [tiny.BOS], token_ids) == "12"
    assert reader.read(tiny.chat("?"), [tiny.BOS], token_ids) == [assistant("12")]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_tags_that_are_special_tokens_stay(opening):
    words = tokenizer(template(opening=opening), special=["<think>", "</think>", "<answer>", "</answer>"])
    text = "<think>" * (not opening) + "add them</think><answer>5</answer>"
    run = talk(words, [[user("2 + 3?")]], f"{text}<shut>", [think_answer_format])
    assert (run.completion[0]["content"], run.score("think_answer_format")) == (text, 1)


@pytest.mark.parametrize(
    ("source", "fields", "text", "expected"),
    [
        (template(), ASIDE, "<aside>4 times 9</aside>36<shut>", {"reasoning_content": "4 times 9", "content": "36"}),
        (template(), ASIDE, "<aside>it may be 36", {"reasoning_content": "it may be 36", "content": ""}),
        (template(), ASIDE, "12<aside>no</aside>36<shut>", {"reasoning_content": "no", "content": "12\n36"}),
        (template(), ASIDE, "36<eos>", {"content": "36"}),
        (template(), ASIDE, "<call>{ 36<shut>", {"content": "<call>{ 36"}),
        (template(opening="<aside>"), ASIDE, "9</aside>36<shut>", {"reasoning_content": "9", "content": "36"}),
        (template().replace("<open>assistant", "Answer:"), ASIDE, "36<shut>", {"content": "36"}),
        (
            SHAPES["gpt-oss"],
            LANES,
            "<lane>analysis<body>4 times 9<shut><open>assistant<lane>final<body>36<over>",
            {"thinking": "4 times 9", "content": "36"},
        ),
        (SHAPES["gpt-oss"], LANES, "<lane>analysis<body>it may be 36", {"thinking": "it may be 36", "content": ""}),
    ],
)
def test_a_response_template_parts_thinking_and_answer(source, fields, text, expected):
    run = talk(tokenizer(source, response_template=START | {"fields": fields}), ROWS, text, [last_number])
    assert run.completion == [{"role": "assistant"} | expected]
    assert run.score("last_number") == bool(expected["content"])


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("<think>a</think><answer>36</answer>", (1, 1, 1)),
        ("<think></think><answer>36</answer>", (1, 1, 1)),
        ("<answer>36</answer><think>a</think>", (0, 1, 0)),
        ("<think>a</think>36<think>wait, maybe", (0, 1, 0)),
        ("<answer>36</answer>", (0, 0, 1)),
    ],
)
def test_format_rewards_still_see_where_the_thinking_stood(text, scores):
    fields = ASIDE | {"reasoning_content": {"open": "<think>", "close": "</think>"}}
    rewards = [think_answer_format, Reward(regex_match, kwargs={"pattern": "<think>.*</think>"}), last_number]
    run = talk(tokenizer(response_template=START | {"fields": fields}), ROWS, f"{text}<shut>", rewards)
    assert tuple(map(run.score, ("think_answer_format", "regex_match", "last_number"))) == scores


def test_a_prefill_is_not_part_of_a_parsed_completion():
    words = tokenizer(response_template=START | {"fields": ASIDE})
    assert talk(words, [{"prompt": [user("?"), assistant("It is")]}], " 36<shut>").completion == [assistant(" 36")]


@pytest.mark.parametrize(("text", "score"), [("It could be 34, or perhaps 36", 0), ("34?</think>36<shut>", 1)])
@pytest.mark.parametrize(
    ("opening", "prompt"),
    [
        ("<think>\n", [user("?")]),
        ("", [user("?"), assistant("<think>Let me see, and take my time")]),
        ("", "? <think>"),
    ],
)
def test_thinking_that_the_prompt_opened_is_never_paid(opening, prompt, text, score):
    run = talk(tokenizer(template(opening=opening)), [{"prompt": prompt, "answer": 36}], text, [math_answer])
    assert run.score("math_answer") == score


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_continuation_keeps_its_first_space(is_chat):
    pieces = ["<unk>", "<eos>", "▁", "a", "b", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    source = "{% for m in messages %}{{ m.content }}{{ 'b' if m.role == 'user' else '<eos>' }}{% endfor %}"
    words = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=source)
    judge, prompt = tiny.classifier().eval(), [user("a"), assistant("a")] if is_chat else "a"
    with torch.no_grad():
        expected = judge(torch.tensor([words.encode("aba b<eos>" if is_chat else "a b")])).logits.item()
    run = talk(words, [{"prompt": prompt}], "b<eos>", [RewardModel(judge, words, name="judge")])
    assert run.completion == ([assistant(" b")] if is_chat else " b")
    assert run.score("judge") == pytest.approx(expected, abs=1e-5)
