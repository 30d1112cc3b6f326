"""The arguments of `compare`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kensemble.cli.common import (
    PATH,
    add_report_options,
    dask_option,
    execute_command,
    parse_step_flag,
    registry_argument,
    show_all_option,
    skip_check_option,
)


def _parse_step_lists(flags: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(item for flag in flags for item in parse_step_flag(f"[{flag}]"))


def _split_names(flags: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for flag in flags for name in flag.split(","))


@click.command()
@registry_argument
@click.option("--only", multiple=True, metavar="ROW,...", help="Try only these rows.")
@click.option("--skip", multiple=True, metavar="ROW,...", help="Leave these rows out.")
@click.option("--normalize", multiple=True, metavar="STEP,...", help="Normalizers to cross with the combiners.")
@click.option("--combine", multiple=True, metavar="STEP,...", help="Combiners to try, in place of the usual rows.")
@click.option("--against", metavar="NAME", help="Measure gains from this row, variant or run.  [default: best single]")
@click.option(
    "--ablate", multiple=True, metavar="SOURCE,...", help="Measure what these sources add; globs are allowed."
)
@click.option("--export", multiple=True, type=PATH, help="Also write the table as .csv, .md or .json; may be repeated.")
@skip_check_option
@dask_option
@show_all_option
@add_report_options
def compare(
    registry: Path,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    normalize: tuple[str, ...],
    combine: tuple[str, ...],
    against: str | None,
    ablate: tuple[str, ...],
    export: tuple[Path, ...],
    show_all: bool,
    skip_checks: tuple[str, ...],
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Score combiners and variants on held-out rows.

    \b
    Examples:
      kensemble compare registry.yaml
      kensemble compare registry.yaml --only mean,greedy --export table.md
      kensemble compare registry.yaml --normalize none,rank,logit --combine mean,greedy
      kensemble compare registry.yaml --ablate lgbm_v3
    """
    from kensemble.commands.compare import iter_comparison
    from kensemble.commands.compare.candidates import RowSelection
    from kensemble.commands.compare.report import CompareRecord
    from kensemble.commands.outputs import iter_resolved_inputs
    from kensemble.commands.resolve import load_registry
    from kensemble.ledger.backups import check_output_path, write_output
    from kensemble.report.compare import check_export_path, export_comparison, format_finished_row, render_comparison

    def run_command() -> CompareRecord:
        resolved = load_registry(registry, plugins, cache=not no_cache, skip_checks=skip_checks)
        for path in export:
            check_export_path(path)
            check_output_path(path, iter_resolved_inputs(resolved))
        selection = RowSelection(
            _split_names(only), _split_names(skip), _parse_step_lists(normalize), _parse_step_lists(combine), against
        )
        for record in iter_comparison(resolved, selection, _split_names(ablate), not no_cache):
            if not isinstance(record, CompareRecord) and sys.stderr.isatty():
                print(format_finished_row(record), file=sys.stderr)  # a progress bar redirects this above itself
        assert isinstance(record, CompareRecord)
        notes = list(record.notes)
        for path in export:
            notes += write_output(
                path,
                export_comparison(record, path.suffix.lower()).encode(),
                iter_resolved_inputs(resolved),
                resolved.directory,
            )
        return replace(record, notes=notes)

    execute_command(run_command, render_comparison, as_json, html, registry, show_all=show_all)
