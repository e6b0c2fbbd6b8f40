"""The `grpo-lightning` command."""

from grpo_lightning.cli.entry import main

__all__ = ["main"]
