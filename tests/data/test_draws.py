"""Every way of giving draws, through the command line."""

import numpy as np
import pandas as pd
import pytest
from draw_cases import compute_rmse, write_draws, write_noisy_sources
from numpy.testing import assert_allclose
from scipy import stats

DRAWS = np.random.default_rng(0).uniform(0.05, 0.95, (300, 12))
RAGGED = np.where(np.arange(12) <= np.arange(300)[:, None] % 12, DRAWS, np.nan)
CLASSES = np.random.default_rng(1).dirichlet([2, 2, 2], (300, 4))
ORACLES = {
    "mean": np.mean,
    "gmean": stats.gmean,
    "hmean": stats.hmean,
    "median": np.median,
    "max": np.max,
    "trimmed": lambda values, axis: stats.trim_mean(values, 0.34, axis),
}
SPREAD_PLUGIN = """
    from kensemble import Model, combiner

    class Spread(Model):
        def __init__(self, name):
            self.name = name

        def predict(self, preds, spread):
            return spread[self.name][0]

    @combiner(learned=True, spread=True)
    def spread(training, *, name: str):
        return Spread(name)
"""


def build_column(workspace, test, column="target", **keys):
    workspace.build({"test": test, "sources": ["a"], **keys})
    return workspace.read_values(column)


@pytest.mark.parametrize(
    ("prefix", "draws", "used"),
    [
        ("", "0..11", range(12)),
        ("", "2..4", [2, 3, 4]),
        ("tta_", "tta_*", range(12)),
        ("TTA_", "tta_*", range(12)),
        ("tta_", "tta_0..tta_10", range(11)),
        ("tta_", ["tta_7", "tta_1"], [7, 1]),
    ],
)
def test_draw_patterns_select_columns(workspace, prefix, draws, used):
    write_draws(workspace, "a.csv", DRAWS, prefix, other=9)
    assert_allclose(build_column(workspace, {"path": "a.csv", "draws": draws}), DRAWS[:, used].mean(axis=1))


@pytest.mark.parametrize("classes", ["01", "ab"])
def test_short_class_name_does_not_match_draw_suffix(workspace, classes):
    first_class, second_class = classes
    workspace.write_table(
        "a.csv",
        id=["x"],
        **{
            f"{first_class}_tta0": [1],
            f"{second_class}_tta0": [10],
            f"{first_class}_tta1": [3],
            f"{second_class}_tta1": [30],
        },
    )
    assert build_column(
        workspace, {"path": "a.csv", "draws": "*_tta*", "columns": [first_class, second_class]}, first_class
    ) == [2]
    assert workspace.read_values(second_class) == [20]


def test_draw_range_skips_id_column(workspace):
    workspace.write_file("a.csv", "0,1,2\n100,0.25,0.75\n200,0.5,1\n")
    assert build_column(workspace, {"path": "a.csv", "draws": "0..2"}) == [0.5, 0.75]
    assert workspace.read_cells("0") == ["100", "200"]


def test_draws_may_share_a_name(workspace):
    workspace.write_file("a.csv", "id,t,t\n1,0.25,0.75\n")
    assert build_column(workspace, {"path": "a.csv", "draws": "t"}) == [0.5]


def test_wide_draw_file_keeps_ids_and_labels(workspace):
    draws, y = np.random.default_rng(2).random((40, 200)), np.arange(40) / 40
    write_draws(workspace, "a.csv", draws, ids=[f" 0{row} " for row in range(40)], y=y)
    files = {"path": "a.csv", "draws": "0..199"}
    record = workspace.build({"oof": files, "test": files, "labels": "y", "metric": "rmse", "sources": ["a"]})
    assert record["score"]["held_out"] == pytest.approx(compute_rmse(y, draws.mean(axis=1)))
    assert workspace.read_cells("id") == [f"0{row}" for row in range(40)]


def test_files_with_same_ids_are_draws_in_model_order(workspace):
    for number, column in enumerate(DRAWS.T):
        order = np.random.default_rng(number).permutation(300) if number else np.arange(300)
        workspace.write_source(f"a/run{number}.csv", column[order], order)
    actual = build_column(
        workspace, {"path": "a/run*.csv", "models": 3}, "t", reduce={"draws": "max", "models": "mean"}
    )
    assert_allclose(actual, DRAWS.reshape(300, 3, 4).max(axis=2).mean(axis=1))


def test_one_draw_file_per_fold_model(workspace):
    for fold, model_draws in enumerate(np.split(DRAWS, 3, axis=1)):
        write_draws(workspace, f"a/fold{fold}.csv", model_draws)
    actual = build_column(workspace, {"path": "a/*.csv", "draws": "0..3", "models": 3}, reduce={"models": "median"})
    assert_allclose(actual, np.median(DRAWS.reshape(300, 3, 4).mean(axis=2), axis=1))


def test_files_with_disjoint_ids_are_folds(workspace):
    for fold in range(3):
        write_draws(workspace, f"a/fold{fold}.csv", DRAWS[fold::3], ids=range(fold, 300, 3))
    workspace.write_source("sample.csv", [0] * 300)
    assert_allclose(
        build_column(workspace, {"path": "a/*.csv", "draws": "0..11"}, "t", sample="sample.csv"), DRAWS.mean(axis=1)
    )


@pytest.mark.parametrize("values", [DRAWS[:, :, None], DRAWS.T[:, :, None]], ids=["rows first", "draws first"])
def test_3d_array_holds_draws(workspace, values):
    np.save("a.npy", values)
    workspace.write_source("sample.csv", [0] * 300)
    assert_allclose(
        build_column(workspace, "a.npy", "t", sample="sample.csv", reduce="median"), np.median(DRAWS, axis=1)
    )


@pytest.mark.parametrize("form", ["npy", "csv"])
def test_reduced_class_probabilities_sum_to_one(workspace, form):
    names = ["c_1", "c_10", "c_2"]
    np.save("a.npy", CLASSES)
    by_name = {
        f"{name}_tta{draw}": CLASSES[:, draw, index]
        for index, name in list(enumerate(names))[::-1]
        for draw in range(4)
    }
    workspace.write_table("a.csv", id=range(300), **by_name)
    workspace.write_table("sample.csv", id=range(300), **dict.fromkeys(names, [0] * 300))
    test = "a.npy" if form == "npy" else {"path": "a.csv", "draws": "*_tta*"}
    build_column(workspace, test, "c_1", sample="sample.csv", reduce="gmean")
    expected = stats.gmean(CLASSES, axis=1)
    assert_allclose(
        np.transpose([workspace.read_values(name) for name in names]), expected / expected.sum(axis=1)[:, None]
    )


@pytest.mark.parametrize(("draws", "models"), [*zip(ORACLES, [*list(ORACLES)[1:], "mean"])])
def test_reduce_takes_a_combiner_for_draws_and_one_for_models(workspace, draws, models):
    write_draws(workspace, "a.csv", DRAWS)
    actual = build_column(
        workspace, {"path": "a.csv", "draws": "0..11", "models": 3}, reduce={"draws": draws, "models": models}
    )
    assert_allclose(actual, ORACLES[models](ORACLES[draws](DRAWS.reshape(300, 3, 4), axis=2), axis=1))


def test_rows_may_have_unequal_numbers_of_draws(workspace):
    write_draws(workspace, "a.csv", RAGGED)
    assert_allclose(
        build_column(workspace, {"path": "a.csv", "draws": "0..11"}, reduce="median"), np.nanmedian(RAGGED, axis=1)
    )


def test_second_file_adds_draws_to_some_rows(workspace):
    write_draws(workspace, "a/1.csv", DRAWS[:, :6])
    write_draws(workspace, "a/2.csv", RAGGED[6::12, 6:], ids=range(6, 300, 12))
    expected = DRAWS[:, :6].mean(axis=1)
    expected[6::12] = DRAWS[6::12, :7].mean(axis=1)
    assert_allclose(build_column(workspace, {"path": "a/*.csv", "draws": "0..5"}), expected)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ("7,.1,.2,.3\n8,,,", {}, "id '8'"),
        ("7,.1,oops,.3", {}, "'oops'"),
        ("7,.1,.2,.3", {"models": 2}, "draws (3) is not divisible by models=2"),
        ("7,.1,.2,.3", {"draws": "0..3"}, "'3'"),
    ],
)
def test_invalid_draws_are_rejected(workspace, rows, keys, message):
    workspace.write_file("a.csv", f"id,0,1,2\n{rows}\n")
    assert message in workspace.build_expecting_error(
        {"test": {"path": "a.csv", "draws": "0..2", **keys}, "sources": ["a"]}
    )


@pytest.mark.filterwarnings("ignore:Degrees of freedom", "ignore:All-NaN")
@pytest.mark.parametrize("draws", [DRAWS, RAGGED], ids=["equal", "unequal"])
@pytest.mark.parametrize("name", ["std", "iqr", "range"])
def test_test_spread_is_averaged_over_fold_models(workspace, monkeypatch, name, draws):
    write_draws(workspace, "oof.csv", DRAWS[:, :4], y=DRAWS[:, 5])
    write_draws(workspace, "test.csv", draws + np.repeat([0, 10, 20], 4))
    workspace.write_file("mine.py", SPREAD_PLUGIN)
    keys = {"oof": {"path": "oof.csv", "draws": "0..3"}, "labels": "y", "metric": "rmse", "plugins": "mine.py"}
    keys["skip_checks"] = "test_scale"  # the offsets tell the test models apart
    test = {"path": "test.csv", "draws": "0..11", "models": 3}
    actual = build_column(workspace, test, combine={"use": "spread", "name": name}, **keys)

    oracle = {"std": lambda model_draws: np.std(model_draws, ddof=1), "iqr": stats.iqr, "range": np.ptp}[name]
    present = [[model_draws[~np.isnan(model_draws)] for model_draws in row] for row in draws.reshape(300, 3, 4)]
    assert_allclose(
        actual, [np.mean([oracle(model_draws) for model_draws in row if len(model_draws) > 1] or 0) for row in present]
    )
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "57")
    assert build_column(workspace, test, combine={"use": "spread", "name": name}, **keys) == actual


def test_confidence_beats_fixed_weights_on_heteroscedastic_noise(workspace):
    registry, data_by_side = write_noisy_sources(workspace)
    held_out = workspace.build(registry | {"combine": "confidence"})["score"]["held_out"]
    for side, actual in (
        ("oof", held_out),
        ("test", compute_rmse(data_by_side["test"][0], workspace.read_values("target"))),
    ):
        y, draws = data_by_side[side]
        table = np.column_stack([*draws.mean(axis=(2, 3)), np.ones(len(y))])
        assert actual < 0.8 * compute_rmse(y, table @ np.linalg.lstsq(table, y)[0])


def test_confidence_matches_linear_on_uninformative_spread(workspace):
    registry, data_by_side = write_noisy_sources(workspace, informative=False)
    scores = []
    for combine in ("confidence", "linear"):
        held_out = workspace.build(registry | {"combine": combine})["score"]["held_out"]
        scores.append([held_out, compute_rmse(data_by_side["test"][0], workspace.read_values("target"))])
    assert_allclose(*scores, rtol=0.005)


@pytest.mark.parametrize("combine", [{"use": "linear"}, {"use": "stacked", "model": "ridge"}], ids=str)
def test_spread_features_are_applied_to_test_rows(workspace, combine):
    """The label is the mean plus the standard deviation of a row's draws, which no blend of means can fit."""
    rng = np.random.default_rng(3)
    for side, models in (("oof", 1), ("test", 3)):
        draws = rng.normal(rng.normal(size=(400, 1, 1)), rng.uniform(0, 2, (400, 1, 1)), (400, models, 6))
        y = draws.mean(axis=(1, 2)) + draws.std(axis=2, ddof=1).mean(axis=1)
        write_draws(workspace, f"{side}.csv", draws.reshape(400, -1), y=y)
    keys = {"oof": {"path": "oof.csv", "draws": "0..5"}, "labels": "y", "metric": "rmse"}
    test = {"path": "test.csv", "draws": "0..17", "models": 3}
    assert compute_rmse(y, build_column(workspace, test, combine=combine, **keys)) > 0.4
    assert (
        compute_rmse(y, build_column(workspace, test, combine=combine | {"features": ["std", "iqr", "range"]}, **keys))
        < 0.1
    )


def test_learned_spread_requires_test_draws(workspace):
    registry, _ = write_noisy_sources(workspace, row_count=60, source_count=2)
    for test in ({"draws": "0"}, {"draws": "0..1", "models": 2}):
        sources = {"s0": {}, "s1": {"test": {"models": 1} | test}}
        message = workspace.build_expecting_error(registry | {"combine": "confidence", "sources": sources})
        assert "'s1'" in message
        assert "spread" in message


@pytest.mark.parametrize(
    "combine", [{"use": "linear", "features": ["range"]}, {"use": "confidence", "feature": "range"}]
)
def test_range_feature_rejects_different_draw_counts(workspace, combine):
    registry, _ = write_noisy_sources(workspace, row_count=60, source_count=2)
    keys = {"combine": combine, "sources": {"s0": {}, "s1": {"test": {"models": 4}}}}
    message = " ".join(workspace.build_expecting_error(registry | keys).split())
    assert "range grows with draws, and a model has 8 on OOF rows and 4 on test" in message
    workspace.build(registry | keys | {"skip_checks": ["draw_count"]})


def test_pawpularity_fold_columns_build_as_draws(workspace, real_data_directory):
    test = {"path": "sub/{name}.csv", "draws": "pred_fold*"}
    keys = {"root": str(real_data_directory / "pawpularity"), "sample": "sample_submission.csv"}
    workspace.build({"test": test, "sources": "v*", **keys})
    source_means = [
        pd.read_csv(path, index_col="Id").mean(axis=1) for path in real_data_directory.glob("pawpularity/sub/*.csv")
    ]
    assert_allclose(workspace.read_values("Pawpularity"), (sum(source_means) / 24)[workspace.read_cells("Id")])


def test_melanoma_registry_builds_every_variant(workspace, project_directory):
    rng = np.random.default_rng(4)
    y, tests = np.arange(200) % 4 == 0, rng.uniform(0.1, 0.9, (2, 30, 3, 11))
    for name, test in zip(("b0", "b3"), tests):
        draws = rng.uniform(0, 0.8, (200, 11)) + 0.1 * y[:, None]
        metadata = {"target": y.astype(int), "pred": draws.mean(axis=1), "fold": np.arange(200) % 3}
        for path in (
            write_draws(workspace, f"input/{name}/oof.csv", draws, **metadata),
            write_draws(workspace, f"input/{name}/all_tta_test.csv", test.reshape(30, 33)),
        ):
            path.write_text("image_name" + path.read_text().removeprefix("id"))
    text = (project_directory / "registries/melanoma.yaml").read_text()
    registry = workspace.write_file("registries/melanoma.yaml", text.replace("n_estimators: 1200", "n_estimators: 1"))
    for name in ("mean", "gmean", "median"):
        workspace.run_successfully("build", registry, "--variant", f"folds-{name}")
        assert_allclose(workspace.read_values("target"), ORACLES[name](tests.mean(axis=3), axis=2).mean(axis=0))
    weights = workspace.run_json("build", registry, "--variant", "weight-grid")["segments"][0]["weights"]
    assert weights["b0"] * 10 == pytest.approx(round(weights["b0"] * 10))
    workspace.write_file("registries/melanoma.yaml", registry.read_text().replace("folds: 20", "folds: 2"))
    assert "std" in workspace.run_json("build", registry, "--variant", "stack-std")["segments"][0]["learned"]


def test_digits_blend_beats_every_source_on_test_rows(workspace, project_directory):
    from sklearn.datasets import load_digits
    from sklearn.metrics import log_loss

    workspace.run_successfully("build", project_directory / "registries/digits/registry.yaml")
    y = load_digits().target[[int(name[-4:]) for name in workspace.read_cells("image")]] % 2
    sources = [
        pd.read_csv(path, index_col=0).mean(axis=1)
        for path in project_directory.glob("registries/digits/*/test.csv.gz")
    ]
    assert log_loss(y, workspace.read_values("odd")) < min(log_loss(y, source) for source in sources)
