"""An HTTP client for a vLLM server, which tells temporary failures from permanent failures."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from grpo_lightning.engines.server.background import in_background

# Below the usual limit of 1,024 open files.
MOST_CONNECTIONS = 512
HEALTH_SECONDS = 5
# Both routes take token ids. The second takes images too, but exists only with `--enable-scale-out`.
TEXT_ROUTE, IMAGES_ROUTE = "/v1/completions", "/inference/v1/generate"


class ServerError(RuntimeError):
    """The server cannot be used as it is."""


class ServerUnavailable(ServerError):
    """The server is absent, slow or restarting, so trying again may help."""


class Client:
    def __init__(self, url: str, api_key: str | None, request_timeout: float) -> None:
        self.url = url
        self.api_key, self._request_timeout = api_key, request_timeout

    @classmethod
    def of(cls, url: str, api_key: Any, request_timeout: float) -> "Client":
        """Build a client from the user's options. `api_key` is a string, a `SecretStr`, or None for VLLM_API_KEY."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("`url` must look like http://127.0.0.1:8000. A key goes in VLLM_API_KEY, not in the URL.")
        key = api_key if api_key is None or isinstance(api_key, str) else api_key.get_secret_value()
        return cls(url.rstrip("/").removesuffix("/v1"), key or os.environ.get("VLLM_API_KEY"), request_timeout)

    def get(self, route: str, timeout: float | None = None) -> Any:
        return self._run("GET", route, [None], timeout)[0]

    def post(self, route: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        return self._run("POST", route, [body], timeout)[0]

    def post_all(self, route: str, bodies: Sequence[dict[str, Any]]) -> list[Any]:
        """Post all bodies concurrently, so that the server can batch them."""
        return self._run("POST", route, bodies)

    def wait_until_up(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_healthy():
            if time.monotonic() > deadline:
                raise ServerError(f"No vLLM server answered at {self.url} within {seconds:g} s.")
            time.sleep(0.5)

    def _is_healthy(self) -> bool:
        try:
            self.get("/health", HEALTH_SECONDS)
        except ServerUnavailable:
            return False
        return True

    def _run(self, method: str, route: str, bodies: Sequence[Any], timeout: float | None = None) -> list[Any]:
        seconds = timeout or self._request_timeout
        try:
            # Use a separate thread, because a notebook's main thread already runs an event loop.
            answers = in_background(lambda: asyncio.run(self._send(method, route, bodies, seconds))).result()
        except TimeoutError:
            raise ServerUnavailable(
                f"{self.url}{route} did not answer within {seconds:g} s. If it is only slow, raise `request_timeout`."
                " If a trainer was killed in the middle of a push, restart the server."
            ) from None
        except aiohttp.ClientError as error:
            raise ServerUnavailable(f"{self.url}{route} could not be reached: {self._redacted(str(error))}.") from None
        return [self._read(route, status, text) for status, text in answers]

    async def _send(self, method: str, route: str, bodies: Sequence[Any], seconds: float) -> list[tuple[int, str]]:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(total=seconds),
            connector=aiohttp.TCPConnector(limit=MOST_CONNECTIONS, force_close=True),
        ) as session:

            async def send(body: Any) -> tuple[int, str]:
                async with session.request(method, self.url + route, json=body, allow_redirects=False) as response:
                    return response.status, await response.text(errors="replace")

            return await asyncio.gather(*map(send, bodies))

    def _read(self, route: str, status: int, text: str) -> Any:
        if status == 200:
            try:
                return json.loads(text)
            except ValueError:
                return text
        problem = f"{self.url}{route} answered {status}: {self._redacted(text)[:400]!r}."
        if status == 403 and "--enable-scale-out" in text:
            raise ServerError(
                f"{self.url} was started without `--enable-scale-out`, whose route takes images. Prompts with images"
                " need that flag."
            )
        if status in (401, 403):
            raise ServerError(f"{self.url} refused the API key. Set VLLM_API_KEY, or `api_key`, to the server's key.")
        if status == 404 and route not in (TEXT_ROUTE, IMAGES_ROUTE):
            raise ServerError(
                f"{self.url} has no route {route}. Either it is not vLLM, or it was started without the routes that"
                " update weights."
            )
        # A server whose engine has died answers 500 until it exits. A restarted server has no adapter, and answers 404.
        if status in (404, 429, 502, 503, 504) or (status == 500 and (route == "/health" or not self._is_healthy())):
            raise ServerUnavailable(problem)
        raise ServerError(problem)

    def _redacted(self, text: str) -> str:
        return text.replace(self.api_key, "***") if self.api_key else text
