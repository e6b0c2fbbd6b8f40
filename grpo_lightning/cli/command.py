"""LightningCLI for GRPOModule."""

import atexit
import inspect
import io
import math
import os
import pkgutil
import shlex
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
from jsonargparse import ArgumentError, auto_cli
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._common.interrupts import GRACE_SECONDS
from grpo_lightning._compat.jsonargparse import cli_steps, list_in_help, set_help, subcommand_parser
from grpo_lightning._compat.lightning import continue_run
from grpo_lightning._compat.python import before_threads_are_joined, exit_at_once
from grpo_lightning.callbacks import AlignedCheckpoint, CompletionLogger, HFExport
from grpo_lightning.callbacks._graceful_exit import INTERRUPTED_STATUS
from grpo_lightning.cli.check import check, trial_trainer
from grpo_lightning.cli.export import export
from grpo_lightning.cli.folder_lock import locked
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.predictions import PredictionFile
from grpo_lightning.cli.report import report
from grpo_lightning.cli.run_folder import RunFolder
from grpo_lightning.cli.run_record import RunRecord
from grpo_lightning.cli.serve import serve
from grpo_lightning.cli.shipped_configs import with_shipped_configs
from grpo_lightning.cli.subclasses import names_a_class
from grpo_lightning.cli.variables import with_variables, without_secrets
from grpo_lightning.cli.yaml_checks import yaml_slips
from grpo_lightning.data import PromptDataModule
from grpo_lightning.module import GRPOModule
from grpo_lightning.rewards.reward import RewardError

CHECKPOINT_INTERVAL = timedelta(minutes=10)
# Subcommands that need no Trainer. Their options and help are their functions' arguments and docstrings.
TOOLS: dict[str, Callable[..., None]] = {"export": export, "report": report}


def main() -> None:
    try:
        _run_command()
    except BaseException as error:
        secrets.scrub(error)
        if isinstance(error, RewardError) or getattr(error, "code", 1) in (None, INTERRUPTED_STATUS):
            _exit_despite_threads(error)
        raise


def _exit_despite_threads(error: BaseException) -> None:
    """Before its exit handlers, Python waits for all threads. Those of a reward that was given up may never end."""
    code = error.code if isinstance(error, SystemExit) else 1
    is_exiting, have_ended = threading.Event(), threading.Event()

    def watch() -> None:
        if is_exiting.wait() and not have_ended.wait(GRACE_SECONDS):
            exit_at_once(code if isinstance(code, int) else int(code is not None))

    before_threads_are_joined(is_exiting.set)
    atexit.register(have_ended.set)
    threading.Thread(target=watch, name="exit", daemon=True).start()


def _run_command() -> None:
    sys.argv[1:] = with_shipped_configs(sys.argv[1:])
    # As `python -m` does, so that YAML can name a reward in the user's own file.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    # No user can act on these: Lightning's use of torch and jsonargparse, and the parser filling in LoraConfig.
    warnings.filterwarnings("ignore", message="`loftq_config` specified but will be ignored")
    warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    if (name := next(iter(sys.argv[1:]), None)) in TOOLS:
        auto_cli(TOOLS[name], sys.argv[2:], as_positional=name == "report", prog=f"grpo-lightning {name}")
        return
    if slip := next(yaml_slips(sys.argv[1:]), None):
        sys.exit(f"error: {slip}")
    command = {"serve": ServeCommand, "check": CheckCommand}.get(name or "", GRPOCommand)
    if command is not GRPOCommand:
        sys.argv[1] = "fit"  # It reads the same options.
    command(
        GRPOModule,
        PromptDataModule,
        subclass_mode_model=names_a_class(sys.argv, "model"),
        subclass_mode_data=names_a_class(sys.argv, "data"),
        parser_kwargs={"description": "Train a language model with GRPO."},
        # A sanity check on all held-out prompts is the baseline.
        trainer_defaults={"log_every_n_steps": 1, "num_sanity_val_steps": -1},
        seed_everything_default=0,
        save_config_callback=None,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )


@cli_steps
class GRPOCommand(LightningCLI):
    """Adds a stable run folder, and the held-out reward before and after training."""

    @override
    def parse_arguments(self, parser: Any, args: Any) -> None:
        for name, tool in (TOOLS | {"serve": serve, "check": check}).items():
            list_in_help(parser, name, (tool.__doc__ or "").partition("\n")[0])
        for name in self.subcommands():
            export_too = "." if name == "fit" else ", or the folder of an exported model."
            text = f"A checkpoint, or `last` for the newest in the run's folder{export_too}"
            set_help(subcommand_parser(self, name), "--ckpt_path", text)
        text = "A new JSON Lines file to write. By default, predictions.jsonl in the run's folder is replaced."
        subcommand_parser(self, "predict").add_argument("--output", type=str | None, help=text)
        complaints = io.StringIO()  # They quote the options, secrets and all.
        try:
            with redirect_stderr(complaints):
                super().parse_arguments(parser, args)
        finally:
            sys.stderr.write(secrets.scrubbed_options(complaints.getvalue()))

    def _read_hyperparameters(self, inherited: Callable[[], None]) -> None:
        """Lightning would let a checkpoint's hyperparameters override the command line."""

    @override
    def before_instantiate_classes(self) -> None:
        options = self.config[self.subcommand]
        model = _arguments_of(options.model)
        for reward in model.get("rewards", ()):
            if (path := getattr(reward, "class_path", None)) and inspect.isfunction(pkgutil.resolve_name(path)):
                self.parser.error(
                    f"The reward {path} is a function. Give it arguments as {{fn: {path}, kwargs: {{...}}}}."
                )
        if options.trainer.default_root_dir is None:
            files = [config for config in options.config or () if config is not None]
            options.trainer.default_root_dir = str(Path("runs") / (Path(files[0]).stem if files else "default"))
        self._config_text = self._reproducible(options)
        if "seed" in model:  # Lightning users expect this flag to give another run.
            model.seed = model.seed or int(options.seed_everything)
        if self.subcommand != "fit" and options.ckpt_path and any(Path(options.ckpt_path).glob("*.safetensors")):
            if "model" not in model:
                self.parser.error(f"{options.ckpt_path} is an export, but your class takes no `model` to load it as.")
            model.model, options.ckpt_path = str(options.ckpt_path), None
            if "peft_config" in model:  # An exported adapter brings its own.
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
        except ArgumentError:  # It names something that is gone, so it is another run's.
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
        for logger in trainer.loggers if checkpoint is not None else ():
            if isinstance(logger, WandbLogger) and self._folder.wandb_id.exists():
                continue_run(logger, self._folder.wandb_id.read_text(encoding="utf-8").strip())
        validates = datamodule.has_val and trainer.limit_val_batches != 0

        trainer.fit(model, datamodule=datamodule, ckpt_path=self._folder.to_load(checkpoint), **kwargs)
        if validates and trainer.global_step not in self._record.held_out:
            trainer.validate(model, datamodule=datamodule, verbose=False)
        self._print_result()

    def validate(self, ckpt_path: str | None, **kwargs: Any) -> None:
        self.trainer.validate(ckpt_path=self._folder.find_checkpoint(ckpt_path), **kwargs)

    def test(self, ckpt_path: str | None, **kwargs: Any) -> None:
        self.trainer.test(ckpt_path=self._folder.find_checkpoint(ckpt_path), **kwargs)

    def predict(self, ckpt_path: str | None, **kwargs: Any) -> None:
        kwargs["return_predictions"] = False  # They go to the file as they come.
        self.trainer.predict(ckpt_path=self._folder.find_checkpoint(ckpt_path), **kwargs)

    def _print_result(self) -> None:
        trainer: Any = self.trainer
        held_out, steps = self._record.held_out, trainer.global_step
        lines = ["", f"Trained for {steps} steps."]
        if self._record.restored_at == steps:
            lines = ["", f"Nothing was trained: this run had already finished its {steps} steps."]
        if not math.isnan(held_out.get(steps, math.nan)):
            before = f"{held_out[0]:.3f} before, " if 0 in held_out else ""
            lines.append(f"Held-out reward: {before}{held_out[steps]:.3f} after")
        lines += [f"Model: {callback.dirpath}" for callback in trainer.callbacks if isinstance(callback, HFExport)]
        if trainer.loggers:
            lines.append(f"Metrics: {self._folder.metrics}")
            lines.append(f"Report: grpo-lightning report {shlex.quote(str(self._folder.path))}")
        if trainer.checkpoint_callbacks:
            lines.append(f"Checkpoint: {self._folder.newest_checkpoint()}")
        trainer.print("\n".join(lines))


class ServeCommand(GRPOCommand):
    """Builds only the module, so that the Trainer's devices and the data need not be on this machine."""

    @override
    def instantiate_classes(self) -> None:
        module = self.parser.instantiate(self.config).fit.model
        serve(module, self.config.fit.trainer.precision, self.config.fit.trainer.devices)


class CheckCommand(GRPOCommand):
    """Builds no Trainer of the run's own, so that it starts no other rank and writes nothing."""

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
