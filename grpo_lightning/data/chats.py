"""Finds the chat in a cell, and refuses the media that the model would never see."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from grpo_lightning._common.messages import Message
from grpo_lightning.data.rows import MAPPINGS, RowError

PRINTED_CHAT = re.compile(r"""\s*\[\s*\{(?=.*?["']role["']\s*:)(?=.*?["']content["']\s*:).*\]\s*""", re.DOTALL)
# NumPy prints an array with no commas between its members, and names itself around an inner one.
STRING_OR_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(\})(?=\s+\{)|array\(|,\s*dtype=\w+\)""", re.DOTALL
)
MEDIA_COLUMNS = frozenset({"image", "images", "audio", "audios", "video", "videos"})
MEDIA_FILE = re.compile(r"^data:\w+/|^https?://|\.(png|jpe?g|webp|gif|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm|mov)$", re.I)
TEXT_PARTS = (None, "text", "input_text", "output_text")


def chat_in(cell: Any) -> list[Message] | None:
    """A table's cell holds it as JSON, or as pandas and datasets print it."""
    if isinstance(cell, str):
        if not cell.lstrip().startswith("["):
            return None
        cell = _parsed(cell)
    if not isinstance(cell, list | tuple) or not cell or not all(map(_is_message, cell)):
        return None
    for message in cell:
        refuse_media(message)
        if isinstance(message.get("content"), list):
            _refuse_other_parts(message["content"])
    return list(cell)


def refuse_media(fields: Mapping[str, Any]) -> None:
    """In a row or a message. A column of that name may hold something else, such as the name of a container's image."""
    for name in MEDIA_COLUMNS.intersection(fields):
        if _is_media(fields[name]):
            raise RowError(
                f"has media in `{name}`, but only text reaches the model. Remove it, or rename it if it is meant for"
                " the rewards alone."
            )


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if not PRINTED_CHAT.fullmatch(text):
        return text
    try:
        return ast.literal_eval(STRING_OR_NUMPY.sub(lambda found: found[1] or ("}," if found[2] else ""), text).strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(
            f"has a prompt that looks like a chat, but is neither JSON nor a Python list: {text!r:.80}. Repair it, or"
            " save the rows as JSON Lines."
        ) from None


def _is_message(message: Any) -> bool:
    if not isinstance(message, MAPPINGS) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _refuse_other_parts(parts: list[Any]) -> None:
    for part in parts:
        is_text = isinstance(part, Mapping) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)
        if not is_text and not isinstance(part, str):
            raise RowError(
                f"has a message with the part {part!r:.80}, but only text reaches the model. Keep only parts like"
                ' {"type": "text", "text": "..."}.'
            )


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_media, value))
    if isinstance(value, str):
        return bool(MEDIA_FILE.search(value))
    return not isinstance(value, int | float | None)
