"""The private names of jsonargparse and LightningCLI that the command line uses."""

from typing import Any

from grpo_lightning._compat.library import Library
from grpo_lightning._compat.lightning import lightning

jsonargparse = Library("jsonargparse")

cli_steps = lightning.overriding(_read_hyperparameters="_parse_ckpt_path")


def subcommand_parser(cli: object, name: str) -> Any:
    return lightning.get(cli, "_parser")(name)


def list_in_help(parser: Any, subcommand: str, summary: str) -> None:
    jsonargparse.get(parser, "_subcommands_action").add_subcommand(subcommand, type(parser)(), help=summary)


def set_help(parser: object, option: str, text: str) -> None:
    jsonargparse.get(parser, "_option_string_actions")[option].help = text


def option_names(parser: object) -> list[str]:
    """The parser's long options, without their dashes."""
    return [name[2:] for name in jsonargparse.get(parser, "_option_string_actions") if name.startswith("--")]
