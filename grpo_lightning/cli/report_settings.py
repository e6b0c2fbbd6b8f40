"""Finds the settings in which the runs of a report differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo_lightning._common import secrets
from grpo_lightning.cli.report_completions import shortened

# Every run has a folder of its own, so this setting always differs.
IGNORED = "trainer.default_root_dir"
MOST_CHARACTERS = 200


def differing_settings(configs: Sequence[dict[str, Any] | None]) -> dict[str, list[str]]:
    """For each setting that differs, every run's value as text. A run with no config is not compared."""
    known = {run: secrets.hidden(_without_init_args(config)) for run, config in enumerate(configs) if config}
    return {
        name: [_as_text(values[run]) if run in values else "" for run in range(len(configs))]
        for name, values in _differences("", known)
        if name != IGNORED
    }


def _without_init_args(value: Any) -> Any:
    """Put a class's arguments beside its `class_path`, so that a subclass's options line up with the plain ones."""
    if isinstance(value, list):
        return list(map(_without_init_args, value))
    if not isinstance(value, dict):
        return value
    members = {name: _without_init_args(member) for name, member in value.items()}
    arguments = members.pop("init_args", None) or {}
    return {name: member for name, member in (members | arguments).items() if member is not None}


def _differences(name: str, values: Mapping[int, Any]) -> Iterator[tuple[str, Mapping[int, Any]]]:
    """`values` has the value of the setting or section `name` in each run."""
    everything = list(values.values())
    if len({json.dumps(value, default=str) for value in everything}) < 2:
        return
    sections = {run: value for run, value in values.items() if isinstance(value, dict)}
    if len(sections) > 1:
        if len(sections) < len(values):  # Some run lacks the whole section, such as `peft_config`.
            yield name, {**values, **{run: section.get("class_path", "set") for run, section in sections.items()}}
        for key in dict.fromkeys(key for section in sections.values() for key in section):
            members = {run: section.get(key) for run, section in sections.items()}
            yield from _differences(f"{name}.{key}".lstrip("."), members)
    elif name.endswith(("rewards", "callbacks")) and all(isinstance(value, list | None) for value in everything):
        for index in range(max(len(value or ()) for value in everything)):
            members = {run: value[index] if index < len(value or ()) else None for run, value in values.items()}
            yield from _differences(f"{name}[{index}]", members)
    else:
        yield name, values


def _as_text(value: Any) -> str:
    if value is None:
        return "not set"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return shortened(text, MOST_CHARACTERS)
