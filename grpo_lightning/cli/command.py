"""LightningCLI for GRPOModule."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
from jsonargparse import ArgumentError
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._compat.jsonargparse import cli_steps, list_in_help, set_help, subcommand_parser
from grpo_lightning._compat.lightning import continue_run
from grpo_lightning.callbacks import AlignedCheckpoint, CompletionLogger, HFExport
from grpo_lightning.cli.beside_config import folders_imported_from, with_files_beside
from grpo_lightning.cli.check import check, trial_trainer
from grpo_lightning.cli.export import export
from grpo_lightning.cli.folder_lock import locked
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.predictions import PredictionFile
from grpo_lightning.cli.report import report
from grpo_lightning.cli.run_folder import RunFolder, code_note, holds_a_model
from grpo_lightning.cli.run_record import RunRecord
from grpo_lightning.cli.serve import serve
from grpo_lightning.cli.summary import summary, weights_in_use
from grpo_lightning.cli.variables import with_variables, without_secrets
from grpo_lightning.data import PromptDataModule
from grpo_lightning.module import GRPOModule

CHECKPOINT_INTERVAL = timedelta(minutes=10)
# The subcommands that are not LightningCLI's own. The first line of each function's docstring is its help.
OTHER_COMMANDS: list[Callable[..., None]] = [export, report, serve, check]


@cli_steps
class GRPOCommand(LightningCLI):
    """Adds a stable run folder, and the held-out reward before and after training."""

    @override
    def parse_arguments(self, parser: Any, args: Any) -> None:
        for command in OTHER_COMMANDS:
            list_in_help(parser, command.__name__, (command.__doc__ or "").partition("\n")[0])
        for name in self.subcommands():
            export_too = "." if name == "fit" else ", or the folder of an exported model."
            text = f"A checkpoint, or `last` for the newest in the run's folder{export_too}"
            set_help(subcommand_parser(self, name), "--ckpt_path", text)
        text = "A new JSON Lines file to write. By default, predictions.jsonl in the run's folder is replaced."
        subcommand_parser(self, "predict").add_argument("--output", type=str | None, help=text)
        super().parse_arguments(parser, args)

    def _read_hyperparameters(self, inherited: Callable[[], None]) -> None:
        """Does nothing. Lightning's own method would let a checkpoint's hyperparameters override the command line."""

    @override
    def before_instantiate_classes(self) -> None:
        options = with_files_beside(self.config[self.subcommand], sys.argv[1:])
        for section in ("model", "data", "trainer", "model.sampling", "model.objective"):
            if section in options and options[section] is None:
                self.parser.error(f"The section `{section}` is empty. Indent its options under it, or remove its line.")
        model = _arguments_of(options.model)
        for reward in model.get("rewards", ()):
            if (path := getattr(reward, "class_path", None)) and inspect.isfunction(pkgutil.resolve_name(path)):
                self.parser.error(
                    f"The reward {path} is a function. Give it arguments as {{fn: {path}, kwargs: {{...}}}}."
                )
        if options.trainer.default_root_dir is None:
            files = [config for config in options.config or () if config is not None]
            options.trainer.default_root_dir = str(Path("runs") / (Path(files[0]).stem if files else "default"))
        self._config_text = code_note(folders_imported_from(sys.argv[1:])) + self._reproducible(options)
        if "seed" in model:  # Lightning users expect `--seed_everything` to change the run's seed.
            model.seed = model.seed or int(options.seed_everything)
        if str(options.ckpt_path).endswith(".safetensors") and Path(options.ckpt_path).is_file():
            options.ckpt_path = str(Path(options.ckpt_path).parent)
        self._is_export = bool(options.ckpt_path) and holds_a_model(Path(options.ckpt_path))
        if self._is_export and self.subcommand == "fit":
            self.parser.error(
                f"{options.ckpt_path} is an exported model, not a checkpoint. To start a new run from it, give it to"
                " --model.model. To continue the run that wrote it, use `--ckpt_path last`."
            )
        if self._is_export:
            if "model" not in model:
                self.parser.error(
                    f"{options.ckpt_path} is an exported model, which cannot be loaded because your class has no"
                    " `model` argument. Give --ckpt_path a checkpoint."
                )
            model.model, options.ckpt_path = str(options.ckpt_path), None
            if "peft_config" in model:  # An exported adapter has its own saved config.
                model.peft_config = None
        self.config[self.subcommand] = with_variables(options)

    def _reproducible(self, options: Any) -> str:
        options = options.clone()
        options.ckpt_path = None if options.ckpt_path == "last" else options.ckpt_path
        if (model := _arguments_of(options.model)).get("engine.init_args.api_key"):
            model["engine.init_args.api_key"] = None
        return without_secrets(subcommand_parser(self, str(self.subcommand)).dump(options, skip_unset=False))

    def _with_defaults(self, config: str) -> str:
        parser = subcommand_parser(self, "fit")
        parser.exit_on_error = False
        try:
            return self._reproducible(parser.parse_string(config))
        except ArgumentError:  # The saved config names code that cannot be found, so it is from a different run.
            return config

    @override
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        options = self.config_init[self.subcommand].trainer
        callbacks, loggers = _as_list(options.callbacks, L.Callback), _as_list(options.logger, Logger)
        savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        path = Path(options.default_root_dir).expanduser()
        self._folder = RunFolder(path, [Path(saver.dirpath) for saver in savers if saver.dirpath], self._with_defaults)
        if self.subcommand == "predict":
            output = Path(self.config.predict.output or self._folder.predictions).expanduser()
            if output.exists() and output != self._folder.predictions:
                raise FileExistsError(f"{output} exists already. Give --output another name, or delete the file.")
            callbacks.append(PredictionFile(output))
        if self.subcommand != "fit" or options.fast_dev_run:
            return super().instantiate_trainer(callbacks=callbacks, logger=loggers or False, **kwargs)

        metrics = MetricsFile(self._folder.metrics)
        self._record = RunRecord(self._folder, metrics, self._config_text)
        callbacks.append(self._record)
        if not any(isinstance(callback, HFExport) for callback in callbacks):
            callbacks.append(HFExport(self._folder.model))
        if not any(isinstance(callback, CompletionLogger) for callback in callbacks):
            callbacks.append(CompletionLogger())
        for callback in callbacks:
            if isinstance(callback, CompletionLogger):
                callback.path = callback.path or self._folder.completions
            if isinstance(callback, HFExport):
                callback.dirpath = callback.dirpath or self._folder.model
        for saver in savers:
            saver.dirpath = saver.dirpath or str(self._folder.checkpoints.resolve())
        if not savers and options.enable_checkpointing is not False:
            callbacks.append(
                AlignedCheckpoint(
                    self._folder.checkpoints,
                    "last",
                    train_time_interval=CHECKPOINT_INTERVAL,
                    enable_version_counter=False,
                )
            )
        logger = options.logger is not False and [metrics, *loggers]
        return super().instantiate_trainer(callbacks=callbacks, logger=logger, **kwargs)

    def fit(self, model: GRPOModule, datamodule: PromptDataModule, ckpt_path: str | None, **kwargs: Any) -> None:
        trainer: Any = self.trainer
        if trainer.fast_dev_run:
            trainer.fit(model, datamodule=datamodule, ckpt_path=self._folder.find_checkpoint(ckpt_path), **kwargs)
            return
        with locked(self._folder.path) if trainer.is_global_zero else nullcontext():
            self._fit(model, datamodule, self._folder.starting_point(self._config_text, ckpt_path), **kwargs)

    def _fit(self, model: GRPOModule, datamodule: PromptDataModule, checkpoint: Path | None, **kwargs: Any) -> None:
        trainer: Any = self.trainer
        if checkpoint is None:  # Otherwise RunRecord prints the checkpoint's path, after it has been verified.
            self._say(f"Starting a new run in {self._folder.path}.")
        for logger in trainer.loggers if checkpoint is not None else ():
            if isinstance(logger, WandbLogger) and self._folder.wandb_id.exists():
                continue_run(logger, self._folder.wandb_id.read_text(encoding="utf-8").strip())
        validates = datamodule.has_val and trainer.limit_val_batches != 0

        trainer.fit(model, datamodule=datamodule, ckpt_path=self._folder.to_load(checkpoint), **kwargs)
        # Under ddp_spawn and ddp_fork only the child processes know how far the run got, so their checkpoint is read.
        saved = None if self._record.steps is not None else self._folder.newest_checkpoint()
        if saved is not None:
            self._record.read(saved)
        if validates and (steps := self._record.steps) is not None and steps not in self._record.held_out:
            if saved is None and steps != self._record.restored_at:
                trainer.validate(model, datamodule=datamodule, verbose=False)
            else:
                self._validate_at(steps, saved, model, datamodule)
        self._say(summary(self._record, self._folder, trainer))

    def _validate_at(self, steps: int, ckpt_path: Path | None, model: GRPOModule, datamodule: PromptDataModule) -> None:
        """Validate, and log the metrics at `steps`. A process that has not trained would log them at another step."""
        trainer = self.trainer
        loggers, trainer.loggers = trainer.loggers, []
        [metrics, *_] = trainer.validate(model, datamodule=datamodule, ckpt_path=ckpt_path, verbose=False)
        trainer.loggers = loggers
        self._record.note_validation(steps, metrics)
        for logger in loggers:
            if isinstance(logger, MetricsFile):  # The same command may have logged this validation before.
                logger.forget_validation(steps)
            logger.log_metrics(dict(metrics), step=steps)
            logger.finalize("success")

    def validate(self, ckpt_path: str | None, **kwargs: Any) -> None:
        self.trainer.validate(ckpt_path=self._announce_weights(ckpt_path), **kwargs)

    def test(self, ckpt_path: str | None, **kwargs: Any) -> None:
        self.trainer.test(ckpt_path=self._announce_weights(ckpt_path), **kwargs)

    def predict(self, ckpt_path: str | None, **kwargs: Any) -> None:
        kwargs["return_predictions"] = False  # PredictionFile writes each batch, so none is kept in memory.
        self.trainer.predict(ckpt_path=self._announce_weights(ckpt_path), **kwargs)

    def _announce_weights(self, ckpt_path: str | None) -> Path | None:
        """Print which weights the command uses. Return their checkpoint, or None if they are not from a checkpoint."""
        checkpoint = self._folder.find_checkpoint(ckpt_path)
        model = _arguments_of(self.config[self.subcommand].model).get("model")
        self._say(weights_in_use(checkpoint, model, self._is_export, self._folder))
        return checkpoint

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            print(secrets.scrubbed(text), flush=True)


class ServeCommand(GRPOCommand):
    """Builds only the module, so that the Trainer's devices and the data need not be on this machine."""

    @override
    def instantiate_classes(self) -> None:
        module = self.parser.instantiate(self.config).fit.model
        serve(module, self.config.fit.trainer.precision, self.config.fit.trainer.devices)


class CheckCommand(GRPOCommand):
    """Builds a plain Trainer in place of the run's, so that it starts no other rank and writes nothing."""

    @override
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        return trial_trainer(self.config_init.fit.trainer)

    @override
    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        trainer = self.config.fit.trainer
        trainer.logger, trainer.callbacks, trainer.strategy = None, None, "auto"

    @override
    def fit(self, model: GRPOModule, datamodule: PromptDataModule, ckpt_path: str | None, **kwargs: Any) -> None:
        check(model, datamodule, self.trainer)


def _arguments_of(section: Any) -> Any:
    return section.init_args if "class_path" in section and "init_args" in section else section


def _as_list(value: Any, kind: type) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    return [] if value is None or isinstance(value, bool) else list(value)
