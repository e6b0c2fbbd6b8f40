import pytest
from tokenizers.processors import TemplateProcessing

from grpo_lightning.policy.chat_template import ChatTemplate
from grpo_lightning.policy.tokens import encode_prompt, stop_token_ids
from tests import tiny


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("12", "<bos> 1 2"),
        ("<bos>12", "<bos> 1 2"),
        (tiny.chat("12"), "<bos> <user> 1 2 <end> <assistant>"),
    ],
)
def test_a_prompt_has_one_bos(prompt, expected):
    assert [
        tiny.VOCABULARY[token] for token in encode_prompt(ChatTemplate(tiny.tokenizer()), prompt)
    ] == expected.split()


def test_a_plain_prompt_gets_no_end_token_but_keeps_its_own():
    tokenizer, ends = tiny.tokenizer(), [("<bos>", tiny.BOS), ("<eos>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A <eos>", special_tokens=ends)
    for prompt in ("3+4", "3<eos>"):
        assert tokenizer.decode(encode_prompt(ChatTemplate(tokenizer), prompt)) == f"<bos>{prompt}"


def test_a_chat_also_stops_where_its_template_ends_a_turn():
    model = tiny.model(eos_token_id=tiny.PAD)
    assert stop_token_ids(model, ChatTemplate(tiny.tokenizer()), chat=False) == {tiny.PAD, tiny.EOS}
    assert stop_token_ids(model, ChatTemplate(tiny.tokenizer()), chat=True) == {tiny.PAD, tiny.EOS, tiny.END}
