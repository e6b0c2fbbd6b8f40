"""Compares a pair of formulas for each line of its input. It runs as a script, and so never imports torch."""

import faulthandler
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from decimal import Context, Decimal
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from math_verify import LatexExtractionConfig, grader, parse, verify

# Units are gone by now, and math-verify would take the end of a + b + c for one.
LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
# A decimal with at least this many places and digits may be a rounded one.
ROUNDED_PLACES, ROUNDED_DIGITS = 6, 4
loosely_equal = grader.sympy_numeric_eq


def read(formula: str) -> Any:
    """As LaTeX alone, or None. math-verify's other reader hands text to SymPy's `eval`."""
    found = parse(rf"\boxed{{{formula}}}", [LATEX], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found and formula.count("{") == formula.count("}") else None


def forbid_generated_code(event: str, arguments: tuple[Any, ...]) -> None:
    """SymPy evaluates some sums by writing them as Python, names and all, and a formula can spell any name."""
    if event == "compile" and "lambdify" in str(arguments[1]) and not str(arguments[1]).endswith(".py"):
        raise NotImplementedError


def numerically_equal(first: Any, second: Any, *precision: int) -> bool:
    """Replaces math-verify's own, for which all tiny numbers are equal. What fails here is still tried symbolically."""
    if first.is_Matrix and second.is_Matrix:
        return loosely_equal(first, second, *precision)  # It comes back here for each entry.
    bare = [grader.get_pct_val(side, side) for side in (first, second)]
    if (bare[0] is first) != (bare[1] is second) and numerically_equal(*bare):
        return True  # 50% is 0.5, and is also the 50 that answers "what percentage".
    (first, first_error), (second, second_error) = exact(first), exact(second)
    difference = first - second
    if difference == 0 or not difference.is_number:
        return bool(difference == 0)
    tolerance = max(first_error * abs(first), second_error * abs(second))
    if not (tolerance or difference.is_Rational):
        tolerance = abs(first) / 10**50
    return bool(abs(difference.evalf(60)) < tolerance.evalf(60) * 0.999)


def exact(formula: Any) -> tuple[Any, Any]:
    """With its decimals as fractions, and the share of its value by which their rounding may have changed it."""
    fractions, error = {}, grader.Integer(0)
    for number in formula.atoms(grader.Float):
        decimal = Decimal(str(number))
        _, digits, exponent = decimal.normalize(Context(prec=15)).as_tuple()
        fractions[number] = grader.Rational(*decimal.as_integer_ratio())
        if -int(exponent) >= ROUNDED_PLACES and len(digits) >= ROUNDED_DIGITS:
            error = max(error, grader.Integer(10) ** exponent / abs(fractions[number]))
        elif len(decimal.as_tuple().digits) > 15 and abs(decimal) < 10**9:
            error = max(error, grader.Rational(1, 10**15))  # A float's own noise, as in 0.30000000000000004.
    return formula.xreplace(fractions).doit(), error


def as_union(answer: Any) -> Any:
    """math-verify reads x < 1 or x > 2 as a list, which equals no union of intervals."""
    if isinstance(answer, grader.FiniteSet) and all(one.is_Relational and not one.is_Equality for one in answer.args):
        with suppress(Exception):
            return reduce(or_, (one.as_set() for one in answer.args))
    return answer


def agree(expected: str, given: str | None) -> bool:
    gold = read(expected)
    if gold is None or given is None:
        return gold is not None
    answer = read(given)
    if isinstance(gold, grader.FiniteSet) != isinstance(answer, grader.FiniteSet):
        gold, answer = as_union(gold), as_union(answer)
    # One value that is written in several ways is no list of guesses.
    ways = answer.args if isinstance(answer, grader.FiniteSet) and not isinstance(gold, grader.Set) else ()
    return answer is not None and any(
        all(verify(gold, one, allow_set_relation_comp=True, timeout_seconds=None) for one in group)
        for group in ([answer], ways)
        if group
    )


def main() -> None:
    # These reach the whole process group, and the trainer may still finish its step. Its exit ends the input.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.disable()
    sys.addaudithook(forbid_generated_code)
    grader.sympy_numeric_eq = numerically_equal
    replies, sys.stdout = sys.stdout, sys.stderr
    agree(r"\frac{1}{2}", "0.5")  # The first use is slow, and is not on the clock.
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
