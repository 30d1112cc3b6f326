"""The figures of `build`, `compare` and `pick`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kensemble._utils.arrays import is_text
from kensemble.commands.build_report import BuildRecord
from kensemble.commands.compare.report import CompareRecord, describe_baseline
from kensemble.commands.pick import LeaderboardRecord
from kensemble.diagnostics.similarity import compute_similarity_matrices, get_robust_matrix, order_by_clustering
from kensemble.report.figures.plots import plot_distributions, plot_heat_map, plot_intervals
from kensemble.report.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PAGE_WIDTH_INCHES,
    CaptionedFigure,
    create_categorical_axes,
    create_subplots,
    describe_row_sample,
    format_label,
)

_MAX_ANNOTATED_BLENDS = 16
_MIN_ANNOTATED_WEIGHT = 0.005


def draw_build_figures(record: BuildRecord) -> Iterator[CaptionedFigure]:
    for segment in record.segments:
        title = f"Segment {segment.name}" if len(record.segments) > 1 else "Blend"
        names = [source.name for source in segment.sources]
        caption = describe_row_sample(segment.sampled, segment.rows)
        if segment.weights:
            yield _plot_weight_bars(f"{title}: weights", segment.weights)
        # Computed here and not in the command, so that only builds with an HTML page pay for it.
        matrices = compute_similarity_matrices(segment.preds)
        order = order_by_clustering(get_robust_matrix(matrices))
        yield from plot_heat_map(f"{title}: correlation of predictions", names, matrices, order, caption)
        if not is_text(segment.preds):
            blend_series = {} if is_text(segment.blend) else {"the blend": segment.blend}
            series = {name: {"the source": values, **blend_series} for name, values in zip(names, segment.preds)}
            yield plot_distributions(f"{title}: distributions of predictions", series, f"After normalizing. {caption}")


def _plot_weight_bars(title: str, weights: Mapping[str, float]) -> CaptionedFigure:
    figure, axes = create_categorical_axes(list(weights))
    values = list(weights.values())
    bars = axes.barh(range(len(values)), values, 0.7, color=[BLUE if value >= 0 else ORANGE for value in values])
    axes.bar_label(bars, [f"{value:.3f}" for value in values], padding=3, fontsize=8)
    axes.margins(x=0.12)
    axes.set_xlabel("weight")
    return CaptionedFigure(title, figure)


def draw_comparison_figures(record: CompareRecord) -> Iterator[CaptionedFigure]:
    gains = {row.name: (row.gain, *(row.interval or (np.nan, np.nan))) for row in record.rows if row.gain is not None}
    if gains:
        caption = f"Over {describe_baseline(record.baseline)}, on {record.scored_rows:,} held-out rows."
        yield plot_intervals("Gains", gains, f"gain in {record.metric}", caption)
    source_gains = {
        ablation.name: (ablation.gain, *ablation.interval)
        for ablation in record.ablations
        if ablation.gain and ablation.interval
    }
    if source_gains:
        caption = "The held-out score lost without each source. Sources that add exactly 0 are omitted."
        yield plot_intervals("What each source adds", source_gains, f"gain in {record.metric}", caption)
    segments = list(dict.fromkeys(segment for row in record.rows for segment in row.weights or ()))
    for segment in segments:
        weights = {row.name: row.weights[segment] for row in record.rows if row.weights and row.weights.get(segment)}
        if weights:
            yield _plot_weight_matrix(f"Weights in segment {segment}" if len(segments) > 1 else "Weights", weights)
    similarities = {row.name: row.likeness for row in record.rows if row.likeness}
    if similarities:
        names = list(similarities)
        matrix = np.array([[row.get(name, np.nan) for name in names] for row in similarities.values()], float)
        yield from plot_heat_map("Similarity of the blends", names, {"correlation": matrix}, range(len(names)), "")


def _plot_weight_matrix(title: str, weights_by_blend: dict[str, dict[str, float]]) -> CaptionedFigure:
    blend_count = len(weights_by_blend)
    sources = list(dict.fromkeys(name for weights in weights_by_blend.values() for name in weights))
    values = np.array([[weights.get(name, 0.0) for weights in weights_by_blend.values()] for name in sources])
    width = min(PAGE_WIDTH_INCHES, 2.6 + 0.6 * blend_count)
    figure, [axes] = create_subplots(1, row_height=1.5 + 0.26 * len(sources), width=width)
    max_magnitude = float(np.abs(values).max()) or 1.0
    image = axes.imshow(values, "RdBu", vmin=-max_magnitude, vmax=max_magnitude, aspect="auto", interpolation="nearest")
    axes.set_xticks(range(blend_count), map(format_label, weights_by_blend))
    axes.set_yticks(range(len(sources)), map(format_label, sources))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    for tick in axes.get_xticklabels():
        tick.set(rotation=40, horizontalalignment="left", rotation_mode="anchor")
    axes.spines[:].set_visible(False)
    if blend_count > _MAX_ANNOTATED_BLENDS:
        figure.colorbar(image, shrink=0.6)
    else:
        for row, column in zip(*np.nonzero(np.abs(values) >= _MIN_ANNOTATED_WEIGHT)):
            colour = "white" if abs(values[row, column]) > 0.6 * max_magnitude else "black"
            axes.text(column, row, f"{values[row, column]:.2f}", ha="center", va="center", fontsize=8, color=colour)
    return CaptionedFigure(title, figure, "A column for each blend that has weights.")


def draw_leaderboard_figures(record: LeaderboardRecord, finals: Sequence[str] = ()) -> Iterator[CaptionedFigure]:
    if not record.points:
        return
    figure, [axes] = create_subplots(1, row_height=4.5, width=7)
    held_out = [point.cv for point in record.points]
    colours = []
    for point in record.points:
        if point.id in finals:
            colours.append(GREEN)
        else:
            colours.append(ORANGE if point.outlier else BLUE)
        if point.id in finals or point.outlier:
            axes.annotate(format_label(point.id), (point.cv, point.public), xytext=(5, 5), textcoords="offset points")
    axes.scatter(held_out, [point.public for point in record.points], c=colours, zorder=2)
    if record.line:
        slope, intercept = record.line
        endpoints = np.array([min(held_out), max(held_out)])
        axes.plot(endpoints, slope * endpoints + intercept, color=GREY, linewidth=1, zorder=1)
    axes.set(xlabel=f"held-out {format_label(record.metric)}", ylabel="public score")
    legend = "Outliers are orange, and the finals green." if finals else "Outliers are orange."
    yield CaptionedFigure("Held out against the leaderboard", figure, f"One point for each file. {legend}")
