import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import rankdata

import kensemble

ROW_COUNT = 300
TEST_IDS = [f"{index:04}" for index in range(ROW_COUNT)]
FOLDS = np.array([10, 2, 1])[np.arange(ROW_COUNT) % 3]  # neither the order of appearance nor that of text is numeric


def write_registry(workspace, oof, test, labels, /, columns=("p",), test_columns=None, **keys):
    """Write each source's OOF and test array, the label columns `labels`, and a registry of their mean."""
    pd.DataFrame({"id": range(ROW_COUNT), "fold": FOLDS, **labels}).to_csv("train.csv", index=False)
    for index, (oof_values, test_values) in enumerate(zip(oof, test)):
        pd.DataFrame(oof_values, columns=columns).to_csv(f"oof_{index}.csv", index_label="id")
        pd.DataFrame(test_values, TEST_IDS, test_columns or columns).to_csv(f"test_{index}.csv", index_label="id")
    registry = {
        "sources": {str(index): {} for index in range(len(oof))},
        "test": "test_{name}.csv",
        "oof": "oof_{name}.csv",
        "labels": {"path": "train.csv", "columns": list(labels)},
        "metric": "auc",
        "combine": "mean",
    }
    workspace.write_file("registry.yaml", registry | keys)


def create_binary_data():
    """Return two sources' OOF and test probabilities, and the OOF labels."""
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(2, 1, ROW_COUNT))
    oof, test = expit(logits + 0.5 * rng.normal(size=(2, 2, ROW_COUNT)))
    return oof, test, (rng.random(ROW_COUNT) < expit(logits[0, 0])).astype(int)


def run_pseudo_label(workspace, *arguments):
    record = workspace.run_json("pseudo-label", "registry.yaml", "-o", "pseudo.csv", *arguments)
    return record, pd.read_csv("pseudo.csv", dtype=str)


def get_error(workspace, *arguments):
    message = workspace.run_expecting_error("pseudo-label", "registry.yaml", "-o", "pseudo.csv", *arguments)
    assert not (workspace.path / "pseudo.csv").exists()
    return message


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"metric": "f1", "postprocess": "threshold"},
        {"metric": "accuracy", "postprocess": "round"},
        {"postprocess": "rank"},
        {"output": {"transform": "rank", "digits": 1}},
    ],
)
def test_binary_labels_are_selected_before_output_steps(workspace, keys):
    oof, test, y = create_binary_data()
    names = np.array(["no", "yes"])
    labels = {"path": "train.csv", "columns": "y", "positive": "yes"}
    write_registry(workspace, oof, test, {"y": names[y]}, labels=labels, **keys)
    record, frame = run_pseudo_label(workspace, "--min-confidence", 0.9)

    mean = test.mean(axis=0)
    is_selected = np.abs(mean - 0.5) >= 0.4
    assert frame.id.tolist() == np.array(TEST_IDS)[is_selected].tolist()
    assert frame.y.tolist() == np.where(mean > 0.5, "yes", "no")[is_selected].tolist()
    assert record["counts"] == {"no": (mean <= 0.1).sum(), "yes": (mean >= 0.9).sum()}
    oof_mean = oof.mean(axis=0)
    assert record["held_out_accuracy"] == pytest.approx((oof_mean.round() == y)[np.abs(oof_mean - 0.5) >= 0.4].mean())


@pytest.mark.parametrize("metric", ["auc", "accuracy", "logloss"])
@pytest.mark.parametrize("combine", ["linear", "auto", "greedy"])
def test_learned_blend_gives_probabilities(workspace, combine, metric):
    oof, test, y = create_binary_data()
    write_registry(workspace, oof, test, {"y": y}, combine=combine, metric=metric)
    _, frame = run_pseudo_label(workspace, "--min-confidence", 0, "--soft")
    probabilities = frame.y.astype(float)
    if metric == "accuracy":  # the submission may hold classes
        assert probabilities.nunique() == ROW_COUNT
        assert np.corrcoef(probabilities, test.mean(axis=0))[0, 1] > 0.97
    else:
        workspace.run_successfully("build", "registry.yaml")
        np.testing.assert_allclose(probabilities, workspace.read_values("p"))


def test_confidence_equal_to_the_threshold_is_selected_without_labels(workspace):
    workspace.write_source("a.csv", [0.07, 0.5, 0.93, 0.92])
    result = kensemble.pseudo_label({"sources": {"a.csv": {}}}, "pseudo.parquet", min_confidence=0.93)
    assert pd.read_parquet("pseudo.parquet")[["id", "t"]].to_numpy().tolist() == [[0, 0], [2, 1]]
    assert result.counts == {"0": 1, "1": 1}


@pytest.mark.parametrize("classes", [["cat", "dog", "emu"], ["1.0", "2.0", "3.0"]])
def test_multiclass_labels_keep_their_spelling(workspace, classes):
    oof, test = softmax(3 * np.random.default_rng(0).normal(size=(2, 1, ROW_COUNT, 3)), axis=-1)
    columns = [name.removesuffix(".0") for name in classes]
    labels = {"y": np.array(classes)[oof[0].argmax(axis=1)]}
    write_registry(workspace, oof, test, labels, columns, metric="accuracy", postprocess="argmax")
    expected = test[0][test[0].max(axis=1) >= 0.8]
    _, frame = run_pseudo_label(workspace, "--min-confidence", 0.8)
    assert frame.y.tolist() == np.array(classes)[expected.argmax(axis=1)].tolist()
    record, frame = run_pseudo_label(workspace, "--min-confidence", 0.8, "--soft")
    np.testing.assert_allclose(frame[columns].astype(float), expected)
    assert list(record["counts"].values()) == np.bincount(expected.argmax(axis=1)).tolist()


def test_multilabel_row_needs_confidence_in_every_label(workspace):
    oof, test = expit(4 * np.random.default_rng(0).normal(size=(2, 1, ROW_COUNT, 2)))
    write_registry(workspace, oof, test, dict(zip("ab", oof[0].T > 0.5)), ["a", "b"])
    _, frame = run_pseudo_label(workspace, "--min-confidence", 0.9)
    expected = test[0][(np.abs(test[0] - 0.5) >= 0.4).all(axis=1)] > 0.5
    assert frame[["a", "b"]].to_numpy().tolist() == expected.astype(str).tolist()


@pytest.mark.parametrize(
    "keys",
    [
        {"normalize": "rank"},
        {"normalize": "minmax"},
        {"combine": {"use": "power", "p": 4, "root": False}},
        {"normalize": "logit"},
        {"normalize": "rank", "combine": "greedy"},
        {"normalize": "zscore", "postprocess": "sigmoid"},
    ],
)
def test_ranks_and_scores_are_rejected(workspace, keys):
    oof, test, y = create_binary_data()
    write_registry(workspace, oof, test, {"y": y}, **keys)
    assert "need probabilities" in get_error(workspace, "--min-confidence", 0.9)
    write_registry(workspace, oof, test, {"y": y}, **keys | {"postprocess": "calibrate"})
    assert run_pseudo_label(workspace, "--min-confidence", 0.9)[0]["held_out_accuracy"] > 0.9


def test_files_of_ranks_are_rejected(workspace):
    oof, test, y = create_binary_data()
    write_registry(workspace, rankdata(oof, axis=1) / ROW_COUNT, rankdata(test, axis=1) / ROW_COUNT, {"y": y})
    assert "holds ranks" in get_error(workspace, "--min-confidence", 0.9)


def test_clipped_scores_are_rejected(workspace):
    oof, test, y = create_binary_data()
    write_registry(workspace, 4 * oof - 2, 4 * test - 2, {"y": y}, postprocess={"use": "clip", "low": 0, "high": 1})
    assert "need probabilities" in get_error(workspace, "--min-confidence", 0.9)


def test_regression_is_selected_by_agreement(workspace):
    rng = np.random.default_rng(0)
    targets = 5 * rng.normal(size=(2, 1, ROW_COUNT))
    oof, test = targets + rng.normal(size=(2, 3, ROW_COUNT))
    write_registry(workspace, oof, test, {"y": targets[0, 0]}, metric="rmse")
    assert "--max-std" in get_error(workspace, "--min-confidence", 0.9)
    stds = test.std(axis=0)
    for arguments, limit in [(["--max-std", 0.5], 0.5), (["--keep-fraction", 0.1], np.sort(stds)[29])]:
        _, frame = run_pseudo_label(workspace, *arguments)
        np.testing.assert_allclose(frame.y.astype(float), test.mean(axis=0)[stds <= limit])


def write_fold_models(workspace, oof, draws, y, **keys):
    test = {"path": "test_{name}.csv", "draws": "d*", "models": 3}
    keys = {"cv": {"column": "fold"}, "test": test} | keys
    write_registry(workspace, oof, draws, {"y": y}, test_columns=[f"d{index}" for index in range(6)], **keys)


def create_draws(test):
    """Return two draws for each of three fold models, (sources, rows, 6)."""
    return test[:, :, None] ** np.random.default_rng(1).uniform(0.7, 1.4, (*test.shape, 6))


def test_each_fold_uses_its_own_model(workspace):
    oof, test, y = create_binary_data()
    draws = create_draws(test)
    write_fold_models(workspace, oof, draws, y)
    record, frame = run_pseudo_label(workspace, "--min-confidence", 0.9, "--soft")
    assert [fold["fold"] for fold in record["folds"]] == ["1", "2", "10"]
    for index, fold in enumerate(["1", "2", "10"]):
        mean = draws[:, :, 2 * index : 2 * index + 2].mean(axis=(0, 2))
        np.testing.assert_allclose(frame.y[frame.fold == fold].astype(float), mean[np.abs(mean - 0.5) >= 0.4])
    _, frame = run_pseudo_label(workspace, "--min-confidence", 0, "--soft", "--no-per-fold")
    np.testing.assert_allclose(frame.y.astype(float), draws.mean(axis=(0, 2)))


@pytest.mark.parametrize("keys", [{"combine": "linear"}, {"postprocess": "calibrate"}])
def test_fold_is_independent_of_its_labels_and_of_other_models(workspace, keys):
    oof, test, y = create_binary_data()
    draws = create_draws(test)
    changed_draws = np.where(np.isin(np.arange(6), (2, 3)), draws, draws**1.2)
    changed_y = np.where((FOLDS == 2) & (np.arange(ROW_COUNT) < 60), 1 - y, y)
    frames = []
    for data in [(draws, y), (changed_draws, changed_y)]:
        write_fold_models(workspace, oof, *data, metric="logloss", **keys)
        frames.append(run_pseudo_label(workspace, "--min-confidence", 0, "--soft")[1])
    is_equal = frames[0].y == frames[1].y
    assert is_equal[frames[0].fold == "2"].all()
    assert not is_equal[frames[0].fold != "2"].any()


def test_parquet_output_has_typed_labels_and_folds(workspace):
    oof, test, y = create_binary_data()
    write_fold_models(workspace, oof, create_draws(test), y.astype(bool))
    workspace.run_successfully("pseudo-label", "registry.yaml", "--min-confidence", 0, "-o", "pseudo.parquet")
    frame = pd.read_parquet("pseudo.parquet")
    assert frame.y.dtype == bool
    assert frame.id[frame.fold == 10].tolist() == TEST_IDS


def test_per_fold_needs_the_training_folds(workspace):
    oof, test, y = create_binary_data()
    write_registry(workspace, oof, test, {"y": y})
    assert "no fold models" in get_error(workspace, "--min-confidence", 0.9, "--per-fold")
    write_fold_models(workspace, oof, create_draws(test), y, combine="linear", cv={"folds": 3})
    assert "cv.column" in get_error(workspace, "--min-confidence", 0.9)


def test_inputs_are_protected_and_other_files_are_backed_up(workspace):
    oof, test, y = create_binary_data()
    write_registry(workspace, oof, test, {"y": y})
    assert "from 0 to 1" in get_error(workspace, "--min-confidence", 90)
    labels = (workspace.path / "train.csv").read_bytes()
    workspace.run_expecting_error("pseudo-label", "registry.yaml", "--min-confidence", 0.9, "-o", "train.csv")
    assert (workspace.path / "train.csv").read_bytes() == labels
    workspace.write_file("pseudo.csv", "earlier")
    report = workspace.run_successfully("pseudo-label", "registry.yaml", "--min-confidence", 1, "-o", "pseudo.csv")
    assert "no test row" in report
    assert workspace.path.joinpath("pseudo.csv").read_text() == "id,y,confidence\n"
    backups = [path for path in workspace.path.parent.rglob("backups/**/*") if path.is_file()]
    assert b"earlier" in [path.read_bytes() for path in backups]
