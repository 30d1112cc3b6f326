"""Test `kensemble.blend` on predictions in memory, as a notebook calls it."""

import copy
import functools
import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import rankdata
from sklearn.metrics import mean_absolute_error, roc_auc_score

import kensemble
from kensemble import KensembleError, blend

pytestmark = pytest.mark.usefixtures("workspace")

RNG = np.random.default_rng(0)
TEST_A = RNG.random(40)
TEST_B = RNG.random(40)
IDS = np.arange(40) * 3 + 100
TEXT_IDS = np.array([f"{number:04}" for number in IDS])
PERMUTATION = RNG.permutation(40)
LABELS = np.arange(200) % 2


def create_oof(noise_scale):
    margin = 2 * LABELS - 1 + noise_scale * RNG.normal(size=len(LABELS))
    return 1 / (1 + np.exp(-margin))


OOF = {"a": create_oof(noise_scale=1), "b": create_oof(noise_scale=2)}
TABLE_FACTORIES = {
    "frame": lambda ids, values: pd.DataFrame({"id": ids, "t": values}),
    "series": lambda ids, values: pd.Series(values, ids),
    "named series": lambda ids, values: pd.Series(values, pd.Index(ids, name="key"), name="mine"),
    "indexed frame": lambda ids, values: pd.DataFrame({"t": values}, ids),
    "frame with a stale index": lambda ids, values: pd.DataFrame({"id": ids, "t": values}, ids[::-1]),
    "polars": lambda ids, values: pl.DataFrame({"id": ids, "t": values}),
    "arrow": lambda ids, values: pa.table({"id": ids, "t": values}),
}
TIME_INDEXES = {
    "days": pd.date_range("2024-01-01", periods=4),
    "hours": pd.date_range("2024-01-01 22:00", periods=4, freq="h"),
    "hours from midnight": pd.date_range("2024-01-01", periods=4, freq="h"),
    "end of daylight saving": pd.date_range("2024-11-03", periods=4, freq="h", tz="US/Eastern"),
    "months": pd.period_range("2024-01", periods=4, freq="M"),
}


@pytest.mark.parametrize("table_type", TABLE_FACTORIES)
@pytest.mark.parametrize("ids", [IDS, np.arange(40), TEXT_IDS], ids=["integers", "range", "text"])
def test_tables_are_joined_by_id_without_writing_files(table_type, ids, workspace):
    first = TABLE_FACTORIES["series" if "series" in table_type else "frame"](ids, TEST_A)
    second = TABLE_FACTORIES[table_type](ids[PERMUTATION], TEST_B[PERMUTATION])
    result = blend({"a": first, "b": second}, weights=[3, 1])
    assert result.to_pandas().iloc[:, 0].tolist() == ids.tolist()
    assert result.to_numpy() == pytest.approx((3 * TEST_A + TEST_B) / 4)
    assert result.weights == {"a": 0.75, "b": 0.25}
    assert result.output is None
    assert not result.notes
    assert [path.name for path in workspace.path.parent.rglob("*")] == ["work"]


@pytest.mark.parametrize("keys", [{}, {"id": "row_id"}])
def test_series_joins_file_with_other_id_name(workspace, keys):
    path = workspace.write_table("a.csv", row_id=IDS, t=TEST_A)
    result = blend([path, pd.Series(TEST_B, IDS).iloc[PERMUTATION]], **keys)
    expected = pd.DataFrame({"t": (TEST_A + TEST_B) / 2}, pd.Index(IDS, name="row_id"))
    pd.testing.assert_frame_equal(result.to_pandas(index=True), expected)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(40),
        pd.RangeIndex(100, -20, -3),
        pd.MultiIndex.from_product([["x", "y"], range(20)], names=["shop", "day"]),
    ],
)
def test_float_frames_are_joined_by_index(index):
    first = pd.DataFrame({"p": TEST_A, "q": TEST_B}, index)
    second = pd.DataFrame({"q": TEST_A**2, "p": TEST_B**2}, index).iloc[PERMUTATION]
    frame = blend([first, second]).to_pandas(index=True)
    assert frame.index.tolist() == index.tolist()
    assert frame.to_numpy() == pytest.approx(((first + second) / 2).loc[index].to_numpy())


def test_different_indexes_are_rejected():
    with pytest.raises(KensembleError, match="b: 1 id of a missing: '0'; 1 extra id"):
        blend({"a": pd.Series(TEST_A), "b": pd.Series(TEST_B, range(1, 41))})


def test_arrays_are_joined_by_position_with_note():
    result = blend({"a": TEST_A, "b": TEST_B.tolist()}, {"b": 1, "a": 3}, normalize="rank")
    expected = (3 * rankdata(TEST_A) + rankdata(TEST_B) - 2) / 160
    assert result.to_pandas()["target"].to_numpy() == pytest.approx(expected)
    assert "by position" in result.notes[0]


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(LABELS, name="y").sample(frac=1, random_state=0),
        pd.Series(LABELS).sample(frac=1, random_state=0),
        {"path": pd.DataFrame({"fold": 1, "y": LABELS}).sample(frac=1, random_state=0), "columns": "y"},
        LABELS,
    ],
    ids=["named series", "series", "frame", "array"],
)
def test_labels_are_aligned_with_oof_rows(labels):
    oof = pd.DataFrame(OOF)
    result = blend({"a": pd.Series(TEST_A), "b": pd.Series(TEST_B)}, oof=oof, labels=labels, metric="auc")
    assert result.score.held_out == pytest.approx(roc_auc_score(LABELS, oof.mean(axis=1)))


def test_learned_combiner_accepts_class_probability_arrays():
    labels = np.arange(90) % 3
    accurate = np.eye(3)[labels] * 0.7 + 0.1
    noise = np.random.default_rng(1).dirichlet([1] * 3, 90)
    result = blend([noise[:5], accurate[:5]], oof=[noise, accurate], labels=labels, metric="logloss", combine="best")
    assert result.to_numpy() == pytest.approx(accurate[:5])
    assert result.oof.to_numpy() == pytest.approx(accurate)


def test_oof_without_labels_is_rejected():
    with pytest.raises(KensembleError, match="no held-out predictions"):
        blend([TEST_A, TEST_B]).oof.to_numpy()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1]}, "1 given for 2 sources"),
        ({"weights": {"a": 1}}, "no weight for 'b'"),
        ({"weights": pd.Series({"a": 1, "bb": 1})}, "Did you mean 'b'"),
        ({"weights": np.array([1, np.nan])}, "finite"),
        ({"normalise": "rank"}, "Did you mean 'normalize'"),
        ({"combine": "linear"}, "learns from labels"),
        ({"oof": OOF, "labels": LABELS, "metric": roc_auc_score}, "which way metric 'roc_auc_score' is better"),
        ({"oof": OOF, "labels": pd.DataFrame({"y": LABELS}), "metric": "auc"}, "one column, or a dict"),
        ({"combine": kensemble.normalizer(lambda x: x)}, "is a normalizer, not a combiner"),
        ({"predictions": pd.DataFrame({"a": TEST_A})}, r"dict\(frame\)"),
        ({"predictions": {"a": None}}, "not None"),
        ({"predictions": {"a": 3.0}}, "got float"),
        ({"predictions": {"a": pd.Series([], dtype=float)}}, "no rows"),
        ({"predictions": {"a": pd.Series([1.0, None])}}, "id '1'"),
        ({"predictions": {"a": pd.Series([1.0, 2.0], [7, 7])}}, "duplicate id"),
        ({"predictions": {}}, "sources is empty"),
        ({"predictions": [np.ma.masked_equal([0.1, -999], -999)]}, "1 masked value"),
        ({"predictions": [pd.Series([0.1, 0.2], pd.Index([5, 6], name="t"), name="t")]}, "its index are called 't'"),
        ({"predictions": [pd.Series(np.array([0.1, 0.2], ">f8"))]}, "cannot read this Series"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(KensembleError, match=message):
        blend(**{"predictions": {"a": TEST_A, "b": TEST_B}} | arguments)


def raise_to_power(x, *, exponent=1.0):
    return x**exponent


def test_any_callable_is_accepted_as_step():
    decorated = kensemble.normalizer(form="values")(lambda x, *, exponent=1.0: x**exponent)

    @functools.wraps(decorated)
    def wrapper(x):
        return decorated(x) ** 0.5

    captured_exponent = 0.5
    square_root_steps = [
        lambda x: x**captured_exponent,
        functools.partial(raise_to_power, exponent=0.5),
        {"use": raise_to_power, "exponent": 0.5},
        np.sqrt,
        wrapper,
        functools.partial(decorated, exponent=0.5),
    ]
    sources = [TEST_A, TEST_B]
    for step in square_root_steps:
        assert blend(sources, normalize=step).to_numpy() == pytest.approx((TEST_A**0.5 + TEST_B**0.5) / 2)
        assert blend(sources, postprocess=step).to_numpy() == pytest.approx(((TEST_A + TEST_B) / 2) ** 0.5)
    maximum = blend(sources, combine=lambda preds, weights: preds.max(axis=0))
    assert maximum.to_numpy() == pytest.approx(np.maximum(TEST_A, TEST_B))


@pytest.mark.parametrize(("higher_is_better", "expected_source"), [(False, "a"), (True, "b")])
def test_metric_function_is_optimized_in_declared_direction(higher_is_better, expected_source):
    metric = {"use": mean_absolute_error, "higher_is_better": higher_is_better}
    result = blend({"a": TEST_A, "b": TEST_B}, oof=OOF, labels=LABELS, metric=metric, combine="best")
    assert result.weights[expected_source] == 1


def test_redefined_function_takes_effect_and_runs_are_recorded(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")
    sources = {"a": workspace.write_source("a.csv", TEST_A), "b": pd.Series(TEST_B)}
    results = []
    for factor in (2, 3):
        namespace = {}
        exec(f"def rank(x): return x * {factor}", {"__name__": "__main__"}, namespace)
        results.append(blend(sources, normalize=namespace["rank"], output="out.csv"))
        assert workspace.read_values(name="out.csv") == pytest.approx(factor * (TEST_A + TEST_B) / 2)
    assert results[0].to_numpy() == pytest.approx(TEST_A + TEST_B)
    assert results[0].segments[0].sources[0].normalize == ["__main__.rank"]
    assert all(result.id in workspace.run_successfully("runs", ".") for result in results)
    assert "memory" in workspace.run_expecting_error("runs", "restore", ".", results[0].id)


def test_compare_distinguishes_functions_with_same_name():
    steps = [lambda x: x, lambda x: 0.9 * x]
    sources = {name: {"oof": values} for name, values in OOF.items()}
    registry = {"sources": sources, "labels": LABELS, "metric": "mae"}
    table = kensemble.compare(registry, normalize=steps, combine="mean").to_pandas()
    scores = table[table["name"] != "best single"]["held_out"]
    expected = [mean_absolute_error(LABELS, (step(OOF["a"]) + step(OOF["b"])) / 2) for step in steps]
    assert sorted(scores) == pytest.approx(sorted(expected))


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_large_submission_is_read_from_unchanged_file(monkeypatch, output):
    monkeypatch.setattr("kensemble.commands.build._MAX_KEPT_FRAME_BYTES", 10)
    result = blend([pd.Series(TEST_A, TEXT_IDS)], output=output)
    assert result.to_pandas().to_dict("list") == {"id": TEXT_IDS.tolist(), "target": TEST_A.tolist()}
    blend([pd.Series(TEST_B, TEXT_IDS)], output=output)
    with pytest.raises(KensembleError, match="has changed"):
        result.to_pandas()


def test_html_representation_escapes_names():
    name = "<img src=x>[red]&"
    result = blend({name: pd.Series(TEST_A, name="<b>"), "b": pd.Series(TEST_B)})
    tags = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(result._repr_html_())
    assert name in texts
    assert tags & {"table", "img", "b"} == {"table"}
    assert name in repr(result)


def test_result_can_be_copied_and_pickled():
    result = blend({"a": TEST_A, "b": TEST_B}, oof=OOF, labels=LABELS, metric="auc")
    assert "In memory: 40 rows x 1 column" in repr(result)
    for duplicate in (copy.copy(result), pickle.loads(pickle.dumps(result))):
        assert repr(duplicate) == repr(result)
        assert duplicate.oof.to_numpy() == pytest.approx((OOF["a"] + OOF["b"]) / 2)


@pytest.mark.parametrize("index_name", TIME_INDEXES)
@pytest.mark.parametrize("keys", [{}, {"sample": "sample.csv"}])
def test_time_ids_are_written_in_pandas_format(workspace, index_name, keys):
    frame = pd.DataFrame({"id": TIME_INDEXES[index_name], "t": [1.0, 2.0, 3.0, 4.0]})
    frame.to_csv("sample.csv", index=False)
    blend([frame, frame.set_index("id")["t"][::-1]], output="out.csv", **keys)
    assert (workspace.path / "out.csv").read_text() == (workspace.path / "sample.csv").read_text()
