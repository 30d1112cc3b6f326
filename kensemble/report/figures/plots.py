"""Plots that several commands use: intervals, heat maps, histograms and scatter plots."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kensemble._utils.arrays import Array
from kensemble.diagnostics.figure_sample import FigureSample
from kensemble.report.figures.style import (
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PAGE_WIDTH_INCHES,
    CaptionedFigure,
    create_categorical_axes,
    create_subplots,
    describe_row_sample,
    describe_source_subset,
    fit_axis,
    format_label,
    hide_y_axis,
)
from kensemble.report.matrix import compute_colour_thresholds, format_correlation, merge_triangles

_MAX_HISTOGRAM_COUNT = 32
_MAX_ANNOTATED_SIZE = 14
_MAX_PAIR_PLOT_SOURCES = 6
_MAX_PAIR_PLOT_ROWS = 4000


def plot_intervals(
    title: str, estimates: Mapping[str, tuple[float, float, float]], axis_label: str, caption: str
) -> CaptionedFigure:
    """Plot each name's (value, low, high)."""
    figure, axes = create_categorical_axes(list(estimates))
    for row, (value, low, high) in enumerate(estimates.values()):
        colour = GREY
        if low > 0:
            colour = GREEN
        elif high < 0:
            colour = ORANGE
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot(value, row, "o", color=colour, markersize=5)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel(format_label(axis_label))
    return CaptionedFigure(title, figure, f"{caption} Lines are 95% intervals, coloured where they exclude 0.")


def plot_heat_map(
    title: str, names: Sequence[str], matrices: Mapping[str, Array], order: Sequence[int], caption: str
) -> Iterator[CaptionedFigure]:
    """Yield the heat map of `matrices`, or nothing if no pair of sources has a defined value."""
    values, layout_caption = merge_triangles(matrices, order)
    if not np.isfinite(values).any():
        return
    size = len(order)
    is_annotated = size <= _MAX_ANNOTATED_SIZE
    width = min(PAGE_WIDTH_INCHES, 2.3 + 0.5 * size if is_annotated else 4.6 + 0.13 * size)
    figure, [axes] = create_subplots(1, row_height=width * 0.88, width=width)
    edges = np.unique(np.r_[compute_colour_thresholds(values), np.nanmax(values) + 1e-9])
    colours = colormaps["RdYlBu_r"](np.linspace(0.2, 0.8, len(edges) - 1))
    image = axes.imshow(values, ListedColormap(colours), BoundaryNorm(edges, len(edges) - 1), interpolation="nearest")
    labels = [format_label(names[index]) for index in order]
    axes.set_xticks(range(size), labels, rotation=90 if size > 8 else 40, ha="center" if size > 8 else "right")
    axes.set_yticks(range(size), labels)
    axes.tick_params(length=0, labelsize=min(9, 560 / size))
    axes.spines[:].set_visible(False)
    if is_annotated:
        for row, column in zip(*np.nonzero(np.isfinite(values))):
            axes.text(column, row, format_correlation(values[row, column]), ha="center", va="center", fontsize=8.5)
    else:
        figure.colorbar(image, shrink=0.6, ticks=edges, format="%.3f")
    yield CaptionedFigure(title, figure, f"{layout_caption}. Each colour is a decile of the pairs. {caption}")


def plot_distributions(
    title: str, series_by_source: Mapping[str, Mapping[str, Array]], caption: str
) -> CaptionedFigure:
    """Plot one panel for each source, with a histogram for each of its named series."""
    plotted = list(series_by_source.items())[:_MAX_HISTOGRAM_COUNT]
    column_count = 4 if len(plotted) > 6 else 3
    figure, grid = create_subplots(len(plotted), column_count, 2.0, min(PAGE_WIDTH_INCHES, 4.2 * len(plotted)))
    for axes, (name, series) in zip(grid, plotted):
        draw_histograms(axes, series)
        axes.set_title(format_label(name))
    if len(plotted[0][1]) > 1:
        grid[0].legend()
    return CaptionedFigure(title, figure, f"{caption} {describe_source_subset(len(plotted), len(series_by_source))}")


def draw_histograms(axes: Axes, series: Mapping[str, Array], colours: Sequence[str] = ()) -> None:
    """Draw normalized histograms with common bins. Outliers are counted in the outermost bins."""
    series = {name: values for name, values in series.items() if values.size}
    edges = fit_axis(axes, "x", np.concatenate([values.ravel() for values in series.values()]), 40)
    for index, (name, values) in enumerate(series.items()):
        frequencies = np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / values.size
        colour = colours[index] if colours else f"C{index}"
        axes.stairs(frequencies, edges, fill=True, alpha=0.25, color=colour)
        axes.stairs(frequencies, edges, color=colour, label=format_label(name))
    hide_y_axis(axes)


def describe_sample(sample: FigureSample, plotted_row_count: int | None = None) -> str:
    description = describe_row_sample(plotted_row_count or sample.preds.shape[1], sample.total_row_count)
    return f"{description} Values are of {sample.column_description}." if sample.column_description else description


def get_class_masks(classes: Array) -> list[tuple[int, Array]]:
    """Return each class code with its row mask, largest class first, so that rare classes are drawn on top."""
    masks = [(int(code), classes == code) for code in np.unique(classes)]
    return sorted(masks, key=lambda item: -item[1].sum())


def draw_class_histograms(axes: Axes, values: Array, classes: Array) -> None:
    masks = get_class_masks(classes)
    draw_histograms(axes, {str(code): values[mask] for code, mask in masks}, [COLOURS[code] for code, _ in masks])


def draw_scatter(axes: Axes, x: Array, y: Array, classes: Array) -> None:
    for code, mask in get_class_masks(classes):
        alpha = float(np.clip(14 / np.sqrt(mask.sum()), 0.12, 0.8))
        axes.plot(x[mask], y[mask], "o", color=COLOURS[code], ms=2.8, mew=0, alpha=alpha, rasterized=True)
    fit_axis(axes, "x", x)
    fit_axis(axes, "y", y)


def add_class_legend(figure: Figure, sample: FigureSample) -> None:
    labels = [format_label(name) for name in sample.class_names]
    if len(labels) > 1:
        handles = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in COLOURS[: len(labels)]]
        figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 5))


def plot_pairs(segment_name: str, sample: FigureSample) -> Iterator[CaptionedFigure]:
    """Yield lower-triangular scatter matrices of the predictions and, with draws, of their std."""
    rows = slice(None, None, math.ceil(sample.preds.shape[1] / _MAX_PAIR_PLOT_ROWS))
    classes = sample.classes[rows]
    quantities = {"predictions": sample.preds}
    if "std" in sample.spread:
        quantities["spreads (std)"] = sample.spread["std"]
    for quantity, values in quantities.items():
        varying_sources = np.flatnonzero(values.min(axis=1) < values.max(axis=1))
        sources = varying_sources[:_MAX_PAIR_PLOT_SOURCES]
        size = len(sources)
        if size < 2:
            continue
        width = min(PAGE_WIDTH_INCHES, 2.4 * size)
        figure, grid = create_subplots(size**2, size, width * 0.85 / size, width)
        for index, axes in enumerate(grid):
            row, column = divmod(index, size)
            if column > row:
                axes.remove()
                continue
            if column == row:
                draw_class_histograms(axes, values[sources[column], rows], classes)
            else:
                draw_scatter(axes, values[sources[column], rows], values[sources[row], rows], classes)
            axes.tick_params(labelsize=7, labelbottom=row == size - 1, labelleft=column == 0)
            if row == size - 1:
                axes.set_xlabel(format_label(sample.source_names[sources[column]]))
            if column == 0:
                axes.set_ylabel(format_label(sample.source_names[sources[row]]))
        add_class_legend(figure, sample)
        caption = f"{describe_sample(sample, len(classes))} {describe_source_subset(size, len(varying_sources))}"
        yield CaptionedFigure(f"{segment_name}: pairs of {quantity}", figure, caption)


def plot_embeddings(segment_name: str, sample: FigureSample) -> Iterator[CaptionedFigure]:
    """Yield the t-SNE figure, if `sample` has embeddings."""
    if not sample.embeddings:
        return
    figure, grid = create_subplots(len(sample.embeddings), row_height=4.2, width=5.2 * len(sample.embeddings))
    for axes, (title, coordinates) in zip(grid, sample.embeddings.items()):
        draw_scatter(axes, coordinates[:, 0], coordinates[:, 1], sample.embedded_classes)
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#d9dee4")
    add_class_legend(figure, sample)
    caption = "Rows with similar predictions lie close together. "
    caption += describe_row_sample(len(sample.embedded_classes), sample.total_row_count)
    if len(sample.class_names) > 1:
        caption += " The sample is balanced by class."
    yield CaptionedFigure(f"{segment_name}: t-SNE", figure, caption)
