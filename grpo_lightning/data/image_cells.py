"""Finds the images in a cell of the `image` or `images` column, which may also hold ordinary values."""

import ast
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL.Image import Image

from grpo_lightning.data.chats import refuse_media_in
from grpo_lightning.data.pictures import Origin, Picture, path_of
from grpo_lightning.data.rows import RowError

SUFFIX = r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m|svg)"
IMAGE_NAME = re.compile(rf"^data:image/|^https?://|^file://|{SUFFIX}$", re.I)
LISTS_IMAGES = re.compile(rf"data:image/|https?://|{SUFFIX}\b", re.I)
# NumPy prints an array without commas, and Python would concatenate the adjacent strings.
BETWEEN_STRINGS = re.compile(r"""(?<=['"])\s+(?=['"])""")


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]")
    if isinstance(cell, list | tuple):
        return all(map(is_blank, cell))
    if isinstance(cell, Mapping):
        return all(value is None for value in cell.values())
    return cell is None or (isinstance(cell, float) and cell != cell)


def pictures_in(cell: Any, name: str, origin: Origin, is_expected: bool) -> list[Picture]:
    """The cell's images. Unless `is_expected`, text that names no image (a Docker tag, say) gives an empty list."""
    if isinstance(cell, str) and cell.strip().startswith("[") and not IMAGE_NAME.search(cell.strip()):
        cell = _listed(cell.strip(), name) if is_expected or LISTS_IMAGES.search(cell) else None
    members = [one for one in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(one)]
    if is_expected or any(_is_image(one, origin) for one in members):
        return [picture_of(one, f"`{name}`", origin) for one in members]
    refuse_media_in(name, members)
    return []


def picture_of(value: Any, where: str, origin: Origin) -> Picture:
    source = value
    if isinstance(value, Mapping):  # `datasets` and OpenAI's format both wrap an image in a dict.
        source = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), None)
    if isinstance(source, str | os.PathLike):
        return Picture(os.fspath(source).strip(), origin)
    if isinstance(source, bytes | bytearray | Image):
        return Picture(bytes(source) if isinstance(source, bytearray) else source, origin)
    raise RowError(
        f"has {value!r:.80} in {where}, which is not an image. Give a path, a file's bytes or a PIL image. To"
        " convert an array, use `PIL.Image.fromarray`."
    )


def _is_image(value: Any, origin: Origin) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, int | float | list | tuple)
    if IMAGE_NAME.search(value.strip()):
        return True
    with suppress(OSError, ValueError):  # An image file without a suffix is recognized by its header.
        return path_of(value.strip(), origin.folder).is_file() and bool(Picture(value.strip(), origin).size())
    return False


def _listed(text: str, name: str) -> Any:
    """Parses a list in a table's cell. The list may be JSON, or the text that pandas prints."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if "\\" not in text.replace("\\\\", ""):  # Python would read "a\b.png" with a backspace in it.
            return ast.literal_eval(BETWEEN_STRINGS.sub(",", text))
    raise RowError(f'has {text!r:.80} in `{name}`, which is not a JSON list. Write ["a/1.png", "a/2.png"].')
