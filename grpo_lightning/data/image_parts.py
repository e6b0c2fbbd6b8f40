"""Decides where in the chat each of a row's images goes, by the same rules as TRL."""

from collections.abc import Collection, Mapping
from typing import Any

from grpo_lightning._common.images import IMAGE_COLUMNS, IMAGE_PART
from grpo_lightning._common.messages import Message
from grpo_lightning.data.chats import image_in, stands_for_image
from grpo_lightning.data.image_cells import is_blank, picture_of, pictures_in
from grpo_lightning.data.pictures import Origin, Picture
from grpo_lightning.data.rows import RowError


def with_images_placed(row: dict[str, Any], origin: Origin, expected: Collection[str] = ()) -> dict[str, Any]:
    """Gives the prompt one {"type": "image"} placeholder per image, and puts the `Picture`s in one column, in order.

    `expected` names the columns that are known to hold images. A row without images is returned unchanged.
    """
    prompt = row["prompt"]
    own = [] if isinstance(prompt, str) else [image_in(part) for part in _parts(prompt) if stands_for_image(part)]
    bare = sum(one is None for one in own)
    name, given = _column(row, origin, expected)
    if bare and not given:  # The prompt has placeholders, so the column's value was meant as an image.
        name, given = _column(row, origin, IMAGE_COLUMNS)
    if not own and not given:
        return row
    if isinstance(prompt, str):
        raise RowError(
            f"has an image in `{name}`, but its prompt is plain text, and only a chat can hold images. Give"
            " `chat=True`, or rename the column if only the rewards need it."
        )
    if bare and bare != len(given):
        raise RowError(
            f"has {bare} image placeholder{'s' * (bare != 1)} in its prompt, but {len(given)}"
            f' image{"s" * (len(given) != 1)} in `{name}`. Give one image for each part {{"type": "image"}}.'
        )
    if not given and not is_blank(row.get(name)):
        raise RowError(
            f"has images in its prompt, which the rewards get as `{name}`, but it already has a column `{name}` with"
            " other values. Rename that column."
        )
    chat = [_as_parts(message) for message in prompt]
    if not bare and given:
        chat, own = _before_first_question(chat, own, len(given))
    waiting = iter(given)
    pictures = [next(waiting) if one is None else picture_of(one, "its prompt", origin) for one in own]
    is_single = name == "image" and len(pictures) == 1 and not isinstance(row[name], list | tuple)
    return row | {"prompt": chat, name: pictures[0] if is_single else pictures}


def without_own_images(chat: list[Message]) -> list[Message]:
    return [_as_parts(message) if any(map(stands_for_image, _parts([message]))) else message for message in chat]


def _column(row: Mapping[str, Any], origin: Origin, expected: Collection[str]) -> tuple[str, list[Picture]]:
    found = {name: pictures_in(row[name], name, origin, name in expected) for name in IMAGE_COLUMNS if name in row}
    if sum(map(bool, found.values())) > 1:
        raise RowError("has images in both `images` and `image`. Put them all in `images`.")
    return next(((name, pictures) for name, pictures in found.items() if pictures), ("images", []))


def _parts(chat: list[Message]) -> list[Any]:
    return [part for message in chat if isinstance(message.get("content"), list) for part in message["content"]]


def _as_parts(message: Message) -> Message:
    """The message with its content as a list of parts that have no extra keys.

    Arrow gives every part the keys of all other parts. A chat template would then take a text part for an image.
    """
    if (content := message.get("content")) is None:
        return message
    parts = [
        dict(IMAGE_PART)
        if stands_for_image(part)
        else {"type": "text", "text": part if isinstance(part, str) else part["text"]}
        for part in ([content] if isinstance(content, str) else content)
    ]
    return {**message, "content": parts}


def _before_first_question(chat: list[Message], own: list[Any], count: int) -> tuple[list[Message], list[Any]]:
    """Inserts `count` image placeholders at the start of the first user message."""
    first = next((place for place, message in enumerate(chat) if message["role"] == "user"), None)
    if first is None:
        raise RowError(
            'has images, but no user message to put them in. Add a user message, or a part {"type": "image"} for each'
            " image."
        )
    before = sum(map(stands_for_image, _parts(chat[:first])))
    message = chat[first] | {"content": [*(dict(IMAGE_PART) for _ in range(count)), *chat[first]["content"]]}
    return [*chat[:first], message, *chat[first + 1 :]], [*own[:before], *[None] * count, *own[before:]]
