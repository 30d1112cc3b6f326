"""The style, layout and axis scaling that all figures share."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from kensemble._utils.arrays import Array
from kensemble.report.terminal import escape_control_characters

# The Okabe-Ito palette, which is distinguishable with colour blindness.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
GREY = "#8a94a0"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#c9bd1c", "#7b4fb0", GREY)
PAGE_WIDTH_INCHES = 10.8
_MAX_LABEL_LENGTH = 30
_RC_PARAMS: Any = {
    "text.parse_math": False,  # a name may contain "$"; log axes therefore need `use_plain_ticks`
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser renders the text, so names in any script are displayed
    "svg.hashsalt": "kensemble",
}


@dataclass(frozen=True)
class CaptionedFigure:
    title: str
    figure: Figure
    caption: str = ""


@contextmanager
def apply_figure_style() -> Iterator[None]:
    """Override the user's matplotlibrc inside the block."""
    from matplotlib import style

    with style.context("default"), mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # missing glyphs, which the browser supplies, and tight layouts
        yield


def encode_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def create_subplots(
    count: int, column_count: int = 3, row_height: float = 2.7, width: float = PAGE_WIDTH_INCHES
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` axes in a grid; sizes are in inches."""
    column_count = min(column_count, count)
    row_count = math.ceil(count / column_count)
    figure = Figure((width, row_height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def create_categorical_axes(names: Sequence[str]) -> tuple[Figure, Axes]:
    """Create axes with one row for each name, the first at the top."""
    figure, [axes] = create_subplots(1, row_height=0.8 + 0.22 * len(names), width=8.0)
    axes.set_yticks(range(len(names)), [format_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="x", color="#e4e8ec")
    axes.set_axisbelow(True)
    return figure, axes


def format_label(name: object) -> str:
    """Escape a user's name and truncate it in the middle, since names usually differ at their ends."""
    label = re.sub("[\n\ufffe\uffff]", " ", escape_control_characters(str(name)))
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    half_length = _MAX_LABEL_LENGTH // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def describe_row_sample(sampled_count: int, row_count: int) -> str:
    if sampled_count < row_count:
        return f"Drawn from a sample of {sampled_count:,} of the {row_count:,} rows."
    return f"All {row_count:,} rows."


def describe_source_subset(plotted_count: int, source_count: int) -> str:
    return f"The first {plotted_count} of {source_count} sources." if plotted_count < source_count else ""


def use_plain_ticks(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def hide_y_axis(axes: Axes) -> None:
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def fit_axis(axes: Axes, axis_name: Literal["x", "y"], values: Array, bin_count: int = 1) -> Array:
    """Set the scale and limits of one axis to suit `values`, and return `bin_count + 1` bin edges along it.

    The scale is logarithmic if the values are positive and strongly skewed, like a rare class's probabilities.
    """
    low, high = _compute_robust_range(values)
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    if low > 0 and np.median(values) - low < (high - low) / 12 and high > 20 * low:
        low = max(low, high / 1e6)
        margin = (high / low) ** (1 / 40)
        axes.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": (low / margin, high * margin)})
        axis.set_major_locator(LogLocator(numticks=4))
        use_plain_ticks(axis)
        axis.set_tick_params(which="minor", length=0)
        return np.geomspace(low, high, bin_count + 1)
    margin = (high - low) / 40
    axes.set(**{f"{axis_name}scale": "linear", f"{axis_name}lim": (low - margin, high + margin)})
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return np.linspace(low, high, bin_count + 1)


def _compute_robust_range(values: Array) -> tuple[float, float]:
    """Return the range of `values` without extreme outliers, widened if it is empty."""
    lower_quantile = np.quantile(values, 0.005, method="higher")
    upper_quantile = np.quantile(values, 0.995, method="lower")
    tolerance = 2 * abs(upper_quantile - lower_quantile) or np.inf
    inliers = values[(values >= lower_quantile - tolerance) & (values <= upper_quantile + tolerance)]
    low = float(inliers.min())
    high = float(inliers.max())
    margin = 0.0 if high - low > 1e-9 * abs(high) else max(abs(high) / 10, 1e-3)
    return low - margin, high + margin
