"""A file's rows, kept on disk."""

import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

# Small files stay in memory: a copy on disk needs a file descriptor, and a glob may match thousands of files.
MOST_BYTES_IN_MEMORY = 2**21
ROWS_AT_ONCE = 64


class Spool:
    """A temporary copy of a file's rows. It keeps memory use low, and editing the file cannot affect a running job.

    Args:
        rows: Pairs of the number of the line on which a row starts, and that row.
        name: The file's name, for messages.
        unit: What messages call the numbers: "line", or "row" for a workbook.
    """

    def __init__(self, rows: Iterable[tuple[int, Any]], name: str, unit: str = "line") -> None:
        self._name, self._unit = name, unit
        self._lines, self._offsets = array("q"), array("q", [0])
        with tempfile.TemporaryFile() as file:
            for line, row in rows:
                self._lines.append(line)
                self._offsets.append(self._offsets[-1] + file.write(marshal.dumps(row)))
            file.flush()
            file.seek(0)
            self._content = file.read() if self._offsets[-1] <= MOST_BYTES_IN_MEMORY else None
            if self._content is None:
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Any:
        return marshal.loads(self._read(self._offsets[index], self._offsets[index + 1]))

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, len(self), ROWS_AT_ONCE):
            offsets = self._offsets[first : first + ROWS_AT_ONCE + 1]
            base, content = offsets[0], self._read(offsets[0], offsets[-1])
            yield from [marshal.loads(content[start - base : end - base]) for start, end in pairwise(offsets)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the rows themselves, because a file descriptor is not valid in another process."""
        return Spool, (list(zip(self._lines, self, strict=True)), self._name, self._unit)

    def place(self, index: int) -> str:
        """The row's location for a message, such as "b.csv, line 7"."""
        return f"{self._name}, {self._unit} {self._lines[index]}"

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start) if self._content is None else self._content[start:end]
