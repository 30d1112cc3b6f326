"""The arguments of `check`."""

from pathlib import Path

import click

from kensemble.cli.common import PATH, execute_command, json_option, plugins_option, skip_check_option


@click.command()
@click.argument("file", type=PATH)
@click.option("--sample", type=PATH, help="Check FILE as a submission, against this sample.")
@click.option("--id", "ids", multiple=True, metavar="COLUMN", help="An id column.  [default: the sample's first]")
@skip_check_option
@plugins_option
@json_option
def check(
    file: Path,
    sample: Path | None,
    ids: tuple[str, ...],
    skip_checks: tuple[str, ...],
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """List every problem of a registry, or all that Kaggle would reject in a submission. Writes nothing.

    \b
    Examples:
      kensemble check registry.yaml
      kensemble check submission.csv --sample sample_submission.csv
    """
    from kensemble.commands import check as check_command
    from kensemble.commands.check_file import check_file
    from kensemble.commands.resolve import load_registry
    from kensemble.io.writer import SUFFIXES
    from kensemble.report.check import render_check

    if sample:
        execute_command(lambda: check_file(file, sample, ids), render_check, as_json)
    elif ids or file.suffix.lower() in SUFFIXES:
        raise click.UsageError("a submission is checked against its sample: add --sample FILE")
    else:
        execute_command(
            lambda: check_command.check(load_registry(file, plugins, cache=False, skip_checks=skip_checks)),
            render_check,
            as_json,
        )
