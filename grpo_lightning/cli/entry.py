"""The entry point of the `grpo-lightning` command."""

import atexit
import os
import sys
import threading
from pathlib import Path
from typing import Any

from jsonargparse import auto_cli

from grpo_lightning._common import secrets
from grpo_lightning._common.interrupts import GRACE_SECONDS
from grpo_lightning._compat.python import before_threads_are_joined, exit_at_once
from grpo_lightning.callbacks._graceful_exit import INTERRUPTED_STATUS
from grpo_lightning.cli import errors
from grpo_lightning.cli.beside_config import importing_beside
from grpo_lightning.cli.command import CheckCommand, GRPOCommand, ServeCommand
from grpo_lightning.cli.console import quiet_libraries
from grpo_lightning.cli.export import export
from grpo_lightning.cli.parser import EPILOG, Parser
from grpo_lightning.cli.report import report_command
from grpo_lightning.cli.shipped_configs import with_shipped_configs
from grpo_lightning.cli.subclasses import names_a_class
from grpo_lightning.cli.yaml_checks import yaml_slips
from grpo_lightning.data import PromptDataModule
from grpo_lightning.module import GRPOModule
from grpo_lightning.rewards.reward import RewardError


def main() -> None:
    """Run the `grpo-lightning` command with the arguments in `sys.argv`.

    Errors are raised as exceptions. If the caller does not catch one, Python prints its message without a traceback.
    """
    if errors.FLAG in sys.argv:
        sys.argv.remove(errors.FLAG)
        os.environ[errors.VARIABLE] = "1"  # The other ranks inherit it.
    try:
        with quiet_libraries():
            _run_command()
    except BaseException as error:
        secrets.scrub(error)
        errors.print_briefly_if_uncaught(error)
        if isinstance(error, RewardError) or getattr(error, "code", 1) in (None, INTERRUPTED_STATUS):
            _exit_despite_threads(error)
        raise


def _exit_despite_threads(error: BaseException) -> None:
    """Force the exit after a grace period. Python would wait for a timed-out reward's thread, which may never end."""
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
    # Put the current folder on the path, as `python -m` does, so that a config can name the user's own modules.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    name = next(iter(sys.argv[1:]), "")
    if name == "export":
        texts: dict[str, Any] = {"prog": "grpo-lightning export", "description": None, "epilog": EPILOG}
        auto_cli(export, sys.argv[2:], as_positional=False, parser_class=Parser, **texts)
    elif name == "report":
        report_command(sys.argv[2:])
    else:
        _run_lightning_cli(name)


def _run_lightning_cli(name: str) -> None:
    if slip := next(yaml_slips(sys.argv[1:]), None):
        sys.exit(f"error: {slip}")
    importing_beside(sys.argv[1:])
    command = {"serve": ServeCommand, "check": CheckCommand}.get(name, GRPOCommand)
    if command is not GRPOCommand:
        sys.argv[1] = "fit"  # These commands take the options of `fit`.
    command(
        GRPOModule,
        PromptDataModule,
        subclass_mode_model=names_a_class(sys.argv, "model"),
        subclass_mode_data=names_a_class(sys.argv, "data"),
        parser_class=Parser,
        parser_kwargs={"description": "Train a language model with GRPO.", "epilog": EPILOG},
        # Lightning's sanity check, run on all held-out prompts, gives the reward before training.
        trainer_defaults={"log_every_n_steps": 1, "num_sanity_val_steps": -1},
        seed_everything_default=0,
        save_config_callback=None,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )
