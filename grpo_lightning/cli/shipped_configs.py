"""Lets `--config quickstart` name a config that was installed with the package."""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path


def shipped_configs() -> dict[str, str]:
    """The path of each shipped config, by its name."""
    entries = files("grpo_lightning.configs").iterdir()
    return {entry.name.removesuffix(".yaml"): str(entry) for entry in entries if entry.name.endswith(".yaml")}


def with_shipped_configs(arguments: list[str]) -> list[str]:
    """Replace each shipped config's name by its path, unless the current folder has a file of that name."""
    shipped = shipped_configs()

    def locate(name: str) -> str:
        return name if Path(name).is_file() else shipped.get(name, name)

    def rewrite(previous: str, argument: str) -> str:
        flag, _, name = argument.partition("=")
        if flag == "--config" and name:
            return f"--config={locate(name)}"
        return locate(argument) if previous in ("--config", "-c") else argument

    return [rewrite(*pair) for pair in pairwise(["", *arguments])]
