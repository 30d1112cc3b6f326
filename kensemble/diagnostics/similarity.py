"""Pairwise similarity of sources, and clustering by it."""

from collections.abc import Mapping

import numpy as np

from kensemble._utils.arrays import Array, is_text
from kensemble._utils.ranks import rank_columns

_NEAR_DUPLICATE_THRESHOLD = 0.999
_MIN_NORM = 1e-300


def compute_similarity_matrices(preds: Array, ranks: Array | None = None) -> dict[str, Array]:
    """Return (sources, sources) matrices for `preds`, shaped (sources, rows[, columns]).

    Numbers give "pearson" and "spearman", averaged over columns and NaN for a constant source; `ranks` saves
    recomputing `rank_sources(preds)`. Text gives "agreement", the fraction of equal cells.
    """
    if is_text(preds):
        codes = np.unique(preds.astype(str), return_inverse=True)[1].reshape(len(preds), -1)
        return {"agreement": np.array([(codes == source_codes).mean(axis=1) for source_codes in codes])}
    if ranks is None:
        ranks = rank_sources(preds)
    return {"pearson": compute_correlation_matrix(preds), "spearman": compute_correlation_matrix(ranks)}


def get_robust_matrix(matrices: Mapping[str, Array]) -> Array:
    """Return the matrix that an outlier cannot distort: rank correlation, or agreement for text."""
    return matrices["spearman"] if "spearman" in matrices else matrices["agreement"]


def rank_sources(preds: Array) -> Array:
    """Rank each column of each source; the result has shape (sources, rows, columns)."""
    return np.stack([rank_columns(source) for source in preds])


def scale_to_unit_norm(values: Array) -> Array:
    """Center and normalize the columns of (..., rows, columns), so that dot products are correlations."""
    # Dividing by the maximum prevents overflow; subtracting the first row makes a constant column exactly 0.
    scaled = values / np.maximum(np.abs(values).max(axis=-2, keepdims=True), _MIN_NORM)
    scaled -= scaled[..., :1, :].copy()
    scaled -= scaled.mean(axis=-2, keepdims=True)
    scaled /= np.maximum(np.linalg.norm(scaled, axis=-2, keepdims=True), _MIN_NORM)
    return scaled


def compute_correlation_matrix(preds: Array) -> Array:
    """Return Pearson's correlation of each pair of sources, averaged over the columns that vary in both."""
    unit_columns = scale_to_unit_norm(preds.reshape(*preds.shape[:2], -1).astype(np.float64, copy=False))
    is_varying = unit_columns.any(axis=1).astype(float)
    flattened = unit_columns.reshape(len(unit_columns), -1)
    with np.errstate(invalid="ignore"):
        return (flattened @ flattened.T / (is_varying @ is_varying.T)).clip(-1, 1)


def order_by_clustering(similarity: Array) -> list[int]:
    """Return the leaf order of average-linkage clustering, in which similar sources are adjacent."""
    if len(similarity) < 3:
        return list(range(len(similarity)))
    from scipy.cluster.hierarchy import leaves_list, linkage

    distances = 1 - np.nan_to_num(similarity, nan=-1)
    return leaves_list(linkage(distances[np.triu_indices(len(distances), 1)], "average")).tolist()


def find_near_duplicates(similarity: Array) -> list[list[int]]:
    """Return the connected components, of two or more sources, of the graph of near-identical pairs."""
    from scipy.sparse.csgraph import connected_components

    component_count, labels = connected_components(similarity >= _NEAR_DUPLICATE_THRESHOLD, directed=False)
    components = [np.flatnonzero(labels == label).tolist() for label in range(component_count)]
    return [members for members in components if len(members) > 1]


def compute_median_similarities(similarity: Array) -> list[float]:
    """Return each source's median similarity to the others; NaN where none is defined."""
    medians = []
    for index, row in enumerate(similarity):
        others = np.delete(row, index)
        defined = others[np.isfinite(others)]
        medians.append(float(np.median(defined)) if defined.size else np.nan)
    return medians
