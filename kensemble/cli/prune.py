"""The arguments of `prune`."""

from pathlib import Path

import click

from kensemble.cli.common import PATH, add_report_options, execute_command, registry_argument, skip_check_option


@click.command()
@registry_argument
@click.option("--max-sources", type=click.IntRange(1), help="Keep at most this many sources.")
@click.option("--max-cost", type=click.FloatRange(0), help="Keep sources whose costs sum to at most this.")
@click.option("-o", "--output", type=PATH, help="Write the pruned registry here.")
@skip_check_option
@add_report_options
def prune(
    registry: Path,
    max_sources: int | None,
    max_cost: float | None,
    output: Path | None,
    skip_checks: tuple[str, ...],
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Find the sources that the blend needs, selecting them inside the folds.

    \b
    Examples:
      kensemble prune registry.yaml
      kensemble prune registry.yaml --max-cost 3600 -o pruned.yaml
    """
    from kensemble.commands.prune import prune_sources
    from kensemble.report.prune import render_pruning

    execute_command(
        lambda: prune_sources(registry, max_sources, max_cost, output, plugins, not no_cache, skip_checks),
        render_pruning,
        as_json,
        html,
        registry,
    )
