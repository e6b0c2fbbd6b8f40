"""A pytest plugin that saves each test's outcome immediately, so that a killed run still shows how far it got."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

FILE_VARIABLE = "GPU_CHECK_OUTCOMES"


class Outcome(NamedTuple):
    """`kind` is "passed", "failed", "skipped" or "unfinished". `detail` is the error, or the reason for a skip."""

    name: str
    kind: str
    detail: str


def read_outcomes(file: Path) -> list[Outcome]:
    """One outcome for each test: its failure if it failed, and otherwise its last result."""
    outcomes: dict[str, Outcome] = {}
    for line in file.read_text(encoding="utf-8").splitlines():
        new = Outcome(*json.loads(line))
        old = outcomes.get(new.name)
        if old is None or (old.kind != "failed" and new.kind != "unfinished"):
            outcomes[new.name] = new
    return list(outcomes.values())


def pytest_collection_finish(session: Any) -> None:
    for test in session.items:
        _write(Outcome(test.nodeid, "unfinished", ""))


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        detail = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext
        _write(Outcome(report.nodeid, report.outcome, detail))


def pytest_runtest_logreport(report: Any) -> None:
    pytest_collectreport(report)
    if report.passed and report.when == "call":
        _write(Outcome(report.nodeid, "passed", ""))


def _write(outcome: Outcome) -> None:
    with Path(os.environ[FILE_VARIABLE]).open("a", encoding="utf-8") as file:
        file.write(json.dumps(outcome) + "\n")
