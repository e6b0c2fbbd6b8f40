"""Faults that a real server cannot be made to show. These need no vLLM."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_lightning import Objective, Sampling
from grpo_lightning.engines import VLLMEngine, VLLMServerEngine
from grpo_lightning.engines.server.client import IMAGES_ROUTE, Client, ServerError
from tests import tiny
from tests.ranks import RankFailure, on_ranks, spread
from tests.real_vllm import free_port
from tests.runs import fit, grpo

MODELS = '{"data": [{"id": "m", "root": "m", "max_model_len": 99}]}'


@contextmanager
def fake_server(answer):
    """`answer(route)` gives a status and a text, except for /health. Yields the URL and the routes asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, text = (200, "") if self.path == "/health" else answer(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_an_absent_server_ends_every_rank_with_the_command_that_starts_one(model_folder):
    port = free_port()
    with pytest.raises(RankFailure) as raised:
        on_ranks(
            lambda: fit(
                grpo(model_folder, engine=VLLMServerEngine(f"http://127.0.0.1:{port}", timeout=1)), **spread("ddp")
            )
        )
    assert str(raised.value).count(f"No vLLM server answered at http://127.0.0.1:{port} within 1 s") == 2
    assert f"VLLM_SERVER_DEV_MODE=1 vllm serve {model_folder} --host 127.0.0.1 --port {port}" in str(raised.value)


def test_a_slow_server_is_tried_three_times():
    with fake_server(lambda route: time.sleep(1) or (200, MODELS)) as (url, asked):
        with pytest.raises(ServerError, match=r"did not answer within 0\.2 s"):
            fit(grpo(engine=VLLMServerEngine(url, request_timeout=0.2)))
        assert asked.count("/v1/models") == 3


def test_a_server_without_the_update_routes():
    with (
        fake_server(lambda route: (200, MODELS) if route == "/v1/models" else (404, "")) as (url, _),
        pytest.raises(ServerError, match=r"(?s)routes that update weights.*VLLM_SERVER_DEV_MODE=1"),
    ):
        fit(grpo(engine=VLLMServerEngine(url)))


def test_a_server_without_the_route_for_images_is_not_taken_to_refuse_the_key():
    refusal = 403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them."
    with fake_server(lambda route: refusal) as (url, _), pytest.raises(ServerError, match="whose route takes images"):
        Client(url, None, 5).get(IMAGES_ROUTE)


def test_something_else_on_that_port():
    with fake_server(lambda route: (200, "<html>")) as (url, _), pytest.raises(ServerError, match="no vLLM server"):
        fit(grpo(engine=VLLMServerEngine(url)))


def test_an_answer_that_echoes_the_key_is_redacted(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    with fake_server(lambda route: (400, "bad token sesame")) as (url, _), pytest.raises(ServerError) as raised:
        fit(grpo(engine=VLLMServerEngine(url)))
    assert "bad token ***" in str(raised.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: VLLMServerEngine("localhost:8000"), "must look like"),
        (lambda: VLLMServerEngine("http://me:key@127.0.0.1"), "not in the URL"),
        (lambda: VLLMServerEngine(serve_args=["--api-key=x"]), "printed and saved"),
        (lambda: VLLMEngine(logprobs_mode="raw_logprobs"), "sets .*logprobs_mode.* itself"),
        (lambda: fit(grpo(engine=VLLMEngine(max_model_len=10))), "`max_model_len` is 10"),
        (lambda: VLLMEngine().expect(Sampling(suppress_tokens=list(range(1025))), 9), "vLLM takes 1024"),
        (lambda: fit(grpo(tiny.model("mixtral"), engine=VLLMEngine())), "scrambles a mixture of experts"),
        (lambda: fit(grpo(engine=VLLMEngine(tensor_parallel_size=2))), "must divide the 1 ranks"),
        (
            lambda: grpo(
                engine=VLLMServerEngine(overlap=True), objective=Objective(vllm_importance_sampling_correction=False)
            ),
            "needs `vllm_importance_sampling_correction`",
        ),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(ValueError, match=message):
        build()
