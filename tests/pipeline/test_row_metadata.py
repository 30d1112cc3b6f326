"""Every kind of step receives the metadata of exactly its rows, and features are checked."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kensemble

OOF_ROW_COUNT = 600
TEST_ROW_COUNT = 230
PLUGINS = """
    from dataclasses import dataclass
    import numpy as np
    from kensemble import Model, combiner, metric, normalizer, postprocessor

    @normalizer
    def add_age(x, metadata):
        return x + metadata["age"]

    @normalizer(form="values")
    def add_age_to_values(x, *, metadata):
        return x + metadata["age"]

    @normalizer(form="groups")
    def add_age_to_groups(x, metadata):
        return x + metadata["age"]

    @combiner
    def add_age_to_mean(preds, weights, metadata):
        return preds.mean(axis=0) + metadata["age"]

    @combiner(rowwise=True)
    def add_age_to_blocks(preds, weights, metadata):
        return preds.mean(axis=0) + metadata["age"]

    @postprocessor
    def shift(pred, metadata):
        return pred + metadata["age"]

    @postprocessor(rowwise=True)
    def shift_blocks(pred, metadata):
        return pred + metadata["age"]

    @dataclass
    class Slope(Model):
        slope: float

        def predict(self, preds, spread, metadata):
            return (preds.mean(axis=0) if preds.ndim == 2 else preds) + self.slope * metadata["age"]

    def fit_slope(residuals, age):
        return Slope(float(np.median(residuals / age)))

    @combiner(learned=True, rowwise=True, scale="label")
    def learn_slope(training):
        return fit_slope(training.truth.y - training.preds.mean(axis=0), training.metadata["age"])

    @combiner(learned=True, scale="label")
    def learn_function(training, metadata):
        model = fit_slope(training.truth.y - training.preds.mean(axis=0), metadata["age"])
        return lambda preds, metadata: model.predict(preds, {}, metadata)

    @postprocessor(learned=True, rowwise=True)
    def learn_shift(pred, truth, metadata):
        return fit_slope(truth.y - pred, metadata["age"])

    @metric(higher_is_better=False)
    def error_by_age(y, pred, metadata):
        return np.average(abs(y - pred), weights=metadata["age"])

    @postprocessor(rowwise=True)
    def flag_code(pred, metadata):
        return pred + 0.25 * (metadata["code"] == "7")
"""
REGISTRY = {
    "plugins": "steps.py",
    "sources": ["a", "b"],
    "oof": "{name}_oof.csv",
    "test": "{name}.csv",
    "index": "test.csv",
    "labels": {"path": "train.csv", "columns": "t"},
    "metric": "mae",
}
SEGMENTS = {"segments": {"north": {"where": {"site": "n"}}, "others": {"where": {"site": ["s", "w"]}}}}


def create_rows(row_count, seed):
    """Return rows whose label is exactly the mean of the sources plus `age`."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"id": np.arange(row_count) + 1000 * seed, "a": rng.normal(5, 1, row_count)})
    rows["b"] = rows.a + rng.normal(0, 0.3, row_count)
    rows["age"] = rng.uniform(0.1, 1, row_count)
    rows["site"] = rng.choice(list("nsw"), row_count)
    rows["visit"] = np.arange(row_count) // 7
    rows["t"] = (rows.a + rows.b) / 2 + rows.age
    return rows


def write_rows(train, test):
    """Write the files, with the metadata in another row order than the predictions."""
    for name in "ab":
        train[["id", name]].rename(columns={name: "t"}).to_csv(f"{name}_oof.csv", index=False)
        test[["id", name]].rename(columns={name: "t"}).to_csv(f"{name}.csv", index=False)
    train.drop(columns=["a", "b"]).sample(frac=1, random_state=0).to_csv("train.csv", index=False)
    test.drop(columns=["a", "b", "t"]).sample(frac=1, random_state=1).to_csv("test.csv", index=False)


@pytest.fixture
def train():
    return create_rows(OOF_ROW_COUNT, 0)


@pytest.fixture
def test_rows(workspace, monkeypatch, train):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "32")
    workspace.write_file("steps.py", PLUGINS)
    test_rows = create_rows(TEST_ROW_COUNT, 1)
    write_rows(train, test_rows)
    return test_rows


@pytest.mark.parametrize("segments", [{}, SEGMENTS], ids=["one_segment", "interleaved_segments"])
@pytest.mark.parametrize(
    "steps",
    [
        {"normalize": "add_age"},
        {"normalize": {"use": "add_age", "per": "site"}},
        {"normalize": {"use": "add_age", "per": "visit"}},
        {"normalize": "add_age_to_values"},
        {"normalize": {"use": "add_age_to_groups", "per": "visit"}},
        {"combine": "add_age_to_mean"},
        {"combine": "add_age_to_blocks"},
        {"combine": "learn_slope"},
        {"combine": "learn_function"},
        {"postprocess": "shift"},
        {"postprocess": "shift_blocks"},
        {"postprocess": {"use": "add_age", "per": "site"}},
        {"postprocess": "learn_shift"},
    ],
    ids=str,
)
def test_step_gets_the_metadata_of_its_rows(workspace, test_rows, steps, segments):
    record = workspace.build(REGISTRY | steps | segments)
    assert record["score"]["held_out"] == pytest.approx(0, abs=1e-12)
    assert_allclose(workspace.read_values(), test_rows.t)


def test_pickled_metadata_has_only_the_columns_that_were_read():
    metadata = kensemble.Metadata(["age", "unused"], {"age": np.arange(4.0)}.__getitem__)
    subset = metadata.take(np.array([3, 1]))
    assert metadata["age"][0] == 0
    assert {name: values.tolist() for name, values in pickle.loads(pickle.dumps(subset)).items()} == {"age": [3, 1]}


def test_metric_gets_metadata(workspace, train, test_rows):
    record = workspace.build(REGISTRY | {"metric": "error_by_age"})
    assert record["score"]["held_out"] == pytest.approx(np.average(train.age, weights=train.age))


def test_frozen_blend_reads_a_new_index(workspace, train, test_rows):
    workspace.run_successfully("freeze", workspace.write_file("r.yaml", REGISTRY | {"combine": "learn_slope"}))
    hidden = create_rows(90, 2)
    write_rows(train, hidden)
    (workspace.path / "train.csv").unlink()
    (workspace.path / "test.csv").rename("hidden.csv")
    workspace.run_successfully("apply", "frozen.json", "--index", "hidden.csv", "--plugins", "steps.py")
    assert_allclose(workspace.read_values(), hidden.t)


def test_text_column_stays_text_where_the_test_rows_have_only_digits(workspace, train, test_rows):
    train["code"] = np.resize(["7", "x"], len(train))
    test_rows["code"] = np.resize([7, 8], len(test_rows))
    write_rows(train, test_rows)
    expected = test_rows.t - test_rows.age + 0.25 * (test_rows.code == 7)
    workspace.build(REGISTRY | {"postprocess": "flag_code"})
    assert_allclose(workspace.read_values(), expected)
    workspace.run_successfully("runs", "restore", "registry.yaml", "-o", "restored.csv")
    workspace.run_successfully("freeze", "registry.yaml")
    workspace.run_successfully("apply", "frozen.json", "--plugins", "steps.py", "-o", "applied.csv")
    assert_allclose(workspace.read_values(name="applied.csv"), expected)


def test_python_api_takes_data_frames_and_converts_their_columns(workspace, train, test_rows):
    received = []

    def record_metadata(pred, metadata):
        received.append({name: metadata[name] for name in metadata})
        return pred + metadata["age"]

    for rows in (train, test_rows):
        rows["count"] = pd.array(np.resize([3, None], len(rows)), "Int64")
        rows["name"] = np.resize(["x", None], len(rows))
        rows["day"] = pd.Timestamp("2024-12-31")
        rows["flag"] = rows.index > 0
        rows["long_id"] = 2**60 + rows.index
    result = kensemble.blend(
        {name: test_rows[["id", name]] for name in "ab"},
        oof={name: train[["id", name]] for name in "ab"},
        labels={"path": train.drop(columns=["a", "b"]), "columns": "t"},
        index=test_rows.drop(columns=["a", "b", "t"])[::-1],
        metric="mae",
        postprocess=record_metadata,
    )
    assert_allclose(result.to_numpy(), test_rows.t)
    for columns in received:
        assert list(columns) == ["id", "age", "site", "visit", "count", "name", "day", "flag", "long_id"]
    columns = received[-1]
    np.testing.assert_array_equal(columns["count"][:2], [3.0, np.nan])
    assert columns["name"][:2].tolist() == ["x", None]
    assert columns["long_id"][:2].tolist() == [str(2**60), str(2**60 + 1)]
    assert (columns["day"][0], columns["flag"][:2].tolist()) == ("2024-12-31", [0.0, 1.0])
    assert not columns["age"].flags.writeable


def test_index_must_have_every_test_row(workspace, test_rows):
    test_rows[["id", "age"]][1:].to_csv("test.csv", index=False)
    message = workspace.build_expecting_error(REGISTRY | {"postprocess": "shift"})
    assert "test.csv" in message and "missing" in message


def test_word_in_a_numeric_column_is_rejected(workspace, train, test_rows):
    write_rows(train, test_rows.assign(age=["old", *test_rows.age[1:]]))
    message = workspace.build_expecting_error(REGISTRY | {"postprocess": "shift"})
    assert "test.csv: column 'age'" in message and "'old'" in message


def test_unknown_feature_gets_a_suggestion(workspace, test_rows):
    message = workspace.build_expecting_error(REGISTRY | {"combine": {"use": "linear", "features": ["agee"]}})
    assert "train.csv" in message and "Did you mean 'age'" in message


@pytest.mark.parametrize("combine", ["linear", "auto", "stacked"])
def test_builtin_combiner_learns_from_a_feature(workspace, test_rows, combine):
    workspace.build(REGISTRY | {"combine": {"use": combine, "features": ["age", "site"]}})
    error_without_age = np.abs(test_rows.age - test_rows.age.median()).mean()  # the least that is possible
    assert np.abs(workspace.read_values() - test_rows.t).mean() < 0.7 * error_without_age


@pytest.mark.parametrize("command", ["build", "check", "freeze"])
@pytest.mark.parametrize("cause", ["no index", "does not have it", "blank in every row"])
def test_feature_that_only_the_oof_rows_have_is_rejected(workspace, train, test_rows, command, cause):
    write_rows(train, test_rows.assign(age=None) if "blank" in cause else test_rows.drop(columns="age"))
    registry = REGISTRY | {"combine": {"use": "linear", "features": ["age"]}}
    if cause == "no index":
        del registry["index"]
    message = workspace.run_expecting_error(command, workspace.write_file("r.yaml", registry))
    assert cause in message and "test_features" in message


def create_binary_rows(row_count, seed):
    rows = create_rows(row_count, seed)
    rows["t"] = (rows.a - 5 + np.random.default_rng(seed + 9).logistic(size=row_count) > 0).astype(int)
    rows[["a", "b"]] = expit(rows[["a", "b"]] - 5)
    return rows


RECODINGS = {
    "copy": lambda rows: rows.t,
    "inverse": lambda rows: 1 - rows.t,
    "words": lambda rows: np.where(rows.t, "sick", "healthy"),
    "diagnosis": lambda rows: rows.site + rows.t.astype(str),
    "noisy": lambda rows: 5 * rows.t + rows.age,
    "missing": lambda rows: rows.age.where(rows.t == 1),
}


@pytest.mark.parametrize("option", ["features", "group_features"])
@pytest.mark.parametrize("recoding", RECODINGS)
def test_recoded_label_is_rejected(workspace, test_rows, recoding, option):
    write_rows(
        *(rows.assign(x=RECODINGS[recoding]) for rows in (create_binary_rows(300, 0), create_binary_rows(99, 1)))
    )
    combine = {"use": "linear", option: "x"}
    message = workspace.build_expecting_error(REGISTRY | {"metric": "logloss", "combine": combine})
    assert "train.csv: column 'x' gives away the label" in message and "feature_leak" in message


@pytest.mark.parametrize("recode", [np.exp, lambda t: pd.qcut(t, 30, labels=False).map("bin{}".format)])
def test_recoded_regression_label_is_rejected(workspace, train, test_rows, recode):
    train["t"] += np.random.default_rng(5).normal(size=len(train))
    write_rows(train.assign(x=recode(train.t)), test_rows.assign(x=recode(test_rows.t)))
    assert "feature_leak" in workspace.build_expecting_error(REGISTRY | {"combine": {"use": "linear", "features": "x"}})


def test_label_itself_is_rejected(workspace, test_rows):
    assert "feature_leak" in workspace.build_expecting_error(REGISTRY | {"combine": {"use": "linear", "features": "t"}})


def test_compare_gives_the_reason_for_a_leaking_variant(workspace, test_rows):
    write_rows(*(rows.assign(x=rows.t) for rows in (create_binary_rows(300, 0), create_binary_rows(99, 1))))
    variants = {"leak": {"combine": {"use": "linear", "features": "x"}}}
    registry = workspace.write_file("r.yaml", REGISTRY | {"metric": "logloss", "variants": variants})
    rows = {row["name"]: row for row in workspace.run_json("compare", registry, "--only", "mean,leak")["rows"]}
    assert rows["leak"]["held_out"] is None and "gives away the label" in rows["leak"]["reason"]


def test_compare_rejects_a_feature_that_only_the_oof_rows_have(workspace, train, test_rows):
    write_rows(train, test_rows.drop(columns="age"))
    registry = workspace.write_file(
        "r.yaml", REGISTRY | {"variants": {"aged": {"combine": {"use": "linear", "features": "age"}}}}
    )
    rows = {row["name"]: row for row in workspace.run_json("compare", registry, "--only", "mean,aged")["rows"]}
    assert "test_features" in rows["aged"]["reason"]


def test_ordinary_features_pass_in_a_file_sorted_by_label(workspace, test_rows):
    train = create_binary_rows(300, 0).sort_values("t")
    write_rows(train, create_binary_rows(99, 1))
    train.drop(columns=["a", "b"]).to_csv("train.csv", index=False)
    workspace.build(REGISTRY | {"metric": "logloss", "combine": {"use": "linear", "features": ["age", "site"]}})


@pytest.mark.parametrize("cv", [{}, {"group": "patient"}])
def test_patient_with_one_label_is_no_leak(workspace, test_rows, cv):
    datasets = [create_binary_rows(300, seed).sort_values("t", ignore_index=True) for seed in (0, 1)]
    write_rows(
        *(rows.assign(patient=1000 * (rows.t + 2 * seed) + rows.index // 6) for seed, rows in enumerate(datasets))
    )
    workspace.build(
        REGISTRY | {"metric": "logloss", "cv": cv, "combine": {"use": "linear", "group_features": "patient"}}
    )
