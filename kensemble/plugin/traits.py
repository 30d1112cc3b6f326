"""The properties that a plugin declares in its decorator. The host reads these, and never a plugin's name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Literal, get_args

from kensemble._utils.arrays import Array

PluginKind = Literal["loader", "normalizer", "combiner", "postprocessor", "metric"]
PLUGIN_KINDS: tuple[PluginKind, ...] = get_args(PluginKind)

# A trait of this type may depend on how a registry configures the step.
OptionPredicate = bool | Callable[[Mapping[str, Any]], bool]
SpreadUsage = bool | Sequence[str]


class Scale(StrEnum):
    """The scale of a step's output, declared with the decorator argument `scale`."""

    UNCHANGED = "unchanged"  # the scale of the step's input
    LABEL = "label"
    PROBABILITY = "probability"
    LOGIT = "logit"
    LOG = "log"
    POWER = "power"
    RANK = "rank"
    STANDARDIZED = "standardized"


class NormalizerForm(StrEnum):
    """What a normalizer receives as `x`."""

    GROUP = "group"  # one group, shaped (rows,)
    GROUPS = "groups"  # equally sized groups, shaped (groups, rows)
    VALUES = "values"  # an array of any shape; the function is elementwise
    PASSES = "passes"  # one group as a list of chunks; the function returns a function to apply to each chunk


class MetricInput(StrEnum):
    """The aspect of a prediction that a metric scores."""

    VALUES = "values"
    PROBABILITIES = "probabilities"
    ORDER = "order"
    LABELS = "labels"
    GRADES = "grades"
    TEXT = "text"


LABEL_INPUTS = (MetricInput.LABELS, MetricInput.GRADES)  # a metric of these needs decisions, not scores


class Aggregate(StrEnum):
    """How the scores of a metric's `per` groups are reduced to one. Standard deviations have `ddof=0`."""

    MEAN = "mean"
    MIN = "min"
    MAX = "max"
    MEAN_MINUS_STD = "mean_minus_std"
    MEAN_PLUS_STD = "mean_plus_std"
    SHARPE = "sharpe"  # the mean divided by the standard deviation


@dataclass(frozen=True)
class Objective:
    """Describe the training loss that approximates a metric.

    The default is the squared error for regression and the log loss for classification.

    Parameters
    ----------
    quantile : float or sequence of float, optional
        The quantile of the label that minimizes the metric, or one for each column: 0.5 for an absolute error.
    log1p : bool
        Whether errors are relative, so that non-negative labels are fitted as `log(1 + y)`.
    row_weights : callable, optional
        Maps labels `(rows, columns)` and sample weights `(rows,)` to the weight `(rows,)` that the metric gives
        each row.
    correlation : bool
        Whether the metric ignores the offset and scale of the predictions in each group that it is computed on.
    mode : bool
        Whether predicting each row's most probable label is optimal, as for accuracy.
    match_variance : bool
        Whether grades score best when the predictions have the labels' mean and variance, as for QWK.
    targets : callable, optional
        Maps the labels `(rows[, columns])` and their metadata to an array of the same shape that good predictions
        rise with, such as a risk. Learners and checks get it as `Truth.y`; NaN marks a value that is not fitted.
        A row's value must not depend on the labels of other rows.

    Examples
    --------
    >>> @kensemble.metric(higher_is_better=False, objective=kensemble.Objective(quantile=0.5))
    ... def absolute_error(y, pred):
    ...     return abs(y - pred).mean()
    """

    quantile: float | Sequence[float] | None = None
    log1p: bool = False
    row_weights: Callable[[Array, Array], Array] | None = None
    correlation: bool = False
    mode: bool = False
    match_variance: bool = False
    targets: Callable[[Array, Mapping[str, Array]], Array] | None = None


@dataclass(frozen=True)
class SquaredError:
    """Declare that a metric rises or falls with the sum of the columns' weighted mean squared errors.

    `greedy` and `grid` then read the rows once, and search on the Gram matrix of the sources' errors.

    Parameters
    ----------
    root : bool
        Whether the square root of each column's error is taken before the sum.
    divisor : callable, optional
        Maps labels `(rows[, columns])` and sample weights `(rows,)` or None to the number that each column's error
        is divided by. A column whose divisor is 0 is left out.
    """

    root: bool = False
    divisor: Callable[[Array, Array | None], Array] | None = None


class ScoreStatistic(StrEnum):
    """The statistic of predictions and labels that a public score determines."""

    SQUARED_ERROR = "squared_error"
    CORRELATION = "correlation"
    RANK_CORRELATION = "rank_correlation"  # known only up to a constant factor


@dataclass(frozen=True)
class ScoreModel:
    """Relate a metric's score to a statistic from which `combine: leaderboard` can derive weights.

    Parameters
    ----------
    statistic : {"squared_error", "correlation", "rank_correlation"}
    to_statistic : callable
        Maps a score to the statistic; by default the identity.
    to_score : callable or None
        The inverse of `to_statistic`; None if a blend's score cannot be forecast.
    normalizer : str, optional
        The built-in normalizer that gives the values on which the statistic is computed.
    pools_columns : bool
        Whether the score of several columns is the statistic of all their cells together.

    Examples
    --------
    >>> root = kensemble.ScoreModel("squared_error", to_statistic=lambda score: score**2, to_score=math.sqrt)
    >>> @kensemble.metric(higher_is_better=False, score_model=root)
    ... def root_error(y, pred):
    ...     return math.sqrt(((y - pred) ** 2).mean())
    """

    statistic: ScoreStatistic
    to_statistic: Callable[[float], float] = float
    to_score: Callable[[float], float] | None = float
    normalizer: str | None = None
    pools_columns: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "statistic", ScoreStatistic(self.statistic))


def _declare_trait(default: Any, *kinds: PluginKind, enum: type[StrEnum] | None = None) -> Any:
    """Define a trait that the decorators of `kinds` accept. With `enum`, strings are converted to its members."""
    return field(default=default, metadata={"kinds": kinds, "enum": enum})


@dataclass(frozen=True)
class Traits:
    """A plugin's decorator arguments. A trait that does not apply to the plugin's kind has its default value."""

    # The file name endings that a loader reads.
    suffixes: Sequence[str] = _declare_trait((), "loader")

    form: NormalizerForm = _declare_trait(NormalizerForm.GROUP, "normalizer", enum=NormalizerForm)
    # The default value of the step's `per`.
    per: str | None = _declare_trait(None, "normalizer")
    # The result is not in the labels' units.
    rescales: bool = _declare_trait(False, "normalizer")
    # One outlier cannot distort the other values.
    robust: bool = _declare_trait(False, "normalizer", "combiner")
    # The scale of the result; if None, it is inferred by comparing the result with the labels.
    scale: Scale | None = _declare_trait(None, "normalizer", "combiner", "postprocessor", enum=Scale)
    # The step that undoes this one, as a registry writes it, or a function of the options that returns such a step.
    inverse: Any = _declare_trait(None, "normalizer", "postprocessor")

    # The step is fitted on labels.
    learned: OptionPredicate = _declare_trait(False, "combiner", "postprocessor")
    # The step accepts NaN in `truth.y`. Otherwise it is fitted on each column's labelled rows separately.
    missing_labels: OptionPredicate = _declare_trait(False, "combiner", "postprocessor")
    # Several folds may be fitted at once, in threads: the step uses no global state, such as `np.random.seed`.
    thread_safe: bool = _declare_trait(False, "combiner", "postprocessor")
    # With either of these, the step (or the model that it returns) is called on blocks of rows, not the whole segment.
    elementwise: bool = _declare_trait(False, "combiner", "postprocessor")
    rowwise: OptionPredicate = _declare_trait(False, "combiner", "postprocessor")
    # The metadata columns that the step reads, or a function of its options that returns them. They are checked before
    # anything is fitted.
    metadata_columns: Sequence[str] | Callable[[Mapping[str, Any]], Sequence[str]] = _declare_trait(
        (), "normalizer", "combiner", "postprocessor", "metric"
    )

    # `preds` holds strings.
    text: OptionPredicate = _declare_trait(False, "combiner")
    # Each cell is a ranked list, so bounding boxes and run-length masks are rejected.
    ranked_lists: bool = _declare_trait(False, "combiner")
    # The registry's weights affect the result.
    weighted: bool = _declare_trait(True, "combiner")
    # The weights are coefficients, which need not sum to 1.
    weighted_sum: OptionPredicate = _declare_trait(False, "combiner")
    # Rows of class probabilities are rescaled to sum to 1 after combining.
    renormalize: bool = _declare_trait(False, "combiner")
    # The step needs the spread of the draws. In place of True, it may list the statistics that it reads, which lets
    # the host reject "range" where the OOF and test files have different numbers of draws.
    spread: SpreadUsage | Callable[[Mapping[str, Any]], SpreadUsage] = _declare_trait(False, "combiner")
    # `preds` may be a list of the sources' arrays, which avoids stacking them.
    listed: bool = _declare_trait(False, "combiner")
    # A combiner's sources may be on different scales; None means true for a learned combiner only.
    # A metric's score is the same after the predictions are shifted or multiplied by a positive number.
    scale_invariant: bool | None = _declare_trait(None, "combiner", "metric")
    # A learned combiner accepts `training.preds` as float32, which halves the memory of a large library.
    float32: bool = _declare_trait(False, "combiner")
    # `f(training, splits, **options)` returns a `SplitFit` for each `(train_rows, predict_rows)`, in one call.
    fit_splits: Callable[..., Any] | None = _declare_trait(None, "combiner")
    # `f(training, splits, source_indices, **options)` yields, for each source, the `SplitFit`s without that source.
    # If it returns None instead, the combiner is refitted on the other sources.
    fit_ablations: Callable[..., Any] | None = _declare_trait(None, "combiner")

    # The function is `f(leaderboard)` and returns a `LeaderboardFit`; the blend is the weighted mean with its weights.
    public_scores: bool = _declare_trait(False, "combiner")
    # The result is the mean of the sources under the reported weights, so its public score is evidence about theirs.
    weighted_mean: OptionPredicate = _declare_trait(False, "combiner")

    # The step converts scores to labels.
    decides: bool = _declare_trait(False, "postprocessor")
    # The result has the columns of the input, so the step needs only the positive class of a binary task.
    keeps_columns: bool = _declare_trait(False, "postprocessor")

    # How a public score relates to the predictions; `combine: leaderboard` requires it.
    score_model: ScoreModel | None = _declare_trait(None, "metric")
    higher_is_better: bool | None = _declare_trait(None, "metric")
    takes: MetricInput = _declare_trait(MetricInput.VALUES, "metric", enum=MetricInput)
    # The (low, high) to which the metric clips predictions; None for an open end.
    bounds: tuple[float | None, float | None] | None = _declare_trait(None, "metric")
    # The loss that learned combiners minimize for the metric, or a function of the options that returns it.
    objective: Objective | Callable[[Mapping[str, Any]], Objective] = _declare_trait(Objective(), "metric")
    # The score of several columns is the mean of theirs. If false, the metric gets missing labels as NaN.
    columnwise: OptionPredicate = _declare_trait(True, "metric")
    # The label columns are repeated to match several prediction columns each, such as quantiles.
    repeats_labels: bool = _declare_trait(False, "metric")
    # One label column must have two classes, so other numbers need `labels.positive` and are not a regression target.
    binary_labels: bool = _declare_trait(False, "metric")
    # The remaining traits of a metric only make it faster. Each function also gets the metric's options.
    squared_error: SquaredError | Callable[[Mapping[str, Any]], SquaredError] | None = _declare_trait(None, "metric")
    # `f(y, pred, weight)` scores one-column groups of one size: (groups, size) -> (groups,). `weight` may be None.
    score_groups: Callable[..., Any] | None = _declare_trait(None, "metric")
    # `f(y, pred)` returns the score as a function of the row weights, which the bootstrap calls for each resample.
    reweighted: Callable[..., Any] | None = _declare_trait(None, "metric")
    # `f(y, pred)` returns the derivative of the score by each row's weight, (rows,). It replaces the resamples.
    influence: Callable[..., Any] | None = _declare_trait(None, "metric")
    # `f(y, weight, parts, subsets)` gets each row's part, (rows,), and masks of parts, (subsets, parts). It returns a
    # function of `pred` that bounds the score of each subset, (subsets, 2). `best` scores only sources that may win.
    score_bounds: Callable[..., Any] | None = _declare_trait(None, "metric")
    # `f(truth, blend, take_rows)` returns the gradient of the loss by `blend`, and its Hessian by the sources' weights,
    # (sources, sources), both up to one positive factor; or None where the loss is not smooth. `take_rows(indices)`
    # returns those rows of all sources. `greedy` then scores only the steps that this approximation ranks first.
    derivatives: Callable[..., Any] | None = _declare_trait(None, "metric")

    def update(self, kind: PluginKind, arguments: Mapping[str, Any]) -> "Traits":
        """Return a copy with `arguments` set; raise `TypeError` or `ValueError` for one that `kind` does not accept."""
        enums = {trait.name: trait.metadata["enum"] for trait in fields(self) if kind in trait.metadata["kinds"]}
        changes = dict(arguments)
        for name, value in arguments.items():
            if name not in enums:
                raise TypeError(f"@{kind} has no argument '{name}'; it takes name, {', '.join(enums)}")
            enum = enums[name]
            if enum is not None and value is not None:
                if value not in list(enum):
                    raise ValueError(f"@{kind} has no {name} {value!r}; choose from {', '.join(enum)}")
                changes[name] = enum(value)
        return replace(self, **changes)
