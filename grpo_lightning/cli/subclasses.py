"""Detects whether the section `model` or `data` has a `class_path`. This must be known before the parser is built."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import yaml

from grpo_lightning.cli.config_files import SUBCOMMANDS, words_of


def names_a_class(arguments: list[str], section: str) -> bool:
    """Whether the command line, or a config that it names, gives a class for `section`."""
    for option, value in pairwise([*words_of(arguments), ""]):
        if option.startswith(tuple(f"--{section}.{key}" for key in ("class_path", "init_args", "help"))):
            return True
        with suppress(OSError, yaml.YAMLError):  # The parser reports an unreadable config later.
            if option == f"--{section}" and _is_class(yaml.safe_load(value), Path()):
                return True
            config = (
                yaml.safe_load(Path(value).read_bytes())
                if option in ("--config", "-c") and Path(value).is_file()
                else {}
            )
            # A config that comes before the subcommand has a section for each subcommand.
            parts = [config, *map(config.get, SUBCOMMANDS)] if isinstance(config, dict) else []
            if any(_is_class(part.get(section), Path(value).parent) for part in parts if isinstance(part, dict)):
                return True
    return False


def _is_class(value: object, folder: Path) -> bool:
    if isinstance(value, str) and (folder / value).is_file():  # The section is in a file of its own.
        value = yaml.safe_load((folder / value).read_bytes())
    return isinstance(value, str) or (isinstance(value, dict) and "class_path" in value)
