"""Parses a model's tool calls and encodes the tool results, in the format that the model's tokenizer defines."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from grpo_lightning._common.messages import Message
from grpo_lightning.data.lengths import PromptEncoder
from grpo_lightning.policy.chat_template import MARK
from grpo_lightning.policy.completions import CompletionReader
from grpo_lightning.policy.tokens import tokens_up_to
from grpo_lightning.rollout.toolbox import Schema

# How Qwen, Hermes and SmolLM3 write a tool call. This format is assumed if the tokenizer has no `response_template`.
TAGGED_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
# Copying and pickling are recursive, so more deeply nested arguments could crash the run.
MOST_NESTING = 32
# A text with more characters than this for each remaining token is taken to be too long, and is not tokenized.
MOST_CHARACTERS_PER_TOKEN = 32


class Call(NamedTuple):
    """One tool call that the model wrote. If the call is malformed, `fault` says why."""

    name: str
    arguments: dict[str, Any]
    fault: str | None = None

    @classmethod
    def of(cls, function: Any) -> "Call":
        match function:
            case {"name": str(name)} if isinstance(arguments := function.get("arguments", {}), dict):
                fault = _fault_in([name, arguments])
                return cls.malformed(fault) if fault else cls(name, arguments)
        return cls.malformed('it needs a "name", and "arguments" as an object')

    @classmethod
    def malformed(cls, why: object) -> "Call":
        return cls("unknown", {}, f"The call could not be read: {why}.")

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ChatFormat:
    """One model's format for chats with tools. Tokens that the model wrote are never rendered or tokenized again."""

    def __init__(self, encoder: PromptEncoder, stop_ids: frozenset[int]) -> None:
        self._encoder, self._tokenizer, self.stop_ids = encoder, encoder.template.tokenizer, stop_ids
        self.reader = CompletionReader(encoder.template, stop_ids)
        self._encoders: dict[str, PromptEncoder] = {}
        self._has_response_template = bool(getattr(self._tokenizer, "response_template", None))

    def encoder(self, schemas: Sequence[Schema] = ()) -> PromptEncoder:
        """The prompt encoder whose chat template describes these tools."""
        if (key := repr(list(schemas))) not in self._encoders:
            self._check(schemas)
            self._encoders[key] = self._encoder.with_tools(list(schemas))
        return self._encoders[key]

    def _check(self, schemas: Sequence[Schema]) -> None:
        """Raise an error if the chat template cannot show tools, tool calls and tool results."""
        if not schemas:
            return
        name, result = schemas[0]["function"]["name"], MARK[::-1]
        chat = made_up_chat([{"role": "tool", "name": name, "content": result}])
        encoder = self._encoder.with_tools(list(schemas))
        prompt, whole = (encoder.template.trial(own, add_generation_prompt=True) for own in (chat[:1], chat))
        shown = {"tools": (prompt, name), "tool calls or their results": (whole, MARK)}
        for what, (text, part) in shown.items():
            if part not in text:
                raise ValueError(
                    f"The chat template leaves out {what}. Use a model that supports tool calling, or pass your own"
                    ' template to PromptDataModule as `chat_template_kwargs={"chat_template": ...}`.'
                )
        tagged = (_read_tagged(*parts) for parts in TAGGED_CALL.findall(whole))
        if not self._has_response_template and Call(name, {"mark": MARK}) not in tagged:
            raise ValueError(
                "This model's tool calls cannot be parsed, because they are not JSON in <tool_call> tags. Describe"
                " their format in `tokenizer.response_template`, which transformers' `parse_response` documents."
            )
        if result not in self._tokenizer.decode(self._answer_ids(encoder, chat[2:], after=-1)):
            raise ValueError(
                "The chat template does not put a tool's result after the turn that called the tool. Pass a template"
                ' that does to PromptDataModule, as `chat_template_kwargs={"chat_template": ...}`.'
            )

    def read(
        self, prompt: list[int], token_ids: list[int], schemas: Sequence[Schema], prefill: str = ""
    ) -> tuple[Message, list[Call]]:
        """Parse one turn into a message and its tool calls. The model's text is never executed."""
        plain = self.reader.message(prompt, token_ids, prefill)
        if not schemas:
            return plain, []
        if not self._has_response_template:
            return self._read_tags(plain, token_ids)
        try:
            message = self._tokenizer.parse_response(token_ids, prefix=prompt, tools=list(schemas))
        except Exception as error:  # Each format's parser raises different error types.
            return plain, [Call.malformed(error)]
        written = message.pop("tool_calls", None) or ()
        calls = [Call.of(isinstance(call, dict) and call.get("function")) for call in written]
        if not calls:
            return plain, []
        return _with_calls({"role": "assistant"} | message | {"content": message.get("content") or ""}, calls), calls

    def answer_ids(self, results: Sequence[Message], schemas: Sequence[Schema], after: int) -> list[int]:
        """The tokens of the tool `results` and of the next turn's start. `after` is the previous turn's last token."""
        return self._answer_ids(self.encoder(schemas), results, after)

    def _answer_ids(self, encoder: PromptEncoder, results: Sequence[Message], after: int) -> list[int]:
        texts = [result["content"] for result in results]
        token_ids = encoder.checked(encoder.template.sanitized_ids(made_up_chat(results), texts))
        rest = token_ids[tokens_up_to(self._tokenizer, [MARK], token_ids) or len(token_ids) :]
        end_of_turn = next((place for place, token in enumerate(rest) if token in self.stop_ids), None)
        if end_of_turn is None:
            raise ValueError(
                "The chat template does not end a tool call with one of the model's stop tokens. Add the token that"
                " ends a tool call to `model.generation_config.eos_token_id`."
            )
        # If a stop string ended the turn, the model wrote no stop token, so the template's stop token is kept.
        return rest[end_of_turn + (after in self.stop_ids) :]

    def _read_tags(self, plain: Message, token_ids: list[int]) -> tuple[Message, list[Call]]:
        text = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False).rpartition("</think>")[2]
        tagged = [(match[0], _read_tagged(*match.groups())) for match in TAGGED_CALL.finditer(text)]
        for written, call in tagged:
            if call.fault is None:
                plain["content"] = plain["content"].replace(written, "", 1).strip()
        calls = [call for _, call in tagged]
        return _with_calls(plain, calls), calls


def _read_tagged(body: str, closing_tag: str) -> Call:
    try:
        return Call.of(json.loads(body)) if closing_tag else Call.malformed("its tag is never closed")
    except (ValueError, RecursionError) as error:
        return Call.malformed(f"it is not JSON ({error})")


def _fault_in(value: Any, depth: int = 0) -> str | None:
    if isinstance(value, str):
        return "it holds half of a surrogate pair" if re.search("[\ud800-\udfff]", value) else None
    if not isinstance(value, list | dict):
        return None
    if depth > MOST_NESTING:
        return "it is nested too deeply"
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return next(filter(None, (_fault_in(part, depth + 1) for part in parts)), None)


def _with_calls(message: Message, calls: Sequence[Call]) -> Message:
    sound = [call.as_message_part() for call in calls if call.fault is None]
    return message | {"tool_calls": sound} if sound else message


def made_up_chat(results: Sequence[Message]) -> list[Message]:
    """A dummy chat that ends with `results`. It has a tool call, because some templates take a result's name there."""
    call = Call(results[0]["name"], {"mark": MARK}).as_message_part()
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]
