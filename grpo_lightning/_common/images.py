"""Finds the images in a row of data, and the image parts of its chat, which mark where the images go."""

import copy
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

IMAGE_COLUMNS = ("images", "image")
IMAGE_PART = {"type": "image"}


def images_of(row: Mapping[str, Any]) -> list[Image]:
    """The row's opened images, in the order of its prompt's image parts. Paths and URLs are not included."""
    for cell in map(row.get, IMAGE_COLUMNS):
        if images := [one for one in (cell if isinstance(cell, list | tuple) else [cell]) if isinstance(one, Image)]:
            return images
    return []


def with_copied_images(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, **{name: copy.deepcopy(row[name]) for name in IMAGE_COLUMNS if images_of({name: row.get(name)})}}


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def count_image_parts(prompt: Any) -> int:
    contents = [] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return sum(is_image_part(part) for content in contents if isinstance(content, list) for part in content)
