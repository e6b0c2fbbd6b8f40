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
from grpo_lightning.rewards.final_answer import final_answer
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
LONGEST_ANSWER = 1000
# Answers that are compared as text.
# As formulas, "silent" would equal "listen", 4:30 would equal 2:15, and 11_2 would equal 11_3.
TEXT = regex.compile(
    r"(?i:no)|\p{L}{3,}+(?:[ ,'-]++[\p{L}\d]++)*+|[\p{L}\d ,'-]+ \p{L}{3,}+[\p{L}\d ,'-]*+|[^\p{ASCII}\P{L}]++"
    r"|\d\d?(?::[0-5]\d(?: [ap]\.m)?| [ap]\.m)|\d[\dA-F.]*+_\{?\d++\}?|\d*+\.\d*+\\overline\{\d++\}"
)
CHOICE = regex.compile(r"\(? ?([A-E]) ?(?:\)(?! ?(?:or|and|[-+*/^,]\D))(?!.*\b[A-E]\)) ?(.*))?")
# After a plain number and a space, these letters are units, not variables. A percent sign is optional too.
UNIT = regex.compile(r"(?<=[\d}])(?: (?:[mgshlL]|m/s)(?:\^[23])?| ?\\?%)$")


def _check_answer(cell: Any) -> None:
    if not is_plain(cell) and (text := answer_in(cell)):
        _expected(text)


@column_checks(answer=_check_answer)
def math_answer(
    completions: Sequence[Any], answer: Sequence[Any], seconds: float = 5.0, *, prompts: Sequence[Any] | None = None
) -> list[float | None]:
    r"""Score 1 if a completion's final answer is mathematically equal to the expected answer, and 0 otherwise.

    Only the text after `</think>` is read. The final answer is the first of these that exists: the content of the last
    `<answer>` tags, the content of the last `\boxed{}`, the text after `####` on the last line, or the last number or
    formula. The expected answer is read in the same way, so it can be a whole worked solution.

    ```python
    math_answer([r"So it is \boxed{\sqrt{50}}."], answer=[r"5\sqrt{2}"])  # [1.0]
    ```

    Args:
        completions: The completions, as strings or as lists of messages.
        answer: The expected answer of each completion.
        seconds: The time limit for one comparison. A comparison that takes longer scores 0.
        prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.

    Returns:
        One score per completion, or None where the expected answer is blank.

    Raises:
        ValueError: If an expected answer is ambiguous or cannot be parsed.
    """
    require_number("seconds", seconds, above=0)
    return [
        float(_is_right(text, solution, seconds)) if solution else None
        for text, solution in zip(without_thinking(completions, prompts), map(answer_in, answer), strict=True)
    ]


@lru_cache(maxsize=1024)
def _expected(solution: str) -> str:
    refuse_decimal_comma(gold := final_answer(solution))
    if not regex.search(r"\p{L}", gold):
        gold = gold.rpartition("=")[2].strip()  # Keep only the result of a calculation.
    is_simple = any(pattern.fullmatch(gold) for pattern in (NUMBER, TEXT, CHOICE))
    if not (is_simple or _judge.ask(UNIT.sub("", gold), None, SECONDS_TO_READ)):
        raise ValueError(
            f"The answer, `{gold[:80]}`, cannot be read as a number, a formula or words. Write it in LaTeX, and put"
            " it in `\\boxed{}` if other text surrounds it."
        )
    return gold


def _is_right(text: str, solution: str, seconds: float) -> bool:
    gold = _expected(solution)
    given = final_answer(text, gold)
    if text.strip() == solution or given == gold:
        return True
    if not given or len(given) > LONGEST_ANSWER:
        return False
    if "=" not in gold and "," not in regex.sub(r"\([^()]*\)", "", given):
        # From a = b \approx c, take b, or c if a plain number is expected. The earlier steps need not parse.
        given = given.rpartition("=")[2]
        given = (given.split(r"\approx")[-1 if is_plain(gold) else 0] or given).strip()
    if all(choices := [CHOICE.fullmatch(side) for side in (gold, given)]):
        return choices[0][1] == choices[1][1]
    gold, given = ((choice and choice[2]) or side for choice, side in zip(choices, (gold, given), strict=True))
    if TEXT.fullmatch(gold) and ("_" not in gold or "_" in given):
        return len({regex.sub(r"(?<=:\d\d) p\.m|[ {}]", "", side.casefold()) for side in (gold, given)}) == 1
    numbers = [NUMBER.fullmatch(UNIT.sub("", side)) for side in (gold, regex.sub(r"(?<=\d)(?=[mg]$)", " ", given))]
    if all(numbers) and value_of(numbers[0]) == value_of(numbers[1]):
        return True
    if all(numbers) and not regex.search(r"%|\.\d{6}", f"{gold} {given}"):  # Rounding needs six decimal places.
        return False
    pairs = dict.fromkeys([(gold, given), (regex.sub(r" ?\\?%$", "", gold), regex.sub(r" ?\\?%$", "", given))])
    return any(_judge.ask(*pair, seconds) for pair in pairs)


class _Judge:
    """Runs math-verify in a subprocess. SymPy cannot be interrupted inside 9^9^9^9, but a process can be ended."""

    _process: Any
    _lock: threading.Lock

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def ask(self, expected: str, given: str | None, seconds: float) -> bool:
        """Whether `given` equals `expected`. If `given` is None, whether `expected` can be parsed."""
        with self._lock:
            # Reuse the process only after it has replied, so that an unread reply is never taken for a later one.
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
            raise RuntimeError("math-verify did not start. Its error is printed above.")
        return process


_judge = _Judge()
