"""A local stand-in for the judge's server."""

import threading
from unittest import mock

from grpo_lightning._common import secrets
from tests.rewards.test_judge import KEY, Server, by_hash


def prepare(request):
    server = Server()
    server.model, server.act = mock.ANY, by_hash
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(secrets, "_known", set())
    for name, value in {"JUDGE_URL": server.url, "JUDGE_KEY": KEY, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def finish():
        server.shutdown()
        server.server_close()
        assert set(server.keys) == {"Bearer none", f"Bearer {KEY}"}, "Both the script and the config ask the judge."

    request.addfinalizer(finish)
