"""A reward for Python code that passes its tests."""

import os
import textwrap
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, Literal, get_args

import regex
from typing_extensions import override

from grpo_lightning._common.arguments import did_you_mean, require_choice, require_integer, require_number
from grpo_lightning.rewards.code_cases import Case, cases_in, value_in
from grpo_lightning.rewards.mistakes import listed
from grpo_lightning.rewards.reward import Reward
from grpo_lightning.rewards.sandbox import Cancel, Program, Sandbox
from grpo_lightning.rewards.text import without_thinking

Scoring = Literal["all", "share"]
OUTCOMES = ("passed", "wrong_answer", "error", "timeout", "memory_limit", "output_limit", "no_code")
# A block ends at a fence that starts or ends a line, or where the completion was cut off.
BLOCK = regex.compile(r"(?ms)`{3,}+[ \t]*+([\w+#-]*+)[^\n`]*+\n(.*?)(?:^[ \t]*+`{3,}+|`{3,}+[ \t]*+$|\Z)")
PYTHON_LABELS = ("python", "python3", "py")


class CodeTests(Reward):
    """A reward that runs each completion's Python code against the tests in its row.

    Every test runs in a new bubblewrap sandbox, which needs Linux. The code is the completion's last fenced block, or
    the whole completion if it has no block.

    ```python
    rows = [{"prompt": "Write a Python function `double(x)`.", "tests": ["assert double(2) == 4"]}]
    module = GRPOModule(model, rewards=[CodeTests(scoring="share")])
    ```

    Args:
        column: The column with the tests: `assert` lines, pairs of stdin and stdout, or calls with expected values.
        scoring: "all" scores 1 if every test passes, and 0 otherwise. "share" scores the fraction of tests that pass.
        name: The reward's name in the metrics.
        weight: The factor by which the scores are multiplied in the total reward.
        seconds: The time limit for one test.
        memory_mb: The memory limit for all processes of one test together.
        processes: The maximum number of processes and threads that one test may have at once.
        output_mb: The limit on what one test prints and returns.
        disk_mb: The limit on what one test writes to its temporary folder.
        concurrency: The number of completions that each rank tests at once. The number of cores is an upper limit.
        packages: Installed packages that the code may import besides the standard library, such as `["numpy"]`.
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

    @override
    def check_arguments(self, available: Collection[str], columns: Collection[str] = ()) -> None:
        if (column := self.columns["tests"]) not in columns:
            raise ValueError(
                f"The reward `{self.name}` reads its tests from the column `{column}`, but the data has no such column."
                f"{did_you_mean(column, columns)} Set `column` to one of {listed(columns)}."
            )
        super().check_arguments(available, columns)

    @override
    def check_cells(self, prompts: Any) -> None:
        self._check_sandbox()  # Here, so that a broken sandbox is also reported before the model loads.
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
        """Run the tests. Call this yourself to try your tests on a known solution.

        Args:
            completions: The completions, as strings or as lists of messages.
            tests: The tests of each completion.
            prompts: The prompt of each completion, used to detect a prompt that ends inside `<think>`.
            log_metric: Receives the metrics for the outcomes, such as `rewards/code_tests/timeout`.
            log_extra: Receives the outcome of each completion, as the column `<name>_outcome`.

        Returns:
            One score per completion, or None where the row has no tests.
        """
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
            return "error"  # The program exited before the call had returned.
        try:
            return "passed" if case.accepts(value_in(report.value) if case.call else report.stdout) else "wrong_answer"
        except (ValueError, TypeError, OverflowError, RecursionError):
            return "wrong_answer"


def _code_in(text: str) -> str:
    """The code in a completion. Blocks marked as Python are preferred, because sample output often follows them."""
    blocks = BLOCK.findall(text) or [("", text)]
    marked = [block for block in blocks if block[0].lower() in PYTHON_LABELS]
    code = (marked or blocks)[-1][1]
    # Dedent only if needed, because `dedent` also empties the blank lines inside strings.
    return textwrap.dedent(code) if code.lstrip("\r\n").startswith((" ", "\t")) else code
