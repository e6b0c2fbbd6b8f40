"""LightningCLI for GRPOModule."""

import inspect
import os
import pkgutil
import shlex
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
from jsonargparse import ArgumentParser, auto_cli
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from typing_extensions import override

from grpo_lightning.callbacks import AlignedCheckpoint, CompletionLogger, HFExport
from grpo_lightning.callbacks._wandb_run import continue_run
from grpo_lightning.checkpoints.files import kind_of
from grpo_lightning.cli.check import check
from grpo_lightning.cli.export import export
from grpo_lightning.cli.metrics_file import MetricsFile
from grpo_lightning.cli.report import report
from grpo_lightning.cli.run_folder import RunFolder
from grpo_lightning.cli.run_record import RunRecord
from grpo_lightning.cli.serve import serve
from grpo_lightning.cli.shipped_configs import with_shipped_configs
from grpo_lightning.data import PromptDataModule
from grpo_lightning.module import GRPOModule
from grpo_lightning.strategies import check_can_continue

CHECKPOINT_INTERVAL = timedelta(minutes=10)
# Subcommands that need no Trainer. Their options and help are their functions' arguments and docstrings.
TOOLS: dict[str, Callable[..., None]] = {"export": export, "report": report}


def main() -> None:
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
    command = {"serve": ServeCommand, "check": CheckCommand}.get(name or "", GRPOCommand)
    if command is not GRPOCommand:
        sys.argv[1] = "fit"  # It reads the same options.
    command(
        GRPOModule,
        PromptDataModule,
        parser_kwargs={"description": "Train a language model with GRPO."},
        # A sanity check on all held-out prompts is the baseline.
        trainer_defaults={"log_every_n_steps": 1, "num_sanity_val_steps": -1},
        seed_everything_default=0,
        save_config_callback=None,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )


class GRPOCommand(LightningCLI):
    """Adds a stable run folder, and the held-out reward before and after training."""

    @staticmethod
    @override
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    @override
    def _add_subcommands(self, parser: Any, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        for name, tool in (TOOLS | {"serve": serve, "check": check}).items():  # Only to list them in --help.
            parser._subcommands_action.add_subcommand(
                name, ArgumentParser(), help=(tool.__doc__ or "").partition("\n")[0]
            )

    @override
    def _prepare_subcommand_parser(self, *args: Any, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(*args, **kwargs)
        parser._option_string_actions[
            "--ckpt_path"
        ].help = "A checkpoint, or `last` for the newest in the run's folder."
        return parser

    @override
    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's hyperparameters override the command line."""

    @override
    def before_instantiate_classes(self) -> None:
        options = self.config[self.subcommand]
        for reward in options.model.rewards:
            if (path := getattr(reward, "class_path", None)) and inspect.isfunction(pkgutil.resolve_name(path)):
                self.parser.error(
                    f"The reward {path} is a function. Give it arguments as {{fn: {path}, kwargs: {{...}}}}."
                )
        if options.trainer.default_root_dir is None:
            files = [config for config in options.config or () if config is not None]
            options.trainer.default_root_dir = str(Path("runs") / (Path(files[0]).stem if files else "default"))
        reproducible = options.clone()
        reproducible.ckpt_path = None if options.ckpt_path == "last" else options.ckpt_path
        if reproducible.get("model.engine.init_args.api_key"):
            reproducible["model.engine.init_args.api_key"] = None
        self._config_text = self._parser(self.subcommand).dump(reproducible, skip_unset=False)
        # Lightning users expect this flag to give another run.
        options.model.seed = options.model.seed or int(options.seed_everything)

    @override
    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        options = self._get(self.config_init, "trainer")
        callbacks, loggers = _as_list(options.callbacks, L.Callback), _as_list(options.logger, Logger)
        savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        path = Path(options.default_root_dir).expanduser()
        self._folder = RunFolder(path, [Path(saver.dirpath) for saver in savers if saver.dirpath])
        if self.subcommand != "fit" or options.fast_dev_run:
            return super().instantiate_trainer(logger=loggers or False, **kwargs)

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
            checkpoint = self._folder.find_checkpoint(ckpt_path) if ckpt_path else None
            trainer.fit(model, datamodule=datamodule, ckpt_path=checkpoint, **kwargs)
            return
        checkpoint = self._folder.starting_point(self._config_text, ckpt_path)
        if checkpoint is not None:
            check_can_continue(trainer, kind_of(checkpoint))
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger) and self._folder.wandb_id.exists():
                    continue_run(logger, self._folder.wandb_id.read_text(encoding="utf-8").strip())
            trainer.print(f"Continuing from {checkpoint}. To start afresh, use a new --trainer.default_root_dir.")
        validates = datamodule.has_val and trainer.limit_val_batches != 0

        trainer.fit(model, datamodule=datamodule, ckpt_path=checkpoint, **kwargs)
        if validates and trainer.global_step not in self._record.held_out:
            trainer.validate(model, datamodule=datamodule, verbose=False)
        self._print_result()

    def validate(self, ckpt_path: str | None, **kwargs: Any) -> None:
        self.trainer.validate(ckpt_path=self._folder.find_checkpoint(ckpt_path) if ckpt_path else None, **kwargs)

    def _print_result(self) -> None:
        trainer: Any = self.trainer
        held_out, steps = self._record.held_out, trainer.global_step
        lines = ["", f"Trained for {steps} steps."]
        if self._record.restored_at == steps:
            lines = ["", f"Nothing was trained: this run had already finished its {steps} steps."]
        if steps in held_out:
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
    def instantiate_classes(self) -> None:
        config = self.config.clone()
        config.fit.trainer.logger = config.fit.trainer.callbacks = None
        config.fit.trainer.strategy = "auto"
        built = self.parser.instantiate(config).fit
        check(built.model, built.data, built.trainer)

    @override
    def _run_subcommand(self, subcommand: str) -> None:
        """There is nothing left to do."""


def _as_list(value: Any, kind: type) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    return [] if value is None or isinstance(value, bool) else list(value)
