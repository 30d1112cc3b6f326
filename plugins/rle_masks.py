"""Blend segmentation masks that are written as run lengths: `start length start length ...`.

    plugins: rle_masks.py
    combine: {use: mask_vote, share: 0.5}
    metric: dice

`text=True` makes the cells arrive as strings. Only the runs' ends are handled, so the image's size and the order of
its pixels need not be known. An empty cell, or -1, is an empty mask.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kensemble import KensembleError, SourceError, combiner, metric

Cells = NDArray[np.object_]
Runs = NDArray[np.int64]  # a row for each run: its first pixel, and one past its last
Weights = NDArray[np.float64]


@combiner(text=True, elementwise=True)
def mask_vote(preds: Cells, weights: Weights, *, share: float = 0.5, empty: str = "") -> Cells:
    """Keep the pixels that have at least `share` of the weight. `empty` is written for a mask with none."""
    if not 0 < share <= 1 or weights.min() < 0:
        raise KensembleError("mask_vote needs a `share` above 0 and up to 1, and no negative weight")
    blend = []
    for cells in preds.reshape(len(preds), -1).T:
        masks = []
        for source, cell in enumerate(cells):
            try:
                masks.append(_decode_runs(cell))
            except KensembleError as error:
                raise SourceError(source, str(error)) from None
        runs = _threshold_coverage(masks, weights / weights.sum(), share)
        blend.append(" ".join(f"{start} {stop - start}" for start, stop in runs.tolist()) or empty)
    return np.array(blend, object).reshape(preds.shape[1:])


@metric(higher_is_better=True, takes="text")
def dice(y: Cells, pred: Cells) -> float:
    """The mean Dice coefficient of the masks; two empty ones score 1."""
    scores = []
    for cells in zip(y.ravel(), pred.ravel()):
        masks = [_decode_runs(cell) for cell in cells]
        overlap = _count_pixels(_threshold_coverage(masks, np.ones(2), 2))
        total_area = sum(map(_count_pixels, masks))
        scores.append(2 * overlap / total_area if total_area else 1.0)
    return float(np.mean(scores))


def _decode_runs(cell: str) -> Runs:
    try:
        runs = np.array([] if cell.strip() == "-1" else cell.split(), np.int64).reshape(-1, 2)
    except (ValueError, OverflowError):
        raise KensembleError(f"'{cell[:40]}' is not pairs of a start and a length") from None
    runs = runs[runs[:, 0].argsort()].cumsum(axis=1)
    if (np.diff(runs.ravel(), prepend=0) < 0).any():
        raise KensembleError(f"'{cell[:40]}' has runs that overlap, or a negative number")
    return runs


def _threshold_coverage(masks: Sequence[Runs], weights: Weights, min_weight: float) -> Runs:
    """Return the runs of pixels where the masks' weights sum to at least `min_weight`."""
    edges = np.unique(np.concatenate(masks))
    # A pixel is in a mask when an odd number of its runs' ends lie at or before it.
    coverage = sum(weight * (mask.ravel().searchsorted(edges, "right") % 2) for mask, weight in zip(masks, weights))
    is_covered = coverage >= min_weight * (1 - 1e-12)
    return edges[np.diff(is_covered, prepend=False)].reshape(-1, 2)


def _count_pixels(runs: Runs) -> int:
    return int(np.diff(runs).sum())
