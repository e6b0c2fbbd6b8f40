"""Fetches an image from a URL, within limits."""

import time
from http.client import HTTPException
from urllib.request import Request, urlopen

from grpo_lightning.data.pixels import ImageError

MOST_SECONDS = 30
MOST_BYTES = 50 * 2**20
INSTEAD = "Download it, and give its path."


def download(url: str) -> bytes:
    content, deadline = bytearray(), time.monotonic() + MOST_SECONDS
    try:
        # Many hosts refuse Python's own name.
        with urlopen(Request(url, headers={"User-Agent": "grpo-lightning"}), timeout=MOST_SECONDS) as response:
            while chunk := response.read1(2**16):
                content += chunk
                if len(content) > MOST_BYTES:
                    raise ImageError(f"is more than the {MOST_BYTES:,} bytes that are fetched. {INSTEAD}")
                if time.monotonic() > deadline:  # The socket's own timeout starts again with each byte.
                    raise TimeoutError(f"it took more than {MOST_SECONDS} seconds")
    except (OSError, HTTPException, UnicodeError) as error:
        raise ImageError(f"could not be fetched: {error}. {INSTEAD}") from error
    return bytes(content)
