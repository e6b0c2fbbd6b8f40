"""A real MCP server, which lists two tools a page. Given a listening socket's descriptor, it serves HTTP there."""

import asyncio
import os
import socket
import sys
import time
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.responses import Response

NUMBER = {"type": "object", "properties": {"number": {"type": "integer", "minimum": 0}}, "required": ["number"]}
ODD_NAMES = ["from", "file-name", "self", "name"]
SCHEMAS = {
    "pid": {"type": "object"},
    "double": NUMBER,
    "echo": {"type": "object", "properties": {name: {"type": "string"} for name in ODD_NAMES}, "required": ODD_NAMES},
    **{name: {"type": "object"} for name in ("fail", "wait", "block", "die", "leak", "mixed", "structured")},
}


def text(value):
    return types.TextContent(type="text", text=str(value))


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [types.Tool(name=name, description=f"The {name}.", input_schema=one) for name, one in SCHEMAS.items()]
    return types.ListToolsResult(
        tools=tools[start : start + 2], next_cursor=str(start + 2) if start + 2 < len(tools) else None
    )


async def call_tool(context, params):
    match params.name:
        case "pid":
            content = [text(os.getpid())]
        case "double":
            content = [text(2 * params.arguments["number"])]
        case "echo":
            content = [text(params.arguments[name]) for name in ODD_NAMES]
        case "fail":
            return types.CallToolResult(content=[text("No such shelf.")], is_error=True)
        case "wait":
            try:
                await asyncio.sleep(60)
            finally:
                Path(os.environ["CANCELLED"]).touch()
        case "block":
            Path("blocked").touch()
            time.sleep(60)
        case "die":
            os._exit(1)
        case "leak":
            print("Using", os.environ["SHOP_KEY"], file=sys.stderr, flush=True)
            content = [text(os.environ["SHOP_KEY"]), text(len(os.environ["SHOP_KEY"]))]
        case "mixed":
            content = [
                text("A map:"),
                types.ImageContent(type="image", data="AAAA", mime_type="image/png"),
                types.EmbeddedResource(type="resource", resource=types.TextResourceContents(uri="a://b", text="North")),
                types.ResourceLink(type="resource_link", name="key", uri="a://key"),
            ]
        case "structured":
            return types.CallToolResult(content=[], structured_content={"shelf": 3})
    return types.CallToolResult(content=content)


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(descriptor, protocol):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open-SECRET":
            answer = Response(status_code=401)
        elif protocol == "sessions" and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            answer = Response(status_code=400)  # The client then falls back to the protocol that has sessions.
        await answer(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    serve_http(*sys.argv[1:]) if sys.argv[1:] else asyncio.run(serve_stdio())
