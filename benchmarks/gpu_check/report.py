"""Writes the report. Users post it in public, so it holds no host name, home folder or environment variable."""

import platform
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.gpu_check.outcomes import Outcome

LIBRARIES = "grpo-lightning torch transformers lightning torchmetrics peft accelerate deepspeed vllm bitsandbytes"
ERROR_LINES = 20
ERRORS_SHOWN = 8
# This script runs in a separate process, so that the main process holds no GPU memory.
LIST_GPUS = """
import torch
for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available())):
    size = f"{card.total_memory / 1e9:.0f} GB"
    print(f"GPU: {card.name}, {size}, capability {card.major}.{card.minor}, CUDA {torch.version.cuda}")
"""


def gpus() -> list[str]:
    listed = subprocess.run([sys.executable, "-c", LIST_GPUS], stdout=subprocess.PIPE, text=True, check=False)
    return [line for line in listed.stdout.splitlines() if line.startswith("GPU: ")]


def write(gpus: Sequence[str], speeds: str, outcomes: Sequence[Outcome], seconds: float) -> str:
    counts = Counter(outcome.kind for outcome in outcomes)
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped", "unfinished"))
    verdict = f"{totals}, in {seconds:.0f} s." + ("" if gpus else " torch finds no GPU here, so nothing was checked.")
    machine = [f"{count} x {gpu}" for gpu, count in Counter(gpus).items()]
    machine += [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    machine += [", ".join(map(_installed, LIBRARIES.split()))]
    sections = {
        "Machine": _bullets(machine),
        "Speed": speeds.strip(),
        "Failed": _failures([outcome for outcome in outcomes if outcome.kind == "failed"]),
        "Not finished in time": _bullets([outcome.name for outcome in outcomes if outcome.kind == "unfinished"]),
        "Skipped": _skips([outcome for outcome in outcomes if outcome.kind == "skipped"]),
    }
    parts = ["# GPU check", verdict, *(f"## {title}\n\n{body}" for title, body in sections.items() if body)]
    return "\n\n".join(parts).replace(f"{Path.home()}/", "~/") + "\n"


def _installed(library: str) -> str:
    try:
        return f"{library} {version(library)}"
    except PackageNotFoundError:
        return f"{library} not installed"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _failures(failed: Sequence[Outcome]) -> str:
    parts = []
    for name, _, error in failed[:ERRORS_SHOWN]:
        ending = "\n".join(f"    {line[:200]}" for line in error.strip().splitlines()[-ERROR_LINES:])
        parts.append(f"`{name}`\n\n{ending}")
    return "\n\n".join([*parts, _bullets([outcome.name for outcome in failed[ERRORS_SHOWN:]])]).strip()


def _skips(skipped: Sequence[Outcome]) -> str:
    by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for name, _, reason in skipped:
        by_reason[reason][re.sub(r".*::|\[.*", "", name)] += 1
    return "\n".join(
        f"- {reason}\n" + "\n".join(f"  - {name}{f' ({count} cases)' * (count > 1)}" for name, count in names.items())
        for reason, names in by_reason.items()
    )
