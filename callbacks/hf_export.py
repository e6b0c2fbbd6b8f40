"""Saves the trained model in Hugging Face's format."""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn
from transformers import ProcessorMixin
from typing_extensions import override

from grpo_lightning._common.arguments import require_integer
from grpo_lightning.callbacks._model import model_at
from grpo_lightning.distributed import zero
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.export.folder import check_can_export, copy_for_export, dtype_named, write_export
from grpo_lightning.export.processor import processor_of


class HFExport(L.Callback):
    """When training ends, writes what `from_pretrained` and vLLM load: the adapter, or else all weights.

    The LightningModule's `tokenizer` and `processor` are saved too, if it has them. The export is read back and
    compared with the model.

    Args:
        dirpath: The folder to write. An earlier export in it is replaced, and other files stay.
        model_attr: Where the LightningModule keeps its model.
        merge: Write whole weights with the adapter merged in. The model that is being trained does not change.
        every_n_train_steps: Also export to `dirpath/step-N` after every so many optimizer steps.
        dtype: That of whole weights, such as "bfloat16". By default the trained one, or fp32 after a merge.
    """

    def __init__(
        self,
        dirpath: str | Path,
        model_attr: str = "model",
        merge: bool = False,
        every_n_train_steps: int | None = None,
        dtype: str | None = None,
    ) -> None:
        if every_n_train_steps is not None:
            require_integer("every_n_train_steps", every_n_train_steps, minimum=1)
        self.dirpath = Path(dirpath).expanduser()
        self.model_attr = model_attr
        self.merge, self.dtype = merge, dtype_named(dtype)
        self.every_n_train_steps = every_n_train_steps
        self._step_before_batch = 0

    @override
    def on_fit_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """What would fail the export should fail now, not after training."""
        model = model_at(pl_module, self.model_attr)
        if not hasattr(model, "save_pretrained"):
            raise TypeError(
                f"`{self.model_attr}` is not a Hugging Face model. Point `model_attr` at the one inside it."
            )
        tokenizer = getattr(pl_module, "tokenizer", None)
        self._tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        if self._tokenizer is not tokenizer:
            rank_zero_warn("The module's `tokenizer` has no `save_pretrained`, so the export will not include it.")
        self._processor = _processor(pl_module, self.model_attr)
        check_can_export(model, self.dirpath, self.merge, self.dtype)
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self.dirpath.mkdir(parents=True, exist_ok=True)

    @override
    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._step_before_batch = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        step, interval = trainer.global_step, self.every_n_train_steps
        if interval and step // interval > self._step_before_batch // interval:
            self._export(trainer, pl_module, self.dirpath / f"step-{step}")

    @override
    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Not `on_train_end`, which a run that resumes at its last step never reaches."""
        self._export(trainer, pl_module, self.dirpath)

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """The model is a third of a checkpoint or less, so it may fit where the last checkpoint did not."""
        from grpo_lightning.checkpoint_io.files import is_unwritten  # Nothing else here needs checkpoints' code.

        has_finished = trainer.state.fn == "fit" and is_unwritten(exception) and trainer.fit_loop.done
        if has_finished and Ranks.of(trainer).all_raised(exception):
            self._export(trainer, pl_module, self.dirpath)
            exception.add_note(f"Training had finished, and the trained model is in {self.dirpath}.")

    def _export(self, trainer: Any, pl_module: L.LightningModule, folder: Path) -> None:
        if trainer.fast_dev_run:
            return
        zero.release(zero.engine_of(trainer))
        device = "cpu" if trainer.is_global_zero else "meta"
        model = copy_for_export(model_at(pl_module, self.model_attr), self.merge, device)
        text = getattr(pl_module, "_text_settings", None) if self.model_attr == "model" else None
        options = self.merge, self.dtype, self._processor
        Ranks.of(trainer).on_first(lambda: write_export(model, self._tokenizer, text, folder, *options))


def _processor(pl_module: L.LightningModule, model_attr: str) -> Any:
    """GRPOModule keeps it with the source of its model."""
    if isinstance(processor := getattr(pl_module, "processor", None), ProcessorMixin):
        return processor
    source = getattr(getattr(pl_module, "_models", None), "source", None)
    return processor_of(source) if source is not None and model_attr == "model" else None
