"""A file's rows, kept on disk."""

import marshal
import mmap
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Any


class Spool:
    """A private copy, so that memory stays small and an edit to the file cannot change a run that is under way.

    Attributes:
        lines: The line on which each row starts.
    """

    def __init__(self, rows: Iterable[tuple[int, Any]], name: str, unit: str = "line") -> None:
        self._name, self._unit = name, unit
        self.lines, self._offsets = array("q"), array("q", [0])
        with tempfile.TemporaryFile() as file:
            for line, row in rows:
                self.lines.append(line)
                self._offsets.append(self._offsets[-1] + file.write(marshal.dumps(row)))
            file.flush()
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.lines else b""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        return marshal.loads(self._content[self._offsets[index] : self._offsets[index + 1]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def place(self, index: int) -> str:
        """Where the user finds this row, such as "b.csv, line 7"."""
        return f"{self._name}, {self._unit} {self.lines[index]}"
