"""Time the built-in steps through the Python API against equivalent pandas, scipy or scikit-learn code, in memory.

    python benchmarks/sweep_steps.py [--rows 10000 2000000] [--only NAME ...]

The ratio is the baseline's CPU time divided by kensemble's, so above 1 kensemble is faster. Fixed steps are timed as a
whole `kensemble.blend` call, which includes validation; the `overhead` row is that call with one source and no step.
"""

import argparse
import json
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xgboost
from harness import KENSEMBLE
from scipy import optimize, special, stats
from sklearn import isotonic, linear_model, metrics

import kensemble

FIT_COUNT = 6  # `blend` fits a learned step on each of five folds, then on all rows


class Case(NamedTuple):
    kind: str
    name: str
    input_description: str
    run_kensemble: Callable[[], object]
    run_baseline: Callable[[], object]


def prepare_blend(sources: list, **keys: object) -> Callable[[], object]:
    return partial(kensemble.blend, sources, cache=False, **keys)


def repeat_for_each_fit(fit: Callable[[], object]) -> Callable[[], object]:
    return lambda: [fit() for _ in range(FIT_COUNT)]


def capture_truth(predictions: object, labels: object, metric: object) -> kensemble.Truth:
    """Return the `Truth` that a learned plugin receives for all rows, so that its `score` can be timed alone."""
    truths = []

    @kensemble.postprocessor(learned=True, missing_labels=True)
    def capture(pred, truth):
        truths.append(truth)
        return lambda pred: pred

    kensemble.blend(
        [predictions],
        oof=[predictions],
        labels=labels,
        metric=metric,
        postprocess=capture,
        cache=False,
        skip_checks=["fractional_labels"],
    )
    return max(truths, key=lambda truth: len(truth.y))


def iter_normalizer_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    x = pd.Series(rng.random(row_count)).rename_axis("id")
    yield Case("normalizer", "overhead", "", prepare_blend([x]), x.copy)

    def aggregate(groups: np.ndarray | None, function_name: str) -> object:
        return x.agg(function_name) if groups is None else x.groupby(groups).transform(function_name)

    def compute_ranks(groups: np.ndarray | None) -> pd.Series:
        ranks = x.rank() if groups is None else x.groupby(groups).rank()
        return (ranks - 0.5) / aggregate(groups, "count")

    def compute_minmax(groups: np.ndarray | None) -> pd.Series:
        minimum = aggregate(groups, "min")
        return (x - minimum) / (aggregate(groups, "max") - minimum)

    grouped_baselines = {
        "zscore": lambda groups: (x - aggregate(groups, "mean")) / aggregate(groups, "std"),
        "rank": compute_ranks,
        "rankgauss": lambda groups: special.ndtri(compute_ranks(groups)),
        "minmax": compute_minmax,
        "max": lambda groups: x / aggregate(groups, "max"),
    }
    sorted_groups = np.arange(row_count) // 10
    groupings = {"groups of 10": sorted_groups, "scattered groups": rng.permutation(sorted_groups)}
    for name, baseline in grouped_baselines.items():
        yield Case("normalizer", name, "no groups", prepare_blend([x], normalize=name), partial(baseline, None))
        for description, groups in groupings.items():
            index = pd.DataFrame({"id": x.index, "group": groups})
            blend = prepare_blend([x], normalize={"use": name, "per": "group"}, index=index)
            yield Case("normalizer", name, description, blend, partial(baseline, groups))

    elementwise_baselines = {
        "logit": lambda: special.logit(x.clip(1e-15, 1 - 1e-15)),
        "sigmoid": lambda: 1 / (1 + np.exp(-x)),
        "log1p": lambda: np.log1p(x),
        "expm1": lambda: np.expm1(x),
        "power": lambda: x**2,
        "clip": lambda: x.clip(0.1),
        "scale": lambda: x * 1.0 + 0.0,
    }
    for name, baseline in elementwise_baselines.items():
        step = {"use": name, "low": 0.1} if name == "clip" else name
        yield Case("normalizer", name, "", prepare_blend([x], normalize=step), baseline)
    matrix = x.to_numpy().reshape(-1, 10)
    blend = prepare_blend([create_class_frame(matrix)], normalize="softmax")
    yield Case("normalizer", "softmax", "10 columns", blend, lambda: special.softmax(matrix, axis=1))


def create_class_frame(matrix: np.ndarray) -> pd.DataFrame:
    """Wrap `matrix` (rows, classes) with an id index and the class names a, b, c, ..."""
    return pd.DataFrame(matrix, columns=list("abcdefghij")[: matrix.shape[1]]).rename_axis("id")


def split_sources(predictions: np.ndarray) -> list[pd.Series]:
    """Split `predictions` (sources, rows) into Series with an id index."""
    return [pd.Series(values).rename_axis("id") for values in predictions]


def fuse_ranked_lists(cells: np.ndarray) -> str:
    """Return the top two items by reciprocal rank over one row's space-separated lists."""
    scores: dict[str, float] = {}
    for cell in cells:
        for rank, item in enumerate(cell.split(), 1):
            scores[item] = scores.get(item, 0) + 1 / rank
    return " ".join(sorted(scores, key=scores.get, reverse=True)[:2])


def iter_fixed_combiner_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    predictions = rng.random((8, row_count))
    frame = pd.DataFrame(predictions.T)
    rank_weights = list(range(1, 9))
    baselines = {
        "mean": lambda: frame.mean(axis=1),
        "weighted": lambda: (frame * np.ones(8)).sum(axis=1) / 8,
        "gmean": lambda: stats.gmean(predictions),
        "hmean": lambda: stats.hmean(predictions),
        "power": lambda: (frame**2).mean(axis=1) ** 0.5,
        "median": lambda: frame.median(axis=1),
        "trimmed": lambda: stats.trim_mean(predictions, 0.2),
        "min": lambda: frame.min(axis=1),
        "max": lambda: frame.max(axis=1),
        "sorted": lambda: np.average(np.sort(predictions, axis=0), axis=0, weights=rank_weights),
    }
    for name, baseline in baselines.items():
        step = {"use": name, "places": rank_weights} if name == "sorted" else name
        yield Case("combiner", name, "8 sources", prepare_blend(split_sources(predictions), combine=step), baseline)

    labels = rng.choice(np.array(["cat", "dog", "emu"], object), (8, row_count // 100))
    blend = prepare_blend(split_sources(labels), combine="vote")
    yield Case("combiner", "vote", "text", blend, lambda: pd.DataFrame(labels.T).mode(axis=1))
    ranked_lists = labels + " " + rng.choice(np.array(["fox", "gnu"], object), labels.shape)
    blend = prepare_blend(split_sources(ranked_lists), combine="fusion")
    yield Case("combiner", "fusion", "text", blend, lambda: list(map(fuse_ranked_lists, ranked_lists.T)))


def iter_learned_combiner_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    signal = rng.normal(size=row_count // 20)
    y = (signal + rng.normal(size=len(signal)) > 1).astype(float)
    noise_std = rng.uniform(0.2, 0.8, (4, len(signal)))
    predictions = special.expit(rng.normal(signal, noise_std))
    logits = special.logit(predictions.T)
    compute_loss = partial(metrics.log_loss, y)
    weight_grid = [np.array(counts) / 4 for counts in np.ndindex(5, 5, 5, 5) if sum(counts) == 4]

    def fit_greedy() -> None:
        total = 0
        for count in range(1, 11):
            total = total + min(predictions, key=lambda source: compute_loss((total + source) / count))

    def fit_linear() -> linear_model.LogisticRegressionCV:
        return linear_model.LogisticRegressionCV().fit(logits, y)

    def fit_auto() -> None:
        fit_linear()
        for _ in range(5):
            fit_greedy()

    def fit_confidence() -> None:
        weights = fit_linear().coef_.T
        for strength in (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99):
            variance = 1 - strength + strength * noise_std**2 / np.mean(noise_std**2)
            pooled = np.average(logits.T, axis=0, weights=weights / variance)[:, None]
            compute_loss(linear_model.LogisticRegression().fit(pooled, y).predict_proba(pooled))

    cases = {  # name -> options, baseline
        "best": ({}, lambda: min(map(compute_loss, predictions))),
        "grid": (
            {"steps": 5},
            lambda: min(compute_loss((weights @ predictions).clip(0, 1)) for weights in weight_grid),
        ),
        "greedy": ({"rounds": 10}, fit_greedy),
        "linear": ({}, fit_linear),
        "stacked": ({}, lambda: xgboost.XGBClassifier(n_estimators=300, max_depth=3).fit(predictions.T, y)),
        "auto": ({}, fit_auto),
    }
    for name, (options, baseline) in cases.items():
        estimator = kensemble.BlendClassifier({"use": name, **options})
        yield Case("combiner", name, "one fit", partial(estimator.fit, predictions.T, y), baseline)

    # The estimators take no draws, so this case is a whole blend.
    draws = special.expit(rng.normal(signal[:, None], noise_std[:, :, None], (*noise_std.shape, 5)))
    files = [{"path": create_class_frame(source).reset_index(), "draws": list("abcde")} for source in draws]
    registry = {
        "sources": {f"s{index}": {"test": file, "oof": file} for index, file in enumerate(files)},
        "labels": {"path": pd.DataFrame({"id": np.arange(len(y)), "y": y}), "columns": "y"},
        "metric": "logloss",
        "combine": "confidence",
    }
    build = partial(kensemble.build, registry, write=False, cache=False)
    yield Case("combiner", "confidence", f"{FIT_COUNT} fits", build, repeat_for_each_fit(fit_confidence))


def iter_fixed_postprocessor_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    x = pd.Series(rng.random(row_count)).rename_axis("id")
    frame = create_class_frame(x.to_numpy().reshape(-1, 10))
    class_names = frame.columns.to_numpy()
    options = {"topk": {"k": 3}, "clip_to_metric": {"low": 0.1}}
    cases = {  # name -> source, baseline
        "round": (x, lambda: x.round().astype(int)),
        "normalize_rows": (frame, lambda: frame.div(frame.sum(axis=1), axis=0)),
        "clip_to_metric": (x, lambda: x.clip(0.1)),
        "argmax": (frame, lambda: frame.idxmax(axis=1)),
        "topk": (frame, lambda: [" ".join(row) for row in class_names[np.argsort(-frame.to_numpy())[:, :3]]]),
        "ordered": (frame, lambda: pd.DataFrame(np.sort(frame, axis=1))),
    }
    for name, (source, baseline) in cases.items():
        step = {"use": name, **options.get(name, {})}
        yield Case("postprocessor", name, "", prepare_blend([source], postprocess=step), baseline)


def iter_learned_postprocessor_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    probabilities = rng.random(row_count // 20)
    y = (rng.random(len(probabilities)) < probabilities).astype(float)
    grades = np.rint(4 * probabilities + rng.normal(size=len(y))).clip(0, 4)
    matrix = rng.dirichlet(np.ones(3), len(y))
    class_indices = (matrix + rng.random(matrix.shape)).argmax(axis=1)
    minimize = partial(optimize.minimize, method="Nelder-Mead", options={"maxfev": 50})

    def snap_to_grades() -> np.ndarray:
        unique_grades = np.unique(grades)
        return unique_grades[abs(4 * probabilities[:, None] - unique_grades).argmin(axis=1)]

    def compute_cuts_loss(cuts: np.ndarray) -> float:
        return -metrics.cohen_kappa_score(grades, np.digitize(4 * probabilities, np.sort(cuts)), weights="quadratic")

    def compute_multipliers_loss(multipliers: np.ndarray) -> float:
        return -metrics.f1_score(class_indices, (matrix * multipliers).argmax(axis=1), average="macro")

    def compute_temperature_loss(inverse_temperature: float) -> float:
        return metrics.log_loss(y, special.expit(special.logit(probabilities) * inverse_temperature))

    def search_threshold() -> float:
        return max(metrics.f1_score(y, probabilities > threshold) for threshold in np.linspace(0, 1, 50))

    def fit_calibration() -> linear_model.LogisticRegression:
        return linear_model.LogisticRegression().fit(special.logit(probabilities)[:, None], y)

    frame = create_class_frame(matrix)
    class_labels = pd.Series(frame.columns[class_indices]).rename_axis("id")
    cases = {  # name -> predictions, labels, metric, baseline
        "snap": (4 * probabilities, grades, "mae", snap_to_grades),
        "threshold": (probabilities, y, "f1", search_threshold),
        "cuts": (4 * probabilities, grades, "qwk", partial(minimize, compute_cuts_loss, [0.5, 1.5, 2.5, 3.5])),
        "multipliers": (frame, class_labels, "f1", partial(minimize, compute_multipliers_loss, np.ones(3))),
        "temperature": (probabilities, y, "logloss", partial(optimize.minimize_scalar, compute_temperature_loss)),
        "calibrate": (probabilities, y, "logloss", fit_calibration),
        "isotonic": (
            probabilities,
            y,
            "logloss",
            partial(isotonic.IsotonicRegression().fit_transform, probabilities, y),
        ),
    }
    for name, (predictions, labels, metric, baseline) in cases.items():
        blend = prepare_blend([predictions], oof=[predictions], labels=labels, metric=metric, postprocess=name)
        yield Case("postprocessor", name, f"{FIT_COUNT} fits", blend, repeat_for_each_fit(baseline))


BINARY_METRIC_BASELINES = {
    "auc": metrics.roc_auc_score,
    "gini": lambda y, p: 2 * metrics.roc_auc_score(y, p) - 1,
    "average_precision": metrics.average_precision_score,
    "logloss": metrics.log_loss,
    "balanced_logloss": lambda y, p: metrics.log_loss(y, p, sample_weight=1 / np.where(y, y.mean(), 1 - y.mean())),
    "kl": lambda y, p: np.mean(special.rel_entr(y, p) + special.rel_entr(1 - y, 1 - p)),
    "brier": metrics.brier_score_loss,
    "accuracy": lambda y, p: metrics.accuracy_score(y, p > 0.5),
    "balanced_accuracy": lambda y, p: metrics.balanced_accuracy_score(y, p > 0.5),
    "f1": lambda y, p: metrics.f1_score(y, p > 0.5),
    "fbeta": lambda y, p: metrics.fbeta_score(y, p > 0.5, beta=1),
    "pfbeta": lambda y, p: 2 * p[y == 1].sum() / (y.sum() + p.sum()),
    "partial_auc": lambda y, p: metrics.roc_auc_score(1 - y, -p, max_fpr=0.2),
    "mcc": lambda y, p: metrics.matthews_corrcoef(y, p > 0.5),
    "qwk": lambda y, p: metrics.cohen_kappa_score(y, p.round(), weights="quadratic"),
}
REGRESSION_METRIC_BASELINES = {
    "rmse": metrics.root_mean_squared_error,
    "mse": metrics.mean_squared_error,
    "rmsle": metrics.root_mean_squared_log_error,
    "mae": metrics.mean_absolute_error,
    "median_absolute_error": metrics.median_absolute_error,
    "r2": metrics.r2_score,
    "mape": metrics.mean_absolute_percentage_error,
    "rmspe": lambda y, p: np.sqrt(np.mean((1 - p / y) ** 2)),
    "smape": lambda y, p: np.nan_to_num(200 * abs(y - p) / (abs(y) + abs(p))).mean(),
    "pinball": metrics.mean_pinball_loss,
    "pearson": stats.pearsonr,
    "spearman": stats.spearmanr,
    "concordance": stats.kendalltau,
}


def iter_metric_cases(row_count: int, rng: np.random.Generator) -> Iterator[Case]:
    predictions = rng.random(row_count)
    binary_labels = (rng.random(row_count) < predictions).astype(float)
    continuous_labels = predictions + rng.normal(0, 0.1, row_count) ** 2
    for labels, baselines in (
        (binary_labels, BINARY_METRIC_BASELINES),
        (continuous_labels, REGRESSION_METRIC_BASELINES),
    ):
        for name, baseline in baselines.items():
            truth = capture_truth(predictions, labels, name)
            yield Case("metric", name, "", partial(truth.score, predictions), partial(baseline, labels, predictions))

    gaussians = np.column_stack([predictions, rng.uniform(0.05, 0.2, row_count)])
    labels = pd.Series(continuous_labels).rename_axis("id")
    truth = capture_truth(create_class_frame(gaussians), labels, "gaussian_log_likelihood")

    def compute_log_likelihood() -> float:
        return stats.norm.logpdf(continuous_labels, *gaussians.T).mean()

    yield Case("metric", "gaussian_log_likelihood", "", partial(truth.score, gaussians), compute_log_likelihood)

    matrix = rng.dirichlet(np.ones(10), row_count // 10)
    class_indices = (matrix + rng.random(matrix.shape)).argmax(axis=1)
    frame = create_class_frame(matrix)
    truth = capture_truth(frame, pd.Series(frame.columns[class_indices]).rename_axis("id"), {"use": "mapk", "k": 3})

    def compute_mapk() -> float:
        return np.dot(np.argsort(-matrix)[:, :3] == class_indices[:, None], 1 / np.arange(1, 4)).mean()

    yield Case("metric", "mapk", "", partial(truth.score, matrix), compute_mapk)


CASE_GENERATORS = (
    iter_normalizer_cases,
    iter_fixed_combiner_cases,
    iter_learned_combiner_cases,
    iter_fixed_postprocessor_cases,
    iter_learned_postprocessor_cases,
    iter_metric_cases,
)


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the minimum of two to nine calls, stopping once they total half a second."""
    durations: list[float] = []
    while len(durations) < 2 or (len(durations) < 9 and sum(durations) < 0.5):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def list_builtin_steps() -> set[str]:
    plugins = json.loads(subprocess.check_output([*KENSEMBLE, "plugins", "--json"]))["plugins"]
    return {plugin["name"] for plugin in plugins if plugin["kind"] != "loader" and plugin["provider"] == "built-in"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 2_000_000])
    parser.add_argument("--only", nargs="+", default=[], help="step names or kinds")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    uncovered_steps = list_builtin_steps() - {"leaderboard"}  # it has no library equivalent
    for row_count in arguments.rows:
        for iter_cases in CASE_GENERATORS:
            for case in iter_cases(row_count, np.random.default_rng(0)):
                uncovered_steps.discard(case.name)
                if arguments.only and case.name not in arguments.only and case.kind not in arguments.only:
                    continue
                seconds = measure_cpu_seconds(case.run_kensemble)
                baseline_seconds = measure_cpu_seconds(case.run_baseline)
                print(
                    f"{row_count:>9,} {case.kind:13} {case.name:23} {case.input_description:16} "
                    f"{seconds * 1e3:9.2f} ms {baseline_seconds * 1e3:9.2f} ms {baseline_seconds / seconds:7.2f}x",
                    flush=True,
                )
    if uncovered_steps:
        raise SystemExit(f"no benchmark case for {sorted(uncovered_steps)}")


if __name__ == "__main__":
    main()
