"""Probe rows: inputs and predictions that are stored beside a fitted model and verified when it is loaded.

They detect a model that predicts differently after loading, as under another version of its library or plugin.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.groups import RowGroups
from kensemble._utils.notes import suppress_notes
from kensemble.checks import Check, CheckPolicy
from kensemble.data.metadata_values import MetadataType
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import FittedPipeline, FixedCombiner, FixedPostprocessor, LearnedModel
from kensemble.plugin.metadata import Metadata
from kensemble.plugin.model import Model, predict_model

_MAX_ROW_COUNT = 8
_MAX_VALUE_COUNT = 4096  # wide inputs get fewer rows, and at least one
_RELATIVE_TOLERANCE = 1e-5  # allows for float32 arithmetic on another processor

Probe = Mapping[str, Any]  # "step": an index into the combiner and post-processors; "input" and "output": arrays


def create_probes(fitted: FittedPipeline, preds: Array, metadata_types: Mapping[str, MetadataType]) -> list[Probe]:
    """Run `fitted` on a few evenly spaced rows of `preds`, (sources, rows[, columns]).

    Return a probe for the combiner and for each learned post-processor.
    """
    row_count = int(np.clip(_MAX_VALUE_COUNT // preds[:, 0].size, 1, _MAX_ROW_COUNT))
    values = preds[:, :: -(-preds.shape[1] // row_count)]
    probes: list[Probe] = []
    # A whole-segment plugin may refuse so few rows; the steps before it keep their probes.
    with suppress(KensembleError):
        for index, model in enumerate((fitted.combiner, *fitted.postprocessors)):
            output = _predict_probes(model, values, metadata_types)
            if not isinstance(model, FixedPostprocessor):
                probes.append({"step": index, "input": _to_storable(values), "output": _to_storable(output)})
            values = output
    return probes


def verify_probes(
    fitted: FittedPipeline, probes: list[Probe], metadata_types: Mapping[str, MetadataType], checks: CheckPolicy
) -> None:
    """Reject `fitted` unless it reproduces the output of each of `probes`."""
    models = (fitted.combiner, *fitted.postprocessors)
    for probe in probes:
        match probe:
            case {"step": int(index), "input": np.ndarray() as values, "output": np.ndarray() as expected} if (
                0 <= index < len(models) and expected.size
            ):
                model = models[index]
            case _:
                raise KensembleError("the stored model is damaged: a probe has no valid step, input or output")
        if difference := _describe_difference(_predict_probes(model, values, metadata_types), expected):
            checks.reject(
                Check.STORED_MODEL,
                f"the stored {model.title if isinstance(model, LearnedModel) else 'combiner'} {difference} on its "
                "probe rows. Install the library versions and plugins that it was fitted with, or fit it again here",
            )


def _predict_probes(model: Model, values: Array, metadata_types: Mapping[str, MetadataType]) -> Array:
    """Call one step on probe rows, which form a single group and have a spread derived from their values."""
    values = np.array(values, object if is_text(values) else None, order="C")
    is_combiner = isinstance(model, FixedCombiner) or (isinstance(model, LearnedModel) and model.combines)
    metadata = _create_metadata(metadata_types, values.shape[1] if is_combiner else len(values))
    with suppress_notes():
        if isinstance(model, FixedPostprocessor):
            return model.postprocess(values, RowGroups.from_codes(np.zeros(len(values), np.intp)), metadata)
        spread = {} if is_text(values) else dict.fromkeys(("std", "iqr", "range"), np.abs(values) / 16)
        return predict_model(model, values, spread, metadata)


def _create_metadata(metadata_types: Mapping[str, MetadataType], row_count: int) -> Metadata:
    """Return synthetic metadata for probe rows, so that no cell of the user's data needs to be stored."""
    columns = {"number": np.arange(row_count, dtype=float), "text": np.full(row_count, None)}
    return Metadata.from_columns({name: columns[metadata_type] for name, metadata_type in metadata_types.items()})


def _to_storable(values: Array) -> Array:
    return values.astype(str) if is_text(values) else values


def _describe_difference(actual: Array, expected: Array) -> str | None:
    """Describe the first cell in which `actual` differs from `expected`; return None if there is none."""
    if actual.shape != expected.shape or is_text(actual) != is_text(expected):
        return f"returns {actual.dtype} of shape {actual.shape} instead of {expected.dtype} of shape {expected.shape}"
    if is_text(expected):
        differs = _to_storable(actual) != expected
    else:
        differs = ~np.isclose(actual, expected, rtol=0, atol=_RELATIVE_TOLERANCE * float(np.abs(expected).max()))
    return f"predicts {actual[differs][0]} instead of {expected[differs][0]}" if differs.any() else None
