"""The argument and the result of a combiner that is declared with `public_scores=True`."""

from collections.abc import Sequence
from dataclasses import dataclass

from kensemble._utils.arrays import Array
from kensemble.plugin.traits import ScoreModel


@dataclass(frozen=True, eq=False)
class PublicScore:
    """The public score of one source, or of a weighted mean of the sources.

    Attributes
    ----------
    weights : ndarray of shape (sources,)
        The submitted weights, which sum to 1; one-hot for a source's `lb`.
    score : float
    run_id : str or None
        The recorded run that was submitted; None for a source's `lb`.
    """

    weights: Array
    score: float
    run_id: str | None = None


@dataclass(frozen=True, eq=False)
class Leaderboard:
    """The public scores, and the second moments of the normalized test predictions.

    Attributes
    ----------
    names : tuple of str
        The sources' names.
    weights : ndarray of shape (sources,)
        The registry's weights.
    scores : sequence of PublicScore
        Each source's `lb`, then the scored runs that were weighted means of the same files.
    score_model : ScoreModel
        The metric's trait.
    gram : ndarray of shape (sources, sources)
        For a squared error, the mean products of the sources' differences from the first source; otherwise their
        covariances.
    row_count : int
        The number of test rows.
    """

    names: tuple[str, ...]
    weights: Array
    scores: Sequence[PublicScore]
    score_model: ScoreModel
    gram: Array
    row_count: int


@dataclass(frozen=True, eq=False)
class LeaderboardFit:
    """Weights derived from a `Leaderboard`.

    Attributes
    ----------
    weights : ndarray of shape (sources,)
        Their sum must be positive; the blend is divided by it.
    forecast : float or None
        The expected public score of the blend.
    scores : sequence of PublicScore or None
        The scores that were used, for the report; None means all.
    """

    weights: Array
    forecast: float | None = None
    scores: Sequence[PublicScore] | None = None
