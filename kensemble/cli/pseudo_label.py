"""The arguments of `pseudo-label`."""

from pathlib import Path

import click

from kensemble.cli.common import (
    PATH,
    cache_option,
    execute_command,
    json_option,
    plugins_option,
    registry_argument,
    skip_check_option,
)


@click.command("pseudo-label")
@registry_argument
@click.option("--min-confidence", type=float, help="Keep rows whose likeliest class has at least this probability.")
@click.option("--max-std", type=float, help="Regression: keep rows where the sources' std is at most this.")
@click.option("--keep-fraction", type=float, help="Regression: keep this fraction, where the sources agree most.")
@click.option("--soft/--hard", help="Write probabilities, or classes.  [default: hard]")
@click.option(
    "--per-fold/--no-per-fold", default=None, help="Label with each fold's model.  [default: if all sources have them]"
)
@click.option("-o", "--output", type=PATH, required=True, help="Where to write: .csv, .csv.gz, .zip or .parquet.")
@skip_check_option
@cache_option
@plugins_option
@json_option
def pseudo_label(
    registry: Path,
    min_confidence: float | None,
    max_std: float | None,
    keep_fraction: float | None,
    soft: bool,
    per_fold: bool | None,
    output: Path,
    skip_checks: tuple[str, ...],
    no_cache: bool,
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Label the test rows that the blend is confident of.

    \b
    Examples:
      kensemble pseudo-label registry.yaml --min-confidence 0.95 -o pseudo.csv
      kensemble pseudo-label registry.yaml --keep-fraction 0.2 -o pseudo.csv
    """
    from kensemble.commands.pseudo_label import PseudoLabelOptions, PseudoLabelRecord, write_pseudo_labels
    from kensemble.report.pseudo_label import render_pseudo_labels

    def run_command() -> PseudoLabelRecord:
        options = PseudoLabelOptions(min_confidence, max_std, keep_fraction, soft, per_fold)
        return write_pseudo_labels(registry, output, options, plugins, not no_cache, skip_checks)

    execute_command(run_command, render_pseudo_labels, as_json)
