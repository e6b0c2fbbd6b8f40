"""Runs the GPU tests and a short benchmark on whatever is installed, and writes a report to attach to a bug."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import report
from benchmarks.gpu_check.outcomes import FILE_VARIABLE, Outcome, read_outcomes

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Some container images force TF32 on. Its rounding errors are larger than the tests allow in fp32.
EXACT_FP32 = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": "0"}
BENCHMARK_SHARE = 0.3
VLLM_TESTS = "tests/gpu/test_vllm_on_gpus.py"
MOST_WORKERS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="The file to write.")
    limit = "The time limit, which doubles if vLLM or TRL is installed. The report lists what did not finish."
    parser.add_argument("--seconds", type=float, default=570, help=limit)
    options, started = parser.parse_args(), time.monotonic()
    deadline = started + options.seconds
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("The check did not finish.\n", encoding="utf-8")

    gpus, outcomes, speeds = report.gpus(), [], ""
    with tempfile.TemporaryDirectory() as folder:
        if gpus:
            for_peers = options.seconds if find_spec("vllm") or find_spec("trl") else 0
            speeds, outcome = _benchmark(Path(folder), started + BENCHMARK_SHARE * options.seconds + for_peers)
            deadline += for_peers
            outcomes.append(outcome)
        else:
            outcomes.append(Outcome("The benchmark", "skipped", "It needs a GPU."))
        # vLLM measures the GPU's free memory as it starts, so nothing may run beside its tests.
        outcomes += _tests(Path(folder, "core"), ["tests/gpu", "--ignore", VLLM_TESTS, *_workers()], deadline)
        outcomes += _tests(Path(folder, "vllm"), [VLLM_TESTS], deadline)

    text = report.write(gpus, speeds, outcomes, time.monotonic() - started)
    options.report.write_text(text, encoding="utf-8")
    print(f"\n{text}\nThis report is in {options.report}.")
    sys.exit(any(outcome.kind in ("failed", "unfinished") for outcome in outcomes))


def _benchmark(folder: Path, deadline: float) -> tuple[str, Outcome]:
    table = folder / "speeds.md"
    table.touch()
    status, errors = _run(["benchmarks.gpu_check.speeds", str(table)], deadline)
    kind = {0: "passed", None: "unfinished"}.get(status, "failed")
    return table.read_text(encoding="utf-8"), Outcome("The benchmark", kind, errors)


def _tests(file: Path, arguments: list[str], deadline: float) -> list[Outcome]:
    if find_spec("pytest") is None:
        return [Outcome(arguments[0], "skipped", "pytest is not installed.")]
    file.touch()
    options = [
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        "-p",
        "benchmarks.gpu_check.outcomes",
        "--continue-on-collection-errors",
    ]
    status, errors = _run(["pytest", *options, *arguments], deadline, **EXACT_FP32, **{FILE_VARIABLE: str(file)})
    outcomes = read_outcomes(file)
    if status is None and not outcomes:
        return [Outcome(arguments[0], "unfinished", "")]
    if status and not any(outcome.kind == "failed" for outcome in outcomes):
        outcomes.append(Outcome(arguments[0], "failed", f"{errors}\npytest ended with status {status}."))
    return outcomes


def _workers() -> list[str]:
    """Most of a test's time goes to starting its ranks, and each uses little of the GPU."""
    count = min(MOST_WORKERS, (os.cpu_count() or 1) // 2)
    return ["--numprocesses", str(count)] if count > 1 and find_spec("xdist") else []


def _run(command: list[str], deadline: float, **variables: str) -> tuple[int | None, str]:
    """Runs `python -m *command`. Returns its exit status (None after a timeout) and what it wrote to stderr."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        environment = os.environ | OFFLINE | variables
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, stderr=errors, start_new_session=True
        )
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):  # Kills its ranks too, which would keep holding GPU memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        errors.seek(0)
        return status, errors.read()


if __name__ == "__main__":
    main()
