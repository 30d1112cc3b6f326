"""The reports of `pick` and `runs plot`: held-out scores against public scores, and the finals."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from kensemble._utils.formatting import format_count
from kensemble.commands.pick import LeaderboardRecord, PickRecord, Point
from kensemble.report.terminal import (
    Cell,
    Renderables,
    ReportTable,
    format_number,
    format_score,
    make_text,
    render_heading,
    render_notes,
)

_PLOT_HEIGHT = 12
_MAX_PLOT_WIDTH = 60


@dataclass
class _ScatterPlot:
    points: Sequence[Point]
    finals: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        held_out = [point.cv for point in self.points]
        public = [point.public for point in self.points]
        labels = {
            0: format_score(max(public)),
            _PLOT_HEIGHT // 2: "public",
            _PLOT_HEIGHT - 1: format_score(min(public)),
        }
        label_width = max(map(len, labels.values()))
        width = max(min(options.max_width - label_width - 3, _MAX_PLOT_WIDTH), 4)

        grid = [[" "] * width for _ in range(_PLOT_HEIGHT)]
        positions = zip(self.points, _scale_to_cells(held_out, width), _scale_to_cells(public, _PLOT_HEIGHT))
        # Finals and outliers are drawn last, so that other points do not hide them.
        for point, x, y in sorted(positions, key=lambda item: (item[0].id in self.finals, item[0].outlier)):
            grid[-1 - y][x] = self._get_marker(point)
        for row, markers in enumerate(grid):
            yield Text.assemble((f"{labels.get(row, ''):>{label_width}} |", "dim"), "".join(markers).rstrip())

        low = format_score(min(held_out))
        high = format_score(max(held_out))
        indent = " " * label_width
        yield Text(f"{indent} +{'-' * width}", "dim")
        yield Text(f"{indent}  {low}{' held out '.center(width - len(low) - len(high))}{high}", "dim")

    def _get_marker(self, point: Point) -> str:
        if point.id in self.finals:
            return str(self.finals.index(point.id) + 1)
        return "x" if point.outlier else "o"


def _scale_to_cells(values: Sequence[float], cell_count: int) -> list[int]:
    low = min(values) / 2  # halving prevents overflow in the span
    span = max(values) / 2 - low
    if not span:
        return [cell_count // 2] * len(values)
    return [round((value / 2 - low) / span * (cell_count - 1)) for value in values]


def render_leaderboard(record: LeaderboardRecord, finals: Sequence[str] = ()) -> Renderables:
    if not record.points:
        yield make_text("No run has both a held-out and a public score; `sync` or `runs score` records the public one.")
        yield from render_notes(record.notes)
        return
    yield render_heading(f"Held-out {record.metric} against the public leaderboard")
    yield _ScatterPlot(record.points, finals)
    file_count = format_count(len(record.points), "file")
    if record.rank_correlation is None:
        yield make_text(f"{file_count}; a rank correlation needs three, with scores that differ")
    else:
        yield make_text(f"Rank correlation {record.rank_correlation:.2f} over {file_count}")
    rows = [
        [point.id, format_score(point.cv), format_score(point.public), format_score(point.residual, "+")]
        for point in record.points
        if point.outlier
    ]
    if rows:
        yield ReportTable(["outlier (x)", "held out", "public", "residual"], rows)
    yield from render_notes(record.notes)


def render_pick(record: PickRecord) -> Renderables:
    if record.leaderboard.points:
        yield from render_leaderboard(record.leaderboard, record.finals)
        yield Text()
    rows: list[list[Cell]] = [
        [
            make_text(candidate.id, "bold green" if candidate.id in record.finals else ""),
            candidate.combine,
            format_score(candidate.score),
            format_number(candidate.public, ".8g"),
            format_number(candidate.behind, ".3g"),
            format_number(candidate.likeness, ".4f"),
            format_number(candidate.chance, ".0%"),
            format_number(candidate.adds, ".2g"),
        ]
        for candidate in record.candidates
    ]
    yield ReportTable(["run", "blend", "held out", "public", "gap", "corr", "P(ahead)", "E(gain)"], rows, ("blend",))
    yield Text()
    yield from _render_shake_up(record)
    yield render_heading(f"Finals: {' and '.join(record.finals)}")
    for number, reason in enumerate(record.reasons, 1):
        yield make_text(f"{number}. {reason}.")
    yield from render_notes(record.notes)
    yield make_text("Select them on the competition's Submissions page; Kaggle has no call for that.", "dim")


def _render_shake_up(record: PickRecord) -> Renderables:
    shake_up = record.shake_up
    if shake_up is None:
        return
    detail = f"{shake_up.public_rows:,} public and {shake_up.private_rows:,} private rows"
    yield render_heading("Shake-up", f"{detail}, resampled from {shake_up.held_out_rows:,} held-out rows")
    rows: list[list[Cell]] = [
        [
            make_text(candidate.id, "bold green" if candidate.id in record.finals else ""),
            format_number(candidate.chance_first_public, ".0%"),
            format_number(candidate.chance_first, ".0%"),
            format_number(candidate.public_noise, ".2g"),
        ]
        for candidate in record.candidates
        if candidate.chance_first is not None
    ]
    yield ReportTable(["run", "P(first public)", "P(first private)", "public noise"], rows)
    yield make_text(f"A public difference from {shake_up.reference} below a run's public noise is only noise (95%).")
    yield make_text(f"The public leader also ends first in {shake_up.chance_same_leader:.0%} of the simulations.")
    yield Text()
