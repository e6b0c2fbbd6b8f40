"""A hidden file in each export that lists the export's files, so that a push uploads nothing else from the folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FILENAME = ".grpo_lightning_export.json"


@dataclass(frozen=True)
class Manifest:
    """The manifest stays on the local disk and is never pushed.

    Attributes:
        files: The files that the export wrote, relative to its folder. README.md is not among them.
        adapter_base: The hub id or folder of the base model, if an adapter was trained. It is set after a merge too.
        source_models: The hub ids or folders of the base model, the starting adapter and the teacher, which a push must
            not replace.
        card: The text of the generated model card. README.md differs from it if the user has edited that file.
    """

    files: list[str]
    adapter_base: str | None
    source_models: list[str] = field(default_factory=list)
    card: str = ""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            return cls(**json.loads((folder / FILENAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            raise FileNotFoundError(
                f"{folder} holds no export that can be pushed: its list of files, {FILENAME}, is missing or damaged."
                " Check --dirpath, or add --ckpt_path to export a checkpoint to that folder first."
            ) from None

    def write(self, folder: Path) -> None:
        (folder / FILENAME).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")
