"""The commands that work on recorded runs, as functions: `runs` with its actions, `pick`, `submit` and `sync`."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kensemble.api.arguments import PathLike, Paths, as_path, as_paths
from kensemble.api.results import Result, create_frame, run_with_page
from kensemble.commands import runs as runs_commands
from kensemble.exceptions import KensembleError
from kensemble.ledger.runs import RunRow
from kensemble.report.runs import render_restored_run, render_run, render_run_list

if TYPE_CHECKING:
    import pandas as pd

    from kensemble.commands.diff import DiffRecord
    from kensemble.commands.pick import LeaderboardRecord, PickRecord
    from kensemble.commands.restore import RestoreRecord
    from kensemble.commands.submit import SubmitResult
    from kensemble.commands.sync import SyncResult


def _convert_ledger_path(registry: PathLike) -> Path:
    if not isinstance(registry, str | os.PathLike):
        raise KensembleError(
            f"runs are found by the path of a registry or directory, not by a {type(registry).__name__}; "
            "those of `blend` and of a dict are in the working directory, '.'"
        )
    return Path(registry).expanduser()


class RunList(Result[list[RunRow]]):
    """The result of `runs`: a sequence of runs, newest first."""

    @classmethod
    def render(cls, record: list[RunRow]) -> Iterable[Any]:
        return render_run_list(record)

    def __len__(self) -> int:
        return len(self.record)

    def __getitem__(self, index: int) -> RunRow:
        return self.record[index]

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each run."""
        import pandas as pd

        return pd.DataFrame(self.record, columns=[field.name for field in fields(RunRow)])


def runs(registry: PathLike = ".", *, limit: int | None = None) -> RunList:
    """List recorded runs, newest first.

    Parameters
    ----------
    registry : path, default "."
        A registry, or a directory for all runs made there, including those of `blend` and of dict registries.
    limit : int, optional
        The maximum number of runs; by default all.

    Returns
    -------
    RunList
    """
    if limit is not None and limit < 1:
        raise KensembleError(f"limit must be 1 or more, not {limit}")
    return RunList(runs_commands.list_runs(_convert_ledger_path(registry), limit))


class RunDetails(Result[runs_commands.RunRecord]):
    """The result of `show_run`: the run's row with its `report`, `snapshot` and `submissions`."""

    @classmethod
    def render(cls, record: runs_commands.RunRecord) -> Iterable[Any]:
        return render_run(record)


def show_run(registry: PathLike = ".", run: str = "last") -> RunDetails:
    """Return everything that is recorded of a run.

    Parameters
    ----------
    registry : path, default "."
    run : str, default "last"
        A prefix of the run's id.

    Returns
    -------
    RunDetails
    """
    return RunDetails(runs_commands.show_run(_convert_ledger_path(registry), run))


class RunDiff(Result["DiffRecord"]):
    """The result of `diff_runs`, with the changes in `scores`, `recipe`, `inputs`, `weights` and `predictions`."""

    @classmethod
    def render(cls, record: "DiffRecord") -> Iterable[Any]:
        from kensemble.report.diff import render_diff

        return render_diff(record)


def diff_runs(registry: PathLike, before: str, after: str = "last", *, plugins: Paths = ()) -> RunDiff:
    """Compare two runs.

    Parameters
    ----------
    registry : path
    before, after : str
        A prefix of a run's id, or "last".
    plugins : path or list of paths, optional

    Returns
    -------
    RunDiff
    """
    from kensemble.commands import diff as diff_command

    return RunDiff(diff_command.diff_runs(_convert_ledger_path(registry), before, after, as_paths(plugins)))


class RestoredRun(Result["RestoreRecord"]):
    """The result of `restore_run`, with the path of the file in `output`."""

    @classmethod
    def render(cls, record: "RestoreRecord") -> Iterable[Any]:
        return render_restored_run(record)


def restore_run(
    registry: PathLike = ".", run: str = "last", output: PathLike | None = None, *, plugins: Paths = ()
) -> RestoredRun:
    """Write a run's file again, byte for byte.

    Parameters
    ----------
    registry : path, default "."
    run : str, default "last"
    output : path, optional
        By default submission-ID with the suffix that the run wrote.
    plugins : path or list of paths, optional

    Returns
    -------
    RestoredRun

    Raises
    ------
    KensembleError
        If an input has changed, or the test predictions were in memory.
    """
    from kensemble.commands import restore as restore_command

    path = _convert_ledger_path(registry)
    return RestoredRun(restore_command.restore_run(path, run, as_path(output), as_paths(plugins)))


def score_run(
    registry: PathLike, run: str, public: float | None = None, *, private: float | None = None, clear: bool = False
) -> RunRow:
    """Record a run's leaderboard scores.

    Parameters
    ----------
    registry : path
    run : str
    public, private : float, optional
    clear : bool, default False
        Remove the scores that are not given.

    Returns
    -------
    RunRow
        The updated run.
    """
    # SQLite would store a numpy scalar as a blob.
    public = None if public is None else float(public)
    private = None if private is None else float(private)
    return runs_commands.set_scores(_convert_ledger_path(registry), run, public, private, clear)


def note_run(registry: PathLike, run: str, text: str) -> RunRow:
    """Set a run's note.

    Parameters
    ----------
    registry : path
    run : str
    text : str
        An empty string removes the note.

    Returns
    -------
    RunRow
        The updated run.
    """
    return runs_commands.set_note(_convert_ledger_path(registry), run, text)


class LeaderboardPlot(Result["LeaderboardRecord"]):
    """The result of `plot_runs`, with `points` and their `rank_correlation`."""

    @classmethod
    def render(cls, record: "LeaderboardRecord") -> Iterable[Any]:
        from kensemble.report.pick import render_leaderboard

        return render_leaderboard(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each run that has a held-out and a public score."""
        return create_frame(vars(point) for point in self.record.points)


def plot_runs(registry: PathLike = ".", *, html: PathLike | None = None) -> LeaderboardPlot:
    """Compare the runs' held-out scores with their public scores.

    Parameters
    ----------
    registry : path, default "."
    html : path, optional

    Returns
    -------
    LeaderboardPlot
    """
    from kensemble.commands.pick import compare_cv_with_leaderboard

    path = _convert_ledger_path(registry)
    return run_with_page(lambda: LeaderboardPlot(compare_cv_with_leaderboard(path)), html, path)


class FinalSelection(Result["PickRecord"]):
    """The result of `pick`, with the ids of the proposed runs in `finals`, and the `reasons`."""

    @classmethod
    def render(cls, record: "PickRecord") -> Iterable[Any]:
        from kensemble.report.pick import render_pick

        return render_pick(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each candidate run."""
        return create_frame(vars(candidate) for candidate in self.record.candidates)


def pick(
    registry: PathLike = ".",
    *,
    unsubmitted: bool = False,
    better: Literal["higher", "lower"] | None = None,
    public_fraction: float | None = None,
    html: PathLike | None = None,
    plugins: Paths = (),
) -> FinalSelection:
    """Propose the two final submissions.

    Parameters
    ----------
    registry : path, default "."
    unsubmitted : bool, default False
        Also consider runs that have no leaderboard score.
    better : {"higher", "lower"}, optional
        The direction of the scores, if the runs have no metric.
    public_fraction : float, optional
        The fraction of the test rows that is public. With it, the shake-up is simulated.
    html : path, optional
    plugins : path or list of paths, optional

    Returns
    -------
    FinalSelection
    """
    from kensemble.commands.pick import pick_finals

    if better not in (None, "higher", "lower"):
        raise KensembleError(f"better is 'higher' or 'lower', not {better!r}")
    path = _convert_ledger_path(registry)
    higher_is_better = None if better is None else better == "higher"

    def run_command() -> FinalSelection:
        return FinalSelection(pick_finals(path, unsubmitted, higher_is_better, as_paths(plugins), public_fraction))

    return run_with_page(run_command, html, path)


class SubmitReport(Result["SubmitResult"]):
    """The result of `submit`, with Kaggle's `status`, `ref` and `public` score."""

    @classmethod
    def render(cls, record: "SubmitResult") -> Iterable[Any]:
        from kensemble.report.submit import render_submit

        return render_submit(record)


def submit(
    registry: PathLike,
    run: str | None = None,
    *,
    file: PathLike | None = None,
    notebook: str | None = None,
    message: str | None = None,
    competition: str | None = None,
    dry_run: bool = False,
    again: bool = False,
    wait: float = 600,
    plugins: Paths = (),
) -> SubmitReport:
    """Send a run's file to Kaggle and record its score. Unlike the command, it does not ask for confirmation.

    Parameters
    ----------
    registry : path
        A registry or its directory.
    run : str, optional
        By default the latest run.
    file : path, optional
        A file to send instead of a run's; with `notebook`, the name of its output.
    notebook : str, optional
        The notebook to submit, as OWNER/NAME[/versions/N].
    message : str, optional
        The description; by default the run's note, or its combiner.
    competition : str, optional
        The slug; by default the registry's.
    dry_run : bool, default False
        Run every check and send nothing.
    again : bool, default False
        Send a file that was submitted before.
    wait : float, default 600
        The timeout for the score, in seconds.
    plugins : path or list of paths, optional

    Returns
    -------
    SubmitReport
    """
    from kensemble.commands.submit import SubmitOptions, prepare_submission, send_submission

    if not wait >= 0:
        raise KensembleError(f"wait must be 0 or more seconds, not {wait}")
    options = SubmitOptions(
        run_id=run,
        file=as_path(file),
        notebook=notebook,
        message=message,
        competition=competition,
        plugins=as_paths(plugins),
        allow_duplicate=again,
        dry_run=dry_run,
    )
    submission = prepare_submission(_convert_ledger_path(registry), options)
    return SubmitReport(submission.preview if dry_run else send_submission(submission, timeout_seconds=wait))


class SyncReport(Result["SyncResult"]):
    """The result of `sync`, with the `submissions` and the number that are `matched` to a run."""

    @classmethod
    def render(cls, record: "SyncResult") -> Iterable[Any]:
        from kensemble.report.submit import render_sync

        return render_sync(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each submission, newest first."""
        return create_frame(vars(row) for row in self.record.submissions)


def sync(registry: PathLike = ".", *, competition: str | None = None) -> SyncReport:
    """Fetch your submissions from Kaggle, and record their scores on the matching runs.

    Parameters
    ----------
    registry : path, default "."
    competition : str, optional
        The slug; by default the registry's.

    Returns
    -------
    SyncReport
    """
    from kensemble.commands.sync import sync_submissions

    return SyncReport(sync_submissions(_convert_ledger_path(registry), competition))
