"""From an image file or a PIL image to upright RGB pixels. Pillow does all the decoding."""

import os
import warnings
from typing import IO

from PIL import ExifTags, Image

# 8,000 by 8,000, which takes 256 MB once it is opened. Cameras make less, and no model reads nearly so many.
MOST_PIXELS = 64_000_000
# Not all that Pillow knows: it reads EPS by running it in Ghostscript. HEIF is there if the user has registered it.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
LAST_MARKS = {"PNG": b"IEND", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9"}
TAIL_BYTES = 4096
# What each EXIF orientation asks for. From 5 on, width and height change places.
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
    """It is decoded only if its end is not what its format's should be, which may mean that it was cut short."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    tail = file.read()
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise ImageError(f"has too many pixels. Scale it down to at most {MOST_PIXELS:,}.") from None
    except Image.UnidentifiedImageError:
        raise ImageError("is damaged, or is no image of a kind that is read. Save it again as PNG or JPEG.") from None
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
        raise ImageError("holds 32-bit numbers, so which of them is white is unknown. Convert it to 8 or 16 bits.")


def upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _orientation(image) >= 5 else image.size


def upright_rgb(image: Image.Image) -> Image.Image:
    """A new image, with no metadata by which something else might turn it again."""
    turn = TURNS.get(_orientation(image))
    if image.mode.startswith("I"):  # Pillow's own conversion of 16-bit grey makes all above 255 white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # A PNG's own method would decode the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in TURNS else 1
