"""The connection to an MCP server. Each process has its own connection, on an event loop reserved for MCP."""

import asyncio
import atexit
import os
import re
import shlex
import shutil
import sys
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from concurrent import futures
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning._common.arguments import require_number
from grpo_lightning.rewards.background import run_in_background, start_daemon

SECRET_NAME = re.compile("key|token|secret|pass|auth|cookie|credential", re.IGNORECASE)
# The MCP client takes up to 6.5 s to kill a server that does not stop by itself.
CLOSING_SECONDS = 10
# This script starts the server, and kills it when the training process is gone. An exit handler is not enough: none
# runs in a forked rank or a killed process, and a busy server does not notice that its input has closed.
# The MCP client starts the script in a new process group, so `killpg` reaches only the script and the server's tree.
WATCHER = """
import os, signal, subprocess, sys, time
server = subprocess.Popen(sys.argv[2:])
os.close(0)
os.close(1)
while server.poll() is None and os.getppid() == int(sys.argv[1]):
    time.sleep(0.05)
try:
    server.wait(1)
finally:
    os.killpg(os.getpid(), signal.SIGKILL)
"""

# A forked process keeps the parent's connections in this set. Garbage-collecting them would close them for the parent.
_open: set["Connection"] = set()


@dataclass(frozen=True, repr=False)
class Server:
    """The options for reaching a server. They may hold secrets, so error messages never show them unfiltered."""

    command: list[str] | None
    url: str | None
    env: dict[str, str]
    headers: dict[str, str]
    start_timeout: float

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError(
                "MCPTools needs either a `command` that starts a server or a server's `url`, but not both."
            )
        if self.command is not None and not is_list_of_text(self.command):
            raise TypeError(
                '`command` must be a list of strings, such as ["python", "server.py"]. To connect to a running server,'
                " pass `url=` instead."
            )
        if self.url is not None and not str(self.url).startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://.")
        if (self.env and self.url) or (self.headers and self.command):
            raise ValueError("`env` goes only with `command`, and `headers` go only with `url`.")
        for name, value in (self.env | self.headers).items():
            if not isinstance(value, str):
                raise TypeError(f"The value of {name} must be a string, not {type(value).__name__}.")
            if self.headers and not (value.isascii() and value.isprintable()):
                raise ValueError(f"The header {name} must be ASCII text without a line break.")
        require_number("start_timeout", self.start_timeout, above=0)
        if self.command and not shutil.which(self.command[0], path=self.env.get("PATH")):
            raise FileNotFoundError(
                f"The MCP server {self} cannot start, because its program was not found. Check the first item of"
                " `command`."
            )
        try:
            from mcp.shared.exceptions import SessionNotFoundError  # noqa: F401
        except ImportError as error:
            raise ImportError('MCPTools needs mcp 2.4 or later. Install it with `pip install "mcp>=2.4"`.') from error

    def __repr__(self) -> str:
        return f"`{secrets.scrubbed_options(self.url or shlex.join(self.command or ()))}`"

    def secret_values(self) -> list[str]:
        values = [value for name, value in (self.env | self.headers).items() if SECRET_NAME.search(name)]
        # In a value such as "Bearer TOKEN", the last word alone is a secret too.
        return [part for value in values for part in (value, value.rpartition(" ")[2]) if len(part) >= secrets.SHORTEST]

    def without_secrets(self, answer: str) -> str:
        """Hide this server's secrets in a tool result, because completions are logged.

        `secrets.scrubbed` is not used here, because it would also change harmless text that looks like a key.
        """
        for secret in self.secret_values():
            answer = answer.replace(secret, secrets.HIDDEN)
        return answer


class Connection:
    """One session with a server. Use it only on the event loop that `submit` runs work on.

    A single task opens the session, holds it and closes it, because the MCP client requires that.
    """

    def __init__(self, server: Server) -> None:
        self.process, self.is_usable = os.getpid(), True
        self.tools: dict[str, Any] = {}
        self._server = server
        self._client: Any = None
        self._failure = "the connection was closed"
        self._calls_under_way = 0
        self._last_lines: deque[str] = deque(maxlen=10)
        self._has_settled, self._should_close, self._has_exited = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._hold())
        _open.add(self)

    async def wait_until_open(self) -> None:
        await self._has_settled.wait()
        if self._client is None:
            output = f" Its last output was:\n{''.join(self._last_lines)}" if self._last_lines else ""
            raise ConnectionError(f"Could not connect to the MCP server {self._server}: {self._failure}.{output}")

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        self._calls_under_way += 1
        try:
            return await self._client.call_tool(name, arguments)
        except SessionNotFoundError:
            self.is_usable = False
            raise
        except ConnectionClosedError:
            if self._server.command:  # Over HTTP, the next request may well succeed.
                self.is_usable = False
            raise ConnectionError("The connection to the tool's server was lost.") from None
        finally:
            self._calls_under_way -= 1
            if not self.is_usable and not self._calls_under_way:
                self._should_close.set()

    async def close(self) -> None:
        if self.is_usable and self._client is None:
            self._task.cancel()
        self._stop()
        await asyncio.wait([self._task])

    def _stop(self) -> None:
        self.is_usable = False
        self._should_close.set()

    async def _hold(self) -> None:
        from mcp import Client

        limit = asyncio.timeout(self._server.start_timeout)
        try:
            transport = self._over_stdio(self._server.command) if self._server.command else self._over_http()
            async with limit, Client(transport, cache=None, validate_tool_results=False) as client:
                self.tools = await _all_tools(client)
                limit.reschedule(None)
                self._client = client
                self._has_settled.set()
                await self._should_close.wait()
        except Exception as error:
            too_slow = f"it did not list its tools within `start_timeout`, which is {self._server.start_timeout:g} s"
            self._failure = too_slow if limit.expired() else secrets.scrubbed(_reason_for(error))
        finally:
            self.is_usable = False
            self._has_settled.set()
            _open.discard(self)

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def check_access(response: httpx2.Response) -> None:
            if response.status_code in (401, 403):
                refusals.append(response.status_code)

        refusals: list[int] = []
        # `tool_timeout` and `tool_concurrency` are the only limits on calls.
        http = httpx2.AsyncClient(
            headers={name: value.strip() for name, value in self._server.headers.items()},
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [check_access]},
        )
        transport = streamable_http_client(str(self._server.url), http_client=http, keep_open_on_network_error=True)
        try:
            async with http, transport as streams:
                yield streams
        except Exception as error:
            if refusals:  # The MCP client's own error leaves the status out.
                raise PermissionError(f"it answered with HTTP status {refusals[-1]}. Check `headers`") from error
            raise

    @asynccontextmanager
    async def _over_stdio(self, command: list[str]) -> AsyncIterator[Any]:
        from mcp import StdioServerParameters, stdio_client

        arguments = ["-I", "-S", "-c", WATCHER, str(os.getpid()), *command]
        watched = StdioServerParameters(command=sys.executable, args=arguments, env=self._server.env)
        reading, writing = os.pipe()
        start_daemon(partial(self._pass_output_on, reading, asyncio.get_running_loop()), "mcp-output")
        try:
            async with AsyncExitStack() as stack:
                with os.fdopen(writing, "w") as errors:
                    streams = await stack.enter_async_context(stdio_client(watched, errors))
                yield streams
        finally:
            with suppress(TimeoutError):  # Wait for the server's last output, which says why it failed.
                await asyncio.wait_for(self._has_exited.wait(), 1)

    def _pass_output_on(self, descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
        """Forward the server's standard error, with secrets hidden. The end of that stream means the server exited."""
        with os.fdopen(descriptor, errors="replace") as output:
            for line in map(secrets.scrubbed, output):
                loop.call_soon_threadsafe(self._last_lines.append, line)
                with suppress(OSError, ValueError):  # The server would block if we stopped reading.
                    sys.stderr.write(line)
        loop.call_soon_threadsafe(self._stop)
        loop.call_soon_threadsafe(self._has_exited.set)


def submit(work: Coroutine[Any, Any, Any]) -> futures.Future[Any]:
    """Run `work` on the MCP event loop. An async agent that blocked on work on its own loop would deadlock."""
    return run_in_background(work, "mcp")


def start_closing(connections: dict[int, Connection]) -> list[futures.Future[None]]:
    own = connections.get(os.getpid())
    return [submit(own.close())] if own in _open and own else []


@atexit.register
def _close_all() -> None:
    futures.wait([submit(one.close()) for one in _open.copy() if one.process == os.getpid()], CLOSING_SECONDS)


async def _all_tools(client: Any) -> dict[str, Any]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return {tool.name: tool for page in pages for tool in page.tools}


def _reason_for(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (str(error) or type(error).__name__).rstrip(".")


def is_list_of_text(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(member, str) for member in value)
