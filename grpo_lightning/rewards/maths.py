"""A reward for the right answer to a maths problem."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo_lightning._common.arguments import require_number
from grpo_lightning.rewards.text import NUMBER, is_blank, text_of

PLAIN_NUMBER = re.compile(rf"{NUMBER.pattern}(?:/[0-9]+)?")
# Dollars enclose a formula only if it looks like one, because they are also money.
FORMULA = r"\$(?=[^$]{0,200}[\\^])[^$\n]{1,200}\$|\\\(.{1,200}?\\\)|-?\\(?:[dt]?frac|sqrt)(?:\{[^{}]{1,50}\}){1,2}"
VALUE = re.compile(f"{FORMULA}|{PLAIN_NUMBER.pattern}")
WORD = re.compile(r"(?<!\S)(?!(?:sqrt|sin|cos|tan|log|ln|exp|pi)\b)[a-zA-Z]{2,}(?=[.,:]?(?:\s|$))")
SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\,": "", "\\$": "", "-$": "-"}
BRACE = re.compile(r"\\.|[{}]")


def math_answer(completions: Sequence[Any], answer: Sequence[Any], seconds: float = 5.0) -> list[float | None]:
    r"""1 where math-verify finds a completion's answer equal to the `answer` column's, else 0.

    An answer is what is in the last `<answer>` tags, else in the last `\boxed{}`, else after `####` on the last line,
    else the last number or formula. One that takes more than `seconds` to compare scores 0. A row with no
    answer scores None.
    """
    require_number("seconds", seconds, above=0)
    scores: list[float | None] = []
    for completion, solution in zip(completions, answer, strict=True):
        text = _respelled(text_of(completion).rpartition("</think>")[2].partition("<think>")[0])
        expected, given = _expected(solution), _marked(text) or _last_value(text)
        scores.append(None if not expected else float(bool(given) and _judge.agrees(expected, given, seconds)))
    return scores


def _expected(solution: Any) -> str:
    if is_blank(solution):
        return ""
    text = format(Decimal(str(solution)), "f") if isinstance(solution, float) else _respelled(str(solution))
    return _marked(text) or _formula_or_number(text)


def _respelled(text: str) -> str:
    for unusual, usual in SPELLINGS.items():
        text = text.replace(unusual, usual)
    return text


def _marked(text: str) -> str:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, tagged = before.rpartition("<answer>")
    if opened and closed:
        return _boxed(tagged) or _formula_or_number(tagged)
    _, hashes, result = text.rstrip().rpartition("\n")[2].rpartition("####")
    return _boxed(text) or (_formula_or_number(result) if hashes else "")


def _boxed(text: str) -> str:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in BRACE.finditer(rest if opened else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return _without_separators(rest[: brace.start()].strip())
    return ""


def _formula_or_number(text: str) -> str:
    """math-verify would read prose as a product of letters."""
    in_prose = _last_value(text) if WORD.search(text) else ""
    return in_prose or _without_separators(text.strip().removesuffix(".").strip("$* "))


def _last_value(text: str) -> str:
    value = ["", *VALUE.findall(text)][-1]
    return _without_separators(value.strip("$").removeprefix("\\(").removesuffix("\\)"))


def _without_separators(text: str) -> str:
    return text.replace(",", "") if PLAIN_NUMBER.fullmatch(text) else text


class _Judge:
    """math-verify in a process of its own: nothing can interrupt SymPy inside 9^9^9^9, but a process can end."""

    _process: Any
    _lock: threading.Lock

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def agrees(self, expected: str, given: str, seconds: float) -> bool:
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
