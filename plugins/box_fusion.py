"""Weighted box fusion (Solovyev, Wang and Gabruseva, 2021) for detection strings.

    plugins: box_fusion.py
    combine: {use: box_fusion, iou: 0.55, fields: score x y w h}

`fields` names the numbers of one box, in order: `score`, optionally `label`, and either `x y w h` or `x1 y1 x2 y2`.
"""

import numpy as np
from numpy.typing import NDArray

from kensemble import KensembleError, SourceError, combiner

Cells = NDArray[np.object_]
Numbers = NDArray[np.float64]
# Boxes by label, as rows of (score, x1, y1, x2, y2).
BoxesByLabel = dict[str, list[list[float]]]

_SIZE_FIELDS = ("x", "y", "w", "h")
_CORNER_FIELDS = ("x1", "y1", "x2", "y2")


@combiner(text=True, elementwise=True)
def box_fusion(
    preds: Cells, weights: Numbers, *, iou: float = 0.55, min_score: float = 0.0, fields: str = "score x y w h"
) -> Cells:
    """Average the boxes of one label that overlap by more than `iou`; boxes below `min_score` are ignored."""
    field_names = fields.split()
    if sorted(name for name in field_names if name != "label") not in (
        sorted(["score", *_SIZE_FIELDS]),
        sorted(["score", *_CORNER_FIELDS]),
    ):
        raise KensembleError(f"box_fusion: fields needs score, and x y w h or x1 y1 x2 y2, not '{fields}'")
    if not 0 < iou < 1 or weights.min() < 0:
        raise KensembleError("box_fusion needs an `iou` between 0 and 1, and no negative weight")
    fused_cells = []
    for cells in preds.reshape(len(preds), -1).T:
        boxes_by_label: BoxesByLabel = {}
        for source, cell in enumerate(cells):
            for label, score, corners in _parse_boxes(cell, field_names, source):
                if score > 0 and score >= min_score:
                    boxes_by_label.setdefault(label, []).append([score * weights[source], *corners])
        fused = [
            (label, box)
            for label, boxes in boxes_by_label.items()
            for box in _fuse_boxes(np.array(boxes), weights, iou)
        ]
        fused.sort(key=lambda item: -item[1][0])
        fused_cells.append(" ".join(_format_box(label, box, field_names) for label, box in fused))
    return np.array(fused_cells, object).reshape(preds.shape[1:])


def _parse_boxes(cell: str, field_names: list[str], source: int) -> list[tuple[str, float, list[float]]]:
    """Return each box's label, score and corners."""
    tokens = cell.split()
    boxes = []
    try:
        for start in range(0, len(tokens), len(field_names)):
            values = dict(zip(field_names, tokens[start : start + len(field_names)], strict=True))
            corners = [float(values[name]) for name in (_SIZE_FIELDS if "w" in values else _CORNER_FIELDS)]
            if "w" in values:
                corners[2] += corners[0]
                corners[3] += corners[1]
            score = float(values["score"])
            if not np.isfinite([score, *corners]).all() or corners[2] < corners[0] or corners[3] < corners[1]:
                raise ValueError("invalid box")
            boxes.append((values.get("label", ""), score, corners))
    except ValueError:
        raise SourceError(source, f"'{cell[:60]}' is not a list of boxes as '{' '.join(field_names)}'") from None
    return boxes


def _fuse_boxes(boxes: Numbers, weights: Numbers, min_iou: float) -> list[Numbers]:
    """Cluster rows of (weighted score, x1, y1, x2, y2) greedily by descending score, and average each cluster."""
    clusters: list[list[Numbers]] = []
    centers: list[Numbers] = []
    for box in boxes[np.argsort(-boxes[:, 0], kind="stable")]:
        overlaps = [_compute_iou(box[1:], center) for center in centers]
        if overlaps and max(overlaps) > min_iou:
            index = int(np.argmax(overlaps))
            clusters[index].append(box)
            members = np.array(clusters[index])
            centers[index] = np.average(members[:, 1:], axis=0, weights=members[:, 0])
        else:
            clusters.append([box])
            centers.append(box[1:])
    fused = []
    for cluster, center in zip(clusters, centers):
        # A box that few sources found gets a proportionally lower score.
        score = np.mean([box[0] for box in cluster]) * min(len(cluster), len(weights)) / weights.sum()
        fused.append(np.r_[score, center])
    return fused


def _compute_iou(first: Numbers, second: Numbers) -> float:
    intersection = np.prod(np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0))
    union = np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - intersection
    return float(intersection / union) if union else 0.0


def _format_box(label: str, box: Numbers, field_names: list[str]) -> str:
    score, x1, y1, x2, y2 = box
    values = {"score": score, "x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
    return " ".join(label if name == "label" else f"{values[name]:.6g}" for name in field_names)
