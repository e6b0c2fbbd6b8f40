"""Saves the trained model in Hugging Face's format."""

import os
from pathlib import Path
from typing import Any

import lightning as L
from typing_extensions import override

from grpo_lightning.callbacks._model import model_at


class HFExport(L.Callback):
    """When training ends, writes what `from_pretrained` loads: the adapter if there is one, or else all weights.

    The LightningModule's `tokenizer` is saved too, if it has one.

    Args:
        dirpath: The folder to write.
        model_attr: Where the LightningModule keeps its model.
    """

    def __init__(self, dirpath: str | os.PathLike, model_attr: str = "model") -> None:
        self.dirpath = Path(dirpath).expanduser()
        self.model_attr = model_attr

    @override
    def on_fit_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if not hasattr(model_at(pl_module, self.model_attr), "save_pretrained"):
            raise TypeError(
                f"`{self.model_attr}` is not a Hugging Face model. Point `model_attr` at the one inside it."
            )
        if not trainer.fast_dev_run:
            self.dirpath.mkdir(parents=True, exist_ok=True)  # A bad path should fail now, not after training.

    @override
    def on_fit_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:
            model: Any = model_at(pl_module, self.model_attr)
            model.save_pretrained(str(self.dirpath))
            if (tokenizer := getattr(pl_module, "tokenizer", None)) is not None:
                tokenizer.save_pretrained(str(self.dirpath))
