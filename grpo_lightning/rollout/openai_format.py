"""Converts OpenAI API requests into `policy.generate` calls, and the replies into API responses."""

import json
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from grpo_lightning._common.arguments import require_instance, require_integer
from grpo_lightning._common.messages import THOUGHT_KEYS, Message

Json = dict[str, Any]

MODEL = "policy"
MODELS = {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "grpo-lightning"}]}
MOST_CHOICES = 128
# These options are supported, or do not affect what the model writes.
KNOWN_OPTIONS = frozenset(
    {"messages", "prompt", "tools", "max_tokens", "max_completion_tokens", "stop", "n", "stream", "stream_options"}
    | {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
)
# Any other option gets a warning, unless it has one of these values, which change nothing.
NEUTRAL_VALUES: dict[str, Any] = {
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logprobs": (False,),
    "echo": (False,),
}


class TextCompletion:
    """One request to /completions, and its answer."""

    kind = chunk_kind = "text_completion"

    def __init__(self, body: Json) -> None:
        require_instance("the request's body", body, dict)
        self._body = {name: value for name, value in body.items() if value is not None}
        self.streams = bool(body.get("stream"))
        stop = body.get("stop") or []
        self._stop = [stop] if isinstance(stop, str) else stop
        for name, value in self._body.items():
            if name not in KNOWN_OPTIONS and value not in NEUTRAL_VALUES.get(name, ()):
                warnings.warn(
                    f"The agent's requests set `{name}`, which is ignored. Training needs samples from the model's own"
                    " distribution, so only GRPOModule's `sampling` controls how replies are sampled.",
                    stacklevel=1,
                )

    def calls(self) -> list[Json]:
        """The arguments of `policy.generate` for each choice."""
        require_integer("n", count := self._body.get("n", 1), minimum=1)
        if count * len(prompts := self._prompts()) > MOST_CHOICES:
            raise ValueError(f"A request may ask for at most {MOST_CHOICES} choices.")
        limit = self._body.get("max_completion_tokens", self._body.get("max_tokens"))
        return [own | {"max_tokens": limit, "stop": self._stop} for own in prompts for _ in range(count)]

    def response(self, replies: Sequence[Any]) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return self._envelope(self.kind, replies, choices) | {"usage": self._usage(replies)}

    def chunks(self, replies: Sequence[Any]) -> Iterator[Json]:
        """The events of a streamed response. They are all sent at once, because replies are generated in batches."""
        for index, reply in enumerate(replies):
            for piece in self._pieces(self._choice(index, reply)):
                yield self._envelope(self.chunk_kind, replies, [piece])
        if self._body.get("stream_options", {}).get("include_usage"):
            yield self._envelope(self.chunk_kind, replies, []) | {"usage": self._usage(replies)}

    def _prompts(self) -> list[Json]:
        prompt = self._body.get("prompt")
        is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
        return [{"prompt": one} for one in (self._body["prompt"] if is_batch else [prompt])]

    def _choice(self, index: int, reply: Any) -> Json:
        reason = "length" if reply.truncated else "stop"
        return {"index": index, "text": self._before_stop(reply.text), "logprobs": None, "finish_reason": reason}

    def _pieces(self, choice: Json) -> list[Json]:
        return [choice]

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(one) for one in self._stop if one in text), default=None)]

    def _envelope(self, kind: str, replies: Sequence[Any], choices: list[Json]) -> Json:
        named = {"id": f"cmpl-{_identifier(replies[0], 0)}", "model": self._body.get("model", MODEL)}
        return named | {"object": kind, "created": int(time.time()), "choices": choices}

    def _usage(self, replies: Sequence[Any]) -> Json:
        read = sum(len(reply.prompt_ids) for reply in replies[:: self._body.get("n", 1)])
        written = sum(len(reply.token_ids) for reply in replies)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class ChatCompletion(TextCompletion):
    """One request to /chat/completions. Only the prompt and the shape of a choice differ from /completions."""

    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def _prompts(self) -> list[Json]:
        require_instance("messages", messages := self._body.get("messages"), list)
        tools = None if self._body.get("tool_choice") == "none" else self._body.get("tools")
        names: dict[str, str] = {}
        return [{"prompt": [_for_template(message, names) for message in messages or ()], "tools": tools}]

    def _choice(self, index: int, reply: Any) -> Json:
        choice, parsed = super()._choice(index, reply), reply.message
        del choice["text"]
        message: Json = {"role": "assistant", "content": self._before_stop(parsed["content"])}
        message |= {key: parsed[key] for key in THOUGHT_KEYS if parsed.get(key) is not None}
        if calls := [_for_client(call, reply, number) for number, call in enumerate(parsed.get("tool_calls", ()))]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
            choice["finish_reason"] = "length" if reply.truncated else "tool_calls"
        return choice | {"message": message}

    def _pieces(self, choice: Json) -> list[Json]:
        delta = choice.pop("message")
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return [choice | {"delta": delta, "finish_reason": None}, choice | {"delta": {}}]


ROUTES = {"/v1/chat/completions": ChatCompletion, "/v1/completions": TextCompletion}


def _for_template(message: Json, names: dict[str, str]) -> Message:
    """Convert a message to the form that chat templates take. `names` collects each call's tool name by call id."""
    message = {"content": ""} | {key: value for key, value in message.items() if value is not None and value != []}
    if message.get("role") == "developer":
        message["role"] = "system"
    if isinstance(parts := message["content"], list) and any(part["type"] not in ("text", "image") for part in parts):
        raise ValueError('A message may hold only text, and {"type": "image"} for each image of the data\'s row.')
    for call in message.get("tool_calls", ()):
        names[call.get("id")] = call["function"]["name"]
        with suppress(ValueError, TypeError):  # Arguments that are not JSON go to the template unchanged.
            call["function"]["arguments"] = json.loads(call["function"].get("arguments") or "{}")
    if message.get("tool_call_id") in names:
        message.setdefault("name", names[message["tool_call_id"]])
    return message


def _for_client(call: Json, reply: Any, number: int) -> Json:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return {"id": _identifier(reply, number), "type": "function", "function": function}


def _identifier(reply: Any, number: int) -> str:
    """A deterministic id, because some templates show it to the model. Mistral's needs nine letters and digits."""
    return f"c{zlib.crc32(repr((reply.prompt_ids, reply.token_ids, number)).encode()):08x}"
