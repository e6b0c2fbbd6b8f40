"""Reads the configs that a command line names, for the checks that are made outside the parser."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import yaml

# The value of each of these keys may be the path of a separate YAML file.
SECTIONS = ("model", "data", "trainer")
# The options that take a config, and the section that such a config holds. "" stands for a whole config.
CONFIG_OPTIONS = {"-c": "", "--config": ""} | {f"--{section}": section for section in SECTIONS}
# A config that is given before the subcommand has a section for each subcommand.
SUBCOMMANDS = ("fit", "validate", "test", "predict")


class ConfigFile(NamedTuple):
    """A config, and the section that it holds. `section` is "" if the file is a whole config."""

    path: Path
    section: str


class Entry(NamedTuple):
    """A value in a config. `key` is its dotted path. An item of a list has the same `key` as the list."""

    key: str
    node: yaml.Node
    file: Path
    line: int


def words_of(arguments: list[str]) -> list[str]:
    """The command line, with `--option=value` as two words."""
    return [word for argument in arguments for word in (argument.split("=", 1) if argument[:1] == "-" else [argument])]


def config_files(arguments: list[str]) -> list[ConfigFile]:
    """The config files, in the order in which they apply. A pipe is left out, because it can be read only once."""
    files = []
    for option, value in pairwise(words_of(arguments)):
        if option in CONFIG_OPTIONS and _is_file(Path(value)):
            files.append(file := ConfigFile(Path(value), CONFIG_OPTIONS[option]))
            for key, node, _, _ in entries(file):
                if key in SECTIONS and isinstance(node, yaml.ScalarNode) and _is_file(file.path.parent / node.value):
                    files.append(ConfigFile(file.path.parent / node.value, key))
    return files


def entries(file: ConfigFile) -> Iterator[Entry]:
    """Every value in the file. An unreadable file yields nothing, and the parser reports the problem later."""

    def walk(node: yaml.Node, key: str, line: int, outer: tuple[yaml.Node, ...]) -> Iterator[Entry]:
        yield Entry(key, node, file.path, line)
        if node in outer:  # A YAML alias can refer to a node that contains it.
            return
        for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
            is_transparent = name.value == "<<" or (not key and name.value in SUBCOMMANDS)
            own_key = key if is_transparent else f"{key}.{name.value}".lstrip(".")
            yield from walk(value, own_key, name.start_mark.line + 1, (*outer, node))
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            yield from walk(item, key, item.start_mark.line + 1, (*outer, node))

    with suppress(OSError, yaml.YAMLError):
        if (root := composed(file.path)) is not None:
            yield from walk(root, file.section, 1, ())


def composed(path: Path) -> yaml.Node | None:
    """The file's tree of nodes, or None if it is empty. The loader is the one that jsonargparse uses."""
    return yaml.compose(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A config that is written inline on the command line can be too long for a file name.
        return path.is_file()
    return False
