"""The arguments of `sources`."""

from pathlib import Path

import click

from kensemble.cli.common import (
    add_report_options,
    execute_command,
    parse_assignments,
    registry_argument,
    show_all_option,
)


def _parse_params(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    return parse_assignments(values, "NAME=VALUE")


@click.command()
@registry_argument
@click.option(
    "--sort",
    type=click.Choice(["score", "name", "cost", "date"]),
    default="score",
    show_default=True,
    help="Best, alphabetically, cheapest or newest first.",
)
@click.option("--name", "names", multiple=True, metavar="GLOB", help="Only sources with such a name; may be repeated.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only sources with this tag; may be repeated.")
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=_parse_params,
    metavar="NAME=VALUE",
    help="Only sources with this parameter.",
)
@click.option("--max-cost", type=click.FloatRange(0), help="Only sources that cost at most this.")
@click.option("-n", "--limit", type=click.IntRange(1), help="Only the first rows.")
@show_all_option
@add_report_options
def sources(
    registry: Path,
    sort: str,
    names: tuple[str, ...],
    tags: tuple[str, ...],
    params: dict[str, str],
    max_cost: float | None,
    limit: int | None,
    show_all: bool,
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Rank your models by OOF score, with their tags, parameters, cost and date.

    \b
    Examples:
      kensemble sources registry.yaml
      kensemble sources registry.yaml --tag gbdt --param depth=6 --sort date -n 10
    """
    from kensemble.commands.sources import SourceFilter, list_sources
    from kensemble.report.sources import render_sources

    source_filter = SourceFilter(names, tags, params, max_cost)
    execute_command(
        lambda: list_sources(registry, source_filter, sort, limit, plugins, cache=not no_cache),
        render_sources,
        as_json,
        html,
        registry,
        show_all=show_all or limit is not None,
    )
