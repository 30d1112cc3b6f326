"""The options that commands share, and the function that runs a command and prints its result."""

import io
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from kensemble._utils.serialization import to_json_data
from kensemble.exceptions import KensembleError

R = TypeVar("R")
PATH = click.Path(path_type=Path, readable=False)
_MAX_PRINTED_PROBLEMS = 50

registry_argument = click.argument("registry", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the record as JSON, and nothing else.")
plugins_option = click.option(
    "--plugins", multiple=True, type=PATH, help="A plugin file or directory; may be repeated."
)
output_option = click.option("-o", "--output", type=PATH, help="Where to write: .csv, .csv.gz, .zip or .parquet.")
html_option = click.option("--html", type=PATH, help="Also write the report, with figures, as one HTML page.")
cache_option = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache of parsed files.")
skip_check_option = click.option(
    "--skip-check", "skip_checks", multiple=True, metavar="NAME", help="Turn off this check; may be repeated."
)
side_option = click.option("--side", type=click.Choice(["oof", "test"]), help="Read only these files.  [default: both]")
show_all_option = click.option("--all", "show_all", is_flag=True, help="List every source, however many there are.")


def _connect_to_dask(context: click.Context, option: click.Parameter, address: str | None) -> None:
    if address is None or context.resilient_parsing:
        return
    from kensemble.pipeline.parallel import use_dask_scheduler

    try:
        context.with_resource(use_dask_scheduler(address))
    except KensembleError as error:
        raise click.BadParameter(str(error)) from None


dask_option = click.option(
    "--dask",
    metavar="ADDRESS",
    expose_value=False,
    callback=_connect_to_dask,
    help="Fit the folds on the workers of this Dask scheduler.",
)


def add_report_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of commands that read the sources and can write an HTML page."""
    return cache_option(plugins_option(html_option(json_option(command))))


def execute_command(
    command: Callable[[], R],
    render: Callable[[R], Iterable[Any]],
    as_json: bool,
    html: Path | None = None,
    registry: Path = Path(),
    *,
    show_all: bool = False,
    show_progress: bool = True,
) -> R:
    """Run `command` and print its record. Invalid input exits with status 2, and Ctrl-C with 130.

    `registry` names the inputs that the page `html` must not overwrite, and locates the ledger for its backup.
    """
    try:
        record = _run_command(command, render, html, registry, show_progress)
        _print_record(record, render, as_json, show_all)
    except KensembleError as error:
        _print_error(error, as_json)
        sys.exit(2)
    except KeyboardInterrupt:
        click.echo("Interrupted; no file is left half written.", err=True)
        _exit_immediately(130)
    return record


def _run_command(
    command: Callable[[], R],
    render: Callable[[R], Iterable[Any]],
    html: Path | None,
    registry: Path,
    show_progress: bool,
) -> R:
    from kensemble.report.progress import show_progress_bar

    try:
        with show_progress_bar() if show_progress else nullcontext():
            if html is None:
                return command()
            from kensemble.report.page import check_page_path, write_page

            check_page_path(html, registry)
            return write_page(command(), html, render, registry)
    except MemoryError:
        raise KensembleError("out of memory; no file was changed") from None


def _print_record(record: R, render: Callable[[R], Iterable[Any]], as_json: bool, show_all: bool) -> None:
    from rich.console import Group

    from kensemble.report.terminal import create_console, flatten_report

    try:
        if as_json:
            click.echo(json.dumps(to_json_data(record), indent=2, default=str))
        else:
            create_console().print(Group(*flatten_report(render(record), show_all)), crop=False)
    except BrokenPipeError:  # as with `| head`; click exits silently
        raise
    except OSError as error:
        sys.stdout = io.StringIO()  # otherwise flushing the buffered text would fail again at exit
        raise KensembleError(f"the work is done, but its report cannot be printed: {error.strerror}") from None


def _print_error(error: KensembleError, as_json: bool) -> None:
    from kensemble.report.terminal import escape_control_characters

    for problem in error.problems[:_MAX_PRINTED_PROBLEMS]:
        click.echo(escape_control_characters(problem), err=True)
    if len(error.problems) > _MAX_PRINTED_PROBLEMS:
        click.echo(f"... and {len(error.problems) - _MAX_PRINTED_PROBLEMS:,} more problems", err=True)
    if as_json:
        click.echo(json.dumps({"ok": False, "problems": error.problems}, indent=2))


def _exit_immediately(status: int) -> NoReturn:
    """Exit without joining worker threads, which may be inside a plugin or a sort that cannot be interrupted."""
    if any(thread.name.startswith("kensemble") for thread in threading.enumerate()):
        os._exit(status)
    sys.exit(status)


def parse_step_flag(text: str) -> Any:
    """Parse a step given as a flag: a name, or YAML such as `{use: name, option: value}`."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise KensembleError(f"cannot read '{text}'; write a name, or {{use: name, option: value}}") from None


def parse_assignments(values: Iterable[str], metavar: str) -> dict[str, str]:
    """Parse repeated flags of the form NAME=VALUE; `metavar` is that form for the error message."""
    assignments = {}
    for text in values:
        name, _, value = text.partition("=")
        if not name or not value:
            raise click.BadParameter(f"'{text}' must be {metavar}")
        assignments[name] = value
    return assignments
