"""The arguments of `freeze` and `apply`."""

from pathlib import Path

import click

from kensemble.cli.common import (
    PATH,
    cache_option,
    dask_option,
    execute_command,
    json_option,
    output_option,
    parse_assignments,
    plugins_option,
    registry_argument,
    show_all_option,
    skip_check_option,
)


@click.command()
@registry_argument
@click.option("-o", "--output", type=PATH, default="frozen.json", show_default=True, help="Where to write.")
@click.option("--variant", help="Freeze this variant of the registry.")
@skip_check_option
@cache_option
@plugins_option
@dask_option
@json_option
def freeze(
    registry: Path,
    output: Path,
    variant: str | None,
    skip_checks: tuple[str, ...],
    no_cache: bool,
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Write the fitted blend to a file, for `apply` to run in a notebook.

    \b
    Examples:
      kensemble freeze registry.yaml -o frozen.json
    """
    from kensemble.commands import frozen as frozen_commands
    from kensemble.report.freeze import render_freeze

    execute_command(
        lambda: frozen_commands.freeze(registry, output, variant, not no_cache, plugins, skip_checks),
        render_freeze,
        as_json,
    )


def _parse_source_paths(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    return parse_assignments(values, "NAME=PATH")


@click.command()
@click.argument("frozen", type=PATH)
@output_option
@click.option("--root", type=PATH, help="The directory that holds the files under the names they had.")
@click.option("--test", metavar="TEMPLATE", help="Every source's test files; {name} stands for its name.")
@click.option(
    "--source", "sources", multiple=True, callback=_parse_source_paths, metavar="NAME=PATH", help="One source's files."
)
@click.option("--sample", type=PATH, help="The file that gives the header, ids and order.")
@click.option("--index", type=PATH, help="The file with more columns about the rows.")
@click.option("--list-sources", is_flag=True, help="Only list the sources whose test predictions it needs.")
@show_all_option
@skip_check_option
@plugins_option
@json_option
def apply(
    frozen: Path,
    output: Path | None,
    root: Path | None,
    test: str | None,
    sources: dict[str, str],
    sample: Path | None,
    index: Path | None,
    list_sources: bool,
    show_all: bool,
    skip_checks: tuple[str, ...],
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Run a frozen blend on test files, with no registry, OOF or labels.

    \b
    Examples:
      kensemble apply frozen.json --test 'preds/{name}.csv' --sample sample_submission.csv
      kensemble apply frozen.json --source b0=new_b0.csv --source b3=new_b3.csv
      kensemble apply frozen.json --list-sources
    """
    from kensemble.commands import frozen as frozen_commands
    from kensemble.report.build import render_build
    from kensemble.report.freeze import render_source_list

    if list_sources:
        execute_command(
            lambda: frozen_commands.list_frozen_sources(frozen, plugins, skip_checks), render_source_list, as_json
        )
        return
    files = frozen_commands.NewFiles(root, test, sources, sample, index)
    execute_command(
        lambda: frozen_commands.apply(frozen, output, files, plugins, skip_checks).record,
        lambda record: render_build(record, is_recorded=False),
        as_json,
        show_all=show_all,
    )
