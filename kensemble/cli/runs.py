"""The arguments of `runs`."""

from pathlib import Path

import click

from kensemble.cli.common import (
    PATH,
    execute_command,
    html_option,
    json_option,
    output_option,
    plugins_option,
    registry_argument,
    show_all_option,
)

_DEFAULT_LIMIT = 20
_DEFAULT_JSON_LIMIT = 500
run_argument = click.argument("run", default="last")


class _GroupWithDefaultAction(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] and args[0] in (*self.commands, *ctx.help_option_names):
            return super().parse_args(ctx, args)
        if args[1:] and args[1] in self.commands:  # the action may also follow the registry
            return super().parse_args(ctx, [args[1], args[0], *args[2:]])
        return super().parse_args(ctx, ["list", *args])


@click.group(cls=_GroupWithDefaultAction, subcommand_metavar="[ACTION] REGISTRY [ARGS]...")
def runs() -> None:
    """List past builds, or look into one.

    A directory in place of REGISTRY stands for every run made there, those of `blend` too.
    A RUN is the start of an id, or `last`.

    \b
    Examples:
      kensemble runs registry.yaml
      kensemble runs diff registry.yaml 3f2a last
      kensemble runs score registry.yaml last 0.9412
      kensemble runs restore registry.yaml 3f2a -o best.csv
    """


@runs.command("list")
@click.argument("registry", type=PATH, default=".")
@click.option(
    "-n", "--limit", type=click.IntRange(1), help=f"[default: {_DEFAULT_LIMIT}; with --json, {_DEFAULT_JSON_LIMIT}]"
)
@click.option("--all", "show_all", is_flag=True, help="Every run.")
@json_option
def list_(registry: Path, limit: int | None, show_all: bool, as_json: bool) -> None:
    """The latest runs, newest first. This is the default action.

    \b
    Example:
      kensemble runs list registry.yaml -n 5
    """
    from kensemble.commands.runs import list_runs
    from kensemble.report.runs import render_run_list

    row_limit = None if show_all else limit or (_DEFAULT_JSON_LIMIT if as_json else _DEFAULT_LIMIT)
    if (
        len(execute_command(lambda: list_runs(registry, row_limit), render_run_list, as_json)) == row_limit
        and not limit
    ):
        click.echo(f"These are the latest {row_limit}; --all lists every run.", err=True)


@runs.command()
@registry_argument
@run_argument
@show_all_option
@json_option
def show(registry: Path, run: str, show_all: bool, as_json: bool) -> None:
    """All that is recorded of a run.

    \b
    Example:
      kensemble runs show registry.yaml 3f2a
    """
    from kensemble.commands.runs import show_run
    from kensemble.report.runs import render_run

    execute_command(lambda: show_run(registry, run), render_run, as_json, show_all=show_all)


@runs.command()
@registry_argument
@click.argument("before")
@click.argument("after", default="last")
@plugins_option
@json_option
def diff(registry: Path, before: str, after: str, plugins: tuple[Path, ...], as_json: bool) -> None:
    """How two runs differ in recipe, inputs, weights and predictions.

    \b
    Example:
      kensemble runs diff registry.yaml 3f2a last
    """
    from kensemble.commands.diff import diff_runs
    from kensemble.report.diff import render_diff

    execute_command(lambda: diff_runs(registry, before, after, plugins), render_diff, as_json)


@runs.command()
@registry_argument
@click.argument("run")
@click.argument("text")
@json_option
def note(registry: Path, run: str, text: str, as_json: bool) -> None:
    """Set a run's note; an empty TEXT removes it.

    \b
    Example:
      kensemble runs note registry.yaml last 'more folds'
    """
    from kensemble.commands.runs import set_note
    from kensemble.report.runs import render_run_list

    execute_command(lambda: set_note(registry, run, text), lambda row: render_run_list([row]), as_json)


@runs.command(context_settings={"ignore_unknown_options": True})  # a score may be negative
@registry_argument
@click.argument("run")
@click.argument("public", type=float, required=False)
@click.option("--private", type=float, help="The private score.")
@click.option("--clear", is_flag=True, help="Remove the scores that are not given.")
@json_option
def score(registry: Path, run: str, public: float | None, private: float | None, clear: bool, as_json: bool) -> None:
    """Type in a run's leaderboard score.

    \b
    Example:
      kensemble runs score registry.yaml last 0.9412
    """
    from kensemble.commands.runs import set_scores
    from kensemble.report.runs import render_run_list

    execute_command(
        lambda: set_scores(registry, run, public, private, clear), lambda row: render_run_list([row]), as_json
    )


@runs.command()
@registry_argument
@run_argument
@output_option
@plugins_option
@json_option
def restore(registry: Path, run: str, output: Path | None, plugins: tuple[Path, ...], as_json: bool) -> None:
    """Write a run's file again, byte for byte, or name the input that has changed.

    \b
    Example:
      kensemble runs restore registry.yaml 3f2a -o best.csv
    """
    from kensemble.commands.restore import restore_run
    from kensemble.report.runs import render_restored_run

    execute_command(lambda: restore_run(registry, run, output, plugins), render_restored_run, as_json)


@runs.command()
@registry_argument
@html_option
@json_option
def plot(registry: Path, html: Path | None, as_json: bool) -> None:
    """Held-out scores against the leaderboard's, with their rank correlation and the outliers.

    \b
    Example:
      kensemble runs plot registry.yaml
    """
    from kensemble.commands.pick import compare_cv_with_leaderboard
    from kensemble.report.pick import render_leaderboard

    execute_command(lambda: compare_cv_with_leaderboard(registry), render_leaderboard, as_json, html, registry)
