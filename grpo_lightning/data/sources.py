"""From whatever the data module is given to rows."""

import os
import re
import tempfile
import zlib
from dataclasses import dataclass
from gzip import BadGzipFile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.utils import data as torch_data

from grpo_lightning._common.lazy import datasets, is_data_frame, is_datasets_instance
from grpo_lightning.data.arrow_rows import read_arrow
from grpo_lightning.data.csv_rows import read_csv
from grpo_lightning.data.excel_rows import read_excel
from grpo_lightning.data.file_names import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    EXCEL_SUFFIXES,
    FILE_SUFFIXES,
    OTHER_SPREADSHEET_SUFFIXES,
    is_pattern,
    lists_sources,
    matches,
)
from grpo_lightning.data.image_features import undecoded
from grpo_lightning.data.json_rows import read_json
from grpo_lightning.data.memory_rows import FrameRows, plain
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.row_views import InFolder, Joined, Mapped, with_column_names
from grpo_lightning.data.spool import Spool
from grpo_lightning.data.tasks import Task
from grpo_lightning.data.text_files import open_text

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


if TYPE_CHECKING:
    import pandas

    PlainSource: TypeAlias = Task | HubDataset | str | Path | list[Any] | pandas.DataFrame | torch_data.Dataset
else:
    # The command line reads this type. With Any it would read "42" as 42.
    PlainSource = Task | HubDataset | str | list[str | Task | HubDataset | dict | list]


def name_of(source: object, argument: str) -> str:
    if isinstance(source, HubDataset):
        return source.path
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"`{argument}`"


def open_source(source: Any, role: str, form: PromptFormat, encoding: str | None) -> Any:
    """Rows that can be indexed, or an `IterableDataset`. `role` is "train", "val" or "test"."""
    if isinstance(source, str | os.PathLike) and is_pattern(source):
        return _joined(matches(source, role), role, form, encoding)
    if isinstance(source, list | tuple) and lists_sources(source, role, _is_source):
        return _joined(source, role, form, encoding)
    rows = undecoded(_open_one(source, role, form, encoding), name_of(source, role), form)
    if _is_stream(rows):
        return rows
    rows, folder = with_column_names(rows, name_of(source, role), form.fits), folder_for(source)
    return rows if folder is None else InFolder(rows, folder)


def folder_for(source: object) -> Path | None:
    """What the paths in its rows are relative to, if it is a file or a folder."""
    name = source.path if isinstance(source, HubDataset) else source
    if not isinstance(name, str | os.PathLike) or not (path := Path(name).expanduser().absolute()).exists():
        return None
    return path if path.is_dir() else path.parent


def _is_source(item: object) -> bool:
    kinds = (os.PathLike, HubDataset, Task, torch_data.Dataset)
    sets = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return isinstance(item, kinds) or is_data_frame(item) or is_datasets_instance(item, *sets)


def _is_stream(rows: object) -> bool:
    return is_datasets_instance(rows, "IterableDataset")


def _joined(sources: Any, role: str, form: PromptFormat, encoding: str | None) -> Any:
    parts = []
    for number, source in enumerate(sources):
        name, rows = name_of(source, f"{role}[{number}]"), open_source(source, role, form, encoding)
        if _is_stream(rows):
            raise TypeError(
                f"{name} is a stream, which cannot be one of a list. Give it alone, or join several streams with"
                " `datasets.concatenate_datasets`."
            )
        if not len(rows):
            raise ValueError(f"{name} has no prompts. Give it at least one, or leave it out.")
        parts.append((name, rows))
    return Joined(parts)


def _open_one(source: Any, role: str, form: PromptFormat, encoding: str | None) -> Any:
    if isinstance(source, str | os.PathLike):
        return _from_name(os.fspath(source), role, form, encoding)
    if isinstance(source, Task):
        return source.rows()
    if isinstance(source, HubDataset):
        return _from_hub(source, role)
    if is_datasets_instance(source, "Dataset"):
        return source.with_format(None) if source.format["type"] not in (None, "custom") else source
    if isinstance(source, list | tuple) or _is_stream(source):
        return source
    if is_data_frame(source):
        return FrameRows(source, f"`{role}`")
    if isinstance(source, torch_data.Dataset):
        if isinstance(source, torch_data.IterableDataset) or not hasattr(source, "__len__"):
            raise TypeError(
                f"`{role}` is a torch Dataset with no length or no index. Give its rows, `list(dataset)`, or stream"
                " them with `datasets.IterableDataset.from_generator(dataset.__iter__)`."
            )
        return Mapped(source, plain)
    if is_datasets_instance(source, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"`{role}` has several splits. Pass one of them: {', '.join(map(repr, source))}.")
    raise TypeError(
        f"`{role}` must be a list, a data set, a pandas DataFrame, a file, a folder or a hub id, not"
        f" {type(source).__name__}."
    )


def _from_name(name: str, role: str, form: PromptFormat, encoding: str | None) -> Any:
    if (path := Path(name).expanduser()).is_file():
        return _from_file(path, form, encoding)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _split_for(role, datasets.load_from_disk(str(path)), name)
    if not path.is_dir() and (path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/", "~"))):
        raise FileNotFoundError(f"`{role}` names the file {path}, but there is nothing at {path.resolve()}.")
    return _from_hub(HubDataset(str(path) if path.is_dir() else name), role)


def _from_file(path: Path, form: PromptFormat, encoding: str | None) -> Any:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in OTHER_SPREADSHEET_SUFFIXES:
        raise ValueError(f"{path} is a spreadsheet of a kind that is not read. Save it as .xlsx or as CSV.")
    if suffix in EXCEL_SUFFIXES:
        return Spool(read_excel(path, form.fits), str(path), "row")
    if suffix in ARROW_SUFFIXES:
        return read_arrow(path, suffix[1:])
    try:
        with open_text(path, encoding) as file:
            return Spool((read_csv if suffix in CSV_SUFFIXES else read_json)(file, path, form.fits), str(path))
    except (EOFError, BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}. Copy or compress it again.") from None


def _from_hub(source: HubDataset, role: str) -> Any:
    folder = Path(source.path)
    if folder.is_dir() and (table := min(folder.rglob("*.[cCtT][sS][vV]*"), default=None)):
        raise ValueError(
            f'{folder} is a folder of tables, in which `datasets` would read "007" as 7. Name one file, or several with'
            f" a glob such as '{table.parent / '*'}{''.join(table.suffixes)}'."
        )
    if folder.is_dir() and re.search(r"\[.+\]", str(folder.resolve())):
        raise ValueError(
            f"{folder.resolve()} has brackets in its name, so `datasets` would take it for a pattern and read another"
            " folder. Rename it, or list its files."
        )
    options = {"split": source.split, "revision": source.revision, "streaming": source.streaming}
    try:
        # A folder's files can change with their names and dates kept, so no cache of them outlives this call.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private:
            cache = private if folder.is_dir() and not source.streaming else None
            loaded = datasets.load_dataset(source.path, source.name, cache_dir=cache, **options)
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
