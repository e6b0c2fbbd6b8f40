"""A local HTTP server through which agents can call the policy with OpenAI's API."""

import asyncio
import json
import secrets
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from grpo_lightning.rewards.background import start_daemon
from grpo_lightning.rollout import openai_format
from grpo_lightning.rollout.episode import REFUSAL_CODE, LimitReached

MOST_REQUEST_BYTES = 64 * 2**20
# All episodes connect at the same moment.
MOST_WAITING_CONNECTIONS = 4096


class Endpoint:
    """The server for one rollout. It starts when `url` is first read.

    The server has its own event loop. On the loop that agents share, an async agent that uses a sync client would block
    the server while waiting for the server's answer.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys: dict[Callable[..., Any], str] = {}
        self._policies: dict[str, Callable[..., Any]] = {}
        self._server: tuple[asyncio.AbstractEventLoop, web.AppRunner] | None = None
        self._is_closed = False

    @property
    def url(self) -> str:
        with self._lock:
            if self._is_closed:
                raise asyncio.CancelledError  # The caller is an agent whose episode has already ended.
            if self._server is None:
                loop = asyncio.new_event_loop()
                start_daemon(partial(_run_until_stopped, loop), "endpoint")
                self._server = loop, asyncio.run_coroutine_threadsafe(self._start(), loop).result()
            return f"http://127.0.0.1:{self._server[1].addresses[0][1]}/v1"

    def key_for(self, generate: Callable[..., Any]) -> str:
        """The API key that routes requests to this `generate` function, and so to its episode."""
        key = self._keys.setdefault(generate, secrets.token_urlsafe())
        self._policies[key] = generate
        return key

    def close(self) -> None:
        with self._lock:
            server, self._server, self._is_closed = self._server, None, True
        if server is not None:
            loop, runner = server
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)

    async def _start(self) -> web.AppRunner:
        application = web.Application(client_max_size=MOST_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=MOST_WAITING_CONNECTIONS).start()
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        """Answer one request. Errors use statuses that clients do not retry, because a retry would fail again."""
        generate = self._policies.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if generate is None:
            return _error(401, "invalid_api_key", "The API key is wrong. Give the client `api_key=policy.api_key`.")
        if request.path == "/v1/models":
            return web.json_response(openai_format.MODELS)
        if (kind := openai_format.ROUTES.get(request.path)) is None:
            return _error(404, "not_found", f"This server supports only {' and '.join(openai_format.ROUTES)}.")
        try:
            exchange = kind(await request.json())
            replies = await _replies([generate(**arguments) for arguments in exchange.calls()])
        except LimitReached as error:
            # The message repeats the error code, because some libraries keep only the message when they wrap an error.
            return _error(400, REFUSAL_CODE, f"{error} ({REFUSAL_CODE})")
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "request_too_large", f"A request may have at most {MOST_REQUEST_BYTES:,} bytes.")
        except Exception as error:  # A chat template can fail in any way.
            return _error(400, "invalid_request", f"{type(error).__name__}: {error}")
        if not exchange.streams:
            return web.json_response(exchange.response(replies))
        events = [*map(json.dumps, exchange.chunks(replies)), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


async def _replies(calls: list[Awaitable[Any]]) -> list[Any]:
    """The replies that fit within the episode's limits. Raises `LimitReached` only if no reply fits."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    results = [result for result in results if not isinstance(result, LimitReached)] or results
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
