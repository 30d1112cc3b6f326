"""The arguments of `build` and `blend`."""

from pathlib import Path

import click

from kensemble.cli.common import (
    PATH,
    add_report_options,
    cache_option,
    dask_option,
    execute_command,
    json_option,
    output_option,
    parse_step_flag,
    plugins_option,
    registry_argument,
    show_all_option,
    skip_check_option,
)
from kensemble.cli.completion import complete_variants, create_step_completer
from kensemble.cli.watch import watch_and_rerun


@click.command()
@registry_argument
@output_option
@click.option("--variant", shell_complete=complete_variants, help="Build this variant of the registry.")
@click.option("--save-oof", type=PATH, help="Also write the blend's held-out predictions here.")
@click.option("--watch", is_flag=True, help="Build again whenever the registry or a plugin is edited.")
@skip_check_option
@show_all_option
@dask_option
@add_report_options
def build(
    registry: Path,
    output: Path | None,
    variant: str | None,
    save_oof: Path | None,
    watch: bool,
    skip_checks: tuple[str, ...],
    show_all: bool,
    no_cache: bool,
    plugins: tuple[Path, ...],
    html: Path | None,
    as_json: bool,
) -> None:
    """Write the submission that a registry describes.

    \b
    Examples:
      kensemble build registry.yaml
      kensemble build registry.yaml --variant stack -o stack.csv.gz
      kensemble build registry.yaml --watch
    """
    from kensemble.commands.build_report import BuildRecord
    from kensemble.commands.recording import build_and_record
    from kensemble.commands.resolve import load_registry_for_build
    from kensemble.report.build import render_build

    def run_command() -> BuildRecord:
        allow_oof_only = save_oof is not None and output is None
        resolved = load_registry_for_build(registry, plugins, variant, not no_cache, skip_checks, allow_oof_only)
        return build_and_record(resolved, output, variant, cache=not no_cache, oof_output=save_oof).record

    def execute_once() -> None:
        execute_command(run_command, render_build, as_json, html, registry, show_all=show_all)

    if watch:
        watch_and_rerun(execute_once, registry, plugins)
    else:
        execute_once()


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(readable=False))
@output_option
@click.option("--weights", metavar="2,1", help="One weight for each file.")
@click.option(
    "--normalize",
    multiple=True,
    metavar="STEP",
    shell_complete=create_step_completer("normalizer"),
    help="A normalizer; may be repeated.",
)
@click.option(
    "--combine",
    metavar="STEP",
    shell_complete=create_step_completer("combiner"),
    help="A combiner.  [default: weighted]",
)
@click.option(
    "--postprocess",
    multiple=True,
    metavar="STEP",
    shell_complete=create_step_completer("postprocessor"),
    help="A post-processor; may be repeated.",
)
@click.option("--id", "ids", multiple=True, metavar="COLUMN", help="An id column.  [default: the first]")
@click.option("--sample", type=PATH, help="The file that gives the header, ids and order.")
@click.option("--keep-outliers", is_flag=True, help="Blend outliers instead of stopping.")
@skip_check_option
@show_all_option
@cache_option
@plugins_option
@json_option
def blend(
    files: tuple[str, ...],
    output: Path | None,
    weights: str | None,
    normalize: tuple[str, ...],
    combine: str | None,
    postprocess: tuple[str, ...],
    ids: tuple[str, ...],
    sample: Path | None,
    keep_outliers: bool,
    skip_checks: tuple[str, ...],
    show_all: bool,
    no_cache: bool,
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Blend files with no registry.

    A STEP is a name, or '{use: name, option: value}'.

    \b
    Examples:
      kensemble blend a.csv b.csv --weights 2,1
      kensemble blend subs/*.csv --normalize rank --combine median
    """
    from kensemble.commands.blend import create_blend_registry
    from kensemble.commands.build_report import BuildRecord
    from kensemble.commands.recording import build_and_record
    from kensemble.report.build import render_build

    def run_command() -> BuildRecord:
        resolved = create_blend_registry(
            files,
            None if weights is None else [weight.strip() for weight in weights.split(",")],
            plugins,
            normalize=list(map(parse_step_flag, normalize)),
            combine=combine and parse_step_flag(combine),
            postprocess=list(map(parse_step_flag, postprocess)),
            id=ids,
            sample=sample,
            keep_outliers=keep_outliers,
            skip_checks=skip_checks,
        )
        return build_and_record(resolved, output, cache=not no_cache).record

    execute_command(run_command, render_build, as_json, show_all=show_all)
