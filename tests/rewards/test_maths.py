import random
import time
from pathlib import Path

import numpy as np
import pytest

from grpo_lightning.rewards import exact_match, last_number, math_answer, maths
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


# Each gold answer, with completions that are right and completions that are wrong.
GRADES = [
    ("a^2 - ab + b^2", [r"\boxed{a^2-ab+b^2}", "It is a^2 - ab + b^2."], [r"\boxed{2}", "2", r"\boxed{a^2+ab+b^2}"]),
    ("x^2 + xy + y^2", [r"So we get $y^2 + xy + x^2$.", "<answer>x² + xy + y²</answer>"], ["It is 2"]),
    ("ab-1", [r"\boxed{ab - 1}", "It is ab-1."], [r"\boxed{-1}", r"\boxed{xy-1}"]),
    (r"2\pi rh", [r"\boxed{2\pi hr}"], [r"\boxed{2\pi}"]),
    (r"\frac{1}{2} bh", [r"\boxed{bh/2}"], [r"\boxed{\frac12}"]),
    ("2abcd", [], [r"\boxed{2}"]),
    ("3XY", [], [r"\boxed{3}"]),
    ("(n-1)!", [], [r"\boxed{n-1}"]),
    ("120", [r"\boxed{5!}", r"\boxed{120\text{ N}}", r"\boxed{120^\circ\text{C}}", r"\boxed{120 eggs a day}"], []),
    ("5!", [r"\boxed{120}"], [r"\boxed{5}"]),
    ("3 : 4", [r"\boxed{3:4}"], [r"\boxed{4}"]),
    (r"\text{June 20}", ["It is June 20.", "<answer>June 20</answer>"], [r"\boxed{\text{July 20}}", "20"]),
    ("5", [], [r"\boxed{\text{more than } 5}", r"\boxed{\text{not } 5}", r"\boxed{5 \text{ or more}}"]),
    ("x+1", ["\\boxed{x\n+1}"], []),
    (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", ["\\boxed{\\begin{pmatrix}\n1&2\\\\\n3&4\n\\end{pmatrix}}"], []),
    ("(100,200), (3,4)", [r"\boxed{(100, 200), (3, 4)}"], []),
    (r"2\sqrt{3}", [r"\boxed{2\sqrt{3}\text{ m}}"], [r"\boxed{\sqrt{3}}"]),
    (r"33\frac{1}{3}\%", [r"\boxed{\frac{100}{3}\%}"], [r"\boxed{33\%}"]),
    (r"7 \text{ a.m.}", [], [r"\boxed{7 \text{ p.m.}}"]),
    (r"\text{No}", [r"\boxed{no}"], [r"\boxed{on}"]),
    ("2ab", [r"\boxed{2ba}", r"\boxed{2 a b}"], [r"\boxed{2}", r"\boxed{2a}"]),
    ("a + b + c", [r"\boxed{c+b+a}", "The perimeter is $a+b+c$."], [r"\boxed{a+b+d}", r"\boxed{a+b}"]),
    (r"\pi r^2 h", [r"\boxed{h \pi r^2}"], [r"\boxed{\pi r^2}"]),
    ("20", ["20 T-shirts", "20GB", r"x \approx 20"], ["x >= 20", "x != 20", r"\boxed{3 or x=20}"]),
    ("So 2 + 3 = 5", ["5", "3x = 15\nx = 5", "2 cows + 3 cows = 5 cows"], ["3"]),
    ("3t", [r"\boxed{3 t}"], [r"\boxed{3}", r"\boxed{3s}"]),
    ("2m", [r"\boxed{2 m}", r"\boxed{m+m}"], [r"\boxed{2}"]),
    (
        "2",
        ["It is 2m long.", r"\boxed{x=2}"],
        [r"\boxed{2ab}", r"\boxed{2t}", "It is 2x.", "It is x^2", "It is 1/2", "x > 2"],
    ),
    (
        r"5\sqrt{2}",
        [r"The length is 5\sqrt{2}", "It is 5√2 cm.", "It is 5*sqrt(2)", r"$\sqrt{50} \approx 7.07$"],
        ["5"],
    ),
    (r"\sqrt{2}", [r"\boxed{1.414214}"], [r"The length is 5\sqrt{2}", r"It is 1 + \sqrt{2}", r"\boxed{1.41}"]),
    (r"\frac{\pi}{2}", ["It is π/2.", "pi/2", r"\[ \dfrac{\pi}{2} \]"], ["2", r"\boxed{\pi}"]),
    (
        "13",
        [r"\boxed{12}. No, wait: \boxed{13}", r"\boxed{13} \boxed{13}", "**13**", "It is 13!"],
        [
            *(
                "<answer>11 or 12 or 13</answer>",
                "11 or 12 or 13",
                "It is 11, 12 or 13.",
                "12, or maybe 13",
                "11 12 13",
            ),
            *(
                r"\boxed{12} or \boxed{13}",
                r"$\boxed{12}$, $\boxed{13}$",
                r"\boxed{13 \text{ or maybe } 14 \text{ cm}}",
            ),
            *("<answer>12</answer><answer>13</answer>", "#### 12 or 13", "12 eggs or 13 eggs"),
            *(r"\boxed{6 7}", r"\boxed{6(7)}", "What is 6 + 7?", r"\boxed{13.0000001}", r"\boxed{\pm 13}"),
        ],
    ),
    ("60", ["1 hour or 60 minutes", "6 x 10 = 60", "30 + 30 = 60\n60", "$60/day", "(so 60)", "a 60-year-old"], ["-60"]),
    ("3 or 4", [r"\boxed{4, 3}", r"$x = \boxed{3}$ or $x = \boxed{4}$", "So x = 3 or x = 4."], ["4", "3 or 4 or 5"]),
    (r"1 \pm \sqrt{2}", [r"\boxed{1-\sqrt2, 1+\sqrt2}"], [r"\boxed{1+\sqrt{2}}"]),
    ("(3, -1)", [r"\boxed{\left(3,-1\right)}", "The point is (3, -1).", r"\boxed{(x,y)=(3,-1)}"], ["(-1, 3)", "-1"]),
    ("[1,100]", [r"\boxed{[1, 100]}", r"\boxed{1 \le x \le 100}"], [r"\boxed{[1,100)}", r"\boxed{1100}"]),
    (r"(-\infty, 1) \cup (2, \infty)", [r"So $x \in (-\infty,1) \cup (2,\infty)$."], [r"\boxed{(2, \infty)}"]),
    (r"\{1, 2, 3\}", [r"\boxed{\{3,2,1\}}", "They are 1, 2, and 3."], [r"\boxed{\{1,2\}}", "3"]),
    ("y = 2x + 1", [r"\boxed{y=1+2x}", "The line is y = 2x + 1."], [r"\boxed{y=2x-1}", "1"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\2.0\end{pmatrix}}"], [r"\boxed{2}"]),
    (r"5 \text{ cm}^2", ["5", r"\boxed{5\,\mathrm{cm}^2}", "It is 5 cm²."], ["2"]),
    (r"12.5\%", ["12.5%", r"\boxed{12.5}", r"\boxed{\frac18}", "0.125 or 12.5%"], [r"\boxed{0.125\%}", "12%"]),
    (r"30^\circ", ["30°", r"\boxed{30}", "It is 30 degrees.", r"\boxed{30^{\circ}}"], ["60°"]),
    (r"\$1,\!250.50", ["€1250.5", "1 250.50", r"\boxed{1\,250.5}"], ["250.50"]),
    (r"1\frac{1}{2}", ["It is 1 1/2 cups.", "1.5", r"\boxed{3/2}", "1½"], ["1/2", "1"]),
    (r"0.\overline{3}", [], ["0.3", "3"]),
    (r"\frac13", ["0.333333"], ["0.33"]),
    (
        r"\text{(B)}",
        [r"\boxed{B}", "The answer is (B).", r"\boxed{\textbf{(B) } 12}"],
        ["A", "(A) or (B)", r"\boxed{B, C}"],
    ),
    (r"\textbf{(B)}\ 12", [r"\boxed{B}", r"\boxed{12}"], [r"\boxed{(C) 12}", r"\boxed{C}"]),
    (r"\text{Evelyn}", [r"\boxed{evelyn}", "After 3 laps, the answer is **Evelyn**."], [r"\boxed{Evenly}"]),
    ("no solution", [r"\boxed{\text{No solution}}"], [r"\boxed{0}"]),
    (r"4:30 \text{ p.m.}", [r"\boxed{4:30}", "At 4:30 PM."], [r"\boxed{2:15}", "4:30 a.m.", "30"]),
    ("1011_2", [r"\boxed{1011_{2}}", r"\boxed{1011}"], [r"\boxed{1011_3}"]),
    ("1e-05", ["0.00001", r"\boxed{10^{-5}}", r"It is 1 \times 10^{-5}.", "1E-5"], ["5", "-5", "0", "1e-06"]),
    (r"\frac{1}{3^{60}}", [r"\boxed{3^{-60}}"], [r"\boxed{\frac{1}{3^{61}}}", r"\boxed{0}", r"\boxed{0.0}"]),
    (r"(\frac{1}{2004!}, 1)", [r"\boxed{(1/2004!, 1)}"], [r"\boxed{(\frac{1}{2005!}, 1)}"]),
    ("2^{200}", [r"\boxed{4^{100}}", str(2**200)], [r"\boxed{2^{200}+1}", str(2**200 + 1)]),
    ("0.1234567", ["0.123457"], ["0.12346"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    (np.float32(0.1), [r"\boxed{\frac{1}{10}}", "1/10 or 0.1"], ["1"]),
    (True, [r"\boxed{\text{true}}"], ["False", "1"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), GRADES, ids=[str(row[0]) for row in GRADES])
def test_right_answers_are_paid_and_wrong_ones_are_not(gold, right, wrong):
    math_answer.column_checks["answer"](gold)
    expected = dict.fromkeys([str(gold), rf"\boxed{{{gold!s}}}", *right], 1) | dict.fromkeys(wrong, 0)
    assert dict(zip(expected, math_answer(list(expected), [gold] * len(expected)), strict=True)) == expected


NUMBERS = ["N", "-N", "N.25", "0.0000000N", "N/997", "Ne-07", "NE+20", "N,000", "N 000", "\N{MINUS SIGN}N", "N 1/2"]
FORMULAS = [
    *(r"N\sqrt{M}", r"\frac{N\pi}{M}", r"\frac{1}{M^{N}}", "M^{N} + 1", "x^2 + Nxy + My^2", "Nab", "Ma + Nb + c"),
    *("(M, N)", r"[-M, N)", r"\{-M, N\}", "-M or N", r"N \text{ cm}", r"N\%", r"N^\circ", "y = Mx + N", "M + Ni"),
]


@pytest.mark.parametrize("seed", range(3))
def test_any_gold_scores_1_against_itself_and_0_against_a_changed_one(seed):
    draw = random.Random(seed)
    for shape in NUMBERS + FORMULAS:
        number, other = draw.sample(range(2, 99), 2)
        gold, changed = (shape.replace("N", str(n)).replace("M", str(other)) for n in (number, number + 1))
        frame = draw.choice(
            [r"So $\boxed{@}$.", "<answer>@</answer>", "It takes 2 steps.\n#### @", "The answer is $@$."]
        )
        texts = [frame.replace("@", gold), frame.replace("@", changed)]
        assert math_answer(texts, [gold] * 2) == [1, 0], texts
        assert exact_match([gold, changed], [gold] * 2) == [1, 0], gold
        assert shape in FORMULAS or last_number(texts, [gold] * 2) == [1, 0], texts


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        *(
            (gold, "ambiguous")
            for gold in ("3,5", "0,125", "1.000,50", "#### 3,5", "3,5 kg", "Es sind 3,5 Meter.", "3{,}5")
        ),
        *((gold, "cannot be read") for gold in (r"\frac{1}{2", "1 +", "???", "so\n####")),
        (["3", "4"], "not a list"),
        ("<think>7", "only thinking"),
    ],
)
def test_an_unusable_gold_is_refused(gold, reason):
    with pytest.raises(ValueError, match=reason):
        math_answer.column_checks["answer"](gold)
    with pytest.raises(ValueError, match=reason):
        math_answer([str(gold)], [gold])


def test_numbers_never_reach_the_judge(monkeypatch):
    monkeypatch.setattr(maths, "_judge", None)
    for gold in (7, -0.5, np.int64(7), "4.0", "1,250", "1e-05", "1/2", WORKED, None, "", float("nan")):
        math_answer.column_checks["answer"](gold)
    assert math_answer(["It is 18.", "17"], [WORKED] * 2) == [1, 0]


@pytest.mark.parametrize(
    "piece",
    ["1", "1 ", "1,", "111,", " ", "(", ",", "$", "a", "a ", "1 or ", "<answer>", r"\boxed{1}", r"\text{", "1.", "\\"],
)
def test_a_long_completion_is_read_in_linear_time(piece):
    def seconds(length):
        text, start = piece * (length // len(piece)) + "1", time.process_time()
        for reward in (math_answer, last_number, exact_match):
            reward([text, rf"\boxed{{{text}}}"], [7, 7])
        return time.process_time() - start

    assert seconds(32_000) < 24 * seconds(4_000) + 0.2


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
