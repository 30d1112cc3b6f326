"""The checks for each kind of plugin. The pipeline's own calls verify shape and finiteness."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array, make_read_only
from kensemble.builtin.combiners import mean
from kensemble.data.inputs import load_table
from kensemble.io.cells import convert_to_matrix
from kensemble.io.table import ReadRequest
from kensemble.pipeline.fit import FixedPostprocessor, Recipe, fit_pipeline
from kensemble.pipeline.steps import apply_combiner, apply_normalizer, validate_step_output
from kensemble.plugin.decorators import create_step
from kensemble.plugin.model import Model
from kensemble.plugin.step import Step, call_plugin, is_rowwise
from kensemble.plugin.traits import NormalizerForm, PluginKind
from kensemble.testing.examples import Example

_SLICE_BOUNDARIES = (0, 1, 2, 5, 12, 45)


class ContractError(AssertionError):
    """A plugin violated its contract."""


def _require_condition(step: Step, condition: object, failure: str) -> None:
    if not condition:
        raise ContractError(f"{step.title} {failure}")


def _call_twice(step: Step, call: Callable[[], Any], inputs: Sequence[Array]) -> Array:
    """Return the result of `call`, after checking that it is repeatable and leaves `inputs` unchanged."""
    originals = [values.copy() for values in inputs]
    results = []
    for _ in range(2):
        results.append(np.array(call()))
        _require_condition(step, all(map(np.array_equal, inputs, originals)), "changed its input; work on a copy")
    is_repeatable = np.array_equal(results[0], results[1])
    _require_condition(step, is_repeatable, "is not repeatable: two calls gave different results; fix any seed")
    return results[0]


def _require_independence(
    step: Step, full_result: Array, call_on_slice: Callable[[slice], Array], unit: str = "row"
) -> None:
    """Check that the result for each slice of the first axis equals that slice of `full_result`."""
    length = len(full_result)
    boundaries = sorted({min(boundary, length) for boundary in (*_SLICE_BOUNDARIES, length)})
    for start, stop in pairwise(boundaries):
        actual = call_on_slice(slice(start, stop))
        expected = full_result[start:stop]
        if np.array_equal(actual, expected):
            continue
        message = f"{step.title} depends on the block: a {unit}'s result changes with the others"
        if actual.shape == expected.shape and actual.dtype.kind == "f" and np.allclose(actual, expected, rtol=1e-9):
            message += " in the last bits, as after a matrix product; add the terms in turn"
        raise ContractError(message)


def check_loader(step: Step, path: Path) -> None:
    suffixes = step.traits.suffixes
    has_valid_suffixes = not isinstance(suffixes, str) and all(suffix.startswith(".") for suffix in suffixes)
    _require_condition(step, has_valid_suffixes, 'needs a list of suffixes with their dots: @loader(suffixes=[".ext"])')
    matches_path = path.name.lower().endswith(tuple(suffix.lower() for suffix in suffixes))
    _require_condition(step, matches_path, f"would never be given '{path.name}', which ends in none of its suffixes")
    original_bytes = path.read_bytes()

    def read_cells(batch_row_count: int = 1 << 18) -> Array:
        table = load_table(step, path)
        batches = list(table.iter_batches(ReadRequest(dict.fromkeys(table.fields, pl.String), batch_row_count)))
        _require_condition(step, path.is_file() and path.read_bytes() == original_bytes, "changed its input file")
        float_columns = [column for batch in batches for column in batch if column.dtype.is_float()]
        _require_condition(step, not any(column.is_infinite().any() for column in float_columns), "returned infinity")
        for name in batches[0].columns:
            is_empty = all(_is_all_missing(batch[name]) for batch in batches)
            _require_condition(step, not is_empty, f"returned only NaN or blanks in column '{name}'")
        return np.concatenate([convert_to_matrix(batch, text=True) for batch in batches])

    cells = _call_twice(step, read_cells, ())
    _require_condition(
        step, np.array_equal(cells, read_cells(7)), "depends on the block: smaller batches hold other rows"
    )


def _is_all_missing(column: pl.Series) -> bool:
    return (column.fill_nan(None) if column.dtype.is_float() else column).is_null().all()


def _check_normalizer(step: Step, example: Example) -> None:
    values = example.preds[0].copy()
    result = _call_twice(step, lambda: apply_normalizer(step, values), [values])
    if is_rowwise(step):
        _require_independence(step, result, lambda rows: apply_normalizer(step, values[rows]))
    elif values.ndim > 1:
        _require_independence(step, result.T, lambda columns: apply_normalizer(step, values[:, columns]).T, "group")
    elif step.traits.form is NormalizerForm.PASSES:
        transform_chunk = step(np.array_split(make_read_only(values), min(3, len(values))))

        def transform_rows(rows: slice) -> Array:
            return call_plugin(step.title, transform_chunk, make_read_only(values[rows]))

        chunked_result = validate_step_output(step.title, transform_rows(slice(None)), values.shape)
        _require_condition(
            step, np.allclose(chunked_result, result), "depends on the block: other chunks give another result"
        )
        _require_independence(step, chunked_result, transform_rows)


def _check_combiner(step: Step, example: Example) -> None:
    _check_pipeline(step, Recipe(step), example)
    if step.traits.elementwise and not step.is_learned and example.preds.ndim > 2:
        training = example.create_training()

        def combine_columns(columns: slice) -> Array:
            return apply_combiner(step, training.preds[:, :, columns].copy(), training.weights, training.names, False).T

        _require_independence(step, combine_columns(slice(None)), combine_columns, "column")


def _check_postprocessor(step: Step, example: Example) -> None:
    if step.is_learned:
        _check_pipeline(step, Recipe(create_step(mean), (step,)), example)
        return
    pred = example.preds[0].copy()
    model = FixedPostprocessor(step, example.create_truth().columns)
    result = _call_twice(step, lambda: model.predict(pred, {}), [pred])
    if is_rowwise(step):
        _require_independence(step, result, lambda rows: model.predict(pred[rows], {}))
    if step.traits.elementwise and pred.ndim > 1:
        _require_independence(step, result.T, lambda columns: model.predict(pred[:, columns], {}).T, "column")


def _check_pipeline(step: Step, recipe: Recipe, example: Example) -> None:
    """Fit `recipe`, which contains `step`, and check its predictions."""
    training = example.create_training()
    models: list[Model] = []

    def fit_and_predict() -> Array:
        models.append(fit_pipeline(recipe, training.detach()))
        return models[-1].predict(training.preds, training.spread)

    def predict_rows(rows: slice) -> Array:
        spread = {name: values[:, rows].copy() for name, values in training.spread.items()}
        return models[0].predict(training.preds[:, rows].copy(), spread)

    inputs = [training.preds, training.weights, training.truth.y, *training.spread.values()]
    result = _call_twice(step, fit_and_predict, inputs)
    if is_rowwise(step):
        _require_independence(step, result, predict_rows)


def _check_metric(step: Step, example: Example) -> None:
    truth = example.create_truth(step)
    pred = example.preds[0].copy()

    def compute_score() -> float:
        score = truth.score(pred)
        _require_condition(step, np.isfinite(score), "returned NaN or infinity")
        return score

    score = float(_call_twice(step, compute_score, [pred, truth.y]))
    order = np.random.default_rng(0).permutation(len(pred))
    shuffled_score = truth.take(order).score(pred[order])
    _require_condition(
        step, np.isclose(shuffled_score, score), "depends on the order of the rows, which folds and blocks change"
    )
    is_direction_wrong = truth.loss_sign * (truth.score(truth.y) - score) > 1e-9
    failure = f"says higher_is_better={step.traits.higher_is_better}, but scores the labels themselves as worse"
    _require_condition(step, not is_direction_wrong, failure)


CHECKS_BY_KIND: dict[PluginKind, Callable[[Step, Example], None]] = {
    "normalizer": _check_normalizer,
    "combiner": _check_combiner,
    "postprocessor": _check_postprocessor,
    "metric": _check_metric,
}
