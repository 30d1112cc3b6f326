"""The arguments of `tta`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kensemble.cli.common import PATH, add_report_options, execute_command, registry_argument, side_option

if TYPE_CHECKING:
    from kensemble.registry.resolved import SideName


@click.command()
@registry_argument
@click.option("--budget", type=int, metavar="N", help="Share N more draws of each source among its rows.")
@click.option("-o", "--output", type=PATH, help="Where to write the shares.  [default: draw_budget.csv]")
@click.option(
    "--tolerance",
    default=0.05,
    show_default=True,
    help="Draws are enough when their mean's noise is this share of the differences between rows.",
)
@side_option
@add_report_options
def tta(
    registry: Path,
    budget: int | None,
    output: Path | None,
    tolerance: float,
    side: "SideName | None",
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Show what the draws say: how to reduce them, how many are enough, where more would help.

    \b
    Examples:
      kensemble tta registry.yaml --html draws.html
      kensemble tta registry.yaml --budget 50000 -o more.csv
    """
    from kensemble.commands import tta as tta_command
    from kensemble.commands.resolve import load_registry_for_side
    from kensemble.report.tta import render_tta

    execute_command(
        lambda: tta_command.tta(
            load_registry_for_side(registry, plugins, side, not no_cache),
            budget,
            output,
            tolerance,
            not no_cache,
            bool(html),
        ),
        render_tta,
        as_json,
        html,
        registry,
    )
