"""Opens a text file, gzipped or not, and detects its encoding."""

import codecs
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from encodings.aliases import aliases
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from lightning.pytorch.utilities import rank_zero_warn

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning._common.lazy import chardet

# In characters. This is about a million tokens, so a larger row means a broken file and not a long prompt.
LARGEST_ROW = 4_000_000
# Older encodings are not guessed, because a few accented letters fit a dozen of them equally well.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
BLOCK = 2**20


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """`encoding` is used only if the file is not Unicode. Every kind of line ending is read as a newline."""
    sample = _sample(path, lines=1000 if encoding else 1)
    found = chardet.detect(sample, max_bytes=len(sample) - 1, include_encodings=UNICODE, no_match_encoding=None)
    codec = found["encoding"] or encoding or "Windows-1252"
    if not (found["encoding"] or encoding or sample.isascii()):
        rank_zero_warn(
            f"{path}, line {_first_bad_line(path, 'utf-8')}, is not UTF-8, so the file is read as {codec}. If the file"
            " has another encoding, some letters will be wrong. In that case, save it as UTF-8, or give `encoding=`."
        )
    try:
        with _open(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(
            f"{path}, line {_first_bad_line(path, codec)}, is not {codec.upper()} text. Save the file as UTF-8, or give"
            " its real encoding as `encoding`."
        ) from None


def require_known_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(
            f"`encoding` is {encoding!r}, which Python does not know.{did_you_mean(encoding, aliases.values())} Give a"
            ' name such as "cp1251" or "shift_jis", or leave `encoding` unset for a Unicode file.'
        ) from None


def too_large(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}, starts a row of more than {LARGEST_ROW:,} characters. Look for a quote or a bracket"
        " that is never closed, or shorten the row."
    )


def _open(path: Path, mode: str, **options: Any) -> Any:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, mode, **options)


def _sample(path: Path, lines: int) -> bytes:
    """A sample for detecting the encoding, which ends `lines` lines after the first non-ASCII byte.

    The whole file may not fit in memory. One line is enough for Western text. With so short a sample, a stray byte
    later in a UTF-8 file raises an error, and does not make the whole file look like Windows-1252.
    """
    with _open(path, "rb") as file:
        first = block = file.read(BLOCK)
        while block and block.isascii():
            block = file.read(BLOCK)
        # Newlines are added because an accented letter at the very end could pass for the start of a UTF-8 character.
        sample = ((block + file.read(BLOCK) or first) + b"\n\n")[: 2 * BLOCK]
    telling = block and re.search(rb"[\x80-\xff](?:.*\n){1,%d}" % lines, sample + b"\n")
    return sample[: telling.end() + 1] if telling else sample


def _first_bad_line(path: Path, codec: str) -> int:
    lines = partial(_open, path, "rt", encoding=codec)
    with lines(errors="ignore") as dropped, lines(errors="replace") as marked:
        return next((line for line, (a, b) in enumerate(zip_longest(dropped, marked), start=1) if a != b), 1)
