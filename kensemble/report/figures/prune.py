"""The figure of `prune`."""

from collections.abc import Iterator

import numpy as np

from kensemble.commands.prune import PruneRecord
from kensemble.report.figures.style import (
    BLUE,
    GREEN,
    GREY,
    CaptionedFigure,
    create_subplots,
    format_label,
    use_plain_ticks,
)


def draw_pruning_figures(record: PruneRecord) -> Iterator[CaptionedFigure]:
    figure, [axes] = create_subplots(1, row_height=4.0, width=8.0)
    complete = record.rows[-1]
    sizes = [row.size for row in record.rows]
    sign = 1 if record.higher_is_better else -1
    bounds = complete.score + sign * np.array([row.interval or (np.nan, np.nan) for row in record.rows])
    axes.fill_between(sizes, bounds[:, 0], bounds[:, 1], color=BLUE, alpha=0.15, linewidth=0)
    axes.axhline(complete.score, color=GREY, linewidth=1)
    axes.plot(sizes, [row.score for row in record.rows], color=BLUE, marker="o", markersize=4)
    axes.scatter([len(record.sources)], [record.score], s=90, color=GREEN, zorder=3)
    axes.set(xscale="log", xlabel="number of sources", ylabel=f"held-out {format_label(record.metric)}")
    axes.set_xticks(sizes)
    use_plain_ticks(axes.xaxis)
    caption = "The band is the 95% interval of the difference from all sources (grey). The chosen subset is green."
    yield CaptionedFigure("Score against the number of sources", figure, caption)
