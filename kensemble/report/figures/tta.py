"""The figures of `tta`."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from kensemble.commands.tta import TtaRecord
from kensemble.diagnostics.draw_analysis import DrawAnalysis, ErrorSummary, ExampleRow
from kensemble.diagnostics.figure_sample import FigureSample
from kensemble.report.figures.plots import (
    add_class_legend,
    describe_sample,
    draw_class_histograms,
    draw_scatter,
    get_class_masks,
    plot_embeddings,
    plot_pairs,
)
from kensemble.report.figures.style import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PAGE_WIDTH_INCHES,
    CaptionedFigure,
    create_subplots,
    describe_source_subset,
    fit_axis,
    format_label,
    hide_y_axis,
    use_plain_ticks,
)
from kensemble.report.terminal import format_segment_name

_MAX_SOURCE_COUNT = 6
_MAX_DENSITY_CLASSES = 3
_SPREAD_TITLES = {"range": "range", "std": "std", "iqr": "IQR"}


def draw_tta_figures(record: TtaRecord) -> Iterator[CaptionedFigure]:
    for segment in record.parts:
        title = format_segment_name(segment.side, segment.segment)
        analyses = segment.sources[:_MAX_SOURCE_COUNT]
        subset = describe_source_subset(len(analyses), len(segment.sources))
        caption = f"Relative standard errors over rows, as draws are added. {subset}"
        yield CaptionedFigure(f"{title}: convergence", _plot_convergence(analyses, str(record.metric)), caption)
        sample = segment.sample
        if sample is None:
            continue
        caption = f"Darker is denser, on a log scale. {describe_sample(sample)} {subset}"
        yield CaptionedFigure(f"{title}: mean against std", _plot_mean_against_std(sample, len(analyses)), caption)
        caption = f"Histograms over rows. {describe_sample(sample)} {subset}"
        yield CaptionedFigure(f"{title}: range, std and IQR", _plot_spreads(sample, len(analyses)), caption)

        examples = {analysis.source: segment.examples[analysis.source] for analysis in analyses}
        column = f"Values are of {sample.column_description}. " if sample.column_description else ""
        caption = f"A sample of rows, by ascending std; the line is the mean. {column}{subset}"
        yield CaptionedFigure(f"{title}: some rows' draws", _plot_examples(examples), caption)
        if segment.side == record.parts[0].side:
            yield from plot_pairs(title, sample)
        yield from plot_embeddings(title, sample)


def _plot_convergence(analyses: Sequence[DrawAnalysis], metric: str) -> Figure:
    titles = ["RSE of the mean", "RSE of the std"]
    if analyses[0].scores:
        titles.append(f"{format_label(metric)} of the mean")
    column_count = len(titles)
    figure, grid = create_subplots(column_count * len(analyses), column_count, 2.3)
    for row, analysis in enumerate(analyses):
        row_axes = grid[row * column_count : (row + 1) * column_count]
        curve = analysis.convergence
        _draw_error_curves(row_axes[0], {point.draws: point.rse_mean for point in curve})
        _draw_error_curves(row_axes[1], {point.draws: point.rse_std for point in curve if point.rse_std})
        if analysis.scores:
            scores = np.array([point.score for point in curve], float)
            row_axes[2].plot([point.draws for point in curve], scores, ".-", color=GREEN)
        row_axes[0].set_ylabel(format_label(analysis.source), fontweight="bold")
        for axes, title in zip(row_axes, titles):
            axes.set(xscale="log", title=title if row == 0 else "")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if analysis.draws < 300 else (1,)))
            use_plain_ticks(axes.xaxis)
    for axes in grid[-column_count:]:
        axes.set_xlabel("draws per model")
    grid[0].legend()
    return figure


def _draw_error_curves(axes: Axes, errors_by_draw_count: dict[int, ErrorSummary]) -> None:
    draw_counts = list(errors_by_draw_count)
    mean, std, maximum = np.array([astuple(errors) for errors in errors_by_draw_count.values()]).T
    axes.plot(draw_counts, maximum, "--", color=ORANGE, label="max")
    axes.plot(draw_counts, mean, ".-" if len(draw_counts) < 30 else "-", color=BLUE, label="mean")
    axes.fill_between(draw_counts, np.maximum(mean - std, 0), mean + std, color=BLUE, alpha=0.15, lw=0, label="std")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))


def _plot_mean_against_std(sample: FigureSample, source_count: int) -> Figure:
    class_masks = sorted(get_class_masks(sample.classes)[:_MAX_DENSITY_CLASSES], key=lambda item: item[0])
    column_count = 1 + len(class_masks)
    width = min(PAGE_WIDTH_INCHES, 4.0 * column_count)
    figure, grid = create_subplots(column_count * source_count, column_count, 2.5, width)
    for row, (mean, std) in enumerate(zip(sample.preds[:source_count], sample.spread["std"])):
        scatter_axes, *density_axes = grid[row * column_count : (row + 1) * column_count]
        draw_scatter(scatter_axes, mean, std, sample.classes)
        scatter_axes.set_ylabel(f"{format_label(sample.source_names[row])}\nstd")
        for axes, (code, mask) in zip(density_axes, class_masks):
            edges = (fit_axis(axes, "x", mean, 30), fit_axis(axes, "y", std, 30))
            counts = np.histogram2d(mean[mask], std[mask], edges)[0]
            colour_map = LinearSegmentedColormap.from_list("", ["#f4f6f8", COLOURS[code], "#101820"])
            axes.pcolormesh(*edges, counts.T, cmap=colour_map, norm=LogNorm(0.5, max(counts.max(), 4)), rasterized=True)
            if row == 0:
                axes.set_title(f"density, {format_label(sample.class_names[code])}")
    for axes in grid[-column_count:]:
        axes.set_xlabel("mean")
    add_class_legend(figure, sample)
    return figure


def _plot_spreads(sample: FigureSample, source_count: int) -> Figure:
    names = list(_SPREAD_TITLES)
    figure, grid = create_subplots(len(names) * source_count, len(names), 1.8)
    for index, axes in enumerate(grid):
        row, column = divmod(index, len(names))
        draw_class_histograms(axes, sample.spread[names[column]][row], sample.classes)
        if row == 0:
            axes.set_title(_SPREAD_TITLES[names[column]])
        if column == 0:
            axes.set_ylabel(format_label(sample.source_names[row]), fontweight="bold")
    add_class_legend(figure, sample)
    return figure


def _plot_examples(examples_by_source: dict[str, list[ExampleRow]]) -> Figure:
    column_count = len(next(iter(examples_by_source.values())))
    width = min(PAGE_WIDTH_INCHES, 3.0 * column_count)
    figure, grid = create_subplots(column_count * len(examples_by_source), column_count, 1.8, width)
    for row, (name, examples) in enumerate(examples_by_source.items()):
        row_axes = grid[row * column_count : (row + 1) * column_count]
        pooled_draws = np.concatenate([example.draws for example in examples])  # one scale keeps the widths comparable
        for axes, example in zip(row_axes, examples):
            axes.hist(example.draws, fit_axis(axes, "x", pooled_draws, 40).tolist(), color=BLUE)
            axes.axvline(example.mean, color=ORANGE, linewidth=1)
            axes.set_title(f"{format_label(example.description)}\nstd {example.std:.2g}", fontsize=7.5, color="#39434e")
            hide_y_axis(axes)
            axes.tick_params(labelsize=7, color=GREY)
        row_axes[0].set_ylabel(format_label(name), fontweight="bold")
    return figure
