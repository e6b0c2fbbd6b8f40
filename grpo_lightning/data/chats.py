"""Parses the chat in a cell, and refuses media that the model cannot receive, such as audio and video."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning._common.messages import Message
from grpo_lightning.data.rows import MAPPINGS, RowError

PRINTED_CHAT = re.compile(r"""\s*\[\s*\{(?=.*?["']role["']\s*:)(?=.*?["']content["']\s*:).*\]\s*""", re.DOTALL)
# NumPy prints an array without commas between the items, and prints a nested array as "array(..., dtype=...)".
STRING_OR_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(\})(?=\s+\{)|array\(|,\s*dtype=\w+\)""", re.DOTALL
)
UNREAD_COLUMNS = frozenset({"audio", "audios", "video", "videos"})
MEDIA_COLUMNS = UNREAD_COLUMNS.union(IMAGE_COLUMNS)
MEDIA_FILE = re.compile(r"^data:\w+/|^https?://|\.(png|jpe?g|webp|gif|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm|mov)$", re.I)
TEXT_PARTS = (None, "text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
# The keys under which a content part can hold an image, in the formats of transformers and OpenAI.
IMAGE_KEYS = ("image", "image_url", "url", "path")


def chat_in(cell: Any) -> list[Message] | None:
    """The cell's messages, or None if it is not a chat. Text may be JSON, or a list as pandas and datasets print it."""
    if isinstance(cell, str):
        if not cell.lstrip().startswith("["):
            return None
        cell = _parsed(cell)
    if not isinstance(cell, list | tuple) or not cell or not all(map(_is_message, cell)):
        return None
    for message in cell:
        if not MEDIA_COLUMNS.isdisjoint(message):
            _refuse_media_beside_content(message)
        if isinstance(message.get("content"), list):
            _refuse_other_parts(message["content"])
    return list(cell)


def refuse_media(fields: Mapping[str, Any]) -> None:
    """Refuses audio and video in a row or a message. A `video` column with other values, such as titles, is allowed."""
    for name in UNREAD_COLUMNS.intersection(fields):
        refuse_media_in(name, fields[name])


def refuse_media_in(name: str, cell: Any) -> None:
    if _is_media(cell):
        raise RowError(
            f"has media in `{name}`, but only text and images reach the model. Remove the column, or rename it if"
            " only the rewards need it."
        )


def stands_for_image(part: Any) -> bool:
    if not isinstance(part, MAPPINGS):
        return False
    return part.get("type") in IMAGE_PARTS or (part.get("type") is None and part.get("image") is not None)


def image_in(part: Mapping[str, Any]) -> Any:
    """The image that a content part holds, or None if the part is a placeholder for one of the row's images."""
    if isinstance(part.get("base64"), str):
        return f"data:image/*;base64,{part['base64'].rpartition(',')[2]}"
    return next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)


def _refuse_media_beside_content(message: Mapping[str, Any]) -> None:
    refuse_media(message)
    for name in IMAGE_COLUMNS:
        if _is_media(message.get(name)):
            raise RowError(
                f"has a message with the key `{name}`, which chat templates do not read. Move it to the row, or give"
                ' each image as a part of the content: {"type": "image", "image": "a.png"}.'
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
        if not is_text and not isinstance(part, str) and not stands_for_image(part):
            raise RowError(
                f"has a message with the part {part!r:.80}, but only text and images reach the model. Keep only"
                ' parts like {"type": "text", "text": "..."} and {"type": "image"}.'
            )


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_media, value))
    if isinstance(value, str):
        return bool(MEDIA_FILE.search(value))
    return not isinstance(value, int | float | None)
