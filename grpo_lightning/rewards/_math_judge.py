"""Compares two formulas for each line of stdin. It runs as a script, so that it does not import torch."""

import faulthandler
import json
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import FiniteSet, Float, Interval, Set, Tuple, UnevaluatedExpr

# The caller has removed units. math-verify's unit removal would mistake the c of a + b + c for a unit.
LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
# Decimals are compared to six significant digits.
DECIMAL_TOLERANCE = 5e-6


def read(formula: str) -> Any:
    """Parse `formula` as LaTeX, or return None. math-verify's other parser is unsafe: it passes text to `eval`."""
    found = parse(rf"\boxed{{{formula}}}", [LATEX], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found and formula.count("{") == formula.count("}") else None


def forbid_generated_code(event: str, arguments: tuple[Any, ...]) -> None:
    """Stop SymPy from compiling a sum to Python. The code would include names that the formula's author chose."""
    if event == "compile" and "lambdify" in str(arguments[1]) and not str(arguments[1]).endswith(".py"):
        raise NotImplementedError


def are_apart(first: Any, second: Any) -> bool:
    """Whether two numbers differ. math-verify equates all tiny numbers, and huge numbers that are nearly equal."""
    if isinstance(first, Tuple | Interval) and isinstance(second, Tuple | Interval):
        return any(map(are_apart, first.args[:2], second.args[:2]))
    if not all(getattr(side, "is_number", False) and not side.has(UnevaluatedExpr) for side in (first, second)):
        return False  # math-verify is reliable for formulas with variables, and for percentages.
    first, second = first.doit(), second.doit()
    tolerance = DECIMAL_TOLERANCE if first.has(Float) or second.has(Float) else 0
    if first == second or (first.is_Rational and second.is_Rational):
        return bool(first != second)
    return bool(abs((first - second).evalf(60)) > (tolerance or 1e-50) * abs(first.evalf(60)))


def agree(expected: str, given: str | None) -> bool:
    if (gold := read(expected)) is None or given is None:
        return gold is not None
    if (answer := read(given)) is None:
        return False
    # One value that is written in several ways, as in 1/2 or 0.5, is not a list of guesses.
    ways = answer.args if isinstance(answer, FiniteSet) and not isinstance(gold, Set) else ()
    options = {"allow_set_relation_comp": True, "timeout_seconds": None}
    return all(verify(gold, one, **options) and not are_apart(gold, one) for one in ways or [answer])


def main() -> None:
    # These signals reach the whole process group, but the trainer may need this process to finish its step.
    # This process ends when the trainer exits and stdin closes.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.disable()
    sys.addaudithook(forbid_generated_code)
    replies, sys.stdout = sys.stdout, sys.stderr
    agree(r"\frac{1}{2}", "0.5")  # The first comparison is slow, so it runs before any time limit applies.
    print("ready", file=replies, flush=True)
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            expected, given, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            agrees = agree(expected, given)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(agrees), file=replies, flush=True)


if __name__ == "__main__":
    main()
