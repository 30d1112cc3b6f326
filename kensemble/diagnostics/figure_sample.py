"""Sample rows for figures: one value for each source and row, the rows' classes, and t-SNE embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kensemble._utils.arrays import Array
from kensemble._utils.progress import report_progress
from kensemble.pipeline.statistics import compute_prime_stride
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.plugin.truth import Truth

_MAX_ROW_COUNT = 20_000
_MAX_CLASS_COUNT = 10
_MAX_EMBEDDED_ROWS = 600
_MIN_EMBEDDED_ROWS = 10


@dataclass(frozen=True)
class FigureSample:
    source_names: Sequence[str]
    total_row_count: int  # of the segment
    preds: Array  # (sources, sampled rows)
    spread: Mapping[str, Array]  # shaped like `preds`; empty without draws
    column_description: str  # which prediction column is plotted; empty if there is only one
    classes: Array  # (sampled rows,): indices into `class_names`
    class_names: Sequence[str]
    embeddings: Mapping[str, Array] = field(default_factory=dict)  # (embedded rows, 2), by input description
    embedded_classes: Array = field(default_factory=lambda: np.empty(0, np.intp))


def create_figure_sample(
    source_names: Sequence[str],
    total_row_count: int,
    columns: Sequence[str],
    preds: Array,
    spread: Mapping[str, Array],
    truth: Truth | None,
    with_embeddings: bool,
) -> FigureSample:
    """Subsample `preds`, shaped (sources, rows[, columns]), together with `spread` and `truth` for the same rows."""
    rows = np.arange(0, preds.shape[1], compute_prime_stride(preds.shape[1], _MAX_ROW_COUNT))
    preds = preds[:, rows]
    spread = {name: values[:, rows] for name, values in spread.items()}
    column_indices, column_description = choose_plotted_columns(preds, columns)
    classes, class_names = _assign_classes(truth, rows) if truth else (np.zeros(len(rows), np.intp), ["all rows"])

    def take_plotted_column(values: Array) -> Array:
        return values if values.ndim == 2 else values[:, np.arange(len(rows)), column_indices]

    sample = FigureSample(
        source_names=source_names,
        total_row_count=total_row_count,
        preds=take_plotted_column(preds),
        spread={name: take_plotted_column(values) for name, values in spread.items()},
        column_description=column_description,
        classes=classes,
        class_names=class_names,
    )
    if with_embeddings and len(rows) >= _MIN_EMBEDDED_ROWS:
        return _add_embeddings(sample, preds, spread)
    return sample


def choose_plotted_columns(preds: Array, columns: Sequence[str]) -> tuple[Array, str]:
    """Return the index of the column to plot for each row, and a description of that choice."""
    if are_class_probabilities(preds):
        return preds.mean(axis=0).argmax(axis=1), "each row's most probable class"
    description = f"column {columns[0]}" if preds.ndim == 3 else ""
    return np.zeros(preds.shape[1], np.intp), description


def _assign_classes(truth: Truth, rows: Array) -> tuple[Array, list[str]]:
    """Return a class index for each of `rows`, and the class names. Numeric labels are binned into terciles."""
    y = truth.y[rows]
    if truth.task == "multiclass":
        names = [f"class {name}" for name in truth.columns]
        if len(names) > _MAX_CLASS_COUNT:
            names[_MAX_CLASS_COUNT - 1 :] = ["other classes"]
        return np.minimum(y.argmax(axis=1), _MAX_CLASS_COUNT - 1), names
    y = y.reshape(len(y), -1)[:, 0]
    if truth.task in ("binary", "multilabel"):
        return (y >= 0.5).astype(np.intp), ["label 0", "label 1"]
    edges = np.nanquantile(y, [1 / 3, 2 / 3])
    return np.searchsorted(edges, y), [f"label to {edges[0]:.3g}", f"label to {edges[1]:.3g}", "higher labels"]


def _add_embeddings(sample: FigureSample, preds: Array, spread: Mapping[str, Array]) -> FigureSample:
    """Embed a class-balanced subsample, so that a rare class has enough points to be visible."""
    rng = np.random.default_rng(0)
    class_codes = np.unique(sample.classes)
    rows_per_class = _MAX_EMBEDDED_ROWS // len(class_codes)
    selections = [rng.permutation(np.flatnonzero(sample.classes == code))[:rows_per_class] for code in class_codes]
    rows = np.sort(np.concatenate(selections))
    inputs = {"predictions": preds[:, rows]}
    if spread:
        inputs["predictions and spread"] = np.concatenate([preds[:, rows], spread["std"][:, rows]])
    report_progress("Embedding rows with t-SNE", 0, 1)
    embeddings = {name: _compute_tsne(values.swapaxes(0, 1).reshape(len(rows), -1)) for name, values in inputs.items()}
    return replace(sample, embeddings=embeddings, embedded_classes=sample.classes[rows])


def _compute_tsne(features: Array) -> Array:
    """Embed the standardized rows of `features`, shaped (rows, features), in two dimensions."""
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    features = features / np.maximum(np.abs(features).max(axis=0), 1e-300)
    features = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-12)
    features = np.column_stack([features, np.zeros(len(features))])  # TSNE requires at least two features
    with threadpool_limits(1):  # threading overhead exceeds its gain on so few rows
        tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, init="random", angle=0.7, random_state=0)
        return tsne.fit_transform(features)
