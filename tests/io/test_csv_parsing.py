"""Wide rows, quotes and encodings give the same result wherever a CSV file's chunks end."""

import csv

import numpy as np
import pandas as pd
import pytest


@pytest.mark.parametrize("irregular_start", ["r,1", "\nr,1", '"r,x",1', " r ,1", "," * 301 + "\nr,1"])
@pytest.mark.parametrize("row", [2, 50])
def test_wide_file_with_irregular_row_matches_written_values(workspace, monkeypatch, irregular_start, row):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "7")
    values = np.random.default_rng(1).random((60, 300))
    starts = [irregular_start if index == row else f"r{index},{index % 2}" for index in range(60)]
    lines = [",".join([start, *map(repr, cells)]) for start, cells in zip(starts, values.tolist())]
    header = ",".join(["id", "y", *(f"c{index}" for index in range(300))])
    workspace.write_file("a.csv", "\n".join([header, *lines, ""]).encode())
    workspace.build({"sources": ["a.csv"], "test": {"path": "{name}", "columns": "c*"}})
    output = pd.read_csv("submission.csv", index_col="id", float_precision="round_trip")
    assert output.index[row] == ("r,x" if '"' in irregular_start else "r")
    assert np.array_equal(output, values)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_wide_file_reports_empty_cell_and_ragged_rows(workspace, line_end):
    values = np.random.default_rng(0).random((5, 300))
    rows = [["id", *(f"c{index}" for index in range(300))]]
    rows += [[f"r{index}", *map(repr, cells)] for index, cells in enumerate(values.tolist())]

    def write_rows():
        return workspace.write_file("a.csv", "".join(",".join(row) + line_end for row in rows).encode())

    workspace.run_successfully("blend", write_rows())
    assert [workspace.read_values(f"c{index}") for index in (0, 77, 299)] == values[:, [0, 77, 299]].T.tolist()
    rows[4][9] = ""
    assert "column 'c8', id 'r3': the cell is empty" in workspace.run_expecting_error("blend", write_rows())
    rows[4][9] = "1"
    rows[3].append(rows[2].pop())  # the total number of cells stays the same
    assert "a.csv:3: 300 fields where the header has 301" in workspace.run_expecting_error("blend", write_rows())


def test_ragged_row_has_line_number_when_parsed_in_threads(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "20")
    rows = [f"{index},0.1,0.2,0.4" for index in range(1500)]
    rows[1234] += ",0.5"
    workspace.write_file("a.csv", "\n".join(["id,0,1,2", *rows, ""]))
    registry = workspace.write_file("r.yaml", {"sources": ["a"], "test": {"path": "a.csv", "draws": "0..2"}})
    assert "a.csv:1236: 5 fields" in workspace.run_expecting_error("tta", registry)


@pytest.mark.parametrize("row_format", ['{},"{}"', '"{}",{}', '{},"{}\n"', '{}," {}"\n'])
def test_late_quote_is_read_at_any_chunk_boundary(workspace, monkeypatch, row_format):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "50")
    for quoted_row in range(148, 153):
        rows = [(row_format if row == quoted_row else "{},{}").format(row, row + 0.5) for row in range(100, 250)]
        workspace.write_file("a.csv", "\n".join(["id,t", *rows, ""]).encode())
        workspace.run_successfully("blend", "a.csv")
        assert workspace.read_values() == [row + 0.5 for row in range(100, 250)]


def test_late_unclosed_quote_has_line_number(workspace):
    rows = [f"{index},0.5" for index in range(5000)]
    rows[1234] = '1234,"0.5'
    workspace.write_file("b.csv", "\n".join(["id,t", *rows, ""]))
    workspace.write_source("a.csv", np.arange(5000) / 5000)
    assert "b.csv:1236: a quote is opened and never closed" in workspace.run_expecting_error("blend", "a.csv", "b.csv")


def test_check_lists_ragged_row_beside_other_problems(workspace):
    workspace.write_source("a.csv", [*range(60), "1,7", 1])
    workspace.write_source("b.csv", [*range(61), "oops"])
    message = workspace.run_expecting_error("check", workspace.write_file("r.yaml", {"sources": ["a.csv", "b.csv"]}))
    assert "a.csv:62: 3 fields" in message
    assert "'oops' is not a finite number" in message


def test_long_cell_leaves_csv_module_limit_unchanged(workspace):
    limit = csv.field_size_limit()
    workspace.write_file("a.csv", "id,t\n" + "x" * 200_000 + ",0.5\ny,1.5\n")
    workspace.run_successfully("blend", "a.csv")
    assert csv.field_size_limit() == limit == 131_072
    assert pd.read_csv("submission.csv")["t"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("text", ["Zoé", '"Zoé, Léa"', 'Zoé 5" tall'])
@pytest.mark.parametrize("row", [0, 99])
def test_encoding_matters_only_in_columns_that_are_read(workspace, text, row):
    rows = [f"{index},{text if index == row else 'Ann'},x,{index % 2}\n" for index in range(100)]
    workspace.write_file("index.csv", "".join(["id,name,prénom,g\n", *rows]).encode("cp1252"))
    workspace.write_source("a.csv", range(1, 101))
    registry = {"sources": "a.csv", "index": "index.csv"}
    workspace.build(registry | {"normalize": {"use": "max", "per": "g"}})
    assert workspace.read_values() == pytest.approx([value / (100 - value % 2) for value in range(1, 101)])
    message = workspace.build_expecting_error(registry | {"normalize": {"use": "max", "per": "name"}})
    assert f"index.csv:{row + 2}: column 'name': is not UTF-8" in message


def test_class_numbers_above_probabilities_are_a_header(workspace):
    workspace.write_file("a.csv", "-1,6,15\n0.2,0.3,0.5\n0.6,0.3,0.1\n")
    workspace.build({"sources": "a", "test": {"path": "a.csv", "columns": "15"}, "id": "-1"})
    assert workspace.read_values("15") == [0.5, 0.1]


def test_sample_with_decimal_commas_holds_numbers(workspace):
    workspace.write_file("sample.csv", "id;t\n0;0,5\n1;0,5\n")
    workspace.write_source("a.csv", [0.125, 0.75])
    workspace.run_successfully("blend", "a.csv", "--sample", "sample.csv")
    assert workspace.read_values() == [0.125, 0.75]
