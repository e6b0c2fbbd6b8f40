"""The parser of the command line, with short errors."""

import sys
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._compat.jsonargparse import option_names
from grpo_lightning.cli.errors import FLAG, wants_traceback
from grpo_lightning.cli.option_errors import explain

EPILOG = f"Add {FLAG} to any command to see the full traceback of an error."


class Parser(LightningArgumentParser):
    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse would print every option, and then every type that the value failed to be."""
        if not self.exit_on_error:
            super().error(message, ex)
        parser = getattr(ex, "subcommand_parser", None) or self
        text = explain(message, option_names(parser), sys.argv[1:])
        if wants_traceback():
            text += f"\n\nThe parser's full message:\n{message}"
        self.exit(2, secrets.scrubbed_options(f"error: {text}\n"))
