"""Offers the tools of a Model Context Protocol (MCP) server to the model."""

import asyncio
import inspect
import json
import keyword
import os
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning.rollout.mcp_connection import (
    CLOSING_SECONDS,
    Connection,
    Server,
    is_list_of_text,
    start_closing,
    submit,
)


class ToolError(RuntimeError):
    """The server answered that the call failed."""


class MCPTools:
    """The tools of one MCP server. Put it in `GRPOModule`'s list of `tools`.

    Creating the object connects to the server and lists its tools. Give either `command` or `url`.

    ```python
    shop = MCPTools(["python", "shop_server.py"], only=["find", "order"])
    module = GRPOModule(model, rewards, tools=[shop, another_function])
    ```

    Args:
        command: The program that starts the server, with its arguments. The connection uses the program's standard
            input and output.
        url: The address of a running server that uses streamable HTTP.
        env: Environment variables for `command`. The program inherits only HOME, LOGNAME, PATH, SHELL, TERM and USER.
        headers: HTTP headers for `url`, such as `Authorization`.
        only: The names of the tools to offer to the model. By default the model gets all tools.
        start_timeout: The seconds that the server may take to start and to list its tools.

    Attributes:
        schemas: The JSON schemas of the offered tools, in the form that chat templates take.
    """

    def __init__(
        self,
        command: list[str] | None = None,
        *,
        url: str | None = None,
        env: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        only: list[str] | None = None,
        start_timeout: float = 60.0,
    ) -> None:
        self._server = Server(command, url, dict(env or {}), dict(headers or {}), start_timeout)
        if only is not None and not is_list_of_text(only):
            raise TypeError(f"`only` must be a list of one or more names of the server's tools, not {only!r}.")
        self._prepare()
        try:
            listed = submit(self._list()).result()
            if not listed:
                raise ValueError(f"The MCP server {self._server} has no tools.")
            if missing := [name for name in only or () if name not in listed]:
                raise ValueError(f"The MCP server {self._server} has no tool {missing[0]!r}. It has {list(listed)}.")
        except BaseException:
            self.close()
            raise
        # Sorted, because every rank must build the same prompt, even if its server lists the tools in another order.
        self.schemas = [_schema_of(listed[name]) for name in dict.fromkeys(only or sorted(listed))]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Call one of the offered tools. This works from any event loop.

        Args:
            name: The tool's name.
            arguments: The tool's arguments, by name.

        Returns:
            The tool's result as text.

        Raises:
            RuntimeError: The server marked the result as an error.
            ConnectionError: The server could not be reached, or the connection was lost.
        """
        if name not in (offered := [schema["function"]["name"] for schema in self.schemas]):
            raise ValueError(f"There is no tool {name!r}. There are: {', '.join(offered)}.")
        result = await asyncio.wrap_future(submit(self._call(name, arguments)))
        text = self._server.without_secrets(_text_of(result))
        if result.is_error:
            raise ToolError(text)
        return text

    def close(self) -> None:
        """Disconnect, and stop the server if `command` started it. A later tool call connects again."""
        futures.wait(start_closing(self._connections), CLOSING_SECONDS)

    def __repr__(self) -> str:
        return f"MCPTools({self._server})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _prepare(self) -> None:
        secrets.remember([self._server.command, self._server.url, self._server.env])
        secrets.remember(self._server.secret_values(), "secret")
        self._connections: dict[int, Connection] = {}
        weakref.finalize(self, start_closing, self._connections)

    async def _connected(self) -> "Connection":
        connection = self._connections.get(os.getpid())
        if connection is None or not connection.is_usable:
            connection = self._connections[os.getpid()] = Connection(self._server)
        await connection.wait_until_open()
        return connection

    async def _list(self) -> dict[str, Any]:
        return (await self._connected()).tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import SessionNotFoundError

        # If the server has lost the session, it did not run the tool. No other failure is safe to retry.
        with suppress(SessionNotFoundError):
            return await (await self._connected()).call(name, arguments)
        return await (await self._connected()).call(name, arguments)


def function_for(tools: MCPTools, schema: dict[str, Any]) -> Callable[..., Any]:
    """Wrap one MCP tool as an async function, whose signature lists the tool's required arguments."""
    function: Any = partial(_call_by_keywords, tools, schema["function"]["name"])
    required = dict.fromkeys(schema["function"]["parameters"].get("required") or ())
    # A signature cannot hold a name such as `from` or `file-name`. The server checks such arguments itself.
    names = [name for name in required if name.isidentifier() and not keyword.iskeyword(name) and name != "_others"]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    others = inspect.Parameter("_others", inspect.Parameter.VAR_KEYWORD)
    function.__signature__ = inspect.Signature([*parameters, others])
    return function


async def _call_by_keywords(tools: MCPTools, name: str, /, **arguments: Any) -> str:
    return await tools.call(name, arguments)


def _schema_of(tool: Any) -> dict[str, Any]:
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties") or {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _text_of(result: Any) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_text_of_part, result.content))


def _text_of_part(part: Any) -> str:
    if part.type == "resource_link":
        return str(part.uri)
    return getattr(part.resource if part.type == "resource" else part, "text", f"[{part.type} left out]")
