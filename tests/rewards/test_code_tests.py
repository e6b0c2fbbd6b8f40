"""Every program that tests a limit stops by itself, so a limit that does not work cannot harm the machine."""

import csv
import json
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from jsonargparse import ArgumentParser

from grpo_lightning import GRPOModule
from grpo_lightning.rewards import sandbox
from grpo_lightning.rewards.code_cases import cases_in
from grpo_lightning.rewards.code_tests import OUTCOMES, CodeTests
from grpo_lightning.rewards.reward import RewardError
from grpo_lightning.rewards.reward_set import RewardSet
from grpo_lightning.rewards.sandbox import SandboxError
from tests import runs, tiny

ADD = "def add(a, b):\n    return a + b"
ADDS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
SUM = "print(sum(map(int, input().split())))"
SAYS_YES = [{"input": "", "output": "yes"}]
SLEEPS = "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(20)\nelse:\n    time.sleep(20)"


def why_no_sandbox():
    try:
        CodeTests()([], [])
    except SandboxError as error:
        return str(error)
    return ""


FAULT = "" if os.environ.get("REQUIRE_SANDBOX") else why_no_sandbox()
needs_sandbox = pytest.mark.skipif(bool(FAULT), reason=FAULT)


def outcomes(codes, tests, **options):
    columns = {}
    scores = CodeTests(**options)(codes, [tests] * len(codes), log_extra=columns.__setitem__)
    assert scores == [float(outcome == "passed") for outcome in columns["code_tests_outcome"]]
    return columns["code_tests_outcome"]


def outcome(code, tests=SAYS_YES, **options):
    return outcomes([code], tests, **options)[0]


def value(body, expected, **options):
    """The outcome of a function with this body."""
    code = "import os, sys, time\ndef f():\n" + "".join(f"    {line}\n" for line in body.strip().splitlines())
    return outcome(code, f"assert f() == {expected!r}", **options)


def sleepers(parent, count=2):
    """Waits until a sandbox of `SLEEPS` has that many processes beside its runner, and returns them all."""
    for _ in range(2000):
        for bwrap in parent.children():
            try:
                if bwrap.name() == "bwrap" and len(inside := bwrap.children(recursive=True)) > count:
                    return [bwrap, *inside]
            except psutil.NoSuchProcess:
                continue
        time.sleep(0.01)
    raise AssertionError("No sandbox started.")


def running(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def replace_bwrap(tmp_path, monkeypatch):
    def replace(script):
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        if script:
            (path := tmp_path / "bin/bwrap").parent.mkdir()
            path.write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)

    return replace


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        ADDS,
        "\n".join(ADDS),
        json.dumps(ADDS),
        str(ADDS),
        np.array(ADDS, dtype=object),
        "from solution import add as plus\nassert 3 == plus(1, 2), 'a message'",
        "import math\nassert math.isclose(add(0.1, 0.2), 0.3, rel_tol=1e-6)",
        "assert abs(add(0.1, 0.2) - 3 / 10) < 1e-9",
        "assert set(add((4,), (5,))) == set((5, 4))",
        "assert add(1, 1)\nassert not add(0, 0)",
        [{"function": "add", "args": [1, 2], "expected": 3}],
        {"function": "add", "args": [[1], [2]], "expected": [1, 2]},
        [{"fn_name": "add", "input": [float("inf"), 1], "output": float("inf"), "stdin": None}],
        json.dumps({"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, 4]}),
        {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]},
    ],
)
def test_forms_of_calls(tests):
    assert outcomes([ADD, "def add(a, b):\n    return type(a)()"], tests) == ["passed", "wrong_answer"]


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "1 2\n", "output": "3\n"}],
        '[{"stdin": "1 2", "stdout": "3 \\r\\n\\r\\n"}]',
        {"input": "1 2", "expected_output": 3},
        {"inputs": ["1 2", ["2 2"]], "outputs": ["3", ["4"]]},
        {"input": np.array(["1 2"]), "output": np.array(["3"])},
        {"language": "python", "test_cases": [{"fn_name": None, "input": "1 2", "output": "3"}]},
    ],
)
def test_forms_of_stdin_and_stdout(tests):
    assert outcomes([SUM, "print(0)"], tests) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("def check(candidate):\n    assert candidate(1) == 2", "only imports and `assert` lines"),
        ("assert f(1) == g(1)", "not written out"),
        ("assert f(1) > 2", "does not compare"),
        ("assert is_same(f(1), 2)", "part of the call"),
        ("assert is_same(f(1), 2) == True", "part of the call"),
        ("assert f(1).startswith('a')", "part of the call"),
        ("assert sum(f(x) == 2 for x in [1]) == 1", "part of the call"),
        ("assert height(root) == 2", "uses `root`"),
        ("assert 1 == 1", "calls no function"),
        ("import numpy\nassert f(numpy.ones(1)) == 1", "Add it to `packages`"),
        ("# nothing", "no `assert` line"),
        ("two and two make", "neither JSON nor Python"),
        ('[{"input": "1"', "not valid JSON"),
        ([{"input": "1"}], "does not name its input and its output"),
        ([{"input": [[1]], "output": [[2]]}], "must be text"),
        ([{"input": "[1]", "output": "2", "testtype": "functional"}], "does not name its function"),
        ([{"function": "f", "args": 1, "expected": 2}], "a list of arguments"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ([{"input": "1", "output": "\n"}], "an empty program would pass"),
    ],
)
def test_unusable_tests_are_refused(tests, message):
    with pytest.raises(ValueError, match=message):
        cases_in(tests)


@pytest.mark.parametrize("options", [{"scoring": "most"}, {"seconds": 0}, {"processes": 0}, {"concurrency": 1.5}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CodeTests(**options)


@needs_sandbox
def test_a_row_without_tests_is_not_scored():
    assert CodeTests()([ADD] * 5, [None, float("nan"), "", [], "[]"]) == [None] * 5


@needs_sandbox
def test_the_code_is_the_last_block_after_the_thinking():
    right, wrong = f"```python\n{ADD}\n```", "```python\nadd = max\n```"
    texts = {
        ADD: "passed",
        f"Not\n{wrong}\nbut\n{right}\nwhich prints\n```\n3\n```": "passed",
        f"{right}\nor\n{wrong}": "wrong_answer",
        f"<think>{wrong}</think><answer>```\n{ADD}\n```</answer>": "passed",
        "1. Write:\n   ```Python\n   add = lambda a, b: a + b\n   ```": "passed",
        f"```py\n{ADD}": "passed",
        f"<think>{right}": "no_code",
        f"<think>{right}</think>": "no_code",
        "Just add them.": "error",
    }
    assert outcomes(list(texts), ADDS[:1]) == list(texts.values())
    chats = [[{"role": "assistant", "content": right, "thinking_opened": opened}] for opened in (False, True)]
    assert outcomes(chats, ADDS[:1]) == ["passed", "no_code"]


@needs_sandbox
def test_usual_ways_to_write_a_program_work():
    programs = [
        "import sys\nif __name__ == '__main__':\n    sys.stdout.write(sys.stdin.buffer.read().decode())\n    exit()",
        "import os\nos.write(1, os.read(0, os.fstat(0).st_size))",
        "open('/dev/stdout', 'w').write(open('/dev/stdin').read())",
        "import threading\nthreading.stack_size(2**28)\nthreading.Thread(target=lambda: print(input())).start()",
        "import multiprocessing as m\ndef f(x): return x\nwith m.Pool(2) as pool: print(*pool.map(f, [input()]))",
        "import pathlib\npathlib.Path('file').write_text(input())\nprint(pathlib.Path('/tmp/file').read_text())",
    ]
    assert outcomes(programs, [{"input": "é", "output": "é"}]) == ["passed"] * len(programs)
    method = "class Solution:\n    def add(self, a: List[int], b):\n        print('noise')\n        return (a, {b: 1})"
    tests = [{"fn_name": "add", "input": [1, 2], "output": [1, {"2": 1}]}]
    assert outcome(f"{method}\nif __name__ == '__main__':\n    input()", tests) == "passed"


@needs_sandbox
def test_values_keep_their_types():
    data = [(1, 2.5), {(1,): {None}}, b"\0", 2j, "é", 10**30]
    assert value(f"return {data!r}", data) == "passed"
    assert value("import collections\nreturn collections.Counter('aa')", {"a": 2}) == "passed"
    assert value("return [1, 2]", (1, 2)) == "wrong_answer"
    assert outcomes(["f = lambda: True", "f = lambda: 1"], "assert f() is True") == ["passed", "wrong_answer"]


@needs_sandbox
def test_exiting_early_or_equalling_everything_scores_nothing():
    equal = "class Equal({}):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Equal()"
    cheats = {
        "import sys\nsys.exit(0)": "error",
        "import os\ndef add(a, b):\n    os._exit(0)": "error",
        equal.format("object"): "wrong_answer",
        equal.format("int"): "wrong_answer",
        "import os\nos.write(3, b'[' * 100_000)\nos._exit(0)": "wrong_answer",
        """import os\nos.write(3, b'["set", [["list", []]]]')\nos._exit(0)""": "wrong_answer",
    }
    assert outcomes(list(cheats), ADDS) == list(cheats.values())
    assert outcomes(["exit(0)", "print('yes')\nexit(1)"], SAYS_YES) == ["wrong_answer", "error"]


@needs_sandbox
def test_expected_values_are_never_sent_to_the_sandbox(monkeypatch):
    sent, communicate = [], subprocess.Popen.communicate

    def record(process, job, timeout):
        sent.append(f"{process.args} {job}")
        return communicate(process, job, timeout)

    monkeypatch.setattr(subprocess.Popen, "communicate", record)
    tests = [
        "assert add('given', '') == 'hidden', 'hidden'",
        {"input": "given", "output": "hidden"},
        {"function": "add", "args": ["given", ""], "expected": "hidden"},
    ]
    assert CodeTests(scoring="share")([ADD], [tests]) == [0]
    assert sum("given" in job for job in sent) == 3
    assert not any("hidden" in job for job in sent)


@needs_sandbox
def test_share_counts_the_tests_after_a_failure_too():
    code = "def f(x):\n    __import__('time').sleep(10 * (x == 1))\n    return 6 // x"
    tests = [f"assert f({x}) == 3" for x in (0, 1, 2, 3)]
    assert CodeTests(scoring="share", seconds=1)([code], [tests]) == [0.25]


@needs_sandbox
def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket\nsocket.create_connection({listener.getsockname()}, 2)\nprint('yes')"
        assert outcome(code) == "error"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        subprocess.run([sys.executable, "-c", code], check=True)
        listener.accept()[0].close()


@needs_sandbox
def test_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    """The folders are laid out like a Python with a project and an installed package inside its library folder."""
    library = tmp_path / "lib"
    files = [tmp_path / "data", library / "project/data", library / "python3.99/site-packages/data", library / "shown"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("answers")
    monkeypatch.setattr(sandbox, "SYSTEM_LIBRARIES", (*sandbox.SYSTEM_LIBRARIES, str(library)))
    monkeypatch.chdir(library / "project")
    monkeypatch.setenv("MY_TOKEN", "secret")
    assert value(f"return list(map(os.path.exists, {list(map(str, files))}))", [False, False, False, True]) == "passed"
    assert value("return os.environ.get('MY_TOKEN')", None) == "passed"
    assert value(f"open({str(files[-1])!r}, 'w').write('changed')", None) == "error"
    assert files[-1].read_text() == "answers"


@needs_sandbox
def test_only_the_named_packages_can_be_imported(tmp_path, monkeypatch):
    assert outcomes([f"import {name}\nprint('yes')" for name in ("numpy", "grpo_lightning")], SAYS_YES) == ["error"] * 2
    assert value("import numpy\nreturn numpy.arange(2)", [0, 1], packages=["numpy"]) == "passed"
    with pytest.raises(SandboxError, match=r"(?s)add what is missing to `packages`.*mpmath"):
        outcome("", packages=["sympy"])
    (tmp_path / "my_project.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="without `--editable`"):
        outcome("", packages=["my_project"])


@needs_sandbox
def test_tests_share_no_files():
    code = "import os\nprint('no' if os.path.exists('mark') else 'yes')\nopen('mark', 'w')"
    assert outcome(code, SAYS_YES * 2) == "passed"


@needs_sandbox
def test_the_limit_on_time():
    start = time.monotonic()
    assert outcome(SLEEPS, seconds=0.3) == "timeout"
    assert time.monotonic() - start < 10


@needs_sandbox
def test_the_limit_on_memory_holds_for_one_process_and_for_all_together():
    one = "data = b'x' * 150 * 2**20\nprint('yes')"
    four = "import os, time\nos.fork(), os.fork()\ndata = b'x' * 50 * 2**20\ntime.sleep(3)"
    assert outcomes([one, four], SAYS_YES, memory_mb=128) == ["memory_limit"] * 2
    assert outcome(one, memory_mb=256) == "passed"


@needs_sandbox
def test_the_limit_on_processes():
    body = """
for count in range(1, 40):
    try:
        if not os.fork():
            time.sleep(5)
            os._exit(0)
    except BlockingIOError:
        return count
"""
    assert value(body, 5, processes=5) == "passed"


@needs_sandbox
def test_the_limits_on_output_and_disk():
    floods = [f"import sys\nsys.{stream}.write('x' * 3 * 2**20)" for stream in ("stdout", "stderr")]
    assert outcomes(floods, SAYS_YES, output_mb=1) == ["output_limit"] * 2
    assert value("return 'x' * 3 * 2**20", "", output_mb=1) == "output_limit"
    fill = "return os.write(os.open('{}/file', os.O_WRONLY | os.O_CREAT), bytes(8 * 2**20))"
    assert value(fill.format("/tmp"), 2 * 2**20, disk_mb=2) == "passed"
    assert [value(fill.format(folder), 8 * 2**20) for folder in ("", "/dev")] == ["error"] * 2


@needs_sandbox
@pytest.mark.parametrize(
    "body",
    [
        "import resource\ntry: resource.setrlimit(resource.RLIMIT_AS, (-1, -1))\nexcept ValueError: return -1",
        "import resource\ntry: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))\nexcept OSError: return -1",
        "try: os.open('/proc/1/fd/1', os.O_WRONLY)\nexcept PermissionError: return -1",
        "for number in (2, 9, 15, 19):\n    try: os.kill(1, number)\n    except PermissionError: pass\nreturn -1",
        f"import ctypes\nreturn ctypes.CDLL(None).unshare({sandbox.CLONE_NEWUSER})",
        "import ctypes\nreturn ctypes.CDLL(None).shmget(0, 4096, 0o600)",
        "import ctypes\nreturn ctypes.CDLL(None).memfd_create(b'', 0)",
    ],
)
def test_a_program_cannot_lift_its_limits_or_stop_the_runner(body):
    assert value(body, -1) == "passed"


@needs_sandbox
@pytest.mark.parametrize(("concurrency", "cores", "most"), [(1, 4, 1), (2, 4, 2), (8, 3, 3)])
def test_completions_run_side_by_side_up_to_a_bound(monkeypatch, concurrency, cores, most):
    reward, run, active, counts = CodeTests(concurrency=concurrency), sandbox.Sandbox.run, set(), []
    reward([], [])

    def counted(*arguments):
        active.add(threading.get_ident())
        counts.append(len(active))
        report = run(*arguments)
        active.remove(threading.get_ident())
        return report

    monkeypatch.setattr(sandbox.Sandbox, "run", counted)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    codes = [f"import time\ntime.sleep(0.2)\nprint({word!r})" for word in ("yes", "no", "no", "yes")]
    assert reward(codes, [SAYS_YES] * 4) == [1, 0, 0, 1]
    assert max(counts) == most


def while_sleepers_run(act):
    """Calls `act` with the processes of the next sandbox of `SLEEPS`, from another thread. Returns them too."""
    seen = []

    def watch():
        seen.extend(sleepers(psutil.Process()))
        act(seen)

    threading.Thread(target=watch, daemon=True).start()
    return seen


@needs_sandbox
def test_a_process_that_the_program_leaves_behind_is_ended():
    reward = CodeTests()
    reward([], [])
    seen = while_sleepers_run(lambda _: None)
    assert reward([SLEEPS.removesuffix("time.sleep(20)") + "time.sleep(1), print('yes')"], [SAYS_YES]) == [1]
    assert len(seen) == 4
    assert not any(process.is_running() for process in seen)


@needs_sandbox
def test_ctrl_c_ends_everything_at_once():
    reward, start, files = CodeTests(seconds=30), time.monotonic(), psutil.Process().num_fds()
    reward([], [])
    seen = while_sleepers_run(lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            reward([SLEEPS] * 20, [SAYS_YES] * 20)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < 10
    assert not any(process.is_running() for process in seen)
    assert [child for child in psutil.Process().children() if child.name() == "bwrap"] == []
    assert psutil.Process().num_fds() <= files


@needs_sandbox
def test_a_trainer_that_is_killed_leaves_nothing_running():
    script = f"""
from sandbox import *
Sandbox(30, 256, 4, 1, 1, ()).run(Program({SLEEPS!r}), Cancel())
"""
    for name in ("sandbox.py", "_sandbox_runner.py"):  # Apart from the package, which takes seconds to import.
        shutil.copy(Path(sandbox.__file__).with_name(name), name)
    with psutil.Popen([sys.executable, "-c", script]) as trainer:
        seen = sleepers(trainer)
        trainer.kill()
    deadline = time.monotonic() + 5
    while running(seen) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert running(seen) == []


@needs_sandbox
def test_a_sandbox_that_is_killed_once_is_run_again():
    reward = CodeTests()
    reward([], [])
    seen = while_sleepers_run(lambda processes: processes[0].kill())
    assert reward([SLEEPS.replace("20", "1") + "\n    print('yes')"], [SAYS_YES]) == [1]
    assert seen
    assert running(seen) == []


@needs_sandbox
def test_a_sandbox_that_breaks_in_mid_run_is_an_error_and_no_score(replace_bwrap):
    rewards, rows = RewardSet([CodeTests()]), [{"prompt": "Add.", "tests": ADDS}]
    assert rewards.score(rows, [ADD], [[1]])[0].item() == 1
    replace_bwrap("echo 'bwrap: out of mounts' >&2; exit 1")
    with pytest.raises(RewardError, match="The sandbox has failed: bwrap: out of mounts"):
        rewards.score(rows, [ADD], [[1]])


@needs_sandbox
def test_a_sandbox_that_does_not_limit_processes_is_refused(monkeypatch):
    monkeypatch.setattr(sandbox, "PROCESS_LIMIT_PROBE", "pass")
    with pytest.raises(SandboxError, match="cannot limit processes"):
        outcome(ADD)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems are refused for not being Linux.")
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("", "`bwrap` was not found.*apt install bubblewrap"),
        ("echo 'bwrap: Unknown option --size' >&2; exit 1", "Unknown option.*0.8 or later"),
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "No permissions.*seccomp=unconfined"),
    ],
)
def test_a_missing_or_broken_sandbox_is_refused_before_the_model_loads(model_folder, replace_bwrap, script, message):
    replace_bwrap(script)
    module = runs.grpo(model_folder, [CodeTests()])
    with pytest.raises(SandboxError, match=f"(?s){message}"):
        runs.fit(module, runs.prompts([{"prompt": tiny.PROMPTS[0], "tests": ADDS}]))
    assert list(module.parameters()) == []


@needs_sandbox
def test_unusable_tests_are_refused_with_their_row_before_the_model_loads(model_folder):
    rows = [{"prompt": tiny.PROMPTS[0], "checks": tests} for tests in (ADDS, ["assert add(1, 2) > 2"])]
    module = runs.grpo(model_folder, [CodeTests("checks")])
    with pytest.raises(ValueError, match=r"row 1 .* `checks`.*cannot be checked outside.*Write each test as"):
        runs.fit(module, runs.prompts(rows))
    assert list(module.parameters()) == []


class WritesCode(CodeTests):
    """A tiny model cannot program, so its completions choose among three programs."""

    def __call__(self, completions, tests, completion_ids, log_metric):
        codes = [(ADD, "add = max", "add(")[sum(ids) % 3] for ids in completion_ids]
        return super().__call__(codes, tests, log_metric=log_metric)


@needs_sandbox
def test_a_pickled_module_trains_on_a_csv_and_logs_the_outcomes():
    with Path("tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "checks"), *((text, json.dumps(ADDS[:1])) for text in tiny.PROMPTS)])
    rewards = [WritesCode("checks", name="code", weight=2), CodeTests("checks", name="raw", weight=0)]
    module = pickle.loads(pickle.dumps(runs.grpo(rewards=rewards)))
    log = runs.fit(module, runs.prompts("tasks.csv"), max_steps=1).logger
    shares = {kind: log[f"rewards/code/{kind}"][0] for kind in OUTCOMES}
    assert 0 < shares["passed"] < 1
    assert sum(shares.values()) == pytest.approx(1)
    assert log["reward"] == pytest.approx([2 * shares["passed"]])
    assert log["rewards/raw/passed"] == [0]
    assert log["grad_norm"][0] > 0


@needs_sandbox
def test_the_manuals_examples_work():
    page = (Path(__file__).parents[2] / "docs/code-tests.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml[^\n]*\n(.*?)```", page, re.DOTALL)[1])["model"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--rewards", type=GRPOModule.__init__.__annotations__["rewards"])
    (reward,) = parser.instantiate(parser.parse_object({"rewards": config["rewards"]})).rewards
    assert (reward.name, reward.weight, reward.columns) == ("code", 2, {"tests": "test_list"})
    assert reward(["add = lambda a, b: 3"], [ADDS]) == [0.5]
    cells = re.findall(r"^\| [^|]+ \| `([\[{].*)` \|$", page, re.MULTILINE)
    assert CodeTests()([f"{ADD}\nif __name__ == '__main__':\n    {SUM}"] * len(cells), cells) == [1] * 5
