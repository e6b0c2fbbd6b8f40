"""The `grpo-lightning` command, for use from a checkout."""

from grpo_lightning.cli import main

if __name__ == "__main__":
    main()
