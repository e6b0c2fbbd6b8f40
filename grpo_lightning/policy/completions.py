"""Turns sampled token ids into the completion that rewards see."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from grpo_lightning._common.messages import Message, Prompt, prefill_of, thought_in
from grpo_lightning.policy.chat_template import MARK, ChatTemplate

# Enough tokens to spell "<think>" and the space after it, a byte at a time.
OPENING_TOKENS = 12
TAG = re.compile(r"</?(\w+)>")


class CompletionReader:
    """Decodes everything that the model wrote, except framing tokens such as padding and the end of a turn."""

    def __init__(self, template: ChatTemplate, stop_ids: frozenset[int]) -> None:
        self._template, self._tokenizer, self._stop_ids = template, template.tokenizer, stop_ids

    def read(self, prompt: Prompt, prompt_ids: list[int], token_ids: list[int]) -> Prompt:
        """The completion: a string for a string prompt, and a list of one assistant message for a chat."""
        if isinstance(prompt, str):
            return self.text(token_ids, continues=True)
        return [self.message(prompt_ids, token_ids, prefill_of(prompt))]

    def message(self, prompt_ids: list[int], token_ids: list[int], prefill: str = "") -> Message:
        """The assistant message after `prompt_ids`, which may end in a `prefill`. Tool calls are left as text."""
        message: Message = {"role": "assistant", "content": self.text(token_ids, continues=bool(prefill))}
        has_opened = self._decode(prompt_ids[-OPENING_TOKENS:]).rstrip().endswith("<think>")
        if has_opened or "<think>" in prefill.rpartition("</think>")[2]:
            message["thinking_opened"] = True
        text = "<think>" * ("thinking_opened" in message) + message["content"].lstrip()
        # A late or repeated <think> is left unparsed, so that the rewards can see it.
        if not self._response_template or "<think>" in text[1:]:
            return message
        parsed = self._parsed(prompt_ids, token_ids, prefill)
        has_lost_tags = text.startswith("<think>") and "<think>" not in thought_in(parsed) + parsed["content"]
        return parsed | {"reasoning_content": ""} if has_lost_tags else parsed

    def _parsed(self, prompt_ids: list[int], token_ids: list[int], prefill: str) -> Message:
        template, kept = self._response_template, [token for token in token_ids if token not in self._stop_ids]
        anchors = template.get("start_anchor") or ()
        anchors = [anchors] if isinstance(anchors, str) else anchors
        anchor = template.get("start_anchor_pattern") or "|".join(map(re.escape, anchors))
        # With a custom chat template the anchor may be missing. The parser would then read the prompt as the response.
        has_start = re.search(anchor, self._decode(prompt_ids))
        message = self._tokenizer.parse_response(kept or token_ids, template, prefix=prompt_ids if has_start else "")
        message |= {name: "\n".join(filter(None, message[name])) for name in message.keys() & template["fields"].keys()}
        content = self._framing.sub("", message.get("content") or "")
        if content.lstrip().startswith(begun := prefill.rpartition("</think>")[2].strip()) and begun:
            content = content.lstrip().removeprefix(begun)
        return {"role": "assistant"} | message | {"content": content}

    def text(self, token_ids: Sequence[int], continues: bool) -> str:
        """Decode the tokens. If they continue a text, a dummy word goes first, or SentencePiece drops their space."""
        before = self._tokenizer.encode("a", add_special_tokens=False) if continues else []
        kept = [token for token in token_ids if token not in self._framing_ids]
        return self._decode(before + kept)[len(self._decode(before)) :]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _framing_ids(self) -> frozenset[int]:
        """The ids to leave out: padding and the like, and what the template puts around a turn. Paired tags stay."""
        tokenizer = self._tokenizer
        written = self._template.trial([{"role": "user", "content": MARK}], add_generation_prompt=True)
        special = {token.content: place for place, token in tokenizer.added_tokens_decoder.items() if token.special}

        def is_tag(token: str) -> bool:
            return (tag := TAG.fullmatch(token)) is not None and f"</{tag[1]}>" in special

        named = [getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")]
        around = [place for token, place in special.items() if token in written and not is_tag(token)]
        return frozenset({*named, *around} - {None} | self._stop_ids & tokenizer.added_tokens_decoder.keys())

    @cached_property
    def _framing(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(self._decode([token])) for token in self._framing_ids))

    @cached_property
    def _response_template(self) -> dict[str, Any]:
        """The response template's text fields only, each made optional and repeatable so that no text is lost."""
        if not (template := getattr(self._tokenizer, "response_template", None)):
            return {}
        fields = {
            name: {key: value for key, value in field.items() if key != "join"} | {"optional": True, "repeats": True}
            for name, field in template["fields"].items()
            if field.get("content", "text") == "text" and not field.get("transform") and name != "tool_calls"
        }
        return template | {"fields": fields, "defaults": {"role": "assistant"}} if "content" in fields else {}
