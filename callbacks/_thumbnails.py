"""Stores the images of logged completions as small JPEG files."""

import hashlib
import io
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from grpo_lightning._common.tables import Row

LONGEST_SIDE = 256
# The size limit of a thumbnail folder. It holds about 5,000 thumbnails of photographs.
MOST_BYTES = 100 * 2**20
OWN_NAME = re.compile(r"[0-9a-f]{20}\.jpg")


def image_columns(rows: Sequence[Row]) -> list[str]:
    """The names of the columns in which at least one row has a list of PIL images."""
    return list(dict.fromkeys(name for row in rows for name, cell in row.items() if _lists_images(cell)))


def with_each_image(rows: Sequence[Row], change: Callable[[Image], Any]) -> list[Row]:
    """Copy the rows, replacing each image with `change(image)`. An image that rows share is changed only once."""
    images = {id(image): image for row in rows for cell in row.values() if _lists_images(cell) for image in cell}
    changed = {key: change(image) for key, image in images.items()}
    return [
        {name: [changed[id(image)] for image in cell] if _lists_images(cell) else cell for name, cell in row.items()}
        for row in rows
    ]


def thumbnail(image: Image) -> Image:
    small = image.convert("RGB")
    small.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return small


class ThumbnailFolder:
    """The folder of thumbnails beside the file `log`.

    Each file is named after a hash of its content, so an image is stored only once, however often it is logged.
    """

    def __init__(self, log: Path) -> None:
        self._folder = log.with_name(f"{log.stem}_images")

    def add(self, image: Image) -> str:
        """Store a thumbnail of the image, and return its path relative to the log's folder."""
        thumbnail(image).save(content := io.BytesIO(), "JPEG", quality=85, subsampling=0)
        path = self._folder / f"{hashlib.sha256(content.getvalue()).hexdigest()[:20]}.jpg"
        self._folder.mkdir(parents=True, exist_ok=True)
        # An existing file is written again, because `prune` takes its modification time as the time of its last use.
        # The write is atomic, because `grpo-lightning report` may be reading the file.
        (draft := self._folder / "next.partial").write_bytes(content.getvalue())
        draft.replace(path)
        return f"{self._folder.name}/{path.name}"

    def prune(self, kept: Collection[str]) -> None:
        """Delete the least recently used thumbnails until the folder fits its size limit. Paths in `kept` stay."""
        files = {path: path.stat() for path in self._folder.iterdir() if OWN_NAME.fullmatch(path.name)}
        excess = sum(stat.st_size for stat in files.values()) - MOST_BYTES
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess > 0 and f"{self._folder.name}/{path.name}" not in kept:
                path.unlink()
                excess -= files[path].st_size


def _lists_images(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(one, Image) for one in cell)
