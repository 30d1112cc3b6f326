"""check FILE --sample FILE."""

import gzip

import pandas as pd
import pytest

SAMPLE = "id,t\n1,0\n2,0\n3,0\n"


def list_problems(workspace, content, sample=SAMPLE):
    workspace.write_file("sample.csv", sample)
    workspace.write_file("a.csv", content if isinstance(content, bytes) else content.encode())
    return workspace.run_expecting_error("check", "a.csv", "--sample", "sample.csv").splitlines()


@pytest.mark.parametrize(
    ("content", "sample"),
    [
        ("id,t\n3,0.5\n1,1e-3\n2,-4\n", SAMPLE),
        ('\ufeff"id","t"\r\n"1","0.5"\r\n2, 1\r\n3,2\r\n\r\n', SAMPLE),
        ("id,t\nb,1\na,2\n", "id,t\na,0\nb,0\n"),
        ("id,mask\n1,\n2,3 4 9 1\n", "id,mask\n1,1 1\n2,1 1\n"),
        ("t,id\n0.1,2\n0.2,1\n", "t,id\n0.5,1\n0.5,2\n"),
        ("site,day,t\nb,1,2\na,2,2\na,1,3\n", "site,day,t\na,1,0\na,2,0\nb,1,0\n"),
    ],
)
def test_valid_file_passes(workspace, content, sample):
    workspace.write_file("sample.csv", sample)
    workspace.write_file("a.csv.gz", gzip.compress(content.encode()))
    assert workspace.run_json("check", "a.csv.gz", "--sample", "sample.csv")["ok"]


MESSAGES_BY_CONTENT = {
    "ID,t\n1,1\n2,1\n3,1\n": "'ID' is spelt 'id'",
    "id,t,u\n1,1,1\n2,1,1\n3,1,1\n": "1 column not in sample.csv: 'u'",
    "id,t,t\n1,1,1\n2,1,1\n3,1,1\n": "'t' appears 2 times",
    "id\n1\n2\n3\n": "1 column of sample.csv missing: 't'",
    ",id,t\n0,1,1\n1,2,1\n2,3,1\n": "index=False",
    "id;t\n1;1\n2;1\n3;1\n": "separator is ';'",
    "best\nid,t\n1,1\n2,1\n3,1\n": "header is on line 2",
    "id, t\n1,1\n2,1\n3,1\n": "spaces around ' t'",
    "id,t,\n1,1,\n2,1,\n3,1,\n": "header ends with a separator",
    "id,t\n1,1,\n2,1,\n3,1,\n": "3 rows with 3 fields where the header has 2: line 2, line 3, line 4",
    "id,t\n1,1\n,\n2,1\n3,1\n": "1 row blank: line 3",
    "id,t\n1,1\n2,\n3,1\n": "1 cell of 't' empty: id '2'",
    "id,t\n1,nan\n2,-inf\n3,1\n": "2 cells of 't' NaN or infinite",
    'id,t\n1,"0,5"\n2,True\n3,−1\n': "3 cells of 't' not a number",
    "1,0.5\n2,0.5\n3,0.5\n": "no header",
    "id,t\n1,1\n2,1\n3,é\n".encode("cp1252"): "not UTF-8",
}


@pytest.mark.parametrize("content", MESSAGES_BY_CONTENT)
def test_single_fault_is_reported_once(workspace, content):
    [problem] = list_problems(workspace, content)
    assert problem.startswith("a.csv:") and MESSAGES_BY_CONTENT[content] in problem


@pytest.mark.parametrize("formatted_id", ["2.0", "02", " 2"])
def test_ids_are_compared_as_text(workspace, formatted_id):
    assert list_problems(workspace, f"id,t\n1,1\n{formatted_id},1\n3,1\n") == [
        "a.csv: 1 id of sample.csv missing: '2'",
        f"a.csv: 1 extra id not in sample.csv: '{formatted_id}'",
    ]


def test_number_is_rejected_in_a_boolean_column(workspace):
    [problem] = list_problems(workspace, "id,t\n1,1.0\n2,True\n", "id,t\n1,False\n2,False\n")
    assert "not True or False" in problem and "'1.0' at id '1'" in problem


@pytest.mark.parametrize("prefix", ["", "x"])
def test_all_problems_of_a_large_file_are_listed(workspace, prefix):
    row_count = 300_000
    ids, cells = [f"{prefix}{n}" for n in range(row_count)], ["1"] * row_count
    sample = "id,t\n" + "".join(f"{id},0\n" for id in ids)
    ids[5], ids[-1], cells[7], cells[-7], cells[-3] = ids[-2], "Total", "", "", "nan"
    problems = list_problems(workspace, "Id,pred\n" + "".join(map("{},{}\n".format, ids[1:], cells[1:])), sample)
    assert [line.removeprefix("a.csv: ").replace(f"'{prefix}", "'") for line in problems] == [
        "column 'Id' is spelt 'id' in sample.csv",
        "1 column of sample.csv missing: 't'",
        "1 column not in sample.csv: 'pred'",
        "299,999 rows where sample.csv has 300,000",
        "3 ids of sample.csv missing: '0', '5', '299999'",
        "1 duplicate id: '299998'",
        "1 extra id not in sample.csv: 'Total'",
        "2 cells of 'pred' empty: id '7', id '299993'",
        "1 cell of 'pred' NaN or infinite: 'nan' at id '299997'",
    ]


def test_parquet_files_are_checked(workspace):
    pd.DataFrame({"id": [1, 2], "t": [0.0, 0.0]}).to_parquet("sample.parquet")
    pd.DataFrame({"id": [2, 1], "t": [0.5, float("inf")]}).to_parquet("a.parquet")
    assert "'inf' at id '1'" in workspace.run_expecting_error("check", "a.parquet", "--sample", "sample.parquet")
    assert "No problems" in workspace.run_successfully("check", "sample.parquet", "--sample", "a.parquet")


def test_sample_is_required(workspace):
    workspace.write_file("a.csv", SAMPLE)
    assert "--sample" in workspace.run_expecting_error("check", "a.csv")
    assert "absent.csv" in workspace.run_expecting_error("check", "a.csv", "--sample", "absent.csv")


def test_different_column_order_is_only_noted(workspace):
    workspace.write_file("sample.csv", "id,t\n1,0\n")
    workspace.write_file("mine.csv", "t,id\n0.5,1\n")
    assert "another order" in workspace.run_json("check", "mine.csv", "--sample", "sample.csv")["notes"][0]
