"""Converts an image file or a PIL image to upright RGB pixels. Pillow does all the decoding."""

import os
import warnings
from typing import IO

from PIL import ExifTags, Image

# 8,000 by 8,000 pixels take 256 MB once decoded. Most photos are smaller, and models use far fewer pixels.
MOST_PIXELS = 64_000_000
# An allowlist, because Pillow reads EPS by running it in Ghostscript. HEIF works if the user has registered a plugin.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
LAST_MARKS = {"PNG": b"IEND", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9"}
TAIL_BYTES = 4096
# The transposition for each EXIF orientation. Orientations 5 to 8 swap width and height.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ValueError):
    """Its message continues a sentence that ends in "the image a.png, which"."""


def read_header(file: IO[bytes]) -> Image.Image:
    """Opens the image without decoding it, unless the file may be truncated or has its EXIF data at the end."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    tail = file.read()
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise ImageError(f"has too many pixels. Scale it down to at most {MOST_PIXELS:,}.") from None
    except Image.UnidentifiedImageError:
        raise ImageError("is damaged, or is not in a supported image format. Save it again as PNG or JPEG.") from None
    check_header(image)
    has_late_orientation = image.format == "PNG" and b"eXIf" in tail and "exif" not in image.info
    if LAST_MARKS.get(image.format or "", b"") not in tail or has_late_orientation:
        image.load()
    return image


def check_header(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise ImageError(f"has {image.width:,} x {image.height:,} pixels. Scale it down to at most {MOST_PIXELS:,}.")
    if not image.width * image.height:
        raise ImageError("has no pixels. Replace it, or remove the row.")
    if image.mode in ("I", "F") and image.format != "PPM":
        raise ImageError("has 32-bit pixels, for which the value of white is unknown. Convert it to 8 or 16 bits.")


def upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _orientation(image) >= 5 else image.size


def upright_rgb(image: Image.Image) -> Image.Image:
    """A new RGB image without metadata, so that no other library applies the EXIF orientation a second time."""
    turn = TURNS.get(_orientation(image))
    if image.mode.startswith("I"):  # Pillow's conversion of 16-bit grey would clip every value above 255 to white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself.
        return 1
    # The PNG subclass's `getexif` would decode the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in TURNS else 1
