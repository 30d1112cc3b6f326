"""Test stratified, grouped and time-ordered fold assignment."""

import numpy as np
import pytest

from kensemble.builtin.metrics import rmse
from kensemble.plugin.decorators import create_step
from kensemble.plugin.truth import TooFewRowsError, Truth

rng = np.random.default_rng(0)
ROW_COUNT = 1000
RARE = rng.permutation(np.arange(ROW_COUNT) < 50).astype(float)
GROUPS = rng.integers(90, size=ROW_COUNT) * 7
TIMES = rng.integers(40, size=ROW_COUNT)


def create_truth(y=RARE, task="binary", **fields):
    return Truth(y, task, create_step(rmse), **fields)


def list_held_out_rows(truth):
    return [rows.tolist() for _, rows in truth.splits()]


@pytest.mark.parametrize("fields", [{}, {"group": GROUPS}, {"fold": GROUPS % 3}, {"per": GROUPS}])
def test_every_row_is_held_out_once_and_fitted_on_otherwise(fields):
    splits = create_truth(**fields).splits()
    assert sorted(np.concatenate([rows for _, rows in splits])) == list(range(ROW_COUNT))
    assert all(sorted(np.concatenate(split)) == list(range(ROW_COUNT)) for split in splits)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (RARE, "binary"),
        (np.eye(3)[np.where(RARE, 1, np.arange(ROW_COUNT) % 2 * 2)], "multiclass"),
        (np.column_stack([np.arange(ROW_COUNT) % 2, RARE]), "multilabel"),
        (np.where(RARE, "fraud", "ok"), "text"),
        (RARE * 100 + rng.random(ROW_COUNT), "regression"),
        (RARE * 5 + 1, "regression"),
    ],
)
def test_rare_rows_are_stratified(y, task):
    assert [(len(rows), RARE[rows].sum()) for rows in list_held_out_rows(create_truth(y, task))] == [(200, 10)] * 5


@pytest.mark.parametrize("fields", [{}, {"group": GROUPS}])
def test_folds_depend_on_the_seed(fields):
    assert (
        list_held_out_rows(create_truth(**fields))
        == list_held_out_rows(create_truth(**fields))
        != list_held_out_rows(create_truth(seed=1, **fields))
    )


def test_given_folds_are_used_unless_only_one_remains():
    fold = GROUPS % 2 * 10 - 1
    truth = create_truth(fold=fold)
    assert list_held_out_rows(truth) == [np.flatnonzero(fold == number).tolist() for number in (-1, 9)]
    assert len(truth.take(truth.splits()[0][0]).splits()) == 5


@pytest.mark.parametrize("count", [90, 5000])
def test_groups_stay_whole_and_roughly_stratified_in_inner_folds_too(count):
    groups = np.random.default_rng(1).integers(count, size=20 * count)
    y = (np.random.default_rng(2).random(len(groups)) < 0.2 * (groups % 2)).astype(float)
    outer = create_truth(y, group=groups)
    for truth in (outer, outer.take(outer.splits()[0][0])):
        for training_rows, rows in truth.splits():
            assert not set(truth.group[training_rows]) & set(truth.group[rows])
            assert len(rows) == pytest.approx(len(truth) / 5, rel=0.1)
            assert truth.y[rows].mean() == pytest.approx(truth.y.mean(), rel=0.15)


def test_crossing_group_and_per_columns_both_stay_whole():
    row = np.arange(ROW_COUNT)
    group = row // 2
    per = (row + 1) // 2 + row // 100 * ROW_COUNT
    assert all(
        len(set(row[rows] // 100)) * 100 == len(rows) for rows in list_held_out_rows(create_truth(group=group, per=per))
    )


@pytest.mark.parametrize("fields", [{}, {"per": TIMES}])
def test_time_folds_predict_only_the_future(fields):
    outer = create_truth(time=TIMES, **fields)
    for truth in (outer, outer.take(outer.splits()[0][0])):
        splits = truth.splits()
        assert len(splits) == 5
        assert all(truth.time[training_rows].max() < truth.time[rows].min() for training_rows, rows in splits)
        assert sorted(np.concatenate([splits[0][0], *(rows for _, rows in splits)])) == list(range(len(truth)))


def test_time_folds_split_metric_groups_that_span_the_period():
    stores = np.arange(ROW_COUNT) % 4
    assert np.array_equal(create_truth(time=TIMES, per=stores).fold_ids, create_truth(time=TIMES).fold_ids)


def test_few_rows_groups_or_times_make_fewer_folds():
    assert len(create_truth(RARE[:3]).splits()) == 3
    assert len(create_truth(group=GROUPS % 2).splits()) == 2
    assert len(create_truth(time=(np.arange(ROW_COUNT) > 2).astype(int)).splits()) == 1


@pytest.mark.parametrize("unit", ["group", "time"])
def test_nothing_to_hold_out_is_an_error(unit):
    with pytest.raises(TooFewRowsError, match=f"1,000 labelled rows in one {unit}"):
        create_truth(**{unit: np.zeros(ROW_COUNT, int)}).splits()
