"""Render the confirmation prompt and the results of `submit` and `sync`."""

from rich.console import RenderResult

from kensemble._utils.formatting import format_count
from kensemble.commands.submit import SubmitResult
from kensemble.commands.sync import SyncResult
from kensemble.report.runs import create_submission_table
from kensemble.report.terminal import (
    escape_control_characters,
    format_byte_count,
    format_number,
    format_score,
    make_text,
    render_notes,
)

_MAX_LISTED_SUBMISSIONS = 20


def format_confirmation_prompt(preview: SubmitResult) -> str:
    lines = [f"note: {message}" for message in preview.notes]
    lines.append(f"Submit {_format_payload(preview)}? It uses {_format_quota(preview)}")
    return escape_control_characters("\n".join(lines))


def render_submit(result: SubmitResult) -> RenderResult:
    if result.ref is None:
        yield make_text(f"Dry run: would submit {_format_payload(result)}, using {_format_quota(result)}.")
    else:
        yield make_text(f"Submitted {_format_payload(result)} as submission {result.ref}.", "green")
        if result.public is None:
            yield make_text(f"It is {result.status} with no score yet; `kensemble sync` fetches it later.")
        else:
            scores = f"Public score {format_number(result.public, '.8g')}"
            if result.private is not None:
                scores += f", private {format_number(result.private, '.8g')}"
            yield make_text(scores, "bold")
    yield from render_notes(result.notes)


def render_sync(result: SyncResult) -> RenderResult:
    if result.submissions:
        yield create_submission_table(result.submissions[:_MAX_LISTED_SUBMISSIONS])
    total = format_count(len(result.submissions), "submission")
    summary = f"{total} to {result.competition}, {result.matched} matched to runs"
    if len(result.submissions) > _MAX_LISTED_SUBMISSIONS:
        summary += f"; the latest {_MAX_LISTED_SUBMISSIONS} are shown, and --json has all"
    yield make_text(summary)


def _format_payload(result: SubmitResult) -> str:
    details = []
    if result.run:
        details.append(f"run {result.run}")
    if result.score is not None:
        details.append(f"{format_score(result.score)} held out")
    if result.bytes:
        details.append(format_byte_count(result.bytes))
    if not details:
        return f"{result.file} to {result.competition}"
    return f"{result.file} ({', '.join(details)}) to {result.competition}"


def _format_quota(result: SubmitResult) -> str:
    return "one submission" if result.left is None else f"1 of the {result.left} left"
