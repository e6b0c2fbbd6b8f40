"""`make gpu-check`, as far as it runs without a GPU."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import contenders, report, speeds
from benchmarks.gpu_check.outcomes import read_outcomes
from tests import real_vllm, tiny
from tests.gpu.devices import Pretend
from tests.ranks import Job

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
    assert re.search(
        r"- DeepSpeed is not installed.\n(  - .*\n)*  - test_a_step_of_a_model_given_by_name \(4 cases\)\n", text
    )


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


SMALL = {"shape": tiny.LLAMA | {"vocab_size": 500}, "prompts": 2, "prompt_tokens": 8, "completion_tokens": 4}


def cells(lines):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[3:]]


def test_the_benchmark_on_the_pretend_gpu(monkeypatch):
    monkeypatch.setattr(speeds, "COPIED_BYTES", 1000)
    rows = cells(Pretend().run(lambda: list(speeds.table([replace(case, **SMALL) for case in speeds.CASES], {}))))
    assert [(row[1], row[-1]) for row in rows] == [("grpo-lightning", "fast path, CUDA graphs"), ("`generate`", "")] * 2
    assert all(float(row[2]) > 0 and row[3].endswith("%") for row in rows)


@real_vllm.needs_vllm
def test_its_peers_on_the_cpu(monkeypatch):
    monkeypatch.setattr(speeds, "COPIED_BYTES", 1000)
    case = replace(speeds.CASES[0], device="cpu", **SMALL | {"shape": SMALL["shape"] | {"head_dim": 32}})

    def measure():
        os.environ.update(real_vllm.ON_CPU)
        peers = {"TRL": partial(contenders.trl, with_vllm=False)}
        return list(speeds.table([case], peers | {"vLLM": partial(contenders.ours_with_vllm, **real_vllm.SMALL)}))

    *_, trl, vllm = cells(Job(measure, 1).results(timeout=200)[0])
    assert min(float(trl[5]), float(vllm[2]), float(vllm[5])) > 0
