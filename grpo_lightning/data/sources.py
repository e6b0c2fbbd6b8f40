"""From whatever the data module is given to rows."""

import os
import zlib
from dataclasses import dataclass
from gzip import BadGzipFile
from pathlib import Path
from typing import Any, TypeAlias

from grpo_lightning._common.lazy import datasets, is_datasets_instance
from grpo_lightning.data.csv_rows import read_csv
from grpo_lightning.data.json_rows import read_json
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.spool import Spool
from grpo_lightning.data.tasks import Task
from grpo_lightning.data.text_files import open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
FILE_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *SPREADSHEET_SUFFIXES, ".parquet", ".arrow", ".gz")
SPLITS = {"train": ("train",), "val": ("validation", "test"), "test": ("test",)}


@dataclass(frozen=True)
class HubDataset:
    """A data set on the Hugging Face hub, or a folder laid out like one.

    Args:
        path: Its id, such as "openai/gsm8k".
        name: Its configuration, such as "main".
        split: Such as "test[:200]". By default "train" or "test", and for validation "validation" or else "test".
        revision: A branch, tag or commit.
        streaming: Read rows as they are needed, with no download.
    """

    path: str
    name: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = False


# The command line reads this type. With os.PathLike it would turn anything into a string, and with Any "42" into 42.
PlainSource: TypeAlias = Task | HubDataset | str | Path | list[str | dict | list]


def name_of(source: object, argument: str) -> str:
    if isinstance(source, HubDataset):
        return source.path
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"`{argument}`"


def open_source(source: Any, role: str, form: PromptFormat, encoding: str | None) -> Any:
    """Rows that can be indexed, or an `IterableDataset`. `role` is "train", "val" or "test"."""
    if isinstance(source, Task):
        return source.rows()
    if isinstance(source, HubDataset):
        return _from_hub(source, role)
    if is_datasets_instance(source, "Dataset"):
        return source.with_format(None) if source.format["type"] not in (None, "custom") else source
    if isinstance(source, list | tuple) or is_datasets_instance(source, "IterableDataset"):
        return source
    if is_datasets_instance(source, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"`{role}` has several splits. Pass one of them: {', '.join(map(repr, source))}.")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"`{role}` must be a list, a datasets.Dataset, a file, a folder or a hub id, not {type(source).__name__}."
        )

    name = os.fspath(source)
    if (path := Path(name).expanduser()).is_file():
        return _from_file(path, form, encoding)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _split_for(role, datasets.load_from_disk(str(path)), name)
    if not path.is_dir() and (path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/", "~"))):
        raise FileNotFoundError(f"`{role}` names the file {path}, but there is nothing at {path.resolve()}.")
    return _from_hub(HubDataset(str(path) if path.is_dir() else name), role)


def _from_file(path: Path, form: PromptFormat, encoding: str | None) -> Any:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in SPREADSHEET_SUFFIXES:
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV.")
    if suffix in (".parquet", ".arrow"):
        try:
            return (datasets.Dataset.from_parquet if suffix == ".parquet" else datasets.Dataset.from_file)(str(path))
        except Exception as error:
            raise ValueError(f"{path} cannot be read as {suffix[1:]}: {error.__cause__ or error}") from error
    try:
        with open_text(path, encoding) as file:
            rows = read_csv(file, path, form.fits) if suffix in CSV_SUFFIXES else read_json(file, path)
            return Spool(rows, str(path))
    except (EOFError, BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}. Copy or compress it again.") from None


def _from_hub(source: HubDataset, role: str) -> Any:
    folder = Path(source.path)
    if folder.is_dir() and any(folder.rglob("*.[cCtT][sS][vV]*")):
        raise ValueError(f'{folder} is a folder of tables, in which `datasets` would read "007" as 7. Name one file.')
    options = {"split": source.split, "revision": source.revision, "streaming": source.streaming}
    try:
        loaded = datasets.load_dataset(source.path, source.name, **options)
    except Exception as error:
        raise ValueError(
            f"`{role}` is {source.path!r}, which is no file, and loading it as a data set failed: {error}\n"
            "Check the name. `HubDataset(path, name, split)` chooses a configuration and a split."
        ) from error
    return _split_for(role, loaded, source.path)


def _split_for(role: str, loaded: Any, name: str) -> Any:
    for split in SPLITS[role] if isinstance(loaded, dict) else ():
        if split in loaded:
            return _split_for(role, loaded[split], name)
    if isinstance(loaded, dict):
        raise ValueError(
            f"{name} has no {' or '.join(SPLITS[role])} split for `{role}`, only {list(loaded)}. Choose one with"
            " `HubDataset(path, split=...)`, or hold some prompts out with `val_fraction`."
        )
    return loaded.with_format(None) if isinstance(loaded, datasets.Dataset) else loaded
