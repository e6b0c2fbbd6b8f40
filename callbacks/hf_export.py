"""Saves the trained model in Hugging Face's format with a model card, and can push it to the Hub."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn
from transformers import ProcessorMixin
from typing_extensions import override

from grpo_lightning import export
from grpo_lightning._common.arguments import require_integer
from grpo_lightning.callbacks._model import model_at
from grpo_lightning.distributed import zero
from grpo_lightning.distributed.ranks import Ranks
from grpo_lightning.export.card import Card, GRPORun, Optimizer
from grpo_lightning.export.processor import processor_of
from grpo_lightning.export.readme import write_card
from grpo_lightning.export.results import Results
from grpo_lightning.export.usage import Usage

# During an upload the ranks synchronize this often, so that no collective operation reaches its timeout.
UPLOAD_POLL_SECONDS = 10.0


class HFExport(L.Callback):
    """Saves the model when training ends, as a folder that `from_pretrained` and vLLM can load.

    The folder holds the adapter if the model has one, and otherwise all weights. It also holds a model card and the
    LightningModule's `tokenizer` and `processor`, if the module has them. The saved weights are loaded again and
    compared with the trained weights.

        trainer = L.Trainer(callbacks=[HFExport("my-model", merge=True, hub_model_id="my-name/my-model")])

    Args:
        dirpath: The folder to write. The default is `model` in the Trainer's `default_root_dir`. An earlier export in
            the folder is replaced, and other files are kept.
        model_attr: The attribute of the LightningModule that holds the model. It may be a dotted path.
        merge: Merge the adapter into the base model and save all weights. The merge happens in a copy, so training is
            not affected.
        every_n_train_steps: The number of optimizer steps between two extra exports, which go to `dirpath/step-N`. They
            are not pushed to the Hub.
        dtype: The dtype of the saved weights, such as "bfloat16". The default is the dtype of training, or fp32 after
            a merge. With an adapter, it needs `merge=True`.
        hub_model_id: Push the final export to this repository on the Hugging Face Hub, such as "my-name/my-model". The
            token comes from HF_TOKEN or `hf auth login`. Write access is checked when training starts.
        hub_private_repo: Whether a new repository is private. By default it is public, unless your organization's
            default is private. With True, an existing public repository is refused.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        model_attr: str = "model",
        merge: bool = False,
        every_n_train_steps: int | None = None,
        dtype: str | None = None,
        hub_model_id: str | None = None,
        hub_private_repo: bool | None = None,
    ) -> None:
        if every_n_train_steps is not None:
            require_integer("every_n_train_steps", every_n_train_steps, minimum=1)
        export.hub.check_options(hub_model_id, hub_private_repo)
        self.dirpath = None if dirpath is None else Path(dirpath).expanduser()
        self.model_attr = model_attr
        self.merge, self.dtype = merge, export.folder.dtype_named(dtype)
        self.every_n_train_steps = every_n_train_steps
        self.hub_model_id, self.hub_private_repo = hub_model_id, hub_private_repo
        self._step_before_batch = 0
        self._results = Results()
        self._results_belong_to: tuple[int, ...] | None = None
        self._latest_export: tuple[Path, Card] | None = None
        self._repo_id: str | None = None
        self._is_push_due = self._is_pushed = False

    # Before training.

    @override
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self.dirpath is None:
            if "://" in trainer.default_root_dir:
                raise ValueError("HFExport writes to the local disk, but `default_root_dir` is a URL. Set `dirpath`.")
            self.dirpath = Path(trainer.default_root_dir) / "model"
        # A `validate` before `fit` gives the figures from before training, so it starts the results too.
        may_start_anew = stage == "fit" or (stage == "validate" and self._latest_export is None)
        if may_start_anew and self._results_belong_to != _identity(trainer):
            self._results, self._results_belong_to = Results(), _identity(trainer)
        if stage == "fit":
            self._latest_export, self._repo_id, self._is_pushed = None, None, False
        self._is_push_due = False

    @override
    def on_fit_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """Raise now any error that would otherwise come after training, from the export or the push."""
        model = model_at(pl_module, self.model_attr)
        if not hasattr(model, "save_pretrained"):
            raise TypeError(
                f"`{self.model_attr}` is not a Hugging Face model: it has no `save_pretrained`. Set `model_attr` to the"
                " attribute that holds the Hugging Face model. A dotted path such as `model.backbone` works."
            )
        tokenizer = getattr(pl_module, "tokenizer", None)
        self._tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        if self._tokenizer is not tokenizer:
            rank_zero_warn("The module's `tokenizer` has no `save_pretrained`, so the export will not include it.")
        self._processor = _processor(pl_module, self.model_attr)
        export.folder.check_can_export(model, self._folder, self.merge, self.dtype)
        self._usage, self._optimizer = Usage.of(model, self.merge, self._tokenizer), _optimizer(trainer)
        self._sources = export.folder.source_models(model, self._grpo_run(pl_module))
        if trainer.fast_dev_run:
            return
        if self.hub_model_id is not None:
            options = (
                self.hub_model_id,
                self.hub_private_repo,
                export.folder.adapter_base(model),
                self._usage.is_adapter,
                self._sources,
            )
            self._repo_id = Ranks.of(trainer).on_first(partial(export.hub.prepare_repository, *options))
        if trainer.is_global_zero:
            self._folder.mkdir(parents=True, exist_ok=True)

    # The results for the model card.

    @override
    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._step_before_batch = trainer.global_step
        self._results.has_chats = getattr(getattr(trainer, "datamodule", None), "has_chats", None)

    @override
    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        step, interval = trainer.global_step, self.every_n_train_steps
        if step > self._step_before_batch and self._is_grpo(pl_module):
            self._results.add_training(step, trainer.callback_metrics)
        if interval and step // interval > self._step_before_batch // interval:
            self._export(trainer, pl_module, self._folder / f"step-{step}")

    @override
    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Record the figures, and add them to the card of an export that was written earlier in the same step."""
        step = trainer.global_step
        if trainer.state.fn == "fit":
            counts = not trainer.sanity_checking or trainer.num_sanity_val_batches == trainer.num_val_batches
        else:  # A module other than GRPOModule accepts any DataLoader, so we cannot tell which data it validated on.
            is_same_run = self._is_grpo(pl_module) and self._results_belong_to == _identity(trainer)
            counts = is_same_run and step not in self._results.validations
        if not counts:
            return
        self._results.add_validation(step, trainer.callback_metrics)
        if self._latest_export is not None and self._latest_export[1].step == step:
            folder, card = self._latest_export
            Ranks.of(trainer).on_first(lambda: write_card(folder, card.text(self._results)))
            self._is_push_due = self._is_pushed

    @override
    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._results.save(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._results = Results.saved_in(checkpoint)
        else:  # The module may now hold other weights than the ones that were exported.
            self._results_belong_to = None

    # The export and the push.

    @override
    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """`on_train_end` would not do: Lightning skips that hook for a run that resumes at its last step."""
        self._export(trainer, pl_module, self._folder)
        self._is_push_due = True

    @override
    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Push after every callback's `on_fit_end`, so that a failed push cannot prevent another callback's export."""
        if self._is_push_due and self._repo_id is not None:
            options = self._folder, self._repo_id, self.hub_private_repo
            _upload_on_first_rank(Ranks.of(trainer), partial(export.hub.push, *options, card_only=self._is_pushed))
            self._is_push_due, self._is_pushed = False, True

    @override
    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Export even if the last checkpoint could not be written. An export is smaller, so it may fit on the disk."""
        from grpo_lightning.checkpoint_io.files import is_unwritten  # Nothing else here needs the checkpoint code.

        has_finished = trainer.state.fn == "fit" and is_unwritten(exception) and trainer.fit_loop.done
        if has_finished and Ranks.of(trainer).all_raised(exception):
            self._export(trainer, pl_module, self._folder)
            exception.add_note(f"Training had finished, and the trained model is in {self._folder}.")
            if self._repo_id is not None:
                command = export.hub.push_command(self._folder, self._repo_id, self.hub_private_repo)
                exception.add_note(f"The model was not pushed to the Hub. To push it, run: {command}")

    def _export(self, trainer: Any, pl_module: Any, folder: Path) -> None:
        if trainer.fast_dev_run:
            return
        zero.release(zero.engine_of(trainer))
        trained, ranks = model_at(pl_module, self.model_attr), Ranks.of(trainer)
        model = export.folder.copy_for_export(trained, self.merge, "cpu" if trainer.is_global_zero else "meta")
        text = getattr(pl_module, "_text_settings", None) if self.model_attr == "model" else None
        options = self.merge, self.dtype, self._processor, self._sources
        ranks.on_first(lambda: export.folder.write_export(model, self._tokenizer, text, folder, *options))

        card = Card.of(trained, self._usage, trainer.global_step, self._optimizer, self._grpo_run(pl_module))
        ranks.on_first(lambda: write_card(folder, card.text(self._results)))
        self._latest_export = folder, card

    def _grpo_run(self, pl_module: Any) -> GRPORun | None:
        if not self._is_grpo(pl_module):
            return None
        return GRPORun(pl_module.hparams_initial, pl_module._run_state._settings(pl_module._run))

    def _is_grpo(self, pl_module: L.LightningModule) -> bool:
        """Whether the exported model is the policy of a GRPOModule. Callbacks must not import that class."""
        return self.model_attr == "model" and hasattr(pl_module, "_run_state")

    @property
    def _folder(self) -> Path:
        assert self.dirpath is not None, "`setup` fills in the default."
        return self.dirpath


def _identity(trainer: L.Trainer) -> tuple[int, ...]:
    """Figures are comparable only if they come from the same Trainer, module and data module."""
    return id(trainer), id(trainer.lightning_module), id(getattr(trainer, "datamodule", None))


def _processor(pl_module: L.LightningModule, model_attr: str) -> Any:
    """The module's `processor` attribute. GRPOModule has none, and keeps the processor with its model's source."""
    if isinstance(processor := getattr(pl_module, "processor", None), ProcessorMixin):
        return processor
    source = getattr(getattr(pl_module, "_models", None), "source", None)
    return processor_of(source) if source is not None and model_attr == "model" else None


def _optimizer(trainer: L.Trainer) -> Optimizer | None:
    """The optimizer as it was configured. None if the module has several optimizers or none."""
    if len(trainer.optimizers) != 1:
        return None
    engine = zero.engine_of(trainer)
    optimizer = trainer.optimizers[0] if engine is None else engine.basic_optimizer
    group = next(iter(optimizer.param_groups), {})
    rate = group.get("initial_lr", group.get("lr"))  # A warm-up has already lowered "lr".
    scheduler = next((type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs), None)
    return Optimizer(type(optimizer).__name__, None if rate is None else float(rate), scheduler)


def _upload_on_first_rank(ranks: Ranks, upload: Callable[[], None]) -> None:
    """Like `Ranks.on_first`, for work that may take longer than the timeout of the process group."""
    if ranks.size == 1:
        return upload()
    outcome: Future[None] = Future()

    def work() -> None:
        try:
            if ranks.rank == 0:
                upload()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="upload", daemon=True).start()
    while not ranks.of_first(bool(wait([outcome], UPLOAD_POLL_SECONDS).done)):
        pass
    return ranks.on_first(outcome.result)
