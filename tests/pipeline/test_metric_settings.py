"""Metrics that need more than one label column: groups, events, column weights and missing labels."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

ROW_COUNT = 300
IDS = range(ROW_COUNT)
COLUMNS = ("liver", "kidney", "spleen")
LEARNED_COMBINERS = ["best", "greedy", "grid", "linear", "auto", {"use": "stacked", "model": "ridge"}]
USER_PLUGINS = """
    import numpy as np
    from kensemble import combiner, metric

    @metric(higher_is_better=False)
    def user_mae(y, pred):
        return np.abs(y - pred).mean()

    @combiner(learned=True)
    def least_squares(training):
        weights = np.linalg.lstsq(training.preds.T, training.truth.y, rcond=None)[0]
        return lambda preds: weights @ preds
"""


def write_sources(workspace, preds, columns):
    """Write each of `preds` as the OOF and the test file of a source, and return the registry's keys for them."""
    for index, values in enumerate(preds):
        table = dict(zip(columns, np.atleast_2d(values.T)))
        workspace.write_table(f"oof_{index}.csv", id=IDS, **table)
        workspace.write_table(f"test_{index}.csv", id=range(ROW_COUNT, 2 * ROW_COUNT), **table)
    return {
        "sources": {
            f"m{index}": {"test": f"test_{index}.csv", "oof": f"oof_{index}.csv"} for index in range(len(preds))
        }
    }


def read_output(workspace, columns):
    return np.column_stack([workspace.read_values(column) for column in columns])


class SurvivalCase:
    def __init__(self, workspace):
        rng = np.random.default_rng(0)
        self.risk = rng.normal(size=ROW_COUNT)
        event_times = 20 * rng.exponential(np.exp(-1.5 * self.risk))
        censoring_times = rng.uniform(5, 60, ROW_COUNT)
        self.times = np.minimum(event_times, censoring_times).round()
        self.events = (event_times <= censoring_times).astype(int)
        self.sites = rng.choice(list("abcdef"), ROW_COUNT)
        self.preds = self.risk + rng.normal(size=(3, ROW_COUNT)) * [[0.4], [0.6], [1]]
        workspace.write_table("train.csv", id=IDS, time=self.times, event=self.events, site=self.sites)
        self.registry = write_sources(workspace, self.preds, ["risk"]) | {
            "labels": {"path": "train.csv", "columns": "time"},
            "metric": {
                "use": "concordance",
                "event": "event",
                "risk": True,
                "per": "site",
                "aggregate": "mean_minus_std",
            },
        }

    def score_sites(self, risk):
        scores = []
        for site in np.unique(self.sites):
            times, events, values = (column[self.sites == site] for column in (self.times, self.events == 1, risk))
            is_earlier = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
            scores.append((np.sign(values[:, None] - values)[is_earlier].mean() + 1) / 2)
        return np.array(scores)


@pytest.mark.parametrize(
    ("aggregate", "reduce"),
    [
        ("mean", np.mean),
        ("min", np.min),
        ("max", np.max),
        ("mean_minus_std", lambda scores: scores.mean() - scores.std()),
        ("mean_plus_std", lambda scores: scores.mean() + scores.std()),
        ("sharpe", lambda scores: scores.mean() / scores.std()),
    ],
)
def test_stratified_concordance_of_risk_scores(workspace, aggregate, reduce):
    case = SurvivalCase(workspace)
    case.registry["metric"]["aggregate"] = aggregate
    result = workspace.build(case.registry)
    assert result["score"]["held_out"] == pytest.approx(reduce(case.score_sites(case.preds.mean(axis=0))))


@pytest.mark.parametrize("combine", [*LEARNED_COMBINERS, "stacked"], ids=str)
def test_learned_combiners_predict_risks(workspace, combine):
    case = SurvivalCase(workspace)
    result = workspace.build(case.registry | {"combine": combine})
    assert result["score"]["held_out"] > 0.65
    assert stats.spearmanr(workspace.read_values("risk"), case.risk)[0] > 0.8


def test_worse_than_chance_check_follows_the_risk_option(workspace):
    case = SurvivalCase(workspace)
    write_sources(workspace, -case.preds, ["risk"])
    assert "worse_than_chance" in workspace.build_expecting_error(case.registry)
    case.registry["metric"]["risk"] = False
    assert workspace.build(case.registry)["score"]["held_out"] > 0.65


class MissingLabelCase:
    def __init__(self, workspace, metric):
        rng = np.random.default_rng(0)
        signal = 1.5 * rng.normal(size=(ROW_COUNT, 3))
        self.probabilities = special.expit(signal)
        self.preds = special.expit(signal + rng.normal(size=(3, *signal.shape)) * [[[0.5]], [[0.8]], [[1.2]]])
        self.y = np.where(
            rng.random(signal.shape) < [0, 0.3, 0.6], np.nan, rng.random(signal.shape) < self.probabilities
        )
        self.y[:5] = np.nan
        self.write_labels(workspace)
        workspace.write_file("user.py", USER_PLUGINS)
        self.registry = write_sources(workspace, self.preds, COLUMNS) | {
            "labels": {"path": "train.csv", "columns": COLUMNS},
            "metric": metric,
            "plugins": ["user.py"],
        }

    def write_labels(self, workspace):
        cells = np.where(np.isnan(self.y), "", np.nan_to_num(self.y).astype(int).astype(str))
        workspace.write_table("train.csv", id=IDS, site=np.arange(ROW_COUNT) % 4, **dict(zip(COLUMNS, cells.T)))

    def score(self, oracle, pred, weights=None, rows=slice(None)):
        columns = zip(self.y[rows].T, pred[rows].T)
        return np.average([oracle(y[~np.isnan(y)], values[~np.isnan(y)]) for y, values in columns], weights=weights)


@pytest.mark.parametrize(
    ("name", "oracle"), [("logloss", sk.log_loss), ("auc", sk.roc_auc_score), ("user_mae", sk.mean_absolute_error)]
)
def test_column_weighted_metric_with_missing_labels(workspace, name, oracle):
    case = MissingLabelCase(workspace, {"use": name, "column_weights": {"spleen": 0.5, "liver": 3}})
    blend = case.preds.mean(axis=0)
    assert workspace.build(case.registry)["score"]["held_out"] == pytest.approx(case.score(oracle, blend, [3, 1, 0.5]))
    case.registry["metric"] |= {"per": "site", "aggregate": "min"}
    expected = min(case.score(oracle, blend, [3, 1, 0.5], slice(site, None, 4)) for site in range(4))
    assert workspace.build(case.registry)["score"]["held_out"] == pytest.approx(expected)


def test_row_metric_and_micro_f1_skip_missing_labels(workspace):
    case = MissingLabelCase(workspace, {"use": "mse", "per": "row"})
    blend = case.preds.mean(axis=0)
    expected = np.nanmean((case.y - blend)[5:] ** 2, axis=1).mean()
    assert workspace.build(case.registry)["score"]["held_out"] == pytest.approx(expected)
    is_labelled = ~np.isnan(case.y)
    keys = {"metric": {"use": "f1", "average": "micro"}, "postprocess": {"use": "threshold", "at": 0.5}}
    expected = sk.f1_score(case.y[is_labelled], blend[is_labelled] >= 0.5)
    assert workspace.build(case.registry | keys)["score"]["held_out"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "keys",
    [
        *({"combine": combine} for combine in LEARNED_COMBINERS),
        {"combine": {"use": "greedy", "per_target": True}},
        *({"postprocess": step} for step in ("temperature", "calibrate", "isotonic")),
    ],
    ids=str,
)
def test_learned_steps_fit_with_missing_labels(workspace, keys):
    case = MissingLabelCase(workspace, {"use": "logloss", "column_weights": {"liver": 3}})
    workspace.build(case.registry | keys)
    output = read_output(workspace, COLUMNS)
    # Missing labels that were fitted as zeros would lower the mean of the last column by 0.3.
    assert output.mean(axis=0) == pytest.approx(case.probabilities.mean(axis=0), abs=0.08)
    assert np.abs(output - case.probabilities).mean() < 0.12


def test_user_combiner_gets_the_labelled_rows_of_each_column(workspace):
    case = MissingLabelCase(workspace, "mse")
    workspace.build(case.registry | {"combine": "least_squares"})
    for index, column in enumerate(COLUMNS):
        is_labelled = ~np.isnan(case.y[:, index])
        preds = case.preds[:, :, index].T
        weights = np.linalg.lstsq(preds[is_labelled], case.y[is_labelled, index], rcond=None)[0]
        assert workspace.read_values(column) == pytest.approx(preds @ weights)


def test_macro_auc_names_the_skipped_column(workspace):
    case = MissingLabelCase(workspace, "auc")
    case.y = np.nan_to_num(case.y) * [1, 0, 1]
    case.write_labels(workspace)
    result = workspace.build(case.registry)
    assert result["score"]["held_out"] == pytest.approx(
        sk.roc_auc_score(case.y[:, ::2], case.preds.mean(axis=0)[:, ::2])
    )
    assert any("'kidney'" in note and "left out" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ({"use": "logloss", "column_weights": {"livre": 2}}, "Did you mean 'liver'?"),
        ({"use": "logloss", "column_weights": {"liver": -1}}, "column_weights"),
        ({"use": "logloss", "column_weights": dict.fromkeys(COLUMNS, 0)}, "every column the weight 0"),
        ({"use": "mse", "per": "row", "column_weights": {"liver": 2}}, "cannot use `column_weights`"),
        ({"use": "logloss", "aggregate": "min"}, "'aggregate' needs 'per'"),
        ({"use": "logloss", "per": "site", "aggregate": "worst"}, "mean_minus_std"),
        ({"use": "concordance", "event": "site"}, "use 1 for an event"),
    ],
)
def test_invalid_metric_settings_are_rejected(workspace, metric, message):
    error = workspace.build_expecting_error(MissingLabelCase(workspace, metric).registry)
    assert message in " ".join(error.split())


@pytest.mark.parametrize("combine", ["mean", *LEARNED_COMBINERS], ids=str)
def test_gaussian_log_likelihood_keeps_the_sigma_column(workspace, combine):
    rng = np.random.default_rng(0)
    signal = 10 + 3 * rng.normal(size=ROW_COUNT)
    sigma = rng.uniform(0.5, 2, ROW_COUNT)
    y = signal + sigma * rng.normal(size=ROW_COUNT)
    preds = np.c_[signal, sigma] + rng.normal(size=(3, ROW_COUNT, 2)) * [0.5, 0.03]
    workspace.write_table("train.csv", id=IDS, y=y)
    registry = write_sources(workspace, preds, ["mu", "sigma"]) | {
        "labels": {"path": "train.csv", "columns": "y"},
        "metric": "gaussian_log_likelihood",
        "combine": combine,
    }
    result = workspace.build(registry)
    output = read_output(workspace, ["mu", "sigma"])
    assert result["score"]["in_sample"] == pytest.approx(stats.norm.logpdf(y, *output.T).mean())
    assert output[:, 1] == pytest.approx(sigma, abs=0.15)


def test_gaussian_log_likelihood_matches_labels_to_mean_columns_by_name(workspace):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(ROW_COUNT, 2))
    means = y + 0.5 * rng.normal(size=y.shape)
    sigmas = rng.uniform(0.4, 0.6, y.shape)
    workspace.write_table("train.csv", id=IDS, a=y[:, 0], b=y[:, 1])
    registry = write_sources(workspace, [np.c_[means, sigmas]], ["mu_a", "mu_b", "sigma_a", "sigma_b"])
    registry |= {"labels": {"path": "train.csv", "columns": ["b", "a"]}, "metric": "gaussian_log_likelihood"}
    assert workspace.build(registry)["score"]["held_out"] == pytest.approx(stats.norm.logpdf(y, means, sigmas).mean())


@pytest.mark.parametrize(("takes", "postprocess"), [("order", None), ("labels", "threshold")])
def test_user_metric_of_two_dimensional_arrays_never_gets_one_dimension(workspace, takes, postprocess):
    case = MissingLabelCase(workspace, "matrix_metric")
    case.y = np.nan_to_num(case.y) * [1, 0, 1]
    case.write_labels(workspace)
    workspace.write_file(
        "user.py",
        f"""
        import numpy as np
        from kensemble import metric

        @metric(higher_is_better=True, takes="{takes}")
        def matrix_metric(y, pred, weight=None):
            return np.average(((pred > 0.5) == y).mean(axis=1), weights=weight)
        """,
    )
    assert workspace.build(case.registry | {"postprocess": postprocess})["score"]["held_out"] > 0.6
