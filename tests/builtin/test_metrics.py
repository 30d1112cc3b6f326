"""Test the built-in metrics against scikit-learn, scipy and direct formulas."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from kensemble.builtin import metrics
from kensemble.builtin.linear import linear
from kensemble.exceptions import KensembleError, PluginError
from kensemble.plugin.decorators import create_step, metric
from kensemble.plugin.model import Training
from kensemble.plugin.truth import Truth

rng = np.random.default_rng(0)
ROW_COUNT = 300
BINARY_LABELS = (rng.random(ROW_COUNT) < 0.3).astype(float)
PROBABILITIES = special.expit(BINARY_LABELS + rng.normal(size=ROW_COUNT)).round(1).clip(0.05, 0.95) - 0.01  # many ties
VALUES = rng.gamma(3, size=(ROW_COUNT, 3)).round(1) + 0.1
PREDICTED_VALUES = np.abs(VALUES + rng.normal(size=(ROW_COUNT, 3))).round(1)
CLASSES = rng.integers(4, size=ROW_COUNT)
ONE_HOT = np.eye(4)[CLASSES]
CLASS_PROBABILITIES = special.softmax(ONE_HOT + rng.normal(size=(ROW_COUNT, 4)), axis=1)
MULTILABELS = (rng.random((ROW_COUNT, 4)) < CLASS_PROBABILITIES).astype(float)
COUNTS = rng.integers(1, 4, size=ROW_COUNT)
with_and_without_weights = pytest.mark.parametrize("weight", [None, COUNTS / 2], ids=["plain", "weighted"])


def compute_score(function, y, pred, task="regression", weight=None, **options):
    return Truth(np.asarray(y, float), task, create_step(function, **options), weight=weight).score(np.asarray(pred))


def repeat_rows(values, weight):
    return values if weight is None else np.repeat(values, COUNTS, axis=0)


@with_and_without_weights
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one", "three"])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (metrics.rmse, sk.root_mean_squared_error),
        (metrics.mse, sk.mean_squared_error),
        (metrics.rmsle, sk.root_mean_squared_log_error),
        (metrics.mae, sk.mean_absolute_error),
        (metrics.r2, sk.r2_score),
        (metrics.mape, sk.mean_absolute_percentage_error),
        (metrics.pinball, sk.mean_pinball_loss),
    ],
)
def test_regression_metric_matches_oracle(function, oracle, columns, weight):
    y = VALUES[:, columns]
    pred = PREDICTED_VALUES[:, columns]
    assert compute_score(function, y, pred, weight=weight) == pytest.approx(oracle(y, pred, sample_weight=weight))


@with_and_without_weights
@pytest.mark.parametrize(
    ("y", "pred", "task"), [(BINARY_LABELS, PROBABILITIES, "binary"), (MULTILABELS, CLASS_PROBABILITIES, "multilabel")]
)
@pytest.mark.parametrize(
    ("function", "oracle", "is_thresholded"),
    [
        (metrics.auc, sk.roc_auc_score, False),
        (metrics.concordance, sk.roc_auc_score, False),
        (metrics.gini, lambda *pair, **weight: 2 * sk.roc_auc_score(*pair, **weight) - 1, False),
        (metrics.average_precision, sk.average_precision_score, False),
        (metrics.logloss, sk.log_loss, False),
        (metrics.brier, sk.brier_score_loss, False),
        (metrics.accuracy, sk.accuracy_score, True),
        (metrics.balanced_accuracy, sk.balanced_accuracy_score, True),
        (metrics.f1, sk.f1_score, True),
        (metrics.mcc, sk.matthews_corrcoef, True),
    ],
)
def test_binary_and_multilabel_metrics_match_oracle(function, oracle, is_thresholded, y, pred, task, weight):
    columns = zip(np.atleast_2d(y.T), np.atleast_2d(pred.T >= 0.5 if is_thresholded else pred.T))
    expected = np.mean([oracle(*column, sample_weight=weight) for column in columns])
    assert compute_score(function, y, pred, task, weight) == pytest.approx(expected)


@with_and_without_weights
@pytest.mark.parametrize(
    ("function", "options", "oracle"),
    [
        (metrics.accuracy, {}, sk.accuracy_score),
        (metrics.balanced_accuracy, {}, sk.balanced_accuracy_score),
        (metrics.mcc, {}, sk.matthews_corrcoef),
        (metrics.f1, {}, functools.partial(sk.f1_score, average="macro")),
        (metrics.f1, {"average": "micro"}, functools.partial(sk.f1_score, average="micro")),
        (metrics.qwk, {}, functools.partial(sk.cohen_kappa_score, weights="quadratic")),
    ],
)
def test_multiclass_metrics_accept_probabilities_and_class_numbers(function, options, oracle, weight):
    predicted = CLASS_PROBABILITIES.argmax(axis=1)
    expected = pytest.approx(oracle(CLASSES, predicted, sample_weight=weight))
    assert compute_score(function, ONE_HOT, CLASS_PROBABILITIES, "multiclass", weight, **options) == expected
    assert compute_score(function, CLASSES, predicted + 0.3, "regression", weight, **options) == expected
    assert compute_score(function, CLASSES - 2, predicted - 2.0, "regression", weight, **options) == expected


def test_label_metrics_accept_many_classes_and_text_labels():
    y = rng.integers(60, size=ROW_COUNT)
    pred = np.where(rng.random(ROW_COUNT) < 0.5, y, rng.integers(60, size=ROW_COUNT))
    expected = pytest.approx(sk.f1_score(y, pred, average="macro"))
    assert compute_score(metrics.f1, y, pred) == expected
    assert Truth(y.astype(str), "text", create_step(metrics.f1)).score(pred.astype(str).astype(object)) == expected
    with pytest.raises(KensembleError, match="macro or micro"):
        compute_score(metrics.f1, y, pred, average="binary")


@with_and_without_weights
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_multilabel_f1_matches_oracle(average, weight):
    expected = sk.f1_score(MULTILABELS, CLASS_PROBABILITIES >= 0.5, average=average, sample_weight=weight)
    assert compute_score(
        metrics.f1, MULTILABELS, CLASS_PROBABILITIES, "multilabel", weight, average=average
    ) == pytest.approx(expected)


@with_and_without_weights
def test_class_probability_metrics_match_oracle(weight):
    def approximate_score(function, y=ONE_HOT):
        return pytest.approx(compute_score(function, y, CLASS_PROBABILITIES, "multiclass", weight))

    assert approximate_score(metrics.logloss) == sk.log_loss(CLASSES, CLASS_PROBABILITIES, sample_weight=weight)
    assert approximate_score(metrics.brier) == np.average(
        ((ONE_HOT - CLASS_PROBABILITIES) ** 2).sum(axis=1), weights=weight
    )
    assert approximate_score(metrics.auc) == sk.roc_auc_score(
        CLASSES, CLASS_PROBABILITIES, multi_class="ovr", sample_weight=weight
    )
    soft = (ONE_HOT + ONE_HOT[::-1]) / 2
    assert approximate_score(metrics.kl, soft) == np.average(
        special.rel_entr(soft, CLASS_PROBABILITIES).sum(axis=1), weights=weight
    )


@with_and_without_weights
@pytest.mark.parametrize(
    ("labels", "y", "pred"),
    [(CLASSES, ONE_HOT, CLASS_PROBABILITIES), (BINARY_LABELS.astype(int), BINARY_LABELS, PROBABILITIES)],
)
def test_balanced_logloss_matches_oracle(labels, y, pred, weight):
    row_weights = np.ones(ROW_COUNT) if weight is None else weight
    expected = sk.log_loss(labels, pred, sample_weight=row_weights / np.bincount(labels, row_weights)[labels])
    assert metrics.balanced_logloss(y, pred, weight) == pytest.approx(expected)


def test_soft_binary_labels_are_scored():
    soft = CLASS_PROBABILITIES[:, 0]
    assert metrics.kl(soft, PROBABILITIES) == pytest.approx(
        stats.entropy([soft, 1 - soft], [PROBABILITIES, 1 - PROBABILITIES]).mean()
    )


@with_and_without_weights
@pytest.mark.parametrize(
    ("function", "oracle"), [(metrics.pearson, stats.pearsonr), (metrics.spearman, stats.spearmanr)]
)
def test_correlations_by_column_group_and_row(function, oracle, weight):
    columns = [oracle(repeat_rows(y, weight), repeat_rows(p, weight))[0] for y, p in zip(VALUES.T, PREDICTED_VALUES.T)]
    assert compute_score(function, VALUES, PREDICTED_VALUES, weight=weight) == pytest.approx(np.mean(columns))
    y = repeat_rows(VALUES[:, 0], weight)
    pred = repeat_rows(PREDICTED_VALUES[:, 0], weight)
    per = repeat_rows(CLASSES, weight)
    truth = Truth(VALUES[:, 0], "regression", create_step(function, per="cell"), weight=weight, per=CLASSES)
    groups = [oracle(y[per == group], pred[per == group])[0] for group in range(4)]
    assert truth.score(PREDICTED_VALUES[:, 0]) == pytest.approx(np.mean(groups))
    rows = np.average(
        [oracle(*pair)[0] for pair in zip(CLASS_PROBABILITIES, CLASS_PROBABILITIES[::-1])], weights=weight
    )
    assert compute_score(
        function, CLASS_PROBABILITIES, CLASS_PROBABILITIES[::-1], "multitarget", weight, per="row"
    ) == pytest.approx(rows)


def test_pearson_of_constant_group_is_minus_one():
    truth = Truth(
        np.array([1.0, 2, 3] * 3), "regression", create_step(metrics.pearson, per="cell"), per=np.repeat([0, 1, 2], 3)
    )
    assert truth.score(np.array([0.1, 0.1, 0.1, 1, 2, 3, 2, 4, 6])) == pytest.approx(1 / 3)


@with_and_without_weights
def test_concordance_matches_somers_d(weight):
    y = repeat_rows(VALUES[:, 0], weight)
    pred = repeat_rows(PREDICTED_VALUES[:, 0], weight)
    expected = (stats.somersd(y, pred).statistic + 1) / 2
    assert metrics.concordance(VALUES[:, 0], PREDICTED_VALUES[:, 0], weight) == pytest.approx(expected)


def test_censored_concordance_counts_only_pairs_whose_order_is_known():
    time = VALUES[:, 0]
    pred = PREDICTED_VALUES[:, 0]
    is_censored = BINARY_LABELS == 1
    is_comparable = ~is_censored[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & is_censored))
    expected = (np.sign(pred - pred[:, None])[is_comparable].mean() + 1) / 2
    assert metrics.concordance(np.where(is_censored, -time, time), pred, censored=True) == pytest.approx(expected)


def test_pinball_with_a_quantile_for_each_column():
    levels = [0.1, 0.5, 0.9]
    expected_values = [
        sk.mean_pinball_loss(y, p, alpha=level) for y, p, level in zip(VALUES.T, PREDICTED_VALUES.T, levels)
    ]
    truth = Truth(VALUES, "multitarget", create_step(metrics.pinball, quantile=levels))
    assert truth.score(PREDICTED_VALUES) == pytest.approx(np.mean(expected_values))
    assert truth.select_column(2).score(PREDICTED_VALUES[:, 2]) == pytest.approx(expected_values[2])
    with pytest.raises(KensembleError, match="each of 3"):
        compute_score(metrics.pinball, VALUES, PREDICTED_VALUES, quantile=[0.1, 0.9])


@with_and_without_weights
@pytest.mark.parametrize("column_count", [1, 3])
def test_rmspe_skips_zero_labels(column_count, weight):
    y = np.where(MULTILABELS[:, :column_count] == 1, 0, VALUES[:, :column_count])
    pred = PREDICTED_VALUES[:, :column_count]
    expected_scores = []
    for labels, values in zip(y.T, pred.T):
        rows = np.flatnonzero(labels)
        sample_weight = None if weight is None else weight[rows]
        ratios = values[rows] / labels[rows]
        expected_scores.append(sk.root_mean_squared_error(np.ones(len(rows)), ratios, sample_weight=sample_weight))
    score = compute_score(metrics.rmspe, y.squeeze(), pred.squeeze(), weight=weight)
    assert score == pytest.approx(np.mean(expected_scores))
    assert np.isnan(compute_score(metrics.rmspe, [0, 0], [1, 2]))


def test_linear_minimizes_rmspe():
    y = np.where(BINARY_LABELS == 1, 0, VALUES[:, 0])
    source = PREDICTED_VALUES[:, 0]
    training = Training(source[None], np.ones(1), Truth(y, "regression", create_step(metrics.rmspe)))
    rows = np.flatnonzero(y)
    expected = np.polyval(np.polyfit(source[rows], y[rows], 1, w=1 / y[rows]), source)
    assert linear(training, penalty=0).predict(training.preds, {}) == pytest.approx(expected, rel=1e-3)


def test_smape_scores_zero_over_zero_as_zero():
    assert compute_score(metrics.smape, [0, 100, 5], [0, 50, 0]) == pytest.approx((0 + 200 / 3 + 200) / 3)


def test_logloss_rescales_rows_and_accepts_absent_classes():
    assert metrics.logloss(np.eye(3), np.ones((3, 3))) == pytest.approx(np.log(3))
    is_kept = CLASSES != 2
    assert metrics.logloss(ONE_HOT[is_kept], CLASS_PROBABILITIES[is_kept]) == pytest.approx(
        sk.log_loss(CLASSES[is_kept], CLASS_PROBABILITIES[is_kept], labels=range(4))
    )


def test_qwk_rounds_clips_and_measures_distance_in_grades():
    grades = np.array([1, 2, 5, 6])
    y = grades[CLASSES]
    predicted = grades[CLASS_PROBABILITIES.argmax(axis=1)]
    expected = pytest.approx(sk.cohen_kappa_score(y, predicted, labels=range(1, 7), weights="quadratic"))
    assert compute_score(metrics.qwk, y, np.where(predicted == 6, 9, predicted - 0.4)) == expected
    assert compute_score(metrics.qwk, y / 2, predicted / 2 + 0.1) == expected
    assert (
        Truth(ONE_HOT, "multiclass", create_step(metrics.qwk), ("1", "2", "5", "6")).score(CLASS_PROBABILITIES)
        == expected
    )


def test_class_names_are_mapped_by_column_not_by_sort_order():
    truth = Truth(np.eye(3), "multiclass", create_step(metrics.accuracy), ("Class_1", "Class_2", "Class_10"))
    assert truth.score(np.array(["Class_1", "Class_2", "Class_10"])) == 1
    with pytest.raises(KensembleError, match="'Class_3' is not among"):
        truth.score(np.array(["Class_1", "Class_2", "Class_3"]))


@pytest.mark.parametrize("name", metrics.__all__)
def test_a_nan_prediction_has_infinite_loss(name):
    y = BINARY_LABELS
    pred = np.r_[np.nan, PROBABILITIES[1:]]
    task = "binary"
    if name == "mapk":
        y, pred, task = np.c_[1 - y, y], np.c_[1 - pred, pred], "multiclass"
    assert Truth(y, task, create_step(getattr(metrics, name))).loss(pred) == np.inf


def test_auc_of_one_class_is_undefined_and_such_a_group_is_left_out():
    assert Truth(np.ones(3), "binary", create_step(metrics.auc)).loss(np.arange(3.0)) == np.inf
    truth = Truth(np.array([1.0, 1, 0, 1]), "binary", create_step(metrics.auc, per="user"), per=np.array([0, 0, 1, 1]))
    assert truth.loss(np.arange(4.0)) == -1
    assert truth.loss(np.array([0, np.nan, 2, 3])) == np.inf


def test_user_metric_with_builtin_name_gets_no_builtin_traits():
    @metric(name="pearson", higher_is_better=False)
    def max_error(y, pred):
        return np.abs(y - pred).max()

    truth = Truth(np.zeros(4), "regression", create_step(max_error, per="cell"), per=np.array([0, 1, 0, 1]))
    assert truth.loss(np.array([1.0, 2, 3, 7])) == 5
    with pytest.raises(KensembleError, match="`weight` parameter"):
        compute_score(max_error, BINARY_LABELS, PROBABILITIES, weight=COUNTS)
    with pytest.raises(PluginError, match="not one number"):
        compute_score(metric(higher_is_better=True)(lambda y, pred: y - pred), BINARY_LABELS, PROBABILITIES)


def test_scoring_and_cross_fitting_import_nothing_heavy():
    code = (
        "import sys, kensemble.builtin.metrics, kensemble.pipeline.cross_validation, kensemble.pipeline.bootstrap;"
        "assert not {'sklearn', 'scipy', 'joblib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@with_and_without_weights
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shift", [0, -0.5])
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one", "four"])
def test_auc_with_ties_in_any_dtype_and_sign(columns, shift, dtype, weight):
    y = MULTILABELS[:, columns]
    pred = (CLASS_PROBABILITIES[:, columns].round(1) + shift).astype(dtype)
    pred[0] = -0.0
    assert metrics.auc(y, pred, weight) == pytest.approx(sk.roc_auc_score(y, pred, sample_weight=weight), abs=1e-12)


@pytest.mark.parametrize(
    ("function", "oracle"), [(metrics.auc, sk.roc_auc_score), (metrics.average_precision, sk.average_precision_score)]
)
def test_macro_average_skips_column_without_positives(function, oracle):
    y = MULTILABELS * [1, 0, 1, 1]
    expected = oracle(np.delete(y, 1, axis=1), np.delete(CLASS_PROBABILITIES, 1, axis=1))
    assert compute_score(function, y, CLASS_PROBABILITIES, "multilabel") == pytest.approx(expected)


@with_and_without_weights
@pytest.mark.parametrize("beta", [0.5, 2])
def test_fbeta_matches_scikit_learn(beta, weight):
    oracle = functools.partial(sk.fbeta_score, beta=beta, sample_weight=weight)
    score = functools.partial(compute_score, metrics.fbeta, weight=weight, beta=beta)
    assert score(BINARY_LABELS, PROBABILITIES, "binary") == pytest.approx(oracle(BINARY_LABELS, PROBABILITIES >= 0.5))
    for average in ("macro", "micro"):
        expected = oracle(CLASSES, CLASS_PROBABILITIES.argmax(axis=1), average=average)
        assert score(ONE_HOT, CLASS_PROBABILITIES, "multiclass", average=average) == pytest.approx(expected)
        expected = oracle(MULTILABELS, CLASS_PROBABILITIES >= 0.5, average=average)
        assert score(MULTILABELS, CLASS_PROBABILITIES, "multilabel", average=average) == pytest.approx(expected)


def test_pfbeta_is_fbeta_of_fractional_predictions():
    # Each row is split into a positive prediction with weight p and a negative one with weight 1 - p.
    decisions = np.repeat([1, 0], ROW_COUNT)
    weight = np.r_[PROBABILITIES, 1 - PROBABILITIES]
    expected = sk.fbeta_score(np.tile(BINARY_LABELS, 2), decisions, beta=2, sample_weight=weight)
    assert compute_score(metrics.pfbeta, BINARY_LABELS, PROBABILITIES, "binary", beta=2) == pytest.approx(expected)


@with_and_without_weights
@pytest.mark.parametrize("width", [0.2, 0.55, 1])
def test_partial_auc_matches_oracle(width, weight):
    score = functools.partial(compute_score, metrics.partial_auc, BINARY_LABELS, PROBABILITIES, "binary", weight)
    oracle = functools.partial(sk.roc_auc_score, max_fpr=width, sample_weight=weight)
    assert score(max_fpr=width) == pytest.approx(oracle(BINARY_LABELS, PROBABILITIES))
    standardized = oracle(1 - BINARY_LABELS, -PROBABILITIES)
    assert score(recall=1 - width) == pytest.approx(width**2 / 2 + (width - width**2 / 2) * (2 * standardized - 1))


@with_and_without_weights
def test_median_absolute_error_and_zero_mean_r2(weight):
    y = repeat_rows(VALUES, weight)
    pred = repeat_rows(PREDICTED_VALUES, weight)
    score = functools.partial(compute_score, y=VALUES, pred=PREDICTED_VALUES, task="multitarget", weight=weight)
    assert score(metrics.median_absolute_error) == pytest.approx(sk.median_absolute_error(y, pred))
    # Mirrored labels have mean 0, so their ordinary R2 is the zero-mean one.
    assert score(metrics.r2, zero_mean=True) == pytest.approx(sk.r2_score(np.r_[y, -y], np.r_[pred, -pred]))


@with_and_without_weights
def test_gaussian_log_likelihood_matches_oracle(weight):
    sigmas = CLASS_PROBABILITIES[:, :3] + 0.5
    expected = np.average(stats.norm.logpdf(VALUES, PREDICTED_VALUES, sigmas).mean(axis=1), weights=weight)
    pred = np.hstack([PREDICTED_VALUES, sigmas])
    actual = compute_score(metrics.gaussian_log_likelihood, np.tile(VALUES, 2), pred, "multitarget", weight)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("unlabelled", "expected"), [("zero", 0.5), ("skip", 0.75)])
def test_mapk_of_row_without_relevant_items(unlabelled, expected):
    y = np.array(["a", "", "b"], object)
    assert metrics.mapk(y, np.array(["a b"] * 3, object), unlabelled=unlabelled) == expected
    assert (
        metrics.mapk(np.array([[1.0, 0], [0, 0], [0, 1]]), np.tile([0.6, 0.4], (3, 1)), unlabelled=unlabelled)
        == expected
    )


@with_and_without_weights
@pytest.mark.parametrize("name", ["accuracy", "balanced_accuracy", "f1", "mcc", "qwk", "auc"])
def test_vectorized_group_scores_equal_one_call_for_each_group(name, weight):
    function = getattr(metrics, name)
    y = BINARY_LABELS if name == "auc" else CLASSES * 1.0
    pred = PROBABILITIES if name == "auc" else CLASS_PROBABILITIES.argmax(axis=1) * 1.0
    groups = np.arange(ROW_COUNT) % 7
    pooled = Truth(y, "regression", create_step(function), weight=weight)
    expected = np.mean([pooled.take(groups == group).score(pred[groups == group]) for group in range(7)])
    grouped = Truth(y, "regression", create_step(function, per="site"), weight=weight, per=groups)
    assert grouped.score(pred) == pytest.approx(expected)
