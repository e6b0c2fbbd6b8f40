"""A running MCP server for the page's YAML, and a stand-in for OpenEnv, which cannot be installed beside mcp 2."""

import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

from tests.rollout.test_mcp_tools import HEADERS, http_server


class WordGame:
    """Like OpenEnv's client, but it opens no connection. The game ends after the first guess."""

    def __init__(self, url):
        self.url = url

    async def reset(self, seed):
        return SimpleNamespace(observation={"hint": "It is blue."}, reward=None, done=False)

    async def step(self, action):
        return SimpleNamespace(observation={"hint": ""}, reward=float("sky" in action["guess"]), done=True)

    async def close(self):
        pass


def prepare(request):
    patch, stack = request.getfixturevalue("monkeypatch"), ExitStack()
    request.addfinalizer(stack.close)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    patch.setenv("SHOP_URL", stack.enter_context(http_server(listener, "stateless")))
    patch.setenv("SHOP_TOKEN", HEADERS["Authorization"].removeprefix("Bearer "))
    patch.setitem(sys.modules, "openenv", SimpleNamespace(GenericEnvClient=WordGame))
