"""Compare the runs' held-out and public scores, and choose two final submissions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_count
from kensemble._utils.notes import collect_notes, note, suppress_notes
from kensemble._utils.progress import report_progress
from kensemble.commands.diff import compare_prediction_files
from kensemble.commands.restore import PastRun
from kensemble.commands.runs import list_runs
from kensemble.commands.shake_up import ShakeUp, simulate_shake_up
from kensemble.diagnostics.finals import (
    combine_scores,
    compute_expected_improvement,
    estimate_gap_stds,
    fit_score_trend,
)
from kensemble.exceptions import KensembleError
from kensemble.io.temporary import ScratchDirectory
from kensemble.ledger.runs import RunRow

_MAX_CANDIDATE_COUNT = 12
_DEFAULT_PUBLIC_FRACTION = 0.3


@dataclass(frozen=True)
class Point:
    """A run that has both a held-out and a public score."""

    id: str
    cv: float
    public: float
    private: float | None
    residual: float  # of the public score from the regression line
    outlier: bool


@dataclass(frozen=True)
class LeaderboardRecord:
    metric: str | None
    points: list[Point]
    rank_correlation: float | None
    line: tuple[float, float] | None  # slope and intercept
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Candidate:
    """A possible final. The field names are `--json` keys; `behind` to `adds` are relative to the first final."""

    id: str
    combine: str
    score: float | None  # held out
    public: float | None
    behind: float = 0.0  # the gap in the weighted mean of both scores
    likeness: float | None = None  # the rank correlation of the files or, for text, the fraction of equal rows
    chance: float | None = None  # the probability of a better private score
    adds: float | None = None  # the expected improvement of the pair's better private score
    # The fields of `RunChances`; None unless the run is in a simulated shake-up.
    chance_first: float | None = None
    chance_first_public: float | None = None
    public_noise: float | None = None


@dataclass(frozen=True)
class PickRecord:
    finals: list[str]
    reasons: list[str]  # one for each final
    candidates: list[Candidate]  # best first
    leaderboard: LeaderboardRecord
    notes: list[str]
    shake_up: ShakeUp | None = None


@dataclass(frozen=True)
class _DistinctRuns:
    """One run for each distinct output file, with held-out scores only in the latest metric."""

    registry_path: Path
    rows: list[RunRow]
    scoring_run_ids: dict[str, str]  # by output digest: the run that the held-out score comes from
    notes: list[str]

    @classmethod
    def load(cls, registry_path: Path) -> "_DistinctRuns":
        rows = list_runs(registry_path)
        metric = next((row.metric for row in rows if row.metric), None)
        notes = []
        unused_count = sum(row.score is not None and row.metric != metric for row in rows)
        if unused_count:
            notes.append(f"held-out scores in another metric than {metric}, unused: {unused_count}")
        rows = [row if row.metric == metric else replace(row, score=None, metric=None) for row in rows]

        rows_by_digest: dict[str, RunRow] = {}
        scoring_run_ids = {}
        for row in sorted(rows, key=lambda row: row.public is None):  # a submitted run represents its file
            kept = rows_by_digest.setdefault(row.digest, row)
            if kept is row or kept.metric is None or (kept.score is None and row.score is not None):
                scoring_run_ids[row.digest] = row.id
                rows_by_digest[row.digest] = replace(
                    kept, score=row.score, metric=row.metric, higher_is_better=row.higher_is_better
                )
        return cls(registry_path, list(rows_by_digest.values()), scoring_run_ids, notes)

    def find_scoring_run(self, row: RunRow) -> PastRun:
        """Return the run that gave `row` its held-out score; its own score is None if `row` has none."""
        run = PastRun.find(self.registry_path, self.scoring_run_ids[row.digest])
        return replace(run, row=replace(run.row, score=row.score))


def compare_cv_with_leaderboard(registry_path: Path) -> LeaderboardRecord:
    """Regress the public scores on the held-out scores. `registry_path` may be a directory."""
    return _create_leaderboard_record(_DistinctRuns.load(registry_path).rows)


def _create_leaderboard_record(rows: Sequence[RunRow]) -> LeaderboardRecord:
    metric = next((row.metric for row in rows if row.metric), None)
    rows = [row for row in rows if row.score is not None and row.public is not None]
    cv, public = _stack_scores(rows)
    trend = fit_score_trend(cv, public)
    points = [
        Point(
            id=row.id,
            cv=float(cv[index]),
            public=float(public[index]),
            private=row.private,
            residual=float(trend.residuals[index]),
            outlier=bool(trend.outliers[index]),
        )
        for index, row in enumerate(rows)
    ]
    return LeaderboardRecord(metric, points, trend.rank_correlation, trend.line)


def _stack_scores(rows: Sequence[RunRow]) -> Array:
    """Return the held-out and the public scores, (2, runs), with NaN for a missing one."""
    return np.array([[row.score for row in rows], [row.public for row in rows]], float)


def pick_finals(
    registry_path: Path,
    unsubmitted: bool = False,
    higher_is_better: bool | None = None,
    plugins: Sequence[Path] = (),
    public_fraction: float | None = None,
) -> PickRecord:
    """Choose the best run, and the run that hedges it best. With `public_fraction`, also simulate the shake-up."""
    if public_fraction is not None and not (isinstance(public_fraction, Real) and 0 < float(public_fraction) < 1):
        raise KensembleError(f"public_fraction must be between 0 and 1, such as 0.2, not {public_fraction!r}")
    runs = _DistinctRuns.load(registry_path)
    rows = _select_eligible_rows(runs, unsubmitted)
    if higher_is_better is None:
        higher_is_better = next((row.higher_is_better for row in runs.rows if row.metric), None)
    if higher_is_better is None:
        raise KensembleError("no run names a metric, so say which scores are better: --better higher or lower")
    cv_weight, criterion = _compute_cv_weight(runs, rows, public_fraction or _DEFAULT_PUBLIC_FRACTION)

    shake_up = None
    with collect_notes() as notes:
        candidates = _rank_candidates(registry_path, rows, higher_is_better, cv_weight, plugins)
        if public_fraction is not None:
            shake_up, candidates = _add_shake_up(runs, candidates, float(public_fraction), plugins)
        first = candidates[0]
        second = max(candidates[1:], key=lambda candidate: candidate.adds or 0)
        for final in (first, second):
            if final.public is None:
                note(f"{final.id} has no leaderboard score; only a submitted file can be a final")
    return PickRecord(
        finals=[first.id, second.id],
        reasons=[
            f"{first.id} is the best of {format_count(len(rows), 'file')} by {criterion}",
            _explain_second_final(second, runner_up=candidates[1]),
        ],
        candidates=candidates,
        leaderboard=_create_leaderboard_record(runs.rows),
        notes=[*runs.notes, *notes.format_lines()],
        shake_up=shake_up,
    )


def _select_eligible_rows(runs: _DistinctRuns, unsubmitted: bool) -> list[RunRow]:
    """Return the runs with a public score; with `unsubmitted`, or if those are too few, the runs with any score."""
    rows = [row for row in runs.rows if row.public is not None]
    if unsubmitted or len(rows) < 2:
        rows = [row for row in runs.rows if row.public is not None or row.score is not None]
    if len(rows) < 2:
        raise KensembleError(
            f"pick needs two different files with a score, and {runs.registry_path} has {len(rows)}; "
            "build with labels, or record leaderboard scores with `sync` or `runs score`"
        )
    return rows


def _compute_cv_weight(runs: _DistinctRuns, rows: Sequence[RunRow], public_fraction: float) -> tuple[float, str]:
    """Return the held-out score's weight beside the public score, in proportion to their rows, and its description."""
    scored_row = next((row for row in rows if row.score is not None), None)
    if scored_row is None:
        return 0.0, "its public score"
    if all(row.public is None for row in rows):
        return 1.0, "its held-out score"
    report = runs.find_scoring_run(scored_row).row.report
    held_out_row_count = (report["score"] or {}).get("rows", 0)
    public_row_count = public_fraction * report["summary"]["rows"]
    weight = held_out_row_count / (held_out_row_count + public_row_count) if held_out_row_count else 0.5
    return weight, f"its held-out score ({weight:.0%}) and its public score ({1 - weight:.0%}), weighed by their rows"


def _rank_candidates(
    registry_path: Path, rows: Sequence[RunRow], higher_is_better: bool, cv_weight: float, plugins: Sequence[Path]
) -> list[Candidate]:
    """Return the best of `rows` in descending order, each compared with the first."""
    cv, public = _stack_scores(rows) * (1 if higher_is_better else -1)
    combined = combine_scores(cv, public, cv_weight)
    first_index, *other_indices = np.argsort(-combined, kind="stable")[:_MAX_CANDIDATE_COUNT]
    first = rows[first_index]
    others = [rows[index] for index in other_indices]

    similarities = _compute_similarities(registry_path, first, others, plugins)
    distances = np.sqrt(np.maximum(1 - np.nan_to_num(similarities, nan=1), 0))
    gaps = combined[first_index] - combined[other_indices]
    disagreements = (cv - public)[other_indices] - (cv - public)[first_index]
    gap_stds = estimate_gap_stds(distances, gaps, disagreements)

    candidates = [Candidate(first.id, first.combine, first.score, first.public)]
    for row, gap, similarity, gap_std in zip(others, gaps.tolist(), similarities, gap_stds.tolist()):
        chance, improvement = compute_expected_improvement(gap, gap_std)
        candidates.append(Candidate(row.id, row.combine, row.score, row.public, gap, similarity, chance, improvement))
    return candidates


def _compute_similarities(
    registry_path: Path, first: RunRow, others: Sequence[RunRow], plugins: Sequence[Path]
) -> list[float]:
    """Return the `Candidate.likeness` of each of `others`; NaN, with a note, where a file cannot be restored."""
    first_run = PastRun.find(registry_path, first.id)
    first_scratch = ScratchDirectory()
    first_path = None
    similarities = []
    for index, row in enumerate(others):
        report_progress("Comparing predictions", index, len(others))
        scratch = ScratchDirectory()
        try:
            with suppress_notes():  # they were reported when the runs were built
                first_path = first_path or first_run.find_or_rebuild_output(first_scratch.path, plugins)
                path = PastRun.find(registry_path, row.id).find_or_rebuild_output(scratch.path, plugins)
                difference = compare_prediction_files(first_path, path, first_run.id_columns)
        except KensembleError as error:
            note(" ".join(map(str.strip, error.problems)))
            similarities.append(np.nan)
            continue
        if difference.rank_correlation is None:
            similarities.append(1 - difference.changed / difference.rows)
        else:
            similarities.append(float(difference.rank_correlation))
    return similarities


def _add_shake_up(
    runs: _DistinctRuns, candidates: Sequence[Candidate], public_fraction: float, plugins: Sequence[Path]
) -> tuple[ShakeUp | None, list[Candidate]]:
    """Return the simulation, and `candidates` with their chances in it."""
    rows_by_id = {row.id: row for row in runs.rows}
    scoring_runs = {candidate.id: runs.find_scoring_run(rows_by_id[candidate.id]) for candidate in candidates}
    test_row_count = scoring_runs[candidates[0].id].row.report["summary"]["rows"]
    if all(candidate.score is None for candidate in candidates):
        scoring_runs = {}  # one note then replaces a note for each run
    shake_up, chances = simulate_shake_up(scoring_runs, test_row_count, public_fraction, plugins)
    return shake_up, [
        replace(candidate, **vars(chances[candidate.id])) if candidate.id in chances else candidate
        for candidate in candidates
    ]


def _explain_second_final(second: Candidate, runner_up: Candidate) -> str:
    if not second.adds:
        return f"{second.id} is the next best; no rival is known to differ enough to be a better hedge"
    reason = (
        f"{second.id} adds most to the better score of the pair: its gap to the first is {second.behind:.3g}, their "
        f"correlation is {second.likeness:.4f}, and its chance of ending ahead is roughly {second.chance:.0%}"
    )
    if runner_up is second:
        return reason
    if runner_up.likeness is None or np.isnan(runner_up.likeness):
        return f"{reason}. {runner_up.id} scores better, but its predictions could not be compared"
    return f"{reason}. {runner_up.id} scores better, but is too like the first ({runner_up.likeness:.4f}) to hedge it"
