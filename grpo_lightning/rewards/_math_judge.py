"""Compares a pair of formulas for each line of its input. It runs as a script, and so never imports torch."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify


def read(formula: str) -> Any:
    """As LaTeX alone. math-verify's other reader hands text to SymPy's `eval`."""
    return parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=0)


def forbid_generated_code(event: str, arguments: tuple[Any, ...]) -> None:
    """SymPy evaluates some sums by writing them as Python, names and all, and a formula can spell any name."""
    if event == "compile" and "lambdify" in str(arguments[1]) and not str(arguments[1]).endswith(".py"):
        raise NotImplementedError


def agree(expected: str, given: str) -> bool:
    """Decimals count to six significant places, however small they are."""
    zeros = re.match(r"-?0?\.(0*)", expected)
    places = 6 + (len(zeros[1]) if zeros else 0)
    return bool(verify(read(expected), read(given), float_rounding=places, timeout_seconds=None))


def main() -> None:
    # These reach the whole process group, and the trainer may still finish its step. Its exit ends the input.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.disable()
    sys.addaudithook(forbid_generated_code)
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
