"""Reads Parquet, Feather and Arrow files."""

import tempfile
from pathlib import Path
from typing import Any

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning._common.lazy import datasets, parquet, pyarrow

ROWS_AT_ONCE = 10_000
ROWS_OF_IMAGES_AT_ONCE = 100


def read_arrow(path: Path, kind: str) -> Any:
    """A `datasets.Dataset` over a temporary copy of the file.

    `datasets.load_dataset` is avoided because it treats a file name as a glob, and caches the rows by that name.
    """
    try:
        with path.open("rb") as file, tempfile.NamedTemporaryFile() as copy:
            schema, batches = _batches(file, kind)
            with pyarrow.ipc.new_stream(copy.name, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            return datasets.Dataset.from_file(copy.name)  # The memory map stays valid after the copy is deleted.
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read as {kind}: {str(error).rstrip('.')}. Save it again, or give it the suffix of its"
            " real format."
        ) from error


def _batches(file: Any, kind: str) -> tuple[Any, Any]:
    if kind == "parquet":
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        has_images = any(name.lower() in IMAGE_COLUMNS for name in table.schema_arrow.names)
        size = ROWS_OF_IMAGES_AT_ONCE if has_images else ROWS_AT_ONCE
        return table.schema_arrow, table.iter_batches(size, use_threads=False)
    if file.peek().startswith(b"ARROW1"):  # Arrow's file format and stream format share their suffixes.
        table = pyarrow.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema, stream
