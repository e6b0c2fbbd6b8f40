"""Fills in `${env:NAME}` in a config, and removes secrets from a config before it is saved."""

import os
import re
from typing import Any

import yaml
from jsonargparse import Namespace

from grpo_lightning._common import secrets

# Matches `${env:NAME}`, and also OmegaConf's spelling `${oc.env:NAME}`.
VARIABLE = re.compile(r"\$\{(?:oc\.)?env:(\w+)\}")

ROWS = re.compile(r"data\.(?:init_args\.)?(?:train|val|test)")


def with_variables(value: Any, key: str = "") -> Any:
    """A copy of the options, in which each `${env:NAME}` is replaced by the variable's value."""
    if isinstance(value, Namespace | dict):
        members = vars(value) if isinstance(value, Namespace) else value
        filled = {name: with_variables(member, f"{key}.{name}".lstrip(".")) for name, member in members.items()}
        return Namespace(**filled) if isinstance(value, Namespace) else filled
    if type(value) is list:
        has_rows = ROWS.fullmatch(key) is not None  # Rows of data stay as they are, but a list of files is filled in.
        return [one if has_rows and isinstance(one, dict | list) else with_variables(one, key) for one in value]
    if not isinstance(value, str):
        return value
    if secrets.was_hidden(value):
        raise ValueError(
            f"`{key}` had a secret, which was left out when this config was written. Put it in an environment variable,"
            f" and write ${{env:ITS_NAME}} in place of {secrets.HIDDEN}."
        )
    for name in VARIABLE.findall(value):
        if name not in os.environ:
            raise ValueError(f"`{key}` names the environment variable {name}, which is not set. Set it first.")
        secrets.remember(os.environ[name], "secret" if re.search("KEY|TOKEN|SECRET|PASS", name.upper()) else name)
    text = VARIABLE.sub(lambda variable: os.environ[variable[1]], value) if "${" in value else value
    secrets.remember(text, key.rpartition(".")[2])
    return text


def without_secrets(config: str) -> str:
    """The config with its secrets hidden. Rows of data are unchanged, even if a column is called "password"."""
    options = yaml.safe_load(config)
    data = options["data"].get("init_args", options["data"])
    rows = {split: data.pop(split) for split in ("train", "val", "test") if isinstance(data.get(split), list)}
    if (shown := secrets.hidden(options)) == options:
        return config
    shown["data"].get("init_args", shown["data"]).update(rows)
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
