"""Refuses two mistakes that YAML accepts silently: a repeated key, and LaTeX in double quotes."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import yaml

from grpo_lightning.cli.config_files import CONFIG_OPTIONS, config_files, words_of
from grpo_lightning.cli.run_folder import CONFIG_HEADER
from grpo_lightning.data.latex_escapes import SLIP

SINGLE_QUOTES = "Put the text in single quotes, in which a backslash is only a backslash."


def yaml_slips(arguments: list[str]) -> Iterator[str]:
    """A message for each such mistake in the command line's configs, whether they are files or written inline."""
    for option, value in pairwise(words_of(arguments)):
        if option in CONFIG_OPTIONS and (value.lstrip().startswith("{") or "\n" in value):
            yield from _in_text(value, option)
    for path, _ in config_files(arguments):
        with suppress(OSError):  # The parser reports an unreadable config later.
            try:
                yield from _in_text(path.read_text(encoding="utf-8"), str(path))
            except UnicodeError:
                yield f"{path} is not UTF-8 text. Save it again with the encoding UTF-8."


def _in_text(text: str, name: str) -> Iterator[str]:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        if isinstance(error, yaml.scanner.ScannerError) and "escape" in str(error.problem) and error.problem_mark:
            line = error.problem_mark.line + 1
            yield f"{name}, line {line}, has an invalid backslash escape in double quotes. {SINGLE_QUOTES}"
        return
    # A config that a run wrote holds the values that it trained with, so its text is not checked for LaTeX.
    is_typed = not text.startswith(CONFIG_HEADER)
    for key, node in _nodes(root, "", set()):
        if isinstance(node, yaml.MappingNode):
            yield from _repeats(node, name)
        if is_typed and isinstance(node, yaml.ScalarNode) and node.style == '"':
            for slip in SLIP.finditer(text, node.start_mark.index, node.end_mark.index):
                line = text.count("\n", 0, slip.start()) + 1
                yield (
                    f"{name}, line {line}, has {slip[0]} in the double quotes of `{key}`, where {slip[0][:2]} becomes a"
                    f" control character. {SINGLE_QUOTES}"
                )


def _nodes(node: yaml.Node | None, key: str, seen: set[int]) -> Iterator[tuple[str, yaml.Node]]:
    """Every node, with the key that it is under. Each is visited once, because YAML aliases can form a cycle."""
    if node is None or id(node) in seen:
        return
    seen.add(id(node))
    yield key, node
    if isinstance(node, yaml.MappingNode):
        for own_key, value in node.value:
            yield from _nodes(value, str(own_key.value), seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _nodes(item, key, seen)


def _repeats(mapping: yaml.MappingNode, name: str) -> Iterator[str]:
    lines: dict[tuple[str, str], int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if (key.tag, key.value) in lines:
                yield (
                    f"{name}, line {key.start_mark.line + 1}, repeats the key `{key.value}` of line"
                    f" {lines[key.tag, key.value]}, and only the last would count. Join the two, or remove one."
                )
            lines[key.tag, key.value] = key.start_mark.line + 1
