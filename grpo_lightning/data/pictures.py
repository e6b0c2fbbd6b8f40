"""A row's images, which stay unopened until a rollout needs them."""

import io
import os
import re
import unicodedata
import zlib
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from PIL.Image import Image

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning.data.downloads import INSTEAD, download
from grpo_lightning.data.pixels import ImageError, check_header, read_header, upright_rgb, upright_size

URL = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.I)
WEB_URL = re.compile(r"https?://", re.I)
NOT_FETCHED = (
    "is a URL, and URLs are not fetched by default. Give PromptDataModule `fetch_image_urls=True`, or download the"
    " image and put its path in the row."
)


class Origin(NamedTuple):
    """Where a row comes from.

    Attributes:
        place: The row's location as the start of a message, such as "a.csv, line 7,".
        folder: The folder that the row's paths are relative to.
        may_fetch: Whether the row's URLs may be fetched.
    """

    place: str
    folder: Path
    may_fetch: bool


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """An image as the data gives it: a path, a URL, a data: URI, a file's content, or the user's own PIL image."""

    source: str | bytes | Image
    origin: Origin

    def __repr__(self) -> str:
        if isinstance(self.source, Image):
            return f"of {self.source.width} x {self.source.height} pixels"
        if isinstance(self.source, bytes):
            return f"of {len(self.source):,} bytes"
        return f"{self.source[:30]}..." if self.source.startswith("data:") else f"{self.source!r:.200}"

    @property
    def checksum(self) -> int:
        """Reads no file and decodes nothing. A path is hashed as the row spells it, so the data folder can be moved."""
        source = repr(self) if isinstance(self.source, Image) else self.source
        return zlib.crc32(source if isinstance(source, bytes) else source.encode(errors="replace"))

    @property
    def is_fetched(self) -> bool:
        return isinstance(self.source, str) and bool(WEB_URL.match(self.source)) and self.origin.may_fetch

    def check(self) -> None:
        """Checks the image's header. A URL is skipped, because fetching is slow."""
        if not self.is_fetched:
            self.size()

    def size(self) -> tuple[int, int]:
        with self._header() as image:
            return upright_size(image)

    def open(self) -> Image:
        """Decodes the image to RGB. `info["source"]` of the result is the path or URL, if there is one."""
        with self._header() as header:
            image = upright_rgb(header)
        if isinstance(source := self.source, str) and not source.startswith("data:"):
            image.info["source"] = source if URL.match(source) else str(path_of(source, self.origin.folder))
        return image

    @contextmanager
    def _header(self) -> Iterator[Image]:
        start = f"{self.origin.place} has the image {self!r}, which"
        try:
            if isinstance(self.source, Image):
                check_header(self.source)
                yield self.source
            else:
                with _file_of(self.source, self.origin) as file:
                    yield read_header(file)
        except ImageError as error:
            raise ValueError(f"{start} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many different exception types.
            raise ValueError(f"{start} cannot be read: {error}. Replace it, or remove the row.") from error


def pictures_of(row: Mapping[str, Any]) -> list[Picture]:
    return [one for name in IMAGE_COLUMNS for one in _pictures_in(row.get(name))]


def sizes_of(row: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The width and height that each of an unopened row's images will have, from their headers."""
    return [picture.size() for picture in pictures_of(row)]


def opened(row: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the row in which each `Picture` is decoded to a new RGB image."""
    row = dict(row)
    for name in IMAGE_COLUMNS:
        if images := [picture.open() for picture in _pictures_in(row.get(name))]:
            row[name] = images if isinstance(row[name], list) else images[0]
    return row


def path_of(text: str, folder: Path) -> Path:
    name = unquote(text.removeprefix("file://")) if text.startswith("file://") else text
    name = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for a name such as "~copy.png".)
    if name.isascii():
        return folder / name
    # macOS stores accents in file names decomposed (NFD), while typed text is usually composed (NFC).
    spellings = [folder / one for one in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))]
    return next(filter(Path.is_file, spellings), spellings[0])


def _pictures_in(cell: Any) -> list[Picture]:
    return [one for one in (cell if isinstance(cell, list) else [cell]) if isinstance(one, Picture)]


def _file_of(source: str | bytes, origin: Origin) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.startswith("data:"):
        return io.BytesIO(b64decode(unquote(source.partition(",")[2])))
    if WEB_URL.match(source):
        if not origin.may_fetch:
            raise ImageError(NOT_FETCHED)
        return io.BytesIO(download(source))
    if URL.match(source):
        raise ImageError(f"is not supported: only http and https URLs can be fetched. {INSTEAD}")
    if not (path := path_of(source, origin.folder)).is_file():
        slashes = " Write / for each backslash." if "\\" in source else ""
        several = ' Write several as a JSON list: ["a.png", "b.png"].' if re.search(r"\.\w+[,;|\s]", source) else ""
        raise ImageError(
            f"is missing: there is no file at {path}. Correct the path, or remove the row.{slashes}{several}"
        )
    return path.open("rb")
