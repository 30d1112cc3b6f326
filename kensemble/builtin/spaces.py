"""Link functions: the scales on which predictions are summed."""

from typing import Literal

import numpy as np

from kensemble._utils.arrays import Array, reduce_last_axis
from kensemble.plugin.traits import MetricInput
from kensemble.plugin.truth import Truth

Link = Literal["raw", "logit", "log", "log1p"]
LINK_DESCRIPTIONS = {"raw": "raw values", "logit": "logits", "log": "log probabilities", "log1p": "log1p values"}
DEFAULT_LOG_OFFSET = 1e-7
_PROBABILITY_TOLERANCE = 1e-6
_MAX_NEGATIVE_FRACTION = 0.25  # predictions with more negative values than this are not counts or prices


def get_metric_link(truth: Truth) -> Link:
    """Return the link on which the metric of `truth` is best fitted."""
    if truth.task == "multiclass":
        return "log"
    if truth.task in ("binary", "multilabel"):
        return "logit"
    if truth.metric.traits.takes is MetricInput.PROBABILITIES and _is_in_unit_interval(truth.y):
        return "logit"
    if truth.metric.objective.log1p and np.nanmin(truth.y) >= 0:
        return "log1p"
    return "raw"


def choose_input_link(preds: Array, link: Link) -> Link:
    """Return `link`, or "raw" if `preds` lie outside its domain, as z-scores and logits do."""
    if link == "raw":
        return link
    if link == "log1p":
        return link if np.mean(preds < 0) < _MAX_NEGATIVE_FRACTION else "raw"
    return link if _is_in_unit_interval(preds) else "raw"


def _is_in_unit_interval(values: Array) -> bool:
    return bool(np.nanmin(values) >= -_PROBABILITY_TOLERANCE and np.nanmax(values) <= 1 + _PROBABILITY_TOLERANCE)


def compute_log_offset(source: Array, link: Link) -> float:
    """Return the constant to add to the probabilities of one `source` before taking logarithms.

    It is at least `0.3 / source.size`, since the rows give no evidence about smaller probabilities. If the source
    predicts exactly 0, as a forest does, it is half of the smallest positive prediction.
    """
    if link not in ("logit", "log"):
        return 0.0
    minimum_offset = 0.3 / source.size
    if source.min() > 0 and (link == "log" or source.max() < 1):
        return minimum_offset
    margins = np.minimum(source, 1 - source) if link == "logit" else source
    return max(float(margins.min(where=margins > 0, initial=0.02)) / 2, minimum_offset)


def apply_link(
    link: Link, values: Array, log_offset: float | Array = DEFAULT_LOG_OFFSET, dtype: type = np.float64
) -> Array:
    """Map predictions to the scale of `link`. Logarithms of probabilities are computed in `dtype`."""
    if link == "raw":
        return values
    if link == "log1p":
        return np.log1p(np.maximum(values, 0), dtype=np.float64)
    log_offset = np.asarray(log_offset, dtype)
    ratio = _clip_and_offset(values.astype(dtype), log_offset)
    if link == "logit":
        # Subtract before the cast: float32 cannot represent probabilities near 1.
        complement = np.subtract(1, values, out=np.empty_like(ratio), dtype=np.result_type(values, dtype))
        ratio /= _clip_and_offset(complement, log_offset)
    return np.log(ratio, out=ratio)


def _clip_and_offset(probabilities: Array, log_offset: Array) -> Array:
    np.clip(probabilities, 0, 1, out=probabilities)
    probabilities += log_offset
    return probabilities


def apply_inverse_link(link: Link, scores: Array) -> Array:
    """Map scores on the scale of `link` to predictions. For "log", the last axis holds the classes."""
    if link == "raw":
        return scores
    if link == "log1p":
        return np.expm1(np.maximum(scores, 0))
    if link == "logit":
        return 1 / (1 + np.exp(-np.maximum(scores, -700)))
    odds = np.exp(scores - reduce_last_axis(np.maximum, scores))
    return odds / reduce_last_axis(np.add, odds)
