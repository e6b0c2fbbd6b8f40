"""Downloads an image, with limits on its size and on the time taken."""

import time
from http.client import HTTPException
from urllib.request import Request, urlopen

from grpo_lightning.data.pixels import ImageError

MOST_SECONDS = 30
MOST_BYTES = 50 * 2**20
INSTEAD = "Download the image yourself, and put its path in the row."


def download(url: str) -> bytes:
    content, deadline = bytearray(), time.monotonic() + MOST_SECONDS
    try:
        # Many hosts block urllib's default User-Agent.
        with urlopen(Request(url, headers={"User-Agent": "grpo-lightning"}), timeout=MOST_SECONDS) as response:
            while chunk := response.read1(2**16):
                content += chunk
                if len(content) > MOST_BYTES:
                    raise ImageError(f"is larger than the download limit of {MOST_BYTES:,} bytes. {INSTEAD}")
                if time.monotonic() > deadline:  # The socket's timeout restarts with every byte received.
                    raise TimeoutError(f"it took more than {MOST_SECONDS} seconds")
    except (OSError, HTTPException, UnicodeError) as error:
        raise ImageError(f"could not be fetched: {error}. {INSTEAD}") from error
    return bytes(content)
