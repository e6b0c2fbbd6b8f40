"""Reads a checkpoint's step and verifies its checksums, without loading it."""

import io
import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch.distributed.checkpoint as dcp

BRANCH = "branch_of_run"
DAMAGE = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)


class Progress(NamedTuple):
    """How far a run had come when it wrote a checkpoint.

    Attributes:
        branch: How many times a run in the same folder had gone back to an earlier checkpoint, or started over.
        step: The checkpoint's `global_step`, or None if it cannot be read.
        has_state: Whether the checkpoint holds training state as well as weights.
    """

    branch: int
    step: int | None
    has_state: bool


def progress_of(path: Path) -> Progress:
    """Read a checkpoint's progress by scanning its pickle's opcodes. Nothing is unpickled, so no code runs."""
    index = path if path.is_file() else min([*path.glob("meta.pt"), *path.glob("*/*model_states.pt")], default=path)

    def number_after(key: str) -> int | None:
        values = (value for code, value, _ in pickletools.genops(pickled) if not code.name.endswith("PUT"))
        number = next(values) if key.encode() in pickled and key in values else None
        return number if isinstance(number, int) else None

    try:
        with zipfile.ZipFile(index) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        return Progress(number_after(BRANCH) or 0, number_after("global_step"), b"lr_schedulers" in pickled)
    except (*DAMAGE, StopIteration):
        return Progress(0, None, True)


def damage_in(path: Path, part: int = 0, parts: int = 1) -> str | None:
    """Describe the damage that torch's checksums reveal in a checkpoint, or return None if it is intact.

    Ranks can share the work on a sharded checkpoint: each checks the share numbered `part` out of `parts`.
    """
    try:
        for file, start, length in list(_archives(path))[part::parts]:
            with file.open("rb") as stream:
                stream.seek(start)
                with zipfile.ZipFile(stream if length is None else io.BytesIO(stream.read(length))) as archive:
                    # After `torch.serialization.set_crc32_options(False)`, torch writes no checksums.
                    if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                        return f"a part of {file.name} fails its checksum"
    except Exception as error:  # Damaged bytes can fail in any way.
        return f"it cannot be read ({type(error).__name__}: {error})"
    return None


def _archives(path: Path) -> Iterator[tuple[Path, int, int | None]]:
    """Yield each zip archive as (file, offset, length). FSDP2 writes one archive for each shard of each tensor."""
    if path.is_file():
        yield path, 0, None
        return
    files = sorted(path.rglob("*.pt"))
    yield from ((file, 0, None) for file in files)
    if (path / "meta.pt").exists():
        for place in dcp.FileSystemReader(path).read_metadata().storage_data.values():
            yield path / place.relative_path, place.offset, place.length
        return
    # ZeRO-3 writes an optimizer file and a model file for each rank. ZeRO-1 and ZeRO-2 write one shared model file.
    optimizers = sum(file.name.endswith("optim_states.pt") for file in files)
    is_stage_3 = any(path.glob("*/zero_pp*model_states.pt"))
    if not optimizers or len(files) - optimizers != (optimizers if is_stage_3 else 1):
        raise FileNotFoundError("a rank's file is missing")
