"""Opens any source that `PromptDataModule` accepts, and returns its rows."""

import os
import re
import tempfile
import textwrap
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import BadGzipFile
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.utils import data as torch_data

from grpo_lightning._common.lazy import datasets, is_data_frame, is_datasets_instance
from grpo_lightning._common.near_paths import suggest_path
from grpo_lightning.data.arrow_rows import read_arrow
from grpo_lightning.data.csv_rows import read_csv
from grpo_lightning.data.excel_rows import read_excel
from grpo_lightning.data.file_formats import format_suffix, refuse_misnamed_binary, refuse_misnamed_text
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
# A folder up to this size loads too quickly to need a progress bar.
SMALL_FOLDER_BYTES = 100 * 2**20


@dataclass(frozen=True)
class HubDataset:
    """A data set on the Hugging Face Hub, or a local folder with the same layout.

    Use it in place of a plain Hub id to choose a configuration, a split or a revision, or to stream the rows.

    ```python
    data = PromptDataModule(
        train=HubDataset("openai/gsm8k", "main"),
        val=HubDataset("openai/gsm8k", "main", split="test[:200]"),
        prompt_column="question",
        chat=True,
    )
    ```

    Args:
        path: The data set's id, such as "openai/gsm8k", or the path of a folder.
        name: The configuration, such as "main". It is needed if the data set has several and no default.
        split: The split, which may have a slice, such as "test[:200]". By default, `train` reads "train", `test` reads
            "test", and `val` reads "validation", or "test" if there is no validation split.
        revision: The branch, tag or commit to read. By default, the main branch.
        streaming: Read rows as training needs them, and do not download the data set first. Only `train` can be a
            stream, and the Trainer then needs `max_steps`.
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
    # The command line parses values by this type. With `list[Any]`, it would turn the prompt "42" into a number.
    PlainSource = Task | HubDataset | str | list[str | Task | HubDataset | dict | list]


def name_of(source: object, argument: str) -> str:
    if isinstance(source, HubDataset):
        return source.path
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"`{argument}`"


def open_source(source: Any, role: str, form: PromptFormat, encoding: str | None) -> Any:
    """The source's rows, as a sequence or as an `IterableDataset`. `role` is "train", "val" or "test"."""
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
    """The folder that a source's image paths are relative to, or None if the source is not a file or a folder."""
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
                f"{name} is a stream, which cannot be part of a list. Give it alone, or join several streams with"
                " `datasets.concatenate_datasets`."
            )
        if not len(rows):
            raise ValueError(f"{name} has no prompts. Add at least one row, or leave this source out.")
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
                f"`{role}` is a torch Dataset that cannot be indexed or has no length. Pass `list(dataset)`, or stream"
                " it with `datasets.IterableDataset.from_generator(dataset.__iter__)`."
            )
        return Mapped(source, plain)
    if is_datasets_instance(source, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"`{role}` has several splits. Pass one of them: {', '.join(map(repr, source))}.")
    raise TypeError(
        f"`{role}` must be a list, a data set, a pandas DataFrame, a file, a folder or a Hub id, not"
        f" {type(source).__name__}."
    )


def _from_name(name: str, role: str, form: PromptFormat, encoding: str | None) -> Any:
    if (path := Path(name).expanduser()).is_file():
        return _from_file(path, form, encoding)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _split_for(role, datasets.load_from_disk(str(path)), name)
    if not path.is_dir() and (path.suffix.lower() in FILE_SUFFIXES or name.startswith((".", "/", "~"))):
        missing = path.resolve()
        cause = f"there is nothing at {missing}" if missing.parent.is_dir() else f"there is no folder {missing.parent}"
        raise FileNotFoundError(f"`{role}` names the file {path}, but {cause}.{suggest_path(path)} Correct the path.")
    return _from_hub(HubDataset(str(path) if path.is_dir() else name), role)


def _from_file(path: Path, form: PromptFormat, encoding: str | None) -> Any:
    if format_suffix(path) in OTHER_SPREADSHEET_SUFFIXES:
        raise ValueError(f"{path} is a spreadsheet in a format that is not supported. Save it as .xlsx or as CSV.")
    refuse_misnamed_binary(path)
    try:
        return _read_file(path, form, encoding)
    except ValueError:
        refuse_misnamed_text(path)
        raise


def _read_file(path: Path, form: PromptFormat, encoding: str | None) -> Any:
    if (suffix := format_suffix(path)) in EXCEL_SUFFIXES:
        with warnings.catch_warnings():
            # openpyxl warns about styles and drop-down lists that saving would lose. The file is never saved.
            warnings.filterwarnings("ignore", module="openpyxl")
            return Spool(read_excel(path, form), str(path), "row")
    if suffix in ARROW_SUFFIXES:
        return read_arrow(path, suffix[1:])
    try:
        with open_text(path, encoding) as file:
            rows = read_csv(file, path, form) if suffix in CSV_SUFFIXES else read_json(file, path, form.fits)
            return Spool(rows, str(path))
    except (EOFError, BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a complete gzip file: {error}. Copy or compress it again.") from None


def _from_hub(source: HubDataset, role: str) -> Any:
    folder = Path(source.path)
    if folder.is_dir() and (table := min(folder.rglob("*.[cCtT][sS][vV]*"), default=None)):
        raise ValueError(
            f'{folder} is a folder of CSV or TSV files, which `datasets` would alter: it reads "007" as 7. Name one'
            f" file, or several with a glob such as '{table.parent / '*'}{''.join(table.suffixes)}'."
        )
    if folder.is_dir() and re.search(r"\[.+\]", str(folder.resolve())):
        raise ValueError(
            f"{folder.resolve()} has brackets in its name, so `datasets` would treat it as a glob and read another"
            " folder. Rename the folder, or list its files."
        )
    options = {"split": source.split, "revision": source.revision, "streaming": source.streaming}
    try:
        # A folder gets a temporary cache: `datasets` would miss a changed file that has kept its name and date.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private, _no_progress_bars_if_small(folder):
            cache = private if folder.is_dir() and not source.streaming else None
            loaded = datasets.load_dataset(source.path, source.name, cache_dir=cache, **options)
    except Exception as error:
        raise ValueError(
            f"`{role}` is {source.path!r}, which is {'a folder' if folder.is_dir() else 'not a file or a folder'}, and"
            f" loading it as a data set failed: {textwrap.shorten(str(error), 400).rstrip('.')}.{suggest_path(folder)}"
            " Check the name. To choose a configuration or a split, use `HubDataset(path, name, split)`."
        ) from error
    return _split_for(role, loaded, source.path)


@contextmanager
def _no_progress_bars_if_small(folder: Path) -> Iterator[None]:
    """Leaves the progress bars of `datasets` as they are if the user has turned them on or off."""
    totals = accumulate(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    is_chosen = "HF_DATASETS_DISABLE_PROGRESS_BARS" in os.environ or datasets.are_progress_bars_disabled()
    if is_chosen or not folder.is_dir() or any(total > SMALL_FOLDER_BYTES for total in totals):
        yield
        return
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.enable_progress_bars()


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
