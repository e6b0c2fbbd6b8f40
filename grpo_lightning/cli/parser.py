"""The parser of the command line, with short errors."""

import sys
from contextlib import chdir
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from grpo_lightning._common import secrets
from grpo_lightning._compat.jsonargparse import option_names
from grpo_lightning.cli.errors import FLAG, wants_traceback
from grpo_lightning.cli.option_errors import explain

EPILOG = f"Add {FLAG} to any command to see the full traceback of an error."
_is_instantiating = ContextVar("is_instantiating", default=False)


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._working_folder = Path.cwd()

    @override
    def instantiate(self, *args: Any, **kwargs: Any) -> Any:
        """Raise a constructor's own error. jsonargparse would list it among the types that the value failed to be."""
        failures: list[Exception] = []

        def build(kind: type, *arguments: Any, **options: Any) -> Any:
            try:
                return kind(*arguments, **options)
            except Exception as error:
                failures.append(error)
                raise

        if _is_instantiating.get():  # A parser for one argument, inside the call below.
            return super().instantiate(*args, **kwargs)
        token = _is_instantiating.set(True)
        try:
            return super().instantiate(*args, **kwargs | {"instantiators": [(build, object, True)]})
        except Exception:
            if not failures:
                raise
        finally:
            _is_instantiating.reset(token)
        raise failures[0]

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse would print every option, and then every type that the value failed to be."""
        if not self.exit_on_error:
            super().error(message, ex)
        parser = getattr(ex, "subcommand_parser", None) or self
        with chdir(self._working_folder):  # jsonargparse changes to a config's folder while it reads that config.
            text = explain(message, option_names(parser), sys.argv[1:])
        if wants_traceback():
            text += f"\n\nThe parser's full message:\n{message}"
        self.exit(2, secrets.scrubbed_options(f"error: {text}\n"))
