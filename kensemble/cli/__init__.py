"""The command line: parse the arguments, call one command, and print its result.

Command modules import `kensemble.commands` inside their functions, so that --help loads no numerical library.
"""

import sys
from importlib import import_module

import click

from kensemble import __version__
from kensemble.cli.tuning import tune

# Each command, and the module of this package that defines it.
COMMANDS = {
    "build": "build",
    "blend": "build",
    "compare": "compare",
    "check": "check",
    "init": "init",
    "sources": "sources",
    "prune": "prune",
    "pseudo-label": "pseudo_label",
    "inspect": "inspect",
    "tta": "tta",
    "runs": "runs",
    "submit": "submit",
    "sync": "submit",
    "pick": "pick",
    "freeze": "freeze",
    "apply": "freeze",
    "plugins": "plugins",
    "schema": "schema",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{COMMANDS[cmd_name]}"), cmd_name.replace("-", "_"))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kensemble")
def cli() -> None:
    """Blend Kaggle submissions: joined by id, scored on held-out rows, and recorded.

    \b
    Examples:
      kensemble blend a.csv b.csv --weights 2,1
      kensemble build registry.yaml
      kensemble compare registry.yaml

    \b
    Completion at Tab, in bash (for zsh, zsh_source):
      eval "$(_KENSEMBLE_COMPLETE=bash_source kensemble)"
    """


def main() -> None:
    tune()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    cli(prog_name="kensemble")
