"""Rows are matched by id under one set of rules, whatever the format, the order or the number of rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest


@pytest.mark.parametrize("format_id", [int, "r{}".format])
def test_parquet_rows_swapped_within_row_group_are_joined(workspace, format_id):
    def write_parquet(name, rows):
        pd.DataFrame({"id": map(format_id, rows), "t": np.array(rows) + 0.5}).to_parquet(name, row_group_size=700)

    rows = list(range(3000))
    write_parquet("a.parquet", rows)
    write_parquet("same.parquet", rows)
    for name in ("b.parquet", "c.parquet"):
        write_parquet(name, [*rows[:1500], 1501, 1500, *rows[1502:]])
    workspace.run_successfully("blend", "a.parquet", "same.parquet", "b.parquet", "c.parquet")
    assert workspace.read_values() == [row + 0.5 for row in rows]
    write_parquet("b.parquet", [*rows[:1500], 1501, *rows[1501:]])
    assert "1 duplicate id" in workspace.run_expecting_error("blend", "a.parquet", "b.parquet")


def test_ids_with_equal_bytes_and_other_sign_differ(workspace):
    ids = np.array([-1, 0, 1], np.int32)
    pd.DataFrame({"id": ids, "t": [0.1, 0.2, 0.3]}).to_parquet("a.parquet")
    pd.DataFrame({"id": ids.view(np.uint32), "t": [0.1, 0.2, 0.3]}).to_parquet("b.parquet")
    assert "4294967295" in workspace.run_expecting_error("blend", "a.parquet", "b.parquet")


@pytest.mark.parametrize("first", [-2, 0, 2**32 - 400])
def test_consecutive_ids_do_not_wrap_at_32_bits(workspace, first):
    ids = list(range(first, first + 500))
    workspace.write_source("a.csv", range(500), ids)
    workspace.run_successfully("blend", "a.csv", workspace.write_source("b.csv", range(500), ids))
    assert workspace.read_cells("id") == list(map(str, ids))
    workspace.write_source("b.csv", range(500), [*ids[:300], ids[300] + 2**32, *ids[301:]])
    assert "1 extra id" in workspace.run_expecting_error("blend", "a.csv", "b.csv")


def test_shuffled_ids_of_two_columns_are_joined(workspace):
    frame = pd.DataFrame({"row": [f"image_{row // 7}" for row in range(700)], "key_0": np.arange(700) % 7})
    frame["t"] = np.arange(700) + 0.5
    frame.to_csv("a.csv", index=False)
    frame.sample(frac=1, random_state=0).to_csv("b.csv", index=False)
    workspace.run_successfully("blend", "a.csv", "b.csv", "--id", "row", "--id", "key_0")
    assert workspace.read_values() == frame["t"].tolist()


@pytest.mark.parametrize("id_format", ["{:03}", "{}.0", "{:e}"])
@pytest.mark.parametrize("formatted_file", ["sample.csv", "a.csv"])
def test_integer_ids_in_other_format_match_by_value(workspace, id_format, formatted_file):
    workspace.write_source("sample.csv", [0] * 50)
    workspace.write_source("a.csv", np.arange(50) + 0.5)
    workspace.write_source(formatted_file, np.arange(50)[::-1] + 0.5, map(id_format.format, range(49, -1, -1)))
    assert "matched by value" in workspace.run_successfully("blend", "a.csv", "--sample", "sample.csv")
    assert workspace.read_cells("id") == workspace.read_cells("id", "sample.csv")
    assert workspace.read_values() == [row + 0.5 for row in workspace.read_values("id")]


@pytest.mark.parametrize("block_rows", ["3", "1000"])
@pytest.mark.parametrize(("extra_id", "problem"), [(1, "1 duplicate id"), ("Total", "1 extra id")])
@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_extra_row_is_found_whichever_segment_is_read(workspace, monkeypatch, block_rows, extra_id, problem, name):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", block_rows)
    for file_name in ("sample.csv", "a.csv", "b.csv"):
        workspace.write_source(file_name, np.arange(30) + 0.5)
    workspace.write_source(name, np.arange(31) + 0.5, [*range(30), extra_id])
    registry = {
        "sample": "sample.csv",
        "segments": {"first": {"rows": [0, 12]}, "last": {"rows": [12, 30]}},
        "sources": {"a.csv": {"segment": "first"}, "b.csv": {"segment": "last"}},
    }
    assert f"{name}: {problem}" in workspace.build_expecting_error(registry)


@pytest.mark.parametrize(("column", "message"), [("id", "1 row with no 'id'"), ("cell", "no 'cell' for 1 id: '20'")])
def test_null_id_or_group_in_parquet_is_an_error(workspace, column, message):
    workspace.write_source("a.csv", np.arange(30) + 0.5)
    frame = pl.DataFrame({"id": range(30), "t": 0.0, "cell": "x"})
    frame = frame.with_columns(frame[column].clone().scatter(20, None))
    frame.drop("cell").write_parquet("s.parquet")
    frame.write_parquet("i.parquet")
    registry = {"sources": "a.csv", "sample": "s.parquet", "index": "i.parquet"}
    assert message in workspace.build_expecting_error(registry | {"normalize": {"use": "max", "per": "cell"}})


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
@pytest.mark.parametrize("id_type", [pl.String, pl.Categorical])
def test_polars_feather_with_string_ids(workspace, id_type, compression):
    ids = ["a", "longer than the 12 bytes that a string view inlines"]
    frame = pl.DataFrame({"id": pl.Series(ids, dtype=id_type), "t": [1.0, 2.0]})
    frame.write_ipc("a.feather", compression=compression)
    frame.reverse().with_columns(pl.col("t") * 3).write_ipc("b.feather", compression=compression)
    workspace.run_successfully("blend", "a.feather", "b.feather")
    assert workspace.read_cells("id") == ids
    assert workspace.read_values() == [2, 4]
