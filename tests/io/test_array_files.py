"""`.npy` and `.npz` files, list columns and pickles."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

PROBABILITIES = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])


@pytest.mark.parametrize("array", [np.array([[1], [0], [1]], np.uint8), np.array([True, False, True]), [1.0, 0, 1]])
def test_npy_is_flattened_to_floats(workspace, array):
    np.save("a.npy", array)
    workspace.write_source("b.csv", [0, 0.5, 255])
    workspace.run_successfully("blend", "a.npy", "b.csv")
    assert workspace.read_values() == [0.5, 0.25, 128]


def test_npy_of_other_length_is_an_error(workspace):
    workspace.write_source("b.csv", [0, 0.5, 1])
    np.save("a.npy", np.zeros(5))
    assert "5 rows and no ids, where b.csv has 3" in workspace.run_expecting_error("blend", "b.csv", "a.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_one_array_reads_like_npy(workspace, save):
    save("a.npz", np.asfortranarray(PROBABILITIES.astype(">f8")), score=0.8)
    np.save("b.npy", np.asfortranarray(PROBABILITIES))
    workspace.write_table("sample.csv", id=[5, 6], cat=[0, 0], dog=[0, 0], eel=[0, 0])
    workspace.run_successfully("blend", "a.npz", "b.npy", "--sample", "sample.csv")
    assert workspace.read_values("eel") == pytest.approx([0.5, 0.1])


@pytest.mark.parametrize("with_ids", [False, True])
def test_npz_holds_oof_test_and_labels(workspace, with_ids):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    oof = 0.2 * labels + 0.8 * rng.random(60)
    test = np.array([0.25, 0.5, 0.75])
    if with_ids:
        np.savez("a.npz", oof=oof, y=labels, oof_ids=np.arange(60), test=test[::-1], test_ids=[9, 8, 7])
    else:
        np.savez("a.npz", oof=oof, y=labels, test=test)
    workspace.write_source("sample.csv", [0.5] * 3, ids=[7, 8, 9])
    record = workspace.build(
        {
            "sources": ["a"],
            "sample": "sample.csv",
            "oof": {"path": "{name}.npz", "columns": "oof"},
            "test": {"path": "{name}.npz", "columns": "test"},
            "labels": {"path": "a.npz", "columns": "y"},
            "metric": "auc",
        }
    )
    assert record["score"]["in_sample"] == pytest.approx(roc_auc_score(labels, oof))
    assert workspace.read_values() == test.tolist()


@pytest.mark.parametrize(("id_array", "dtype"), [("id", "U"), ("ids", "S"), ("image", "U")])
def test_npz_is_joined_by_its_id_array(workspace, id_array, dtype):
    np.savez("a.npz", probs=PROBABILITIES[::-1], **{id_array: np.array(["y", "x"], dtype)})
    id_column = "image" if id_array == "image" else "id"
    workspace.write_table("sample.csv", **{id_column: "xy"}, cat=[0, 0], dog=[0, 0], eel=[0, 0])
    workspace.run_successfully("blend", "a.npz", "--sample", "sample.csv")
    assert workspace.read_values("cat") == pytest.approx([0.2, 0.6])


def test_npz_with_several_arrays_needs_columns(workspace):
    np.savez("a.npz", oof=[0.1, 0.2], test=[0.3, 0.4])
    assert "a.npz: holds several arrays: 'oof' (2,), 'test' (2,)" in workspace.run_expecting_error("blend", "a.npz")
    assert "Did you mean 'test'" in workspace.build_expecting_error(
        {"sources": "a", "test": {"path": "a.npz", "columns": "tests"}}
    )


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
@pytest.mark.parametrize("dtype", [pl.List(pl.Float64), pl.Array(pl.Float32, 3)])
@pytest.mark.parametrize("selection", [{}, {"columns": "probs"}])
def test_list_column_holds_class_probabilities(workspace, name, dtype, selection):
    frame = pl.DataFrame({"id": [6, 5], "probs": pl.Series(PROBABILITIES[::-1].tolist()).cast(dtype)})
    write = frame.write_parquet if name == "a.parquet" else frame.write_ipc
    write(name)
    workspace.write_table("sample.csv", id=[5, 6], cat=[0, 0], dog=[0, 0], eel=[0, 0])
    workspace.build({"sources": "a", "sample": "sample.csv", "test": {"path": name, **selection}})
    assert [workspace.read_values(column) for column in ("cat", "dog", "eel")] == pytest.approx(PROBABILITIES.T)


def test_list_column_holds_unequal_numbers_of_draws(workspace):
    pd.DataFrame({"id": [0, 1], "t": [[1.0, 2.0], [3.0, 4.0, 8.0]]}).to_parquet("a.parquet")
    workspace.write_source("sample.csv", [0, 0])
    registry = {"sources": "a", "sample": "sample.csv"}
    workspace.build(registry | {"test": {"path": "a.parquet", "draws": "t"}})
    assert workspace.read_values() == [1.5, 5]
    pd.DataFrame({"id": [0, 1], "t": [[1.0, 2.0], [3.0, 4.0]]}).to_parquet("a.parquet")
    assert "the blend has 2 columns" in workspace.build_expecting_error(registry | {"test": "a.parquet"})


@pytest.mark.parametrize("name", ["a.pkl", "a.pickle", "a.joblib", "a.pkl.gz"])
def test_pickle_error_says_how_to_convert(workspace, name):
    pd.DataFrame({"id": [0, 1], "t": [0.1, 0.2]}).to_pickle(name)
    message = workspace.run_expecting_error("blend", name)
    assert f"{name}: a pickle is never loaded" in message
    assert "to_parquet" in message


@pytest.mark.parametrize("name", ["a.npy", "b.npz", "c.npz"])
def test_object_array_is_never_unpickled(workspace, name):
    class FileCreator:
        def __reduce__(self):
            return open, ("unpickled", "w")

    objects = np.array([FileCreator()] * 2)
    np.save("a.npy", objects)
    np.savez("b.npz", objects)
    np.savez("c.npz", ids=objects, t=[0.1, 0.2])
    assert "save a numeric array" in workspace.run_expecting_error("blend", name)
    assert not (workspace.path / "unpickled").exists()


@pytest.mark.parametrize("columns", [{}, {"columns": "probs"}])
def test_file_with_only_a_list_column_reads_like_npy(workspace, columns):
    pd.DataFrame({"probs": list(PROBABILITIES)}).to_parquet("a.parquet")
    workspace.write_table("sample.csv", id=[5, 6], cat=[0, 0], dog=[0, 0], eel=[0, 0])
    workspace.build({"sources": "a", "sample": "sample.csv", "test": {"path": "a.parquet", **columns}})
    assert workspace.read_values("eel") == pytest.approx([0.5, 0.1])


@pytest.mark.parametrize(("selection", "expected"), [({"draws": "p"}, [1.5, 3.5]), ({"columns": "p_0"}, [0.25, 0.75])])
def test_list_column_beside_column_named_like_its_element(workspace, selection, expected):
    pl.DataFrame({"id": [0, 1], "p": [[1.0, 2.0], [3.0, 4.0]], "p_0": [0.25, 0.75]}).write_parquet("a.parquet")
    workspace.write_source("sample.csv", [0.5, 0.5])
    workspace.build({"sources": "a", "sample": "sample.csv", "test": {"path": "a.parquet", **selection}})
    assert workspace.read_values() == expected
