"""Reads the configs that a command line names, for checks that come before or beside the parser."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import yaml

# The value of each of these keys may be a file of its own.
SECTIONS = ("model", "data", "trainer")
# A config that is given before the subcommand has a section for each subcommand.
SUBCOMMANDS = ("fit", "validate", "test", "predict")


class ConfigFile(NamedTuple):
    """A config, and the section that it holds. `section` is "" if the file is a whole config."""

    path: Path
    section: str


class Entry(NamedTuple):
    """A value in a config. `key` is its dotted path, in which the items of a list have the path of the list."""

    key: str
    node: yaml.Node
    file: Path
    line: int


def words_of(arguments: list[str]) -> list[str]:
    """The command line, with `--option=value` as two words."""
    return [word for argument in arguments for word in (argument.split("=", 1) if argument[:1] == "-" else [argument])]


def config_files(arguments: list[str]) -> list[ConfigFile]:
    """In the order in which they apply. A pipe is left out, because it can be read only once."""
    sections = {"-c": "", "--config": ""} | {f"--{section}": section for section in SECTIONS}
    files = []
    for option, value in pairwise(words_of(arguments)):
        if option in sections and _is_file(Path(value)):
            files.append(file := ConfigFile(Path(value), sections[option]))
            for key, node, _, _ in entries(file):
                if key in SECTIONS and isinstance(node, yaml.ScalarNode) and _is_file(file.path.parent / node.value):
                    files.append(ConfigFile(file.path.parent / node.value, key))
    return files


def entries(file: ConfigFile) -> Iterator[Entry]:
    """Every value in the file. A file that cannot be read has none, and the parser will say what is wrong with it."""
    seen: set[int] = set()

    def walk(node: yaml.Node, key: str, line: int) -> Iterator[Entry]:
        yield Entry(key, node, file.path, line)
        if id(node) in seen:  # An alias may hold itself.
            return
        seen.add(id(node))
        for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
            is_transparent = name.value == "<<" or (not key and name.value in SUBCOMMANDS)
            yield from walk(
                value, key if is_transparent else f"{key}.{name.value}".lstrip("."), name.start_mark.line + 1
            )
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            yield from walk(item, key, item.start_mark.line + 1)

    with suppress(OSError, yaml.YAMLError):
        if (root := yaml.compose(file.path.read_bytes(), yaml.SafeLoader)) is not None:
            yield from walk(root, file.section, 1)


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A config that is spelled out on the command line is too long to be a file's name.
        return path.is_file()
    return False
