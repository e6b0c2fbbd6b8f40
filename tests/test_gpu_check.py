"""`make gpu-check`, as far as it runs without a GPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check import report, speeds
from benchmarks.gpu_check.outcomes import read_outcomes
from tests import tiny
from tests.gpu.devices import Pretend

ROOT = Path(__file__).parents[1]
# A GPU image has torch and transformers, but often none of these.
ABSENT = ("datasets", "jsonargparse", "jsonschema", "deepspeed", "vllm", "trl", "bitsandbytes", "cloudpickle", "wandb")


def check(*options):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--report", Path("report.md").resolve(), *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, timeout=250).returncode, Path("report.md").read_text()


def test_with_no_gpu_and_few_libraries_it_lists_what_it_skipped(monkeypatch):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    status, text = check()
    assert status == 0, text
    assert "0 passed, 0 failed" in text
    assert "nothing was checked" in text
    assert "- vLLM is not installed.\n  - test_an_adapter_trains_in_fp32_with_graphs\n" in text
    assert "- DeepSpeed is not installed.\n  - test_a_step_of_a_model_given_by_name (4 cases)\n" in text


def test_it_ends_on_time_and_says_what_is_left():
    status, text = check("--seconds", "0")
    assert status == 1
    assert "## Not finished in time\n\n- tests/gpu\n" in text


def test_a_failure_outlasts_later_lines_and_its_report_hides_the_home_folder():
    lines = [["a", "unfinished", ""], ["b", "unfinished", ""], ["a", "failed", f"in {Path.home()}/x.py"]]
    Path("outcomes").write_text("\n".join(map(json.dumps, [*lines, ["a", "passed", ""], lines[1]])))
    text = report.write(["GPU: Some card"] * 2, "", read_outcomes(Path("outcomes")), 12)
    assert "0 passed, 1 failed, 0 skipped, 1 unfinished, in 12 s.\n" in text
    assert "- 2 x GPU: Some card\n" in text
    assert "`a`\n\n    in ~/x.py\n" in text


def test_the_benchmark_on_the_pretend_gpu():
    small = {"shape": tiny.LLAMA | {"vocab_size": 500}, "prompts": 2, "prompt_tokens": 8, "completion_tokens": 4}
    lines = Pretend().run(lambda: list(speeds.table([replace(case, **small) for case in speeds.CASES])))
    rows = [line.strip("| ").split(" | ") for line in lines[3:]]
    assert [row[:2] for row in rows] == [[case.name, "fast"] for case in speeds.CASES]
    assert all(float(figure) > 0 for row in rows for figure in row[2:5])
