"""The arguments of `pick`."""

from pathlib import Path

import click

from kensemble.cli.common import execute_command, html_option, json_option, plugins_option, registry_argument


@click.command()
@registry_argument
@click.option("--all", "unsubmitted", is_flag=True, help="Also consider runs that have no leaderboard score.")
@click.option("--better", type=click.Choice(["higher", "lower"]), help="Which scores are better, if no metric says.")
@click.option(
    "--public-fraction", type=float, help="Simulate the shake-up, with this fraction of the test rows public."
)
@plugins_option
@html_option
@json_option
def pick(
    registry: Path,
    unsubmitted: bool,
    better: str | None,
    public_fraction: float | None,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Propose the two final submissions, and say why.

    \b
    Examples:
      kensemble pick registry.yaml
      kensemble pick registry.yaml --public-fraction 0.2 --html finals.html
    """
    from kensemble.commands.pick import pick_finals
    from kensemble.report.pick import render_pick

    higher_is_better = None if better is None else better == "higher"
    execute_command(
        lambda: pick_finals(registry, unsubmitted, higher_is_better, plugins, public_fraction),
        render_pick,
        as_json,
        html,
        registry,
    )
