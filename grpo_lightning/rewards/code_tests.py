"""A reward for Python code that passes its tests."""

import os
import textwrap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, Literal, get_args

import regex

from grpo_lightning._common.arguments import require_choice, require_integer, require_number
from grpo_lightning.rewards.code_cases import Case, cases_in, value_in
from grpo_lightning.rewards.reward import Reward
from grpo_lightning.rewards.sandbox import Cancel, Program, Sandbox
from grpo_lightning.rewards.text import without_thinking

Scoring = Literal["all", "share"]
OUTCOMES = ("passed", "wrong_answer", "error", "timeout", "memory_limit", "output_limit", "no_code")
# A block ends at a fence that starts or ends a line, or where the completion was cut off.
BLOCK = regex.compile(r"(?ms)`{3,}+[ \t]*+([\w+#-]*+)[^\n`]*+\n(.*?)(?:^[ \t]*+`{3,}+|`{3,}+[ \t]*+$|\Z)")
PYTHON_LABELS = ("python", "python3", "py")


class CodeTests(Reward):
    """Runs each completion's Python code against its row's tests, each test in a new bubblewrap sandbox.

    Example:
        rows = [{"prompt": "Write a Python function `double(x)`.", "tests": ["assert double(2) == 4"]}]
        GRPOModule(model, rewards=[CodeTests(scoring="share")])

    Args:
        column: The column with the tests: `assert` lines, pairs of stdin and stdout, or calls with expected values.
        scoring: "all" gives 1 if every test passes, else 0. "share" gives the share of the tests that pass.
        name: Its name in the metrics.
        weight: Its factor in the total reward.
        seconds: The time that one test may take.
        memory_mb: The memory of one test's processes together.
        processes: How many processes and threads one test may have at once.
        output_mb: How much one test may print and return.
        disk_mb: How much one test may write into its temporary folder.
        concurrency: How many completions each rank runs at once. Never more than it has cores.
        packages: Installed packages that the code may import beside the standard library, such as "numpy".
    """

    def __init__(
        self,
        column: str = "tests",
        scoring: Scoring = "all",
        *,
        name: str = "code_tests",
        weight: float = 1.0,
        seconds: float = 5.0,
        memory_mb: int = 1024,
        processes: int = 16,
        output_mb: int = 8,
        disk_mb: int = 64,
        concurrency: int = 8,
        packages: list[str] | None = None,
    ) -> None:
        super().__init__(self, name, weight, columns={"tests": column})
        require_choice("scoring", scoring, get_args(Scoring))
        require_number("seconds", seconds, above=0)
        limits = {"memory_mb": memory_mb, "processes": processes, "output_mb": output_mb, "disk_mb": disk_mb}
        for option, value in (limits | {"concurrency": concurrency}).items():
            require_integer(option, value, minimum=1)
        if isinstance(packages, str):
            raise TypeError(f"`packages` must be a list of names, such as [{packages!r}].")
        self.scoring, self.concurrency = scoring, concurrency
        self._sandbox = Sandbox(seconds=seconds, packages=tuple(packages or ()), **limits)
        self.column_checks = {"tests": partial(cases_in, packages=self._sandbox.packages)}
        self._checked_in: int | None = None

    def check_cells(self, prompts: Any) -> None:
        """Refuse a sandbox that does not work, and tests that cannot be used."""
        self._check_sandbox()
        super().check_cells(prompts)

    def __call__(
        self,
        completions: Sequence[Any],
        tests: Sequence[Any],
        *,
        prompts: Sequence[Any] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
    ) -> list[float | None]:
        """One score for each completion, or None where its row has no tests."""
        self._check_sandbox()
        codes, cases = map(_code_in, without_thinking(completions, prompts)), map(self.column_checks["tests"], tests)
        jobs = list(zip(codes, cases, strict=True))
        workers = min(self.concurrency, len(os.sched_getaffinity(0)))
        with closing(Cancel()) as cancel, ThreadPoolExecutor(workers, "code-tests") as pool:
            try:
                results = list(pool.map(partial(self._grade, cancel), jobs))
            finally:
                cancel.set()  # After an error or Ctrl-C, this ends the sandboxes that still run.
        outcomes = [outcome for _, outcome in results]
        if log_extra:
            log_extra(f"{self.name}_outcome", outcomes)
        if log_metric:
            for outcome in filter(None, outcomes):
                for kind in OUTCOMES:
                    log_metric(f"rewards/{self.name}/{kind}", outcome == kind)
        return [score for score, _ in results]

    def _check_sandbox(self) -> None:
        if self._checked_in != os.getpid():  # A pickled copy may be on another machine.
            self._sandbox.check()
            self._checked_in = os.getpid()

    def _grade(self, cancel: Cancel, job: tuple[str, list[Case]]) -> tuple[float | None, str | None]:
        """The score, and the outcome of the first test that failed."""
        code, cases = job
        if not cases:
            return None, None
        if not code.strip():
            return 0.0, "no_code"
        failures = []
        for case in cases:
            if (outcome := self._outcome(code, case, cancel)) != "passed":
                if self.scoring == "all":
                    return 0.0, outcome
                failures.append(outcome)
        return (len(cases) - len(failures)) / len(cases), failures[0] if failures else "passed"

    def _outcome(self, code: str, case: Case, cancel: Cancel) -> str:
        report = self._sandbox.run(Program(code, case.stdin, case.call, case.imports), cancel)
        if report.ending != "finished":
            return report.ending
        if case.call and not report.value:
            return "error"  # It exited before the call had returned.
        try:
            return "passed" if case.accepts(value_in(report.value) if case.call else report.stdout) else "wrong_answer"
        except (ValueError, TypeError, OverflowError, RecursionError):
            return "wrong_answer"


def _code_in(text: str) -> str:
    """A block that is marked as Python comes first, because a sample of its output often follows it."""
    blocks = BLOCK.findall(text) or [("", text)]
    marked = [block for block in blocks if block[0].lower() in PYTHON_LABELS]
    code = (marked or blocks)[-1][1]
    # Only where needed, because `dedent` also empties the blank lines inside strings.
    return textwrap.dedent(code) if code.lstrip("\r\n").startswith((" ", "\t")) else code
