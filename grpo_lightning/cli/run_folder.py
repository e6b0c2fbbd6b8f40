"""The one folder that holds a run, however often it is resumed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from grpo_lightning.checkpoints.files import newest

CONFIG_HEADER = "# The full configuration of the grpo-lightning run in this folder.\n"


@dataclass(frozen=True)
class RunFolder:
    """`extra_checkpoint_folders` are where the user's own checkpoint callbacks write."""

    path: Path
    extra_checkpoint_folders: Iterable[Path] = ()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoints / "last.ckpt"

    @property
    def config(self) -> Path:
        """A config.yaml that the user wrote is never overwritten."""
        usual = self.path / "config.yaml"
        is_taken = usual.exists() and not usual.read_bytes().startswith(CONFIG_HEADER.encode())
        return self.path / "full_config.yaml" if is_taken else usual

    def save_config(self, text: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.config.write_bytes((CONFIG_HEADER + text).encode())

    def newest_checkpoint(self) -> Path | None:
        return newest([self.checkpoints, *self.extra_checkpoint_folders])

    def find_checkpoint(self, ckpt_path: str | Path) -> Path:
        """The file that `--ckpt_path` means. Lightning would take a missing "last" as a wish to start from nothing."""
        found = self.newest_checkpoint() if ckpt_path == "last" else Path(ckpt_path)
        if found is None:
            raise FileNotFoundError(
                f"--ckpt_path last found no checkpoint in {self.checkpoints}. Point --trainer.default_root_dir at the"
                " run's folder, or leave --ckpt_path out to start a new run."
            )
        if not found.exists():
            raise FileNotFoundError(f"There is no checkpoint at {found}. --ckpt_path takes a file, or `last`.")
        return found

    def checkpoint_to_continue(self, config: str) -> Path | None:
        """Where a `fit` with no `--ckpt_path` starts: the same configuration continues its run, and no other may."""
        newest = self.newest_checkpoint()
        if newest is None and not any(self.model.glob("*.safetensors")):
            return None
        saved = _flatten(yaml.safe_load(self.config.read_bytes())) if self.config.exists() else {}
        current = _flatten(yaml.safe_load(config))
        if changed := sorted(key for key in saved | current if saved.get(key) != current.get(key)):
            resume = ", or `--ckpt_path last` to continue it with yours" if newest else ""
            raise FileExistsError(
                f"{self.path} holds a run with other settings ({', '.join(changed[:5])}). Add"
                f" `--trainer.default_root_dir NEW_FOLDER` to start a new one{resume}."
            )
        return newest


def _flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(config, dict):
        return {prefix[:-1]: config}
    return {key: leaf for name, value in config.items() for key, leaf in _flatten(value, f"{prefix}{name}.").items()}
