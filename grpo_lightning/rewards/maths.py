"""A reward for the right answer to a maths problem."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import regex

from grpo_lightning._common.arguments import require_number
from grpo_lightning.rewards.final_answer import HAS_VALUE, Answer, final_answer, parts_of
from grpo_lightning.rewards.text import (
    NUMBER,
    answer_in,
    column_checks,
    is_plain,
    refuse_decimal_comma,
    value_of,
    without_thinking,
)

SECONDS_TO_READ = 30.0
# As formulas, "silent" would equal "listen", and 4:30 would equal 2:15.
WORDS_OR_TIME = regex.compile(r"\p{L}[\p{L} ,'-]{2,}\p{L}(?<=\p{L}{3}.*)|[^\p{ASCII}\P{L}]+|\d\d?:[0-5]\d")
SUM_OR_PRODUCT = regex.compile(r"[-\d.( ]++(?:(?:[-+*x]|\\times|\\div)[\d.() ]++)++|[\d. ]++-[\d. ]++")


def _check_answer(cell: Any) -> None:
    if not is_plain(cell) and (text := answer_in(cell)):
        _expected(text)


@column_checks(answer=_check_answer)
def math_answer(
    completions: Sequence[Any], answer: Sequence[Any], seconds: float = 5.0, *, prompts: Sequence[Any] | None = None
) -> list[float | None]:
    r"""1 where a completion's answer equals the `answer` column's mathematically, else 0.

    An answer is what follows the thinking: in the last `<answer>` tags, else in the last `\boxed{}`, else after `####`
    on the last line, else the last number or formula. One that takes more than `seconds` to compare scores 0. A row
    with no answer scores None, and one whose answer is unreadable or ambiguous raises a ValueError.
    """
    require_number("seconds", seconds, above=0)
    return [
        float(_is_right(text, solution, seconds)) if solution else None
        for text, solution in zip(without_thinking(completions, prompts), map(answer_in, answer), strict=True)
    ]


@lru_cache(maxsize=1024)
def _expected(solution: str) -> tuple[str, Answer]:
    written, _ = final_answer(solution)
    if SUM_OR_PRODUCT.fullmatch(written.partition("=")[0]):
        written = written.rpartition("=")[2].strip()
    refuse_decimal_comma(written)
    expected = parts_of(written)
    needs_no_judge = expected.choice or NUMBER.fullmatch(written) or WORDS_OR_TIME.fullmatch(expected.formula)
    if not (needs_no_judge or _judge.ask(expected.formula, None, SECONDS_TO_READ)):
        raise ValueError(
            f"Its answer, `{written[:80]}`, cannot be read as a number, a formula or words. Write it in LaTeX, and put"
            " it in `\\boxed{}` if other text surrounds it."
        )
    return written, expected


def _is_right(text: str, solution: str, seconds: float) -> bool:
    gold, expected = _expected(solution)
    if text.strip() == solution:
        return True
    written, is_marked = final_answer(text, gold)
    is_number = NUMBER.fullmatch(expected.formula)
    if "=" not in gold:
        written = _result_of(written, is_rounded=is_plain(expected.formula))
    given = parts_of(written, letters_are_units=bool(is_number))
    pairs = (expected.choice, given.choice), (expected.unit, given.unit)
    if any(all(pair) and pair[0] != pair[1] for pair in pairs):
        return False
    if expected.choice and given.choice and not (expected.formula and given.formula):
        return True
    if is_number and not is_marked and SUM_OR_PRODUCT.fullmatch(given.formula):
        return False  # It may only repeat the question.
    if gold.replace(" ", "") == written.replace(" ", "") and given.unit:
        return True  # The m of 2 m was a variable, as in 2m.
    return _are_equal(expected.formula or expected.choice, given.formula or given.choice, seconds)


def _result_of(calculation: str, is_rounded: bool) -> str:
    r"""The b of `a = b \approx c`, or its c. The steps before it need not be readable."""
    *steps, result = regex.split(r"=|\\approx", calculation)
    if regex.search(r",(?!\d{3})", regex.sub(r"\([^()]*\)", "", "".join(steps))):
        return calculation  # It is a list, and each of its entries counts.
    is_exact_before = not is_rounded and calculation.removesuffix(result).endswith(r"\approx")
    is_name = regex.fullmatch(r" ?[a-zA-Z]", result) and steps and is_plain(steps[-1].strip())  # As in 20 = x.
    return (steps[-1] if (is_exact_before and HAS_VALUE.search(steps[-1])) or is_name else result).strip()


def _are_equal(expected: str, given: str, seconds: float) -> bool:
    if WORDS_OR_TIME.fullmatch(expected) and WORDS_OR_TIME.fullmatch(given):
        return expected.casefold().replace(" ", "").lstrip("0") == given.casefold().replace(" ", "").lstrip("0")
    numbers = [NUMBER.fullmatch(formula) for formula in (expected, given)]
    if all(numbers) and not regex.search(r"\.\d{6}", f"{expected} {given}"):  # Longer decimals may be rounded.
        return value_of(numbers[0]) == value_of(numbers[1])
    return bool(given) and (given == expected or _judge.ask(expected, given, seconds))


class _Judge:
    """math-verify in a process of its own: nothing can interrupt SymPy inside 9^9^9^9, but a process can end."""

    _process: Any
    _lock: threading.Lock

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def ask(self, expected: str, given: str | None, seconds: float) -> bool:
        """Whether the two are equal or, with nothing given, whether the expected one can be read."""
        with self._lock:
            # Put back only once it has answered, so that an interrupted question never gets the next one's answer.
            process, self._process = self._process, None
            if process is None or process.poll() is not None:
                process = self._start()
            print(json.dumps([expected, given, seconds]), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                self._process = process
                return json.loads(reply)
            process.communicate()
            return False

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def _forget(self) -> None:
        self._process = None
        self._lock = threading.Lock()

    def _start(self) -> Any:
        if find_spec("math_verify") is None:
            raise ImportError("`math_answer` needs math-verify. Install it with `pip install math-verify`.")
        command = [sys.executable, "-P", str(Path(__file__).with_name("_math_judge.py"))]
        process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if not process.stdout.readline():
            raise RuntimeError("math-verify did not start. Its own error is above.")
        return process


_judge = _Judge()
