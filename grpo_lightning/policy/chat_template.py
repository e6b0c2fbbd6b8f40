"""Renders a chat as the text that the model continues, and checks that the template keeps every message."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from grpo_lightning._common.images import IMAGE_PART, count_image_parts, is_image_part
from grpo_lightning._common.messages import Message, is_prefill, prefill_of, texts_of

USUAL_ROLES = ("system", "user", "assistant", "tool")
OTHER_TEMPLATE = 'give another template as `chat_template_kwargs={"chat_template": ...}`'
# A marker that replaces a message's text, so that the message can be found in the rendered chat.
MARK = "4071935628"
# Matches a list of content parts that was printed as Python, by a template that expected a string.
PRINTED_PART = re.compile(rf"""["']text["']: ["']{MARK[:4]}""")
# Tags such as </think> and /no_think. Templates act on some of them, and then leave them out of the text.
SWITCH = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/[a-z_]{1,40}")

Form = Callable[[Any], Any]


class DroppedMessage(ValueError):
    def __init__(self, role: str) -> None:
        fix = "Move its text into another message" if role in USUAL_ROLES else f"Use one of {USUAL_ROLES}"
        super().__init__(f"the chat template drops a message with the role {role!r}. {fix}, or {OTHER_TEMPLATE}")


class ChatTemplate:
    """The tokenizer's chat template, or the template in `options`, which are arguments of `apply_chat_template`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.options = tokenizer, dict(options or {})
        # Before 5.20, transformers silently treats this option as a variable of the template.
        self._sanitizes = "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters
        self._forms: dict[object, Form] = {}

    @property
    def exists(self) -> bool:
        return bool(self.options.get("chat_template") or self.tokenizer.chat_template)

    @property
    def source(self) -> str:
        return self.tokenizer.get_chat_template(self.options.get("chat_template"), self.options.get("tools"))

    def with_options(self) -> str | None:
        """The template's source, with `options` built in as defaults. None if `options` change nothing in it."""
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters
        defaults = "".join(
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
            for name, value in self.options.items()
            if name not in arguments and type(value) in (bool, int, float, str)
        )
        return defaults + self.source if defaults or self.options.get("chat_template") else None

    def prompt_text(self, chat: Sequence[Message]) -> str:
        """The rendered chat, up to the start of the assistant's turn, or to the end of a partial assistant message."""
        if not self.exists:
            raise ValueError(
                "it is a chat, but the tokenizer has no chat template. Use an instruction-tuned model, set"
                " `tokenizer.chat_template`, or give the prompts as plain strings"
            )
        if (prefill := prefill_of(chat)).lstrip().startswith("<think>") and "</think>" not in prefill:
            # Qwen's templates would put an empty <think> block before this prefill.
            return re.sub(r"<think>\s*$", "", self.prompt_text(chat[:-1])) + prefill
        text = self.render(chat, **_ending(chat))
        for place, message in enumerate(chat, start=1):
            is_past = message["role"] == "assistant" and place < len(chat)
            if not all(self._shows(text, own, is_past) for own in _expected_texts(message)):
                raise ValueError(
                    f"the chat template cuts or changes message {place}. Edit that message, or {OTHER_TEMPLATE}"
                )
        return text

    def render(self, chat: Sequence[Message], **options: Any) -> str:
        return self._apply(self._fitted(chat), tokenize=False, **options)

    def trial(self, chat: Sequence[Message], **options: Any) -> str:
        """Render a test chat. Returns "" on failure, because a custom template may accept only its user's chats."""
        for template in (self, ChatTemplate(self.tokenizer, {"tools": []} | self.options)) if self.exists else ():
            # A TypeError comes from a template that loops over `tools` when none are given.
            with suppress(DroppedMessage, TemplateError, TypeError):
                return template.render(chat, **options)
        return ""

    def sanitized_ids(self, chat: Sequence[Message], untrusted: Sequence[str]) -> list[int]:
        """Tokenize a chat so that control tokens in its messages, such as in `untrusted` texts, stay plain text."""
        if not self._sanitizes and (token := next(filter(None, map(self.control_token_in, untrusted)), None)):
            raise ValueError(
                f"it contains the control token {token}. Install transformers 5.20 or later, which encodes such a"
                " token as plain text"
            )
        return self._apply(self._fitted(chat), sanitize_control_tokens=True, return_dict=False, **_ending(chat))

    def control_token_in(self, text: str) -> str | None:
        """The first special token found in `text`, or added token that the template uses. None if there is none."""
        tokenizer = self.tokenizer
        for token_id in set(tokenizer.encode(text, add_special_tokens=False)) & tokenizer.added_tokens_decoder.keys():
            token = tokenizer.added_tokens_decoder[token_id]
            # Check the spelling too, because any text outside the vocabulary is encoded as the unknown token.
            is_spelled = token.content in text and not token.content.isspace()
            if is_spelled and (token.special or token.content in self.source):
                return token.content
        return None

    def _apply(self, chat: Sequence[Message], **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(chat, **self.options | options)

    def _fitted(self, chat: Sequence[Message]) -> list[Message]:
        """The chat with its contents as strings or as lists of parts, whichever form the template renders."""
        shape = tuple(
            (one["role"], type(one.get("content")), len(_expected_texts(one)), count_image_parts([one])) for one in chat
        )
        if shape not in self._forms:
            self._forms[shape] = self._find_form(chat)
        return _in_form(chat, self._forms[shape])

    def _find_form(self, chat: Sequence[Message]) -> Form:
        """Try each form with markers as the texts, because a short real text could be found in the result by chance."""
        marked = [_marked(message, place) for place, message in enumerate(chat)]
        failures: dict[Form, Exception] = {}
        for form in (_as_given, _as_string, _as_parts):
            try:
                text = self._apply(_in_form(marked, form), tokenize=False)
            except Exception as error:  # A template can fail in any way.
                failures[form] = error
                continue
            lost = [one["role"] for one in marked if any(mark not in text for mark in _expected_texts(one))]
            if not lost and not PRINTED_PART.search(text):
                return form
            failures[form] = DroppedMessage(lost[0] if lost else chat[0]["role"])
        raise failures[_as_string]  # Most templates are written for strings, so that failure says the most.

    def _shows(self, rendered: str, text: str, is_past: bool) -> bool:
        """Whether `rendered` contains `text`, ignoring whitespace.

        Of an earlier assistant message (`is_past`) only the end must be there, because templates drop its reasoning.
        """
        if text.strip() in rendered:
            return True
        pieces = SWITCH.sub(lambda switch: "\0" if switch[0] in self.source else switch[0], text).split("\0")
        rendered = "".join(rendered.split())
        return all(
            any("".join(form.split()) in rendered for form in (piece, json.dumps(piece, ensure_ascii=False)[1:-1]))
            for piece in (pieces[-1:] if is_past else pieces)
        )


def _ending(chat: Sequence[Message]) -> dict[str, bool]:
    return {"add_generation_prompt": not is_prefill(chat), "continue_final_message": is_prefill(chat)}


def _expected_texts(message: Message) -> list[str]:
    """The texts that must be rendered. There are none beside tool calls, because many templates show only the calls."""
    return [] if message.get("tool_calls") else [text for text in texts_of(message.get("content")) if text.strip()]


def _marked(message: Message, place: int) -> Message:
    marks = [f"{MARK[:4]}{place}x{part}x" for part in range(len(_expected_texts(message)))]
    if not marks:
        return message
    is_string = isinstance(message["content"], str)
    return message | {
        "content": marks[0] if is_string else [IMAGE_PART] * count_image_parts([message]) + _as_parts(marks)
    }


def _in_form(chat: Sequence[Message], form: Form) -> list[Message]:
    """The chat with each content in `form`. A message with an image stays a list of parts."""
    forms = [_as_parts if count_image_parts([one]) else form for one in chat]
    pairs = zip(chat, forms, strict=True)
    return [one if one.get("content") is None else {**one, "content": own(one["content"])} for one, own in pairs]


def _as_given(content: Any) -> Any:
    return content if isinstance(content, str) else _as_parts(content)


def _as_string(content: Any) -> str:
    """Join the text parts with newlines, as vLLM's server does."""
    return "\n".join(texts_of(content))


def _as_parts(content: Any) -> list[dict[str, str]]:
    """The content as a list of parts with no extra keys.

    A table gives every part the key "image" if any part has it, and templates take that key to mean an image.
    """
    parts = [content] if isinstance(content, str) else content
    return [dict(IMAGE_PART) if is_image_part(one) else {"type": "text", "text": texts_of([one])[0]} for one in parts]
