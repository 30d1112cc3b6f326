"""The `init` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kensemble.cli.common import PATH, execute_command, json_option, plugins_option

if TYPE_CHECKING:
    from kensemble.scaffold.draft import Question


@click.command()
@click.argument("directory", type=PATH)
@click.option("-o", "--output", type=PATH, help="Where to write the registry.  [default: registry.yaml]")
@click.option("--ask/--no-ask", default=None, help="Ask what the files cannot tell.  [default: on a terminal]")
@plugins_option
@json_option
def init(directory: Path, output: Path | None, ask: bool | None, plugins: tuple[Path, ...], as_json: bool) -> None:
    """Draft a registry from the files in a directory.

    \b
    Examples:
      kensemble init .
      kensemble init ../input -o registries/first.yaml
    """
    from kensemble.commands.init import init as run_init
    from kensemble.report.init import render_init

    if ask is None:
        ask = sys.stdin.isatty() and sys.stderr.isatty() and not as_json
    prompt = _prompt_for_answer if ask else None
    # A progress bar would overwrite the questions.
    execute_command(lambda: run_init(directory, output, plugins, prompt), render_init, as_json, show_progress=not ask)


def _prompt_for_answer(question: "Question") -> str:
    from kensemble.report.terminal import escape_control_characters

    choices = {escape_control_characters(choice): choice for choice in question.choices}
    default = escape_control_characters(question.default) if question.default in question.choices else None
    text = f"{escape_control_characters(question.text)}\n "
    return choices[click.prompt(text, default, type=click.Choice(list(choices)), prompt_suffix=" ", err=True)]
