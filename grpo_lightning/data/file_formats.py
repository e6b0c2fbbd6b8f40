"""Recognizes a file whose suffix does not match its content, so that the error can give the right suffix."""

import csv
import re
from pathlib import Path

from grpo_lightning.data.csv_rows import DELIMITERS
from grpo_lightning.data.file_names import ARROW_SUFFIXES, CSV_SUFFIXES, EXCEL_SUFFIXES

SAMPLE_BYTES = 2**16
# The first bytes of each binary format, its name, and the suffixes under which it is read. The usual suffix is first.
SIGNATURES = (
    (b"PAR1\x15", "a Parquet file", (".parquet",)),
    (b"ARROW1\0\0", "an Arrow file", tuple(suffix for suffix in ARROW_SUFFIXES if suffix != ".parquet")),
    (b"PK\x03\x04", "an Excel workbook (or another zip file)", EXCEL_SUFFIXES),
)
UNSUPPORTED = {b"%PDF-": "a PDF", b"\x80\x04\x95": "a pickle", b"\x80\x05\x95": "a pickle"}
GZIP_SIGNATURE = b"\x1f\x8b\x08"
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def format_suffix(path: Path) -> str:
    """The suffix that decides how the file is read, such as ".csv" for "rows.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def refuse_misnamed_binary(path: Path) -> None:
    """Call this before reading: the text readers would report a binary file as text in a wrong encoding."""
    start = _start_of(path)
    for signature, kind, suffixes in SIGNATURES:
        if start.startswith(signature) and format_suffix(path) not in suffixes:
            raise _misnamed(path, kind, path.with_suffix(suffixes[0]).name)
    if start.startswith(GZIP_SIGNATURE) and path.suffix.lower() != ".gz":
        raise _misnamed(path, "a gzip file", f"{path.name}.gz")
    for signature, kind in UNSUPPORTED.items():
        if start.startswith(signature):
            raise ValueError(f"{path} is {kind}, which is not supported. Save the rows as CSV, JSON Lines or Parquet.")


def refuse_misnamed_text(path: Path) -> None:
    """Call this only after reading has failed, because it guesses the format from the first lines."""
    try:
        text = b"".join(_start_of(path).splitlines(keepends=True)[:2]).decode("utf-8-sig")
    except UnicodeDecodeError:
        return
    suffix = format_suffix(path)
    if JSON_START.match(text) and suffix in (*CSV_SUFFIXES, *EXCEL_SUFFIXES, *ARROW_SUFFIXES):
        raise _misnamed(path, "JSON", path.with_suffix(".jsonl").name)
    if _is_table(text) and suffix not in CSV_SUFFIXES:
        raise _misnamed(path, "CSV", path.with_suffix(".csv").name)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(SAMPLE_BYTES)


def _is_table(text: str) -> bool:
    """Whether some delimiter splits two lines into the same number of cells."""
    if text.lstrip().startswith(("{", "[")) or "\0" in text:
        return False
    widths = ([len(row) for row in csv.reader(text.splitlines(), delimiter=delimiter)] for delimiter in DELIMITERS)
    return any(len(counts) == 2 and counts[0] == counts[1] > 1 for counts in widths)


def _misnamed(path: Path, kind: str, right_name: str) -> ValueError:
    return ValueError(
        f"{path} looks like {kind}, but its suffix says otherwise, and the suffix decides how a file is read. Rename it"
        f" to {right_name}."
    )
