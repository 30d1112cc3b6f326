"""The arguments of `inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kensemble.cli.common import (
    add_report_options,
    dask_option,
    execute_command,
    registry_argument,
    show_all_option,
    side_option,
)

if TYPE_CHECKING:
    from kensemble.registry.resolved import SideName


@click.command()
@registry_argument
@side_option
@click.option("--refit", is_flag=True, help="Refit a learned blend without each source, however long it takes.")
@dask_option
@show_all_option
@add_report_options
def inspect(
    registry: Path,
    side: "SideName | None",
    refit: bool,
    show_all: bool,
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Show the sources side by side: scores, correlations, and what looks wrong.

    \b
    Examples:
      kensemble inspect registry.yaml
      kensemble inspect registry.yaml --side oof --html sources.html
    """
    from kensemble.commands import inspect as inspect_command
    from kensemble.commands.resolve import load_registry_for_side
    from kensemble.report.inspect import render_inspection

    execute_command(
        lambda: inspect_command.inspect(
            load_registry_for_side(registry, plugins, side, not no_cache), refit, not no_cache, bool(html)
        ),
        render_inspection,
        as_json,
        html,
        registry,
        show_all=show_all,
    )
