"""Tools from a real MCP server, over both transports."""

import asyncio
import inspect
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from grpo_lightning._common import secrets
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rollout.mcp_tools import MCPTools, ToolError
from grpo_lightning.rollout.toolbox import DEFAULT_LIMITS, Toolbox, schemas_of
from tests import tiny
from tests.cli.test_command import _project, column, run  # noqa: F401 (a fixture)
from tests.ranks import on_ranks
from tests.rollout import mcp_server
from tests.rollout.talking import CHATS, TEMPLATE, VOCABULARY, call, chats, double, talker
from tests.rollout.test_episodes import Talk, byte_tokenizer_with
from tests.runs import assert_identical, fit, weights

COMMAND = [sys.executable, mcp_server.__file__]
HEADERS = {"Authorization": "Bearer open-SECRET"}


@pytest.fixture(scope="module")
def cancelled(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp") / "cancelled"


@pytest.fixture(scope="module")
def shop(cancelled):
    with closing(MCPTools(COMMAND, env={"CANCELLED": str(cancelled)})) as tools:
        yield tools


@pytest.fixture(autouse=True)
def _own_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def ask(tools, name, /, **arguments):
    return asyncio.run(tools.call(name, arguments))


def names(schemas):
    return [schema["function"]["name"] for schema in schemas]


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening


@contextmanager
def http_server(listener, protocol="stateless"):
    with subprocess.Popen([*COMMAND, str(listener.fileno()), protocol], pass_fds=[listener.fileno()]) as process:
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            process.kill()


def test_all_pages_are_listed_with_the_servers_own_schemas(shop):
    assert names(shop.schemas) == sorted(mcp_server.SCHEMAS)
    described = {schema["function"]["name"]: schema for schema in shop.schemas}
    function = {"name": "double", "description": "The double.", "parameters": mcp_server.NUMBER}
    assert described["double"] == {"type": "function", "function": function}
    assert described["pid"]["function"]["parameters"] == {"type": "object", "properties": {}}


def test_schemas_of_takes_functions_servers_and_schemas(shop):
    ready = {"type": "function", "function": {"name": "ready"}}
    assert names(schemas_of([ready, shop, double])) == ["ready", *names(shop.schemas), "double"]
    with pytest.raises(ValueError, match=r"Two tools are called `double`.*`only`"):
        Toolbox([shop, double], None, DEFAULT_LIMITS)


def test_a_tool_is_an_async_function_even_with_arguments_that_python_cannot_name(shop):
    toolbox = pickle.loads(pickle.dumps(Toolbox([shop], None, DEFAULT_LIMITS)))
    echo, arguments = toolbox.function("echo", None), {name: name.upper() for name in mcp_server.ODD_NAMES}
    assert toolbox.is_plain_tool("echo")
    assert inspect.iscoroutinefunction(echo)
    inspect.signature(echo).bind(**arguments)
    assert asyncio.run(echo(**arguments)) == "FROM\nFILE-NAME\nSELF\nNAME"
    with pytest.raises(TypeError, match="number"):
        inspect.signature(toolbox.function("double", None)).bind()


def test_answers_become_text(shop):
    assert ask(shop, "mixed") == "A map:\n[image left out]\nNorth\na://key"
    assert ask(shop, "structured") == '{"shelf": 3}'
    with pytest.raises(ToolError, match="No such shelf"):
        ask(shop, "fail")


def test_it_trains_to_the_same_weights_as_the_plain_function():
    with closing(MCPTools(COMMAND, only=["double"])) as tools:
        served, plain = talker(tools=[tools]), talker(tools=[double])
        start = weights(served.model)
        log = fit(served, chats()).logger
        with pytest.raises(ValueError, match="no tool 'pid'"):
            ask(tools, "pid")
    fit(plain, chats())
    assert_identical(weights(served.model), weights(plain.model))
    assert any(not start[name].equal(weight) for name, weight in weights(served.model).items())
    assert min(log["tools/failure_frequency"]) < 1
    assert min(log["tools/call_frequency"]) > 0
    assert max(log["tools/raised_frequency"]) == 0


@pytest.mark.parametrize(
    ("name", "outcome", "answer"),
    [("fail", "raised", "No such shelf"), ("double", "malformed", "number"), ("wait", "timeout", "longer than 0.5 s")],
)
def test_a_failure_is_counted_and_told_to_the_model(shop, cancelled, name, outcome, answer):
    pid, tokenizer = ask(shop, "pid"), byte_tokenizer_with(TEMPLATE, ["<end>"])
    talk = Talk(call(name), tools=[shop], tokenizer=tokenizer, tool_timeout=0.5 if name == "wait" else 60)
    assert talk.metrics[f"val/tools/{outcome}_frequency"] == 1
    assert answer in talk.heard[0]
    assert ask(shop, "pid") == pid
    if name == "wait":
        assert soon(cancelled.exists)


def test_calls_at_once_share_one_new_server_after_the_old_one_died(shop):
    async def pids():
        return set(await asyncio.gather(*(shop.call("pid", {}) for _ in range(8))))

    first = ask(shop, "pid")
    with pytest.raises(ConnectionError, match="was lost"):
        ask(shop, "die")
    (second,) = asyncio.run(pids())
    watcher = psutil.Process(int(second)).ppid()
    os.kill(int(second), signal.SIGKILL)
    assert soon(lambda: has_ended(watcher))
    time.sleep(0.2)
    (third,) = asyncio.run(pids())
    assert len({first, second, third}) == 3


def test_a_fork_has_its_own_server_which_ends_with_it(shop):
    own = ask(shop, "pid")
    (forked,) = on_ranks(lambda: ask(shop, "pid"), count=1, backend=None)
    assert forked != own
    assert soon(lambda: has_ended(forked))
    assert ask(shop, "pid") == own


def test_a_copy_has_its_own_server_which_ends_when_it_is_closed_or_dropped(shop):
    copy = pickle.loads(pickle.dumps(shop))
    first = ask(copy, "pid")
    copy.close()
    assert has_ended(first)
    second = ask(copy, "pid")
    del copy
    assert soon(lambda: has_ended(second))
    assert ask(shop, "pid") not in (first, second)


def test_an_async_agent_can_make_one_on_its_own_event_loop():
    async def agent():
        with closing(MCPTools(COMMAND)) as tools:
            return await tools.call("double", {"number": 4})

    assert run_in_background(agent()).result(60) == "8"


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_a_busy_server_does_not_outlive_python(ending):
    script = f"""
import asyncio, os, time
from grpo_lightning.rewards.background import run_in_background
from grpo_lightning.rollout.mcp_tools import MCPTools
tools = MCPTools({COMMAND})
print(asyncio.run(tools.call("pid", dict())), flush=True)
run_in_background(tools.call("block", dict()))
while not os.path.exists("blocked"):
    time.sleep(0.01)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (-9 if ending else 0, "")
    assert soon(lambda: has_ended(done.stdout)) if ending else has_ended(done.stdout)


@pytest.mark.parametrize("protocol", ["stateless", "sessions"])
def test_over_http_with_a_server_that_restarts(listener, protocol):
    async def doubles():
        return await asyncio.gather(*(tools.call("double", {"number": number}) for number in range(4)))

    with http_server(listener, protocol) as url:
        tools = MCPTools(url=url, headers=HEADERS, only=["pid", "double", "die"])
        assert names(tools.schemas) == ["pid", "double", "die"]
        with pytest.raises(ConnectionError, match=r"HTTP status 401\. Check `headers`"):
            MCPTools(url=url)
        with pytest.raises(ConnectionError, match="was lost"):
            ask(tools, "die")
    with http_server(listener, protocol), closing(tools):
        assert asyncio.run(doubles()) == ["0", "2", "4", "6"]


def test_nobody_listens_at_the_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/mcp?key=URL-SECRET"
        with pytest.raises(ConnectionError, match=r"Could not connect .*127\.0\.0\.1") as raised:
            MCPTools(url=url)
    assert "URL-SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_server_that_fails_at_its_start_is_quoted_without_secrets(capsys):
    script = "import os; raise SystemExit('The shop has refused ' + os.environ['SHOP_KEY'])"
    with pytest.raises(ConnectionError, match="last output was:\nThe shop has refused <secret>") as raised:
        MCPTools([sys.executable, "-c", script], env={"SHOP_KEY": "shop-SECRET"})
    assert "SECRET" not in str(raised.value)
    assert capsys.readouterr().err == "The shop has refused <secret>\n"


def test_a_server_that_never_answers_is_stopped():
    script = "import os, sys; open('pid', 'w').write(str(os.getpid())); sys.stdin.read()"
    with pytest.raises(ConnectionError, match="within `start_timeout`, which is 1 s"):
        MCPTools([sys.executable, "-c", script], start_timeout=1)
    assert has_ended(Path("pid").read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a `command`"),
        ({"command": COMMAND, "url": "http://127.0.0.1"}, "not both"),
        ({"command": "python server.py"}, "list of strings"),
        ({"command": ["./absent"]}, "program was not found"),
        ({"url": "127.0.0.1"}, "must start with http"),
        ({"command": COMMAND, "headers": HEADERS}, "go only with `url`"),
        ({"command": COMMAND, "env": {"PORT": 1}}, "PORT must be a string"),
        ({"url": "http://127.0.0.1", "headers": {"Cookie": "SECRET\n"}}, "Cookie must be ASCII text"),
        ({"command": COMMAND, "only": "double"}, "list of one or more names"),
        ({"command": COMMAND, "only": ["triple"]}, r"no tool 'triple'. It has \['pid', 'double'"),
        ({"command": COMMAND, "start_timeout": 0}, "`start_timeout` must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        MCPTools(**options)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp.shared.exceptions", None)
    with pytest.raises(ImportError, match='pip install "mcp'):
        MCPTools(COMMAND)


def test_a_secret_reaches_the_server_and_is_in_no_answer_or_output(capsys):
    with closing(MCPTools(COMMAND, env={"SHOP_KEY": "shop-SECRET"})) as tools:
        assert ask(tools, "leak") == "<secret>\n11"
        assert "SECRET" not in repr(tools)
    assert capsys.readouterr().err == "Using <secret>\n"


def test_from_yaml_beside_a_function_and_with_no_secret_in_the_runs_folder():
    tiny.tokenizer(VOCABULARY, chat_template=TEMPLATE).save_pretrained("tokenizer")
    Path("chats.jsonl").write_text("\n".join(json.dumps({"prompt": chat}) for chat in CHATS))
    os.environ["SHOP"] = "shop-SECRET"
    options = {"command": COMMAND, "only": ["pid"], "env": {"SHOP_KEY": "${env:SHOP}", "API_KEY": "api-SECRET"}}
    tools = [{"class_path": f"{MCPTools.__module__}.MCPTools", "init_args": options}, f"{double.__module__}.double"]
    run(
        *("--model.tools", json.dumps(tools), "--model.tokenizer", "tokenizer", "--trainer.max_steps", 1),
        *("--data.train", "chats.jsonl", "--data.val", "null", "--model.sampling.max_completion_length", 40),
    )
    assert column("tools/call_frequency")[0][1] > 0
    written = {path.name: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    assert b"${env:SHOP}" in written["config.yaml"]
    assert "last.ckpt" in written
    assert [name for name, content in written.items() if b"SECRET" in content] == []
