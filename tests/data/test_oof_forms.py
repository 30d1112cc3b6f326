"""OOF files as they are saved in practice: with other ids or none, and with blank, outside or repeated rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from sklearn.metrics import root_mean_squared_error

from kensemble.io.csv_table import CsvTable

ROW_COUNT = 1500
IDS = np.arange(ROW_COUNT)
LABELS = np.random.default_rng(0).normal(10, 2, ROW_COUNT)
PREDICTIONS = dict(zip("ab", LABELS + np.random.default_rng(1).normal(0, 1, (2, ROW_COUNT))))
MEAN = (PREDICTIONS["a"] + PREDICTIONS["b"]) / 2
REGISTRY = {
    "sources": ["a", "b"],
    "oof": "{name}_oof.csv",
    "test": "{name}_test.csv",
    "labels": {"path": "train.csv", "columns": "y"},
    "metric": "rmse",
}


def write_frame(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


def assert_scored_rows(workspace, registry, rows=slice(None)):
    """Assert that build and compare both score the mean on exactly `rows`, and return the build's notes."""
    record = workspace.build(registry)
    expected = root_mean_squared_error(LABELS[rows], MEAN[rows])
    assert (record["score"]["held_out"], record["score"]["rows"]) == (approx(expected), len(LABELS[rows]))
    compared = workspace.run_json("compare", "registry.yaml", "--only", "mean")["rows"]
    assert {row["name"]: row["held_out"] for row in compared}["mean"] == approx(expected)
    return " ".join(record["notes"])


@pytest.fixture(autouse=True)
def plain_files(workspace):
    write_frame("train.csv", id=IDS, y=LABELS)
    for name, values in PREDICTIONS.items():
        write_frame(f"{name}_oof.csv", id=IDS, y=values)
        write_frame(f"{name}_test.csv", id=IDS + ROW_COUNT, y=values)


@pytest.mark.parametrize(
    ("column", "extra_columns"), [("y", {}), ("prediction", {}), ("prediction", {"model": "lgbm"})]
)
@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_oof_without_ids_follows_the_labels(workspace, names, column, extra_columns):
    for name in names:
        write_frame(f"{name}_oof.csv", **{column: PREDICTIONS[name]}, kfold=IDS % 5, **extra_columns)
    assert "matched by position" in assert_scored_rows(workspace, REGISTRY)


def test_oof_without_ids_concatenated_by_fold_is_rejected(workspace):
    order = np.argsort(IDS % 5, kind="stable")
    for name, values in PREDICTIONS.items():
        write_frame(f"{name}_oof.csv", prediction=values[order], fold=order % 5)
    assert "sorted by fold" in workspace.build_expecting_error(REGISTRY)


@pytest.mark.parametrize("has_label_file", [True, False])
def test_oof_has_a_composite_id_that_test_files_lack(workspace, has_label_file):
    keys = pd.DataFrame({"store": [f"s{index}" for index in IDS // 1100], "week": IDS % 1100, "y": LABELS})
    keys.to_csv("train.csv", index=False)
    for seed, (name, values) in enumerate(PREDICTIONS.items()):
        frame = keys.assign(prediction=values).sample(frac=1, random_state=seed)
        frame.drop(columns=["y"] if has_label_file else []).to_csv(f"{name}_oof.csv", index=False)
    assert_scored_rows(workspace, REGISTRY if has_label_file else REGISTRY | {"labels": "y"})
    assert workspace.read_values("y") == approx(MEAN)


def test_test_id_is_one_part_of_the_oof_id(workspace):
    for name, values in PREDICTIONS.items():
        write_frame(f"{name}_oof.csv", store=IDS // 3, week=IDS % 3, y=LABELS, prediction=values)
        write_frame(f"{name}_test.csv", store=IDS[:500], y=values[:500])
    assert_scored_rows(workspace, REGISTRY | {"labels": "y"})


def test_repeated_ids_with_different_labels_are_rejected(workspace):
    for name, values in PREDICTIONS.items():
        write_frame(f"{name}_oof.csv", id=np.tile(IDS, 2), y=np.r_[LABELS, LABELS + 1], prediction=np.tile(values, 2))
    assert "duplicate ids" in workspace.build_expecting_error(REGISTRY | {"labels": "y"})


def test_labels_id_overrides_a_column_named_like_the_test_id(workspace):
    for name, values in PREDICTIONS.items():
        write_frame(
            f"{name}_oof.csv", **{"id": [f"Fold{row % 5}" for row in IDS], ".pred": values, ".row": IDS, "y": LABELS}
        )
    assert "a_oof.csv" in workspace.build_expecting_error(REGISTRY | {"labels": "y"})
    assert_scored_rows(workspace, REGISTRY | {"labels": {"columns": "y", "id": ".row"}})


@pytest.mark.parametrize("form", ["blank", "absent", "reversed", "array"])
@pytest.mark.parametrize("starts", [(300, 300), (0, 1100), (500, 250)], ids=str)
def test_rows_of_the_first_time_fold_are_not_scored(workspace, form, starts):
    for (name, values), start in zip(PREDICTIONS.items(), starts):
        frame = pd.DataFrame({"id": IDS, "y": np.where(start > IDS, np.nan, values)})
        np.save(f"{name}_oof.npy", frame.y)
        {"absent": frame.dropna(), "reversed": frame[::-1]}.get(form, frame).to_csv(f"{name}_oof.csv", index=False)
    registry = REGISTRY | {"oof": "{name}_oof.npy"} if form == "array" else REGISTRY
    assert "no OOF prediction" in assert_scored_rows(workspace, registry, slice(max(starts), None))


def test_blank_rows_are_not_fitted(workspace):
    write_frame("train.csv", y=np.where(IDS < 300, 50, LABELS))
    for name, values in PREDICTIONS.items():
        write_frame(f"{name}_oof.csv", id=IDS, y=np.where(IDS < 300, np.nan, values))
    workspace.build(REGISTRY | {"combine": {"use": "stacked", "model": "ridge"}})
    assert np.mean(workspace.read_values("y")) == approx(10, abs=0.2)


def test_absent_rows_are_the_earliest_by_cv_time(workspace):
    day = IDS % 10
    write_frame("train.csv", id=IDS, y=LABELS, day=day)
    write_frame("b_oof.csv", id=IDS[day > 1], y=PREDICTIONS["b"][day > 1])
    assert "300 ids of train.csv missing" in workspace.build_expecting_error(REGISTRY)
    score = workspace.build(REGISTRY | {"cv": {"time": "day"}})["score"]
    assert score["in_sample"] == approx(root_mean_squared_error(LABELS[day > 1], MEAN[day > 1]))


@pytest.mark.parametrize(
    ("ids", "values", "message"),
    [
        (IDS, np.where(IDS == 7, np.nan, PREDICTIONS["b"]), "id '7': the cell is empty"),
        (np.arange(1600), np.r_[np.nan, PREDICTIONS["b"][1:], np.ones(100)], "id '0': the cell is empty"),
        (IDS[:1200], PREDICTIONS["b"][:1200], "300 ids of train.csv missing"),
        (IDS + 300, PREDICTIONS["b"], "300 extra ids"),
        (np.r_[IDS, IDS[:100]], np.r_[PREDICTIONS["b"], PREDICTIONS["b"][:100]], "100 duplicate ids"),
        (np.tile(IDS, 2), np.r_[PREDICTIONS["b"], 20 - PREDICTIONS["b"]], "1,500 duplicate ids"),
        (np.arange(1600), np.r_[np.full(100, 10.5), PREDICTIONS["b"]], "row numbers of a larger table"),
    ],
    ids=[
        "stray_blank",
        "stray_blank_and_outside_rows",
        "truncated",
        "shifted",
        "some_repeated",
        "row_per_class",
        "outside_rows_first",
    ],
)
def test_faulty_rows_are_rejected(workspace, ids, values, message):
    write_frame("b_oof.csv", id=ids, y=values)
    error = workspace.build_expecting_error(REGISTRY)
    assert "b_oof.csv" in error
    assert message in error


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("outside_ids", [np.arange(9000, 9400), np.full(400, np.nan), [f"x{n}" for n in range(400)]])
def test_rows_of_an_outside_dataset_are_dropped(workspace, name, outside_ids):
    ids = pd.concat([pd.Series(IDS), pd.Series(outside_ids)]).to_numpy()
    write_frame(f"{name}_oof.csv", id=ids, y=np.r_[PREDICTIONS[name], np.full(400, 3.5)])
    assert "ids have no label, which are left out: 400" in assert_scored_rows(workspace, REGISTRY)


@pytest.mark.parametrize("has_label_file", [True, False])
@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_repeated_ids_are_draws(workspace, names, has_label_file):
    for name, values in PREDICTIONS.items():
        offsets = [-0.3, 0.1, 0.2] if name in names else [0]
        repeats = [
            pd.DataFrame({"id": IDS, "repeat": repeat, "y": LABELS, "pred": values + offset}).sample(
                frac=1, random_state=repeat
            )
            for repeat, offset in enumerate(offsets)
        ]
        pd.concat(repeats).to_csv(f"{name}_oof.csv", index=False)
    registry = REGISTRY if has_label_file else REGISTRY | {"labels": "y"}
    if has_label_file:
        registry = registry | {"oof": {"path": "{name}_oof.csv", "columns": "pred"}}
    assert "each id has 3 rows" in assert_scored_rows(workspace, registry)


@pytest.mark.parametrize(("template", "sources"), [("pred_{name}", "*"), ("pred_{name}", ["a", "b"]), ("{name}", "*")])
def test_sources_are_columns_of_one_file(workspace, template, sources):
    columns = {template.format(name=name): values for name, values in PREDICTIONS.items()}
    write_frame("oof.csv", id=IDS, **columns, y=LABELS, fold=IDS % 5)
    write_frame("test.csv", id=IDS, **dict(reversed(columns.items())))
    files = {side: {"path": f"{side}.csv", "columns": template} for side in ("oof", "test")}
    assert_scored_rows(workspace, REGISTRY | files | {"sources": sources, "labels": "y"})
    assert workspace.read_values("target") == approx(MEAN)


def test_column_glob_rejects_a_model_with_no_test_column(workspace):
    write_frame("oof.csv", id=IDS, pred_a=PREDICTIONS["a"], pred_b=PREDICTIONS["b"])
    write_frame("test.csv", id=IDS, pred_a=PREDICTIONS["a"])
    files = {side: {"path": f"{side}.csv", "columns": "pred_{name}"} for side in ("oof", "test")}
    assert "test.csv: no column 'pred_b'" in workspace.build_expecting_error(REGISTRY | files | {"sources": "*"})


def test_file_of_all_models_is_parsed_once(workspace, monkeypatch):
    write_frame("test.csv", id=IDS, **{f"pred_{index}": MEAN + index / 100 for index in range(6)})
    requests = []
    iter_batches = CsvTable.iter_batches

    def record_request(table, request):
        requests.append(request)
        return iter_batches(table, request)

    monkeypatch.setattr(CsvTable, "iter_batches", record_request)
    workspace.build({"sources": "*", "test": {"path": "test.csv", "columns": "pred_{name}"}})
    assert sum(pl.Float64 in request.types.values() for request in requests) == 1
    assert workspace.read_values("target") == approx(MEAN + 0.025)


def test_blank_cells_among_several_labels_are_not_scored(workspace):
    is_labelled = IDS % 3 > 0
    write_frame("train.csv", id=IDS, p=LABELS, q=np.where(is_labelled, 2 * LABELS, np.nan))
    for side in ("oof", "test"):
        write_frame(f"a_{side}.csv", id=IDS, p=MEAN, q=2 * MEAN)
    registry = REGISTRY | {"sources": ["a"], "metric": "mae", "labels": {"path": "train.csv", "columns": ["p", "q"]}}
    errors = np.abs(MEAN - LABELS)
    assert workspace.build(registry)["score"]["held_out"] == approx(
        (errors.mean() + 2 * errors[is_labelled].mean()) / 2
    )
    write_frame("train.csv", id=IDS, p=LABELS, q=np.nan)
    assert "no 'q' for 1,500 rows" in workspace.build_expecting_error(registry)
