import pytest

from grpo_lightning.rewards import last_number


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
