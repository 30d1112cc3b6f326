"""Write the test rows that the registry's blend is confident of, with labels for the next round of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items, format_path
from kensemble._utils.labels import canonicalize_label
from kensemble._utils.notes import collect_notes, note, suppress_notes
from kensemble.commands.outputs import check_output_table_path, iter_resolved_inputs
from kensemble.commands.resolve import load_registry
from kensemble.data.context import open_context
from kensemble.data.dataset import Dataset
from kensemble.data.labels import Labels
from kensemble.data.submission import load_test_dataset
from kensemble.data.truth import read_fold_names
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_float, cast_to_text
from kensemble.io.writer import write_frames
from kensemble.ledger.backups import open_output
from kensemble.pipeline.output import infer_test_classes
from kensemble.pipeline.soft_blend import ScoresError, SoftBlend
from kensemble.pipeline.steps import are_class_probabilities
from kensemble.pipeline.training import LabelledDataset
from kensemble.pipeline.transform import SegmentStream, report_all_source_errors
from kensemble.registry.paths import sort_naturally
from kensemble.registry.resolver import RegistryLike

_CONFIDENCE_TOLERANCE = 1e-12  # 1 - 0.07 is below 0.93 in floating point
_REGRESSION_TASKS = ("regression", "multitarget")


@dataclass(frozen=True)
class PseudoLabelOptions:
    """Exactly one of the first three fields is set: the first for classification, the others for regression."""

    min_confidence: float | None = None
    max_std: float | None = None
    keep_fraction: float | None = None
    soft: bool = False
    per_fold: bool | None = None  # None means true if every source declares its fold `models`

    def __post_init__(self) -> None:
        upper_bounds = {"min_confidence": 1.0, "max_std": math.inf, "keep_fraction": 1.0}
        names = [name for name in upper_bounds if getattr(self, name) is not None]
        if len(names) != 1:
            raise KensembleError(
                "give exactly one of --min-confidence (classification), --max-std and --keep-fraction (regression)"
            )
        value = getattr(self, names[0])
        if not (isinstance(value, Real) and 0 <= float(value) <= upper_bounds[names[0]]):
            raise KensembleError(f"{names[0]} must be a number from 0 to {upper_bounds[names[0]]:g}, not {value!r}")


@dataclass(frozen=True)
class FoldCounts:
    fold: str
    rows: int
    counts: dict[str, int]


@dataclass(frozen=True)
class PseudoLabelRecord:
    output: str
    rows: int  # written, over all folds
    test_rows: int
    criterion: str
    soft: bool
    counts: dict[str, int]  # by class; for multilabel, of each label's positives; empty for regression
    folds: list[FoldCounts]  # empty unless the labels are per fold
    held_out_accuracy: float | None  # of the hard labels of the OOF rows that meet the same criterion
    notes: list[str]


@dataclass(frozen=True)
class _Fold:
    name: str = ""
    model_index: int | None = None  # None uses all models
    code: int | None = None  # in `Truth.fold`


@dataclass(frozen=True)
class _Selection:
    """The selected test rows of one fold."""

    rows: Array
    labels: dict[str, pl.Series]  # by column name
    measure: pl.Series  # the confidence, or the standard deviation of the sources
    counts: dict[str, int]


def write_pseudo_labels(
    registry_like: RegistryLike,
    output: Path,
    options: PseudoLabelOptions,
    plugins: Sequence[Path] = (),
    cache: bool = True,
    skip_checks: Sequence[str] = (),
) -> PseudoLabelRecord:
    """Select test rows by `options`, and write their ids and labels to `output`. No run is recorded."""
    registry = load_registry(registry_like, plugins, cache=cache, only=[None], skip_checks=skip_checks)
    check_output_table_path(registry, output)
    if registry.blend.is_text:
        raise KensembleError(f"{registry.blend.combine.title} blends text; pseudo-labels need numeric predictions")

    with (
        collect_notes() as notes,
        open_context(registry, cache) as context,
        open_output(output, iter_resolved_inputs(registry), registry.directory) as pending,
    ):
        test, _ = load_test_dataset(context, registry.blend.sources)
        blend = SoftBlend.load(test)
        _check_task(blend, options)
        folds = _list_folds(blend, options.per_fold)
        with report_all_source_errors(test, registry.blend):
            blend, selections = _select_rows(blend, folds, options)
        context.inputs.verify_unchanged()
        frame = _create_table(test, folds, selections, is_parquet=output.suffix.lower() == ".parquet")
        if frame.is_empty():
            note("no test row meets the criterion, so the file has only its header")
        accuracy = _compute_held_out_accuracy(blend, options.min_confidence)
        pending.registry = registry.path.name if registry.path else None  # so that no glob of it takes this file
        pending.digest = write_frames(pending.file, output.name, [frame])

    return PseudoLabelRecord(
        output=format_path(output),
        rows=len(frame),
        test_rows=len(test.ids),
        criterion=_describe_criterion(options),
        soft=options.soft,
        counts={name: sum(selection.counts[name] for selection in selections) for name in selections[0].counts},
        folds=[
            FoldCounts(fold.name, len(selection.rows), selection.counts)
            for fold, selection in zip(folds, selections)
            if fold.model_index is not None
        ],
        held_out_accuracy=accuracy,
        notes=[*registry.blend.notes, *notes.format_lines(), *pending.back_up_target()],
    )


def _check_task(blend: SoftBlend, options: PseudoLabelOptions) -> None:
    if blend.labelled is None:
        return
    task = blend.labelled.labels.task
    if task in _REGRESSION_TASKS and options.min_confidence is not None:
        raise KensembleError(
            "a regression has no class probabilities; select by the sources' agreement with --max-std or "
            "--keep-fraction instead of --min-confidence"
        )
    if task not in _REGRESSION_TASKS and options.min_confidence is None:
        raise KensembleError(f"the labels are {task}; select rows with --min-confidence")


def _describe_criterion(options: PseudoLabelOptions) -> str:
    if options.min_confidence is not None:
        return f"confidence of {options.min_confidence:g} or more"
    if options.keep_fraction is not None:
        return f"the {100 * options.keep_fraction:g}% on which the sources agree most"
    return f"a standard deviation of the sources of {options.max_std:g} or less"


# Folds


def _list_folds(blend: SoftBlend, per_fold: bool | None) -> list[_Fold]:
    """Return a fold for each fold model of the test files, or a single one that uses all models."""
    registry = blend.test.context.registry
    model_counts = {source.name: source.files["test"].models for source in registry.blend.sources}
    pooled_names = [name for name, count in model_counts.items() if count == 1]
    if per_fold is False or (per_fold is None and pooled_names):
        note("these labels come from models that saw every fold, so a CV score after training on them is optimistic")
        return [_Fold()]

    def create_error(problem: str) -> KensembleError:
        return KensembleError(f"cannot label per fold: {problem}. --no-per-fold writes one label for each row")

    if pooled_names:
        raise create_error(
            f"no fold models are declared for {format_items(pooled_names)}; set test: {{draws: ..., models: N}}"
        )
    model_count = max(model_counts.values())
    if blend.labelled and blend.labelled.truth.fold is not None and not registry.config.cv.time:
        folds = _read_given_folds(blend.labelled)
    elif blend.recipe.is_learned:
        raise create_error("a learned blend needs the folds that the models were trained on, in cv.column without time")
    else:
        folds = [_Fold(str(index), index) for index in range(model_count)]
    for name, count in model_counts.items():
        if count != len(folds):
            raise create_error(f"source '{name}' has {count} fold models, but there are {len(folds)} folds")
    return folds


def _read_given_folds(labelled: LabelledDataset) -> list[_Fold]:
    """Return the folds in ascending order of their values, which is the order of the fold models."""
    assert labelled.truth.fold is not None
    codes = np.unique(labelled.truth.fold).tolist()
    names = read_fold_names(labelled.oof)
    code_by_name = {names[code]: code for code in codes}
    numbers = cast_to_float(pl.Series(list(code_by_name)))
    ordered = sorted(code_by_name, key=float) if numbers.is_finite().all() else sort_naturally(code_by_name)
    return [_Fold(name, index, code_by_name[name]) for index, name in enumerate(ordered)]


# Selection


def _select_rows(
    blend: SoftBlend, folds: Sequence[_Fold], options: PseudoLabelOptions
) -> tuple[SoftBlend, list[_Selection]]:
    """Select from the output of the last step that is on the labels' scale; return the blend that ends there."""
    while True:
        try:
            if options.min_confidence is None:
                return blend, [_select_by_agreement(blend, fold, options) for fold in folds]
            return blend, [_select_by_confidence(blend, fold, options.min_confidence, options.soft) for fold in folds]
        except ScoresError as error:
            if not blend.recipe.postprocess:
                expected = "the labels' units" if options.min_confidence is None else "probabilities"
                raise KensembleError(
                    f"pseudo-labels need {expected}, but {error}. Remove the step that changes the scale, add its "
                    "inverse under postprocess, or fit the scale to OOF labels with postprocess: calibrate or isotonic"
                ) from None
            blend = blend.drop_last_step()


def _select_by_confidence(blend: SoftBlend, fold: _Fold, min_confidence: float, soft: bool) -> _Selection:
    values = blend.predict(fold.model_index, fold.code, require_probabilities=True)
    is_multiclass = blend.labelled.labels.task == "multiclass" if blend.labelled else are_class_probabilities([values])
    probabilities = values.reshape(len(values), -1).clip(0, 1)
    indicators, confidence = _classify_rows(probabilities, is_multiclass)
    rows = np.flatnonzero(confidence >= min_confidence - _CONFIDENCE_TOLERANCE)
    indicators = indicators[rows]

    labels = blend.labelled.labels if blend.labelled else None
    names = labels.columns if labels else infer_test_classes(blend.test)
    counts = dict(zip(names, indicators.sum(axis=0).tolist()))
    if len(names) == 1:
        positive_count = counts[names[0]]
        classes = _spell_indicator(labels, 0)
        counts = dict(zip(classes, (len(rows) - positive_count, positive_count)))
    if soft:
        columns = dict(zip(names, map(pl.Series, probabilities[rows].T)))
    else:
        columns = _spell_hard_labels(indicators, names, labels, is_multiclass)
    return _Selection(rows, columns, pl.Series("confidence", confidence[rows]), counts)


def _classify_rows(probabilities: Array, is_multiclass: bool) -> tuple[Array, Array]:
    """Return the hard labels as 0 and 1, (rows, columns), and the probability of each row's least certain one."""
    if is_multiclass:
        indicators = np.arange(probabilities.shape[1]) == probabilities.argmax(axis=1)[:, None]
        return indicators.astype(np.intp), probabilities.max(axis=1)
    return (probabilities >= 0.5).astype(np.intp), np.maximum(probabilities, 1 - probabilities).min(axis=1)


def _select_by_agreement(blend: SoftBlend, fold: _Fold, options: PseudoLabelOptions) -> _Selection:
    test = blend.test
    registry = test.context.registry
    values = blend.predict(fold.model_index, fold.code, require_probabilities=False)

    stds_by_segment = {}
    for segment in test.segments:
        sources = registry.blend.get_segment_sources(segment)
        if len(sources) < 2:
            raise KensembleError(f"agreement needs two sources, and segment '{segment}' has only '{sources[0].name}'")
        stream = SegmentStream(test, segment, sources, model_index=fold.model_index)
        with suppress_notes():  # the predictor has made them
            stds = np.concatenate([np.std(preds, axis=0) for preds, _ in stream.iter_blocks()])
        stds_by_segment[segment] = stds.reshape(len(stds), -1).max(axis=1)
    stds = test.assemble_segments(stds_by_segment)

    if options.keep_fraction is None:
        rows = np.flatnonzero(stds <= options.max_std)
    else:
        rows = np.sort(np.argsort(stds, kind="stable")[: round(options.keep_fraction * len(stds))])
    names = blend.labelled.labels.columns if blend.labelled else test.columns
    columns = dict(zip(names, map(pl.Series, values.reshape(len(values), -1)[rows].T)))
    return _Selection(rows, columns, pl.Series("std", stds[rows]), {})


def _compute_held_out_accuracy(blend: SoftBlend, min_confidence: float | None) -> float | None:
    """Return the share of correct hard labels among the OOF rows that reach `min_confidence`."""
    if min_confidence is None or blend.labelled is None or blend.evaluation is None:
        return None
    rows = blend.evaluation.scored_rows
    is_multiclass = blend.labelled.labels.task == "multiclass"
    predicted, confidence = _classify_rows(blend.evaluation.held_out[rows].reshape(len(rows), -1), is_multiclass)
    y = blend.labelled.labels.y[rows].reshape(len(rows), -1)
    expected, _ = _classify_rows(y, is_multiclass)
    is_correct = ((predicted == expected) | np.isnan(y)).all(axis=1)
    is_correct = is_correct[confidence >= min_confidence - _CONFIDENCE_TOLERANCE]
    if not len(is_correct):
        return None
    accuracy = float(is_correct.mean())
    standard_error = math.sqrt(min_confidence * (1 - min_confidence) / len(is_correct))
    if (is_multiclass or y.shape[1] == 1) and accuracy < min_confidence - 3 * standard_error:
        note("the blend is overconfident on the OOF rows; add postprocess: calibrate")
    return accuracy


# The output table


def _spell_indicator(labels: Labels | None, index: int) -> list[str]:
    """Return how the training labels write the values 0 and 1 of the target `index`."""
    spellings = ["0", "1"]
    if labels is None or labels.frame is None:
        return spellings
    cells = cast_to_text(labels.frame[labels.columns[index]])
    y = labels.y.reshape(len(cells), -1)[:, index]
    for value in (0, 1):
        distinct = cells.filter(y == value).unique(maintain_order=True).to_list()
        if len(set(map(canonicalize_label, distinct))) > 1:
            spellings[value] = f"not {cells.filter(y == 1)[0]}"  # `labels.positive` is one of several classes
        elif distinct:
            spellings[value] = distinct[0]
    return spellings


def _spell_hard_labels(
    indicators: Array, names: Sequence[str], labels: Labels | None, is_multiclass: bool
) -> dict[str, pl.Series]:
    """Convert `indicators`, (rows, columns), to the columns and spelling of the training labels."""
    frame = labels.frame if labels else None
    if not is_multiclass or (frame is not None and frame.width > 1):
        return {
            name: pl.Series(_spell_indicator(labels, index)).gather(indicators[:, index])
            for index, name in enumerate(names)
        }
    classes = list(names)
    if labels and frame is not None:
        cells = cast_to_text(frame.to_series())
        for index in np.flatnonzero(labels.y.any(axis=0)):
            classes[index] = cells[int(labels.y[:, index].argmax())]
    column_name = "label" if frame is None else frame.columns[0]
    return {column_name: pl.Series(classes).gather(indicators.argmax(axis=1))}


def _create_table(
    test: Dataset, folds: Sequence[_Fold], selections: Sequence[_Selection], is_parquet: bool
) -> pl.DataFrame:
    """Stack the folds' rows. A column whose name is already taken gets a trailing underscore."""
    ids = test.ids.slice(0, len(test.ids))
    frames = []
    for fold, selection in zip(folds, selections):
        columns = [*selection.labels.items(), (selection.measure.name, selection.measure)]
        if fold.model_index is not None:
            columns.append(("fold", pl.repeat(fold.name, len(selection.rows), dtype=pl.String, eager=True)))
        columns_by_name = ids[selection.rows].to_dict()
        for name, values in columns:
            unique_name = name
            while unique_name in columns_by_name:
                unique_name += "_"
            columns_by_name[unique_name] = values
        frames.append(pl.DataFrame(columns_by_name))
    table = pl.concat(frames)
    return table.with_columns(map(_parse_text_column, table.drop(ids.columns))) if is_parquet else table


def _parse_text_column(column: pl.Series) -> pl.Series:
    """Return a text column as booleans or numbers if that keeps its spelling; otherwise return it unchanged."""
    if column.dtype != pl.String or column.is_empty():
        return column
    if column.is_in(["False", "True"]).all():
        return column == "True"
    for dtype in (pl.Int64, pl.Float64):
        numbers = column.cast(dtype, strict=False)
        if numbers.cast(pl.String).equals(column):
            return numbers
    return column
