"""The `submit` and `sync` commands."""

from pathlib import Path

import click

from kensemble.cli.common import PATH, execute_command, json_option, plugins_option, registry_argument
from kensemble.exceptions import KensembleError

competition_option = click.option("-c", "--competition", metavar="SLUG", help="[default: the registry's]")


@click.command()
@registry_argument
@click.argument("run", required=False)
@click.option("--file", type=PATH, help="Send this file instead of a run's.")
@click.option("--notebook", metavar="OWNER/NAME[/versions/N]", help="Submit this notebook's output.")
@click.option("-m", "--message", help="The description.  [default: the run's note, or its combiner]")
@competition_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--dry-run", is_flag=True, help="Run every check and send nothing.")
@click.option("--again", is_flag=True, help="Send it even if it was submitted before.")
@click.option("--wait", type=click.IntRange(0), default=600, show_default=True, help="Seconds to wait for the score.")
@plugins_option
@json_option
def submit(
    registry: Path,
    run: str | None,
    file: Path | None,
    notebook: str | None,
    message: str | None,
    competition: str | None,
    yes: bool,
    dry_run: bool,
    again: bool,
    wait: int,
    plugins: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Send a RUN's file to Kaggle, by default the latest, and record its score.

    \b
    Examples:
      kensemble submit registry.yaml -m 'more folds'
      kensemble submit registry.yaml 3f2a --dry-run
      kensemble submit registry.yaml --notebook me/blend/versions/4
    """
    from kensemble.commands.submit import SubmitOptions, SubmitResult, prepare_submission, send_submission
    from kensemble.report.submit import format_confirmation_prompt, render_submit

    options = SubmitOptions(
        run_id=run,
        file=file,
        notebook=notebook,
        message=message,
        competition=competition,
        plugins=plugins,
        allow_duplicate=again,
        dry_run=dry_run,
    )

    def run_command() -> SubmitResult:
        submission = prepare_submission(registry, options)
        if dry_run:
            return submission.preview
        if not yes and not _ask_confirmation(format_confirmation_prompt(submission.preview)):
            raise KensembleError("nothing was submitted; answer y, or pass --yes")
        return send_submission(submission, timeout_seconds=wait)

    execute_command(
        run_command, render_submit, as_json, show_progress=False
    )  # a progress bar would overwrite the prompt


@click.command()
@registry_argument
@competition_option
@json_option
def sync(registry: Path, competition: str | None, as_json: bool) -> None:
    """Fetch all your submissions, and record their scores on the matching runs.

    \b
    Examples:
      kensemble sync registry.yaml
    """
    from kensemble.commands.sync import sync_submissions
    from kensemble.report.submit import render_sync

    execute_command(lambda: sync_submissions(registry, competition), render_sync, as_json)


def _ask_confirmation(prompt: str) -> bool:
    """Return the user's answer. End of input counts as no."""
    try:
        return click.confirm(prompt, err=True)
    except click.Abort:
        return False
