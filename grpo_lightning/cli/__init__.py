"""The `grpo-lightning` command."""

from grpo_lightning.cli.command import main

__all__ = ["main"]
