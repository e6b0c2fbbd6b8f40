import time
from pathlib import Path

import pytest

from grpo_lightning.rewards import math_answer, maths
from tests.ranks import on_ranks

WORKED = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18"


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So she makes $18.", WORKED, 1),
        ("9 eggs, so 9", WORKED, 0),
        ("#### 18", WORKED, 1),
        ("It takes 2 steps.\n#### 18 dollars\n", WORKED, 1),
        ("#### Step 18\nSo it is 17", WORKED, 0),
        (r"\boxed{18}, in 2 steps", WORKED, 1),
        (r"\boxed{18}, no, \boxed{17}", WORKED, 0),
        (r"\boxed{\$18.00}", WORKED, 1),
        (r"\boxed{18 \text{ dollars}}", WORKED, 1),
        (r"\boxed{17, 18}", WORKED, 0),
        ("<answer>18</answer> from 9", WORKED, 1),
        ("<answer>She makes 18 dollars.</answer>", WORKED, 1),
        (r"<think>\boxed{18}</think> 17", WORKED, 0),
        (r"<answer>\frac{1}{2}</answer>", 0.5, 1),
        (r"\boxed{\frac{2}{4}}", r"so $\boxed{\frac12}$", 1),
        ("It is 1/2", r"\frac{1}{2}", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        ("$1,250", "#### 1,250", 1),
        ("1250.0", 1250, 1),
        ("-5", 5, 0),
        ("-5", "#### -5", 1),
        ("0.00001", 1e-5, 1),
        ("0", 0, 1),
        ("7", "007", 1),
        ("no idea", 7, 0),
        ("3", "2*sqrt(3)", 0),
        ("<answer>sqrt(2)</answer>", 2, 0),
        ("<answer>It is 18</answer>", 18, 1),
        (r"<answer>She makes \$18.</answer>", 18, 1),
        (r"\boxed{yes}", "yes", 1),
        (r"So it is $\frac{1}{2}$.", 2, 0),
        (r"So it is $\frac{1}{2}$.", 0.5, 1),
        (r"So it is \( 2\sqrt{2} \)", r"\sqrt{8}", 1),
        (r"So it is \frac{3}{4}", 0.75, 1),
        ("$5 and $6", 6, 1),
        ("\N{MINUS SIGN}5", -5, 1),
        ("-$5", -5, 1),
        (r"1{,}250", 1250, 1),
        ("0", "0.0000001", 0),
        ("<think>perhaps 7", 7, 0),
        ("", 7, 0),
        (r"\boxed{", 7, 0),
        ("7", None, None),
        ("7", "", None),
    ],
)
def test_answers_in_their_usual_forms(text, answer, expected):
    assert math_answer([text, [{"role": "assistant", "content": text}]], [answer] * 2) == [expected] * 2


@pytest.mark.parametrize("text", [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{" + "(" * 5000 + "}", r"\boxed{" * 100_000])
def test_no_completion_hangs_it_or_spoils_the_next(text):
    start = time.monotonic()
    assert math_answer([text, "18"], [18, 18], seconds=0.5) == [0, 1]
    assert time.monotonic() - start < 60


def test_no_completion_is_run():
    code = f"__import__('pathlib').Path('{Path('ran').resolve()}').touch()"
    texts = [code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"<answer>${code}$</answer>", f"#### {code}"]
    assert math_answer(texts, ["123456.5"] * 5) == [0] * 5
    assert not Path("ran").exists()


def test_nor_is_a_name_in_a_sum_that_sympy_would_compile():
    maths._judge._stop()  # The next starts in this test's folder.
    series = r"\sum_{n=0}^{\infty}\frac{1+n\cdot\dot{(open(chr(82),chr(119)))}}{2^n}"
    assert math_answer([rf"\boxed{{{series}}}", rf"\boxed{{\{{{series}\}}}}"], [r"\sqrt{2}", 3]) == [0, 0]
    assert not Path("R").exists()


def test_forked_ranks_do_not_share_a_judge():
    assert math_answer(["1"], [1]) == [1]
    assert on_ranks(lambda: math_answer(["1", "2"] * 20, [1] * 40)) == [[1, 0] * 20] * 2
