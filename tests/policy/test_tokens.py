import pytest

from grpo_lightning.policy.tokens import decode_completion, encode_prompt, stop_token_ids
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
    assert [tiny.VOCABULARY[token] for token in encode_prompt(tiny.tokenizer(), prompt)] == expected.split()


def test_rewards_see_text_without_special_tokens():
    token_ids = [7, tiny.PAD, 8, tiny.EOS]
    assert decode_completion(tiny.tokenizer(), "?", token_ids) == "12"
    assert decode_completion(tiny.tokenizer(), tiny.chat("?"), token_ids) == [{"role": "assistant", "content": "12"}]


def test_a_chat_also_stops_where_its_template_ends_a_turn():
    model = tiny.model(eos_token_id=tiny.PAD)
    assert stop_token_ids(model, tiny.tokenizer(), chat=False) == {tiny.PAD, tiny.EOS}
    assert stop_token_ids(model, tiny.tokenizer(), chat=True) == {tiny.PAD, tiny.EOS, tiny.END}
