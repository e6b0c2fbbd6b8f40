"""Finds the modules and files that a config names in the config's own folder, if the current folder lacks them."""

import glob
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.cli.config_files import Entry, config_files, entries
from grpo_lightning.cli.run_folder import noted_code_folders
from grpo_lightning.data.file_names import FILE_SUFFIXES

# The options whose value is a file or a folder to read. No other value is treated as a path, even if the file exists.
INPUTS = re.compile(
    r"ckpt_path|trainer\.strategy\.config"
    r"|data\.(train|val|test)(\.[^.]+)?"
    r"|model\.(.*\.)?(model|tokenizer|teacher)"
    r"|(model|data)\.(.*[._])?(path|file|dir|folder)"
)
# In rows of data that are written directly in a config, only these columns hold paths.
ROW_IMAGES = re.compile(r"data\.(train|val|test)\.(.*\.)?images?")
SPLIT = re.compile(r"data\.(train|val|test)(\.[^.]+)?")
IMPORT_PATH = re.compile(r"([A-Za-z_]\w*)(\.\w+)+")


def importing_beside(arguments: list[str]) -> None:
    """Add the configs' folders to the end of `sys.path`, where their files cannot hide an installed library."""
    named = [(found[1], one.file) for one in _texts(arguments) if (found := IMPORT_PATH.fullmatch(one.node.value))]
    folders = {config: _module_folders(config) for config, _ in config_files(arguments)}
    specs = {(module, config): PathFinder.find_spec(module, folders[config]) for module, config in named}
    own = {key: Path(spec.origin) for key, spec in specs.items() if spec and spec.origin}
    for config in [*(config for _, config in reversed(own)), *folders]:
        sys.path += [folder for folder in folders[config] if folder not in sys.path]
    for (module, config), file in own.items():
        origin = getattr(find_spec(module), "origin", None)
        if origin and Path(origin).resolve() != file.resolve():
            warnings.warn(
                f"{os.path.relpath(file)} belongs to {config}, but another module has the same name, and is used"
                f" instead: {origin}. If that is not what you meant, rename one of the two.",
                stacklevel=1,
            )


def folders_imported_from(arguments: list[str]) -> list[Path]:
    """The configs' folders from which a module has been imported so far, other than the current folder."""
    specs = [getattr(module, "__spec__", None) for name, module in list(sys.modules.items()) if "." not in name]
    used = {Path(place).parent for spec in specs if isinstance(spec, ModuleSpec) for place in _places(spec)}
    of_configs = {Path(folder) for config, _ in config_files(arguments) for folder in _module_folders(config)}
    return [folder for folder in dict.fromkeys(map(Path, sys.path)) if folder in used & of_configs - {Path.cwd()}]


def _places(spec: ModuleSpec) -> list[str]:
    """A package's folders, or a module's file."""
    return list(spec.submodule_search_locations or filter(None, [spec.origin]))


def _module_folders(config: Path) -> list[str]:
    """The config's own folder. A config that a run has saved also names the folders that the run imported from."""
    folders = [config.parent]
    with suppress(OSError):  # The parser reports an unreadable config later.
        folders += map(Path, noted_code_folders(config.read_text(encoding="utf-8")))
    return [str(folder.resolve()) for folder in folders]


def with_files_beside(options: Namespace, arguments: list[str]) -> Namespace:
    """Copy the options. A relative path that exists only in its config's folder is rewritten to point there."""
    folders = {(_plain_key(entry.key), entry.node.value): entry.file.parent for entry in _texts(arguments)}

    def rewrite(value: Any, key: str, is_in_row: bool) -> Any:
        if isinstance(value, Namespace | dict):
            members = vars(value) if isinstance(value, Namespace) else value
            own = {name: rewrite(member, _plain_key(f"{key}.{name}"), is_in_row) for name, member in members.items()}
            return Namespace(**own) if isinstance(value, Namespace) else own
        if type(value) is list:
            has_rows = SPLIT.fullmatch(key) is not None and not lists_files(value, key)
            return [rewrite(one, key, is_in_row or has_rows) for one in value]
        is_input = (ROW_IMAGES if is_in_row else INPUTS).fullmatch(key)
        if is_input and isinstance(value, str | Path) and (key, str(value)) in folders:
            return type(value)(_located(str(value), folders[key, str(value)]))
        return value

    def lists_files(items: list[Any], key: str) -> bool:
        """Whether a list under `train`, `val` or `test` names files. Its strings could also be prompts."""
        if any(isinstance(item, dict | list) for item in items):
            return False
        names = [item for item in items if isinstance(item, str)]
        are_found = all(_exists(name, Path()) or _exists(name, folders.get((key, name), Path())) for name in names)
        return are_found or any(name.lower().endswith(FILE_SUFFIXES) for name in names)

    return rewrite(options, "", is_in_row=False)


def _texts(arguments: list[str]) -> Iterator[Entry]:
    return (one for file in config_files(arguments) for one in entries(file) if isinstance(one.node, yaml.ScalarNode))


def _plain_key(key: str) -> str:
    """The key without `init_args` or the `+` that appends to a list, so that all its spellings compare equal."""
    return ".".join(part.removesuffix("+") for part in key.split(".") if part not in ("", "init_args"))


def _located(name: str, folder: Path) -> str:
    if not name or not _exists(name, folder):
        _suggest_a_file(name, folder)
        return name
    if _exists(name, Path()):
        if Path(name).resolve() != (folder / name).resolve():
            warnings.warn(
                f"{name} is both in the current folder and beside the config, in {folder}. The one in the current"
                " folder is used. To use the other, run the command from that folder.",
                stacklevel=1,
            )
        return name
    # The run's saved settings must not depend on how the command spelled the config's path.
    start = os.path.relpath(folder.resolve())
    return str(Path(start if (folder / name).exists() else glob.escape(start), name))


def _suggest_a_file(name: str, folder: Path) -> None:
    """The error about a missing data file comes later, and suggests only the files in the current folder."""
    if name.lower().endswith(FILE_SUFFIXES) and folder.resolve() != Path.cwd() and not _exists(name, Path()):
        files = [Path(name).with_name(file.name) for file in (folder / name).parent.glob("*")]
        if hint := did_you_mean(name, files):
            warnings.warn(f"{name} is not beside the config, in {folder}.{hint}", stacklevel=1)


def _exists(name: str, folder: Path) -> bool:
    """`name` may be a glob pattern. `Path.glob` is not used, because it refuses absolute patterns."""
    patterns = glob.escape(name), name
    return any(next(glob.iglob(one, root_dir=folder, recursive=True), None) for one in patterns)  # noqa: PTH207
