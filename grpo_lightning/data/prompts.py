"""A checked table of prompts, from any of the sources that the data module takes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets

from grpo_lightning.data.jsonl import read_jsonl
from grpo_lightning.data.tasks import Task

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
OTHER_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz")
HUB_SPLITS = {"train": ("train",), "val": ("validation", "test")}


class Prompts:
    """Rows that each have a `prompt`, and the same other columns.

    Attributes:
        columns: Every column that any row has.
        chat: Whether the prompts are lists of messages rather than strings.
    """

    def __init__(self, source: object, role: str) -> None:
        """Read and check `source`, which is the data module's argument `role`."""
        self._name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"`{role}`"
        self._line_numbers: list[int] | None = None
        self._rows = self._read(source, role)
        if not len(self._rows):
            raise ValueError(f"{self._name} has no prompts. Give it at least one.")

        columns: dict[str, None] = {}
        for index, row in enumerate(self._rows):
            row = self._checked(index, row)
            columns |= dict.fromkeys(row)
            is_chat = not isinstance(row["prompt"], str)
            if index == 0:
                self.chat = is_chat
            elif is_chat != self.chat:
                raise ValueError(f"{self.describe(index)} mixes chat and plain prompts. Use one form throughout.")
        self.columns = list(columns)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._complete(self._rows[index])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._complete, self._rows)

    def describe(self, index: int) -> str:
        """Where the user finds this row."""
        if self._line_numbers is None:
            return f"{self._name}, row {index} (counting from 0),"
        return f"{self._name}, line {self._line_numbers[index]},"

    def _complete(self, row: Any) -> dict[str, Any]:
        return dict.fromkeys(self.columns) | dict(_as_row(row))

    def _read(self, source: object, role: str) -> Sequence[Any]:
        if isinstance(source, Task):
            return source.rows()
        if isinstance(source, datasets.Dataset):
            return source.with_format(None) if source.format["type"] not in (None, "custom") else source
        if isinstance(source, list | tuple):
            return source
        if isinstance(source, datasets.DatasetDict):
            raise TypeError(f"`{role}` has several splits. Pass one of them: {', '.join(map(repr, source))}.")
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"`{role}` must be a list, a datasets.Dataset, a JSONL file or a hub id, not {type(source).__name__}."
            )

        path = Path(source).expanduser()
        if path.suffix.lower() in OTHER_FILE_SUFFIXES:
            raise ValueError(f"{path} is not JSON Lines. Convert it, or load it with `datasets` and pass the Dataset.")
        if path.is_file():
            lines = dict(read_jsonl(path))
            self._line_numbers = list(lines)
            return list(lines.values())
        if path.suffix.lower() in JSONL_SUFFIXES or (self._name.startswith((".", "/", "~")) and not path.is_dir()):
            raise FileNotFoundError(f"`{role}` names the file {path}, but there is nothing at {path.resolve()}.")
        return _from_hub(str(path) if path.is_dir() else self._name, role)

    def _checked(self, index: int, item: Any) -> Mapping[str, Any]:
        row = _as_row(item)
        if "prompt" not in row:
            raise ValueError(
                f"{self.describe(index)} has no `prompt` column, only {list(row)}. Rename the column that holds the"
                " prompt to `prompt`."
            )
        prompt = row["prompt"]
        is_chat = isinstance(prompt, list) and all(_is_message(message) for message in prompt)
        if not (isinstance(prompt, str) or is_chat) or not prompt:
            raise ValueError(
                f"{self.describe(index)} has the prompt {prompt!r:.80}. A prompt is a string or a list of messages"
                ' like {"role": "user", "content": "..."}, and is not empty.'
            )
        return row


def _as_row(item: Any) -> Mapping[str, Any]:
    """A bare prompt is a row with no other column."""
    return item if isinstance(item, Mapping) else {"prompt": item}


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _from_hub(name: str, role: str) -> Sequence[Any]:
    try:
        splits = datasets.load_dataset(name)
    except Exception as error:
        raise ValueError(
            f"`{role}` is {name!r}, which is no file, and loading it as a data set failed: {error}\n"
            "Check the name, or call `datasets.load_dataset` yourself and pass the Dataset."
        ) from error
    for split in HUB_SPLITS[role]:
        if split in splits:
            return splits[split]
    raise ValueError(
        f"{name} has no {' or '.join(HUB_SPLITS[role])} split for `{role}`, only {list(splits)}. Call"
        " `datasets.load_dataset` yourself and pass the split that you want."
    )
