"""Map each type of record to the function that draws its figures."""

from collections.abc import Callable, Iterable
from typing import Any

from kensemble.commands.build_report import BuildRecord
from kensemble.commands.compare.report import CompareRecord
from kensemble.commands.inspect import InspectRecord
from kensemble.commands.pick import LeaderboardRecord, PickRecord
from kensemble.commands.prune import PruneRecord
from kensemble.commands.tta import TtaRecord
from kensemble.report.figures.blends import draw_build_figures, draw_comparison_figures, draw_leaderboard_figures
from kensemble.report.figures.inspect import draw_inspection_figures
from kensemble.report.figures.prune import draw_pruning_figures
from kensemble.report.figures.style import CaptionedFigure
from kensemble.report.figures.tta import draw_tta_figures

_FIGURE_FUNCTIONS: dict[type, Callable[[Any], Iterable[CaptionedFigure]]] = {
    BuildRecord: draw_build_figures,
    CompareRecord: draw_comparison_figures,
    InspectRecord: draw_inspection_figures,
    LeaderboardRecord: draw_leaderboard_figures,
    PickRecord: lambda record: draw_leaderboard_figures(record.leaderboard, record.finals),
    PruneRecord: draw_pruning_figures,
    TtaRecord: draw_tta_figures,
}


def create_figures(record: object) -> Iterable[CaptionedFigure]:
    """Draw the figures of `record`; a type that is not in the table has none."""
    draw_figures = _FIGURE_FUNCTIONS.get(type(record))
    return draw_figures(record) if draw_figures else ()
