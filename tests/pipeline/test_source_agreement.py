"""A source is compared with the others in each column, and between its OOF and test files."""

import numpy as np
import pytest
from scipy.special import expit, logit

ROW_COUNT = 300
COLUMNS = ["p", "q", "r", "s"]
RNG = np.random.default_rng(5)
SIGNAL = RNG.normal(size=(2, ROW_COUNT, len(COLUMNS)))  # (OOF or test, rows, columns)
SCORES = SIGNAL + RNG.normal(0, 0.3, (3, *SIGNAL.shape))  # (sources, OOF or test, rows, columns)
PRICES = np.exp(5 + SCORES / 2)
PRICE_LABELS = np.exp(5 + SIGNAL[0] / 2)
PROBABILITIES = expit(2 * SCORES)
BINARY_LABELS = 1 * (expit(2 * SIGNAL[0]) > RNG.random(SIGNAL[0].shape))
REGISTRY = {
    "sources": ["a", "b", "c"],
    "oof": "{name}_oof.csv",
    "test": "{name}_test.csv",
    "labels": {"path": "train.csv", "columns": COLUMNS},
    "metric": "rmse",
}


def write_task(workspace, predictions, labels):
    workspace.write_table("train.csv", id=range(ROW_COUNT), **dict(zip(COLUMNS, labels.T)))
    for name, source in zip("abc", predictions):
        for side, values in zip(("oof", "test"), source):
            workspace.write_table(f"{name}_{side}.csv", id=range(ROW_COUNT), **dict(zip(COLUMNS, values.T)))


def transform_part(predictions, index, transform):
    predictions = predictions.copy()
    predictions[index] = transform(predictions[index])
    return predictions


@pytest.mark.parametrize(
    ("predictions", "labels", "transform"),
    [
        (PRICES, PRICE_LABELS, np.log1p),
        (PRICES, PRICE_LABELS, lambda values: values / 1000),
        (PROBABILITIES, BINARY_LABELS, logit),
    ],
)
def test_one_column_on_another_scale_is_rejected(workspace, predictions, labels, transform):
    write_task(workspace, transform_part(predictions, np.s_[1, :, :, 2], transform), labels)
    message = workspace.build_expecting_error(REGISTRY)
    assert "b_oof.csv" in message
    assert "source_scale" in message
    workspace.build(REGISTRY | {"combine": "linear"})


@pytest.mark.parametrize(
    ("predictions", "labels", "index", "factor"),
    [
        (PRICES, PRICE_LABELS, np.s_[1, 1], 5),
        (PRICES, PRICE_LABELS, np.s_[1, 1, :, 2], 0.01),
        (PROBABILITIES, BINARY_LABELS, np.s_[1, 1], 0.2),
        (PROBABILITIES, BINARY_LABELS, np.s_[1:, 1], 5),
    ],
)
def test_test_file_with_a_factor_of_its_own_is_rejected(workspace, predictions, labels, index, factor):
    write_task(workspace, transform_part(predictions, index, lambda values: factor * values), labels)
    message = workspace.build_expecting_error(REGISTRY | {"combine": "linear"})
    assert "b_test.csv" in message
    assert "test_scale" in message


@pytest.mark.parametrize(
    "transform", [lambda values: 1 - values, lambda values: values[::-1], lambda values: np.roll(values, 1, axis=1)]
)
def test_reversed_or_permuted_test_file_is_rejected(workspace, transform):
    write_task(workspace, PROBABILITIES, BINARY_LABELS)
    workspace.run_successfully("freeze", workspace.write_file("registry.yaml", REGISTRY), "-o", "frozen.json")
    write_task(workspace, transform_part(PROBABILITIES, np.s_[1, 1], transform), BINARY_LABELS)
    for message in (workspace.build_expecting_error(REGISTRY), workspace.run_expecting_error("apply", "frozen.json")):
        assert "source 'b'" in message
        assert "test_agreement" in message


@pytest.mark.parametrize(
    ("index", "transform"),
    [
        (np.s_[:, 1], lambda values: 4 * values),  # growth in every source
        (np.s_[:, 1, :, 2], lambda values: 5 * values),
        (np.s_[1, 1], lambda values: 200 + values[::-1] / 100),  # a model that cannot extrapolate
    ],
)
def test_shift_from_train_to_test_is_accepted(workspace, index, transform):
    predictions = transform_part(PRICES, index, transform)
    write_task(workspace, predictions, PRICE_LABELS)
    workspace.build(REGISTRY)
    assert workspace.read_values("r") == pytest.approx(predictions[:, 1, :, 2].mean(axis=0))


@pytest.mark.parametrize("transform", [np.log, np.zeros_like, np.negative])
def test_faulty_column_is_rejected_unless_its_weight_is_zero(workspace, transform):
    write_task(workspace, transform_part(PRICES, np.s_[1, :, :, 2], transform), PRICE_LABELS)
    message = workspace.build_expecting_error(REGISTRY)
    assert "b_oof.csv" in message
    assert "'r'" in message
    workspace.build(REGISTRY | {"sources": {"a": 1, "b": {"weight": {"r": 0}}, "c": 1}})
    assert workspace.read_values("r") == pytest.approx(PRICES[[0, 2], 1, :, 2].mean(axis=0))


@pytest.mark.parametrize("columns", [2, slice(None)])
def test_inverted_columns_are_rejected_with_missing_labels(workspace, columns):
    labels = BINARY_LABELS.astype(object)
    labels[::5, 0] = ""
    labels[1::5, 2] = ""
    write_task(workspace, transform_part(PROBABILITIES, np.s_[1, :, :, columns], lambda values: 1 - values), labels)
    message = workspace.build_expecting_error(REGISTRY | {"metric": "auc"})
    assert "b_oof.csv" in message
    assert "worse_than_chance" in message


def test_first_source_is_blamed_for_an_id_name_of_its_own(workspace):
    workspace.write_table("a.csv", row_id=[1, 2], t=[0.1, 0.2])
    for name in ("b.csv", "c.csv"):
        workspace.write_source(name, [0.1, 0.3], ids=[1, 2])
    message = workspace.build_expecting_error({"sources": ["a.csv", "b.csv", "c.csv"]})
    assert "a.csv: no column 'id'" in message
    assert "b.csv" not in message


def test_named_array_of_two_class_probabilities_gives_the_positive_class(workspace):
    oof, test = PROBABILITIES[0, :, :, 0]
    np.savez("a.npz", oof=np.column_stack([1 - oof, oof]), test=np.column_stack([1 - test, test]))
    workspace.write_source("train.csv", BINARY_LABELS[:, 0])
    workspace.write_source("sample.csv", np.full(ROW_COUNT, 0.5))
    files = {side: {"path": "{name}.npz", "columns": side} for side in ("oof", "test")}
    labels = {"path": "train.csv", "columns": "t"}
    workspace.build(files | {"sources": ["a"], "sample": "sample.csv", "labels": labels, "metric": "auc"})
    assert workspace.read_values() == pytest.approx(test)
