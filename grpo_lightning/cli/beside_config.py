"""Finds the modules and files that a config names in the config's own folder, if the current folder lacks them."""

import glob
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from grpo_lightning.cli.config_files import config_files, entries, words_of
from grpo_lightning.data.file_names import FILE_SUFFIXES

# The options whose value is a file or a folder to read. Other text stays text, even if a file has that name.
INPUTS = re.compile(
    r"ckpt_path|trainer\.strategy\.config"
    r"|data\.(train|val|test)(\.[^.]+)?"
    r"|model\.(.*\.)?(model|tokenizer|teacher)"
    r"|(model|data)\.(.*[._])?(path|file|dir|folder)"
)
# In rows that a config spells out, only these columns name files.
ROW_IMAGES = re.compile(r"data\.(train|val|test)\.(.*\.)?images?")
SPLIT = re.compile(r"data\.(train|val|test)(\.[^.]+)?")


def importing_beside(arguments: list[str]) -> None:
    """These folders go last on the path, so that a file in them never hides an installed library."""
    for file in reversed(config_files(arguments)):
        if (folder := str(file.path.parent.resolve())) not in sys.path:
            sys.path.append(folder)


def with_files_beside(options: Namespace, arguments: list[str]) -> Namespace:
    """A copy of the options, in which each input that exists only beside its config has a path that leads there."""
    typed = set(words_of(arguments))
    folders = {
        entry.node.value: entry.file.parent
        for file in config_files(arguments)
        for entry in entries(file)
        if isinstance(entry.node, yaml.ScalarNode) and entry.node.value not in typed
    }
    for text, folder in folders.items():
        module, dot, _ = text.partition(".")
        if dot and module in sys.modules:
            _warn_if_in_both(f"{module}.py", folder)

    def rewrite(value: Any, key: str, is_in_row: bool) -> Any:
        if isinstance(value, Namespace | dict):
            members = vars(value) if isinstance(value, Namespace) else value
            own = {
                name: rewrite(member, key if name == "init_args" else f"{key}.{name}".lstrip("."), is_in_row)
                for name, member in members.items()
            }
            return Namespace(**own) if isinstance(value, Namespace) else own
        if type(value) is list:
            has_rows = SPLIT.fullmatch(key) is not None and not _lists_files(value, folders)
            return [rewrite(one, key, is_in_row or has_rows) for one in value]
        is_input = (ROW_IMAGES if is_in_row else INPUTS).fullmatch(key)
        if isinstance(value, str | Path) and str(value) in folders and is_input:
            return type(value)(_located(str(value), folders[str(value)]))
        return value

    return rewrite(options, "", is_in_row=False)


def _lists_files(items: list[Any], folders: dict[str, Path]) -> bool:
    """A list under `train`, `val` or `test` holds either sources or rows, and a row may be a bare prompt."""
    if any(isinstance(item, dict | list) for item in items):
        return False
    names = [item for item in items if isinstance(item, str)]
    are_found = all(_exists(name, Path()) or _exists(name, folders.get(name, Path())) for name in names)
    return are_found or any(name.lower().endswith(FILE_SUFFIXES) for name in names)


def _located(name: str, folder: Path) -> str:
    _warn_if_in_both(name, folder)
    return str(folder / name) if name and not _exists(name, Path()) and _exists(name, folder) else name


def _exists(name: str, folder: Path) -> bool:
    """The name may be a glob. `Path.glob` would refuse an absolute one."""
    patterns = glob.escape(name), name
    return any(next(glob.iglob(one, root_dir=folder, recursive=True), None) for one in patterns)  # noqa: PTH207


def _warn_if_in_both(name: str, folder: Path) -> None:
    if _exists(name, Path()) and _exists(name, folder) and Path(name).resolve() != (folder / name).resolve():
        warnings.warn(
            f"{name} is both in the current folder and beside the config, in {folder}. The one in the current folder is"
            " used. To use the other, run the command from that folder.",
            stacklevel=1,
        )
