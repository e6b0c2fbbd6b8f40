"""The one folder that holds a run, however often it is resumed."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from grpo_lightning._common.arguments import did_you_mean
from grpo_lightning.checkpoint_io.files import kind_of, newest
from grpo_lightning.checkpoint_io.resuming import Newest

CONFIG_HEADER = "# The full configuration of the grpo-lightning run in this folder.\n"
# A comment, because the parser would refuse an unknown key. A JSON object follows it, which maps each folder's
# relative path to its absolute path, in the order in which the folders are searched.
CODE_NOTE = "# The run imports Python modules from these folders: "


@dataclass(frozen=True)
class RunFolder:
    """Knows where each of a run's files is.

    Attributes:
        extra_checkpoint_folders: Where the user's own checkpoint callbacks write.
        with_defaults: Fills in a saved config with the defaults of options that were added since it was saved.
    """

    path: Path
    extra_checkpoint_folders: Iterable[Path] = ()
    with_defaults: Callable[[str], str] = str

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def completions(self) -> Path:
        return self.path / "completions.jsonl"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.jsonl"

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb_id"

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
        """Where the run saves its config. The name avoids overwriting a config.yaml that the user wrote."""
        usual = self.path / "config.yaml"
        is_taken = usual.exists() and not usual.read_bytes().startswith(CONFIG_HEADER.encode())
        return self.path / "full_config.yaml" if is_taken else usual

    def traceback(self, rank: int) -> Path:
        return self.path / (f"traceback-rank{rank}.txt" if rank else "traceback.txt")

    def save_config(self, text: str) -> None:
        if not self.config.exists() or self._changes(text):  # The file's date shows when the settings last changed.
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.write_bytes((CONFIG_HEADER + text).encode())

    def newest_checkpoint(self) -> Path | None:
        return newest([self.checkpoints, *self.extra_checkpoint_folders])

    def to_load(self, checkpoint: Path | None) -> str | None:
        """The Trainer's `ckpt_path`. The newest checkpoint is returned as a `Newest`, which lists fallbacks."""
        latest = Newest.among([self.checkpoints, *self.extra_checkpoint_folders])
        if checkpoint is None:
            return None
        return latest if latest and checkpoint == Path(latest) else str(checkpoint)

    def find_checkpoint(self, ckpt_path: str | Path | None) -> Path | None:
        """The checkpoint that `--ckpt_path` means. Lightning itself would start afresh if "last" found none."""
        if not ckpt_path:
            return None
        found = self.newest_checkpoint() if ckpt_path == "last" else Path(ckpt_path)
        if found is None:
            raise FileNotFoundError(
                f"--ckpt_path last found no checkpoint in {self.checkpoints}. Point --trainer.default_root_dir at the"
                " run's folder, or leave --ckpt_path out to start a new run."
            )
        if not found.exists():
            others = [*found.parent.glob("*.ckpt"), *self.checkpoints.glob("*.ckpt")]
            raise FileNotFoundError(
                f"There is no checkpoint at {found}.{did_you_mean(found, others)} --ckpt_path takes a file, or `last`."
            )
        return checkpoint_at(found)

    def starting_point(self, config: str, ckpt_path: str | None) -> Path | None:
        """The checkpoint that `fit` starts from. New settings need a `ckpt_path` from this run's folder."""
        given, newest = self.find_checkpoint(ckpt_path), self.newest_checkpoint()
        if ckpt_path == "last" or (newest is None and not holds_a_model(self.model)):
            return given
        changed = [key for key in self._changes(config) if given or key != "ckpt_path"]
        if not changed:
            has_progress = newest is not None and newest.stat().st_mtime_ns > self.config.stat().st_mtime_ns
            return newest if has_progress or not given else given
        own_folders = [folder.resolve() for folder in (self.checkpoints, *self.extra_checkpoint_folders)]
        if given and given.parent.resolve() in own_folders:
            return given
        resume = ", or `--ckpt_path last` to continue that run with your settings" if newest else ""
        raise FileExistsError(
            f"{self.path} holds a run with other settings ({', '.join(changed[:5])}). Add"
            f" `--trainer.default_root_dir NEW_FOLDER` to start a new run{resume}."
        )

    def _changes(self, config: str) -> list[str]:
        """The options that differ from the saved config. An option that was not saved is compared with its default."""
        text = self.config.read_text(encoding="utf-8") if self.config.exists() else ""
        saved, current = (_flatten(yaml.safe_load(one)) for one in (self.with_defaults(text) if text else "{}", config))
        changes = sorted(key for key in saved | current if saved.get(key) != current.get(key))
        before, now = noted_code_folders(text), noted_code_folders(config)
        if before and not _are_same_folders(before, now):  # The same import paths then name other code.
            changes.append(f"it imported Python modules from {' and '.join(before)}, and this command does not")
        return changes


def holds_a_model(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def checkpoint_at(path: Path) -> Path:
    """`path` itself, or the newest checkpoint in it if it is a run's folder or a folder of checkpoints."""
    if not path.is_dir() or kind_of(path):
        return path
    if found := newest([RunFolder(path).checkpoints, path]):
        return found
    for model in (path, RunFolder(path).model):
        if holds_a_model(model):
            raise FileNotFoundError(
                f"{path} holds no checkpoint, only an exported model. To use that model, give {model} to --ckpt_path"
                " of `validate`, `test` or `predict`, or to --model.model of `fit`."
            )
    raise FileNotFoundError(f"{path} holds no finished checkpoint. Give --ckpt_path a checkpoint or a run's folder.")


def code_note(folders: list[Path]) -> str:
    """The line of a saved config that says where the run's own modules are, if they are not in the current folder."""
    return f"{CODE_NOTE}{json.dumps({os.path.relpath(folder): str(folder) for folder in folders})}\n" if folders else ""


def noted_code_folders(config: str) -> dict[str, str]:
    found = re.search(rf"^{CODE_NOTE}(.*)", config, re.MULTILINE)
    try:
        return dict(json.loads(found[1])) if found else {}
    except (ValueError, TypeError):
        raise ValueError(f"Restore or delete the line of the run's config that starts with {CODE_NOTE!r}.") from None


def _are_same_folders(before: dict[str, str], now: dict[str, str]) -> bool:
    """The relative paths agree if the whole project has moved, and the absolute ones if the current folder changed."""
    elsewhere = [folder for folder in before.values() if folder != str(Path.cwd())]  # No note lists the current folder.
    return list(before) == list(now) or elsewhere == list(now.values())


def _flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(config, dict):
        return {prefix[:-1]: config}
    return {key: leaf for name, value in config.items() for key, leaf in _flatten(value, f"{prefix}{name}.").items()}
