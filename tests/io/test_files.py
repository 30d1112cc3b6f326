"""Files as people, R, pandas and Excel save them: the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import zipfile

import pandas as pd
import pytest

PLAIN_CSV = "id,t\n1,0.5\n2,1.25\n3,-2\n"
SHUFFLED_CSV = "id,t\n3,4\n1,1.5\n2,0.75\n"
EXPECTED_BLEND = [1.0, 1.0, 1.0]
ALLOW_FRACTIONS = ["--skip-check", "fractional_labels"]


def create_zip(method=zipfile.ZIP_DEFLATED, **members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


EQUIVALENT_FILES = {
    "bom": "\ufeff" + PLAIN_CSV,
    "bom before a quote": '\ufeff"id","t"\n1,0.5\n2,1.25\n3,-2\n',
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "csv module on windows": PLAIN_CSV.replace("\n", "\r\r\n"),
    "no last newline": PLAIN_CSV.strip(),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "bars": PLAIN_CSV.replace(",", "|"),
    "semicolons": PLAIN_CSV.replace(",", ";"),
    "decimal commas": "id;t\n1;0,5\n2;1,250\n3;-2\n",
    "decimal commas, padded": "id; t;\n1; 0,5;\n2; 1,250;\n3; -2;\n",
    "quoted decimal commas": 'id,t\n1,"0,5"\n2,"1,25"\n3,-2\n',
    "excel's sep line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "title": "My best model\n\n" + PLAIN_CSV,
    "title from a spreadsheet": "My best model,\n,\n" + PLAIN_CSV,
    "title as wide as the header": "Model A, seed 1\n" + PLAIN_CSV,
    "title wider than the header": "Model A, seed 1, 0.81\n" + PLAIN_CSV,
    "ids as floats": "id,t\n1.0,0.5\n2.0,1.25\n3.0,-2\n",
    "comment": "# seed 1, fold 2\n" + PLAIN_CSV,
    "blank rows": "\nid,t\n\n1,0.5\n  \n2,1.25\n3,-2\n\n\n",
    "bare commas": "id,t\n1,0.5\n,\n2,1.25\n3,-2\n" + ",\n" * 17_000,
    "padded": " id , t \n 1 , 0.5 \n2 ,1.25\t\n 3,\xa0-2\n",
    "padded quotes": 'id, "t"\n"1", "0.5"\n "2", "1.25" \n3, -2\n',
    "trailing comma": PLAIN_CSV.replace("\n", ",\n"),
    "trailing comma in the rows": "id,t\n1,0.5,\n2,1.25,\n3,-2,\n",
    "trailing comma in one row": "id,t\n1,0.5\n2,1.25,,\n3,-2\n",
    "upper case": PLAIN_CSV.replace("id,t", "ID,T"),
    "quoted numbers": '"id","t"\n"1","0.5"\n"2","1.25"\n"3","-2"\n',
    "other spellings": "id,t\n1,+.5\n2,125E-2\n3,−2.\n",
    "pandas' index": ",id,t\n0,1,0.5\n1,2,1.25\n2,3,-2\n",
    "pandas' index, twice": ",Unnamed: 0,id,t\n0,0,1,0.5\n1,1,2,1.25\n2,2,3,-2\n",
    "R's row names": '"","id","t"\n"1",1,0.5\n"2",2,1.25\n"3",3,-2\n',
    "id last": "t,id\n0.5,1\n1.25,2\n-2,3\n",
    "remarks": 'id,t,why\n1,0.5,"fine, I think"\n2,1.25,\n3,-2,5" disk\n',
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_csv_variant_gives_same_blend(workspace, monkeypatch, variant):
    workspace.write_file("a.csv", EQUIVALENT_FILES[variant].encode())
    workspace.write_file("b.csv", SHUFFLED_CSV)
    for block_rows, files, ids in (("1", ("a.csv", "b.csv"), "123"), ("", ("b.csv", "a.csv"), "312")):
        monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", block_rows)
        workspace.run_successfully("blend", *files)
        rows = csv.DictReader((workspace.path / "submission.csv").read_text().lower().splitlines())
        assert list(rows) == [{"id": id, "t": "1.0"} for id in ids]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress(PLAIN_CSV.encode())),
        ("a.zip", create_zip(**{"out/sub.csv": PLAIN_CSV, "__MACOSX/._sub.csv": "x"})),
        ("A.CSV", PLAIN_CSV),
        ("sub[1].csv", PLAIN_CSV),
    ],
    ids=["gz", "zip", "capitals", "brackets"],
)
def test_archives_and_unusual_file_names(workspace, name, content):
    workspace.write_file(name, content)
    workspace.write_file("sub1.csv", SHUFFLED_CSV)
    workspace.run_successfully("blend", name, "sub1.csv")
    assert workspace.read_values() == EXPECTED_BLEND


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize("index", [pd.RangeIndex(10, 13, name="id"), pd.Index([12, 10, 11], name="id"), [7, 3, 5]])
def test_named_pandas_index_is_the_id(workspace, suffix, index):
    from pyarrow import feather

    frame = pd.DataFrame({"t": [1.0, 2.0, 4.0]}, index)
    ids = list(index) if frame.index.name else [10, 11, 12]
    if not frame.index.name:
        frame.insert(0, "id", ids)
    if suffix == "parquet":
        frame.to_parquet("a[1].parquet")
    else:
        feather.write_feather(frame, "a[1].feather")
    workspace.run_successfully("blend", f"a[1].{suffix}")
    assert (workspace.path / "submission.csv").read_text().split() == ["id,t", *map("{},{}".format, ids, frame["t"])]


@pytest.mark.parametrize("block_rows", [1, 2, 3, 5, 8])
def test_quoted_line_breaks_and_commas_at_any_block_boundary(workspace, monkeypatch, block_rows):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", str(block_rows))
    ids = [f'{n},"x"\n' + "9,9\n" * (n % 4) + "end" for n in range(300)]
    pd.DataFrame({"id": ids, "t": range(300)}).to_csv("a.csv", index=False)
    workspace.run_successfully("blend", "a.csv", "a.csv")
    assert (workspace.read_cells("id"), workspace.read_values()) == (ids, list(range(300)))


def test_fraction_after_many_zeros_is_read(workspace):
    workspace.write_source("a.csv", [0] * 150_000 + [0.5])
    workspace.run_successfully("blend", "a.csv")
    assert workspace.read_values()[-2:] == [0, 0.5]


def test_decimal_comma_applies_to_every_chunk(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "4")
    rows = "id;t\n0;0,5\n" + "".join(f"{n};1,234\n" for n in range(1, 99))
    workspace.write_file("a.csv", rows)
    workspace.run_successfully("blend", "a.csv")
    assert workspace.read_values() == [0.5] + [1.234] * 98
    workspace.write_file("a.csv", rows + "".join(f"{n};1.234\n" for n in range(99, 140)))
    assert "id '99': '1.234'" in workspace.run_expecting_error("blend", "a.csv")


MESSAGES_BY_INVALID_FILE = {
    "id,t\n1,0,5\n2,1\n": ["a.csv:2", "3 fields where the header has 2"],
    "id,t\n\n1,1\n2,1,5\n": ["a.csv:4", "3 fields where the header has 2"],
    "id,t,\n1,1,\n2,1,5\n": ["a.csv:3", "3 fields where the header has 2"],
    'id,t\n1,"1,234"\n2,1\n': ["column 't', id '1': '1,234'", "thousands"],
    "id;t\n1;1,234\n2;1\n": ["column 't', id '1': '1,234'"],
    "id,t\n1,[0.5]\n2,1\n": ["column 't', id '1': '[0.5]'"],
    "id,t\nx,oops\n1,1\n2,1\n": ["'x'"],
    "id,t\n1,inf\n2,1\n": ["column 't', id '1': 'inf'"],
    "id,t\n1,NA\n2,1\n": ["column 't', id '1': 'NA'"],
    "id,t\n1,\n2,1\n": ["column 't', id '1'", "empty"],
    "id,t\n1,1\n2": ["a.csv:3", "id '2' has no 't'"],
    'id,t\n1,1\n2,"1\n3,1\n': ["a.csv:3", "never closed"],
    "id,t,t\n1,1,1\n2,1,1\n": ["column 't' appears twice"],
    "": ["empty"],
    "\n \n": ["empty"],
    "id,t\n": ["a header but no rows"],
    "1,0.5\n2,0.5\n": ["no header"],
    "a1,0.5\na2,0.5\n": ["no header"],
    ",t\n1,0.5\n2,0.5\n": ["first column has no name"],
    "version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 12\n": ["Git LFS"],
    "\n<!DOCTYPE html>\n<html><body>Sign in, please</body></html>": ["HTML page"],
}


@pytest.mark.parametrize("content", MESSAGES_BY_INVALID_FILE)
def test_invalid_csv_error_names_cause(workspace, content):
    workspace.write_file("a.csv", content.encode())
    workspace.write_file("b.csv", "id,t\n1,1\n2,1\n")
    for files in (["a.csv"], ["b.csv", "a.csv"]):
        message = workspace.run_expecting_error("blend", *files)
        assert all(part in message for part in ["a.csv", *MESSAGES_BY_INVALID_FILE[content]]), message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", PLAIN_CSV.encode("utf-16"), "save it as 'CSV UTF-8'"),
        ("a.csv", "id,t\né,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"id,t\n" + b"".join(b"%d,1\n" % n for n in range(5000)) + b"\xe9,1\n", "not UTF-8"),
        ("a.zip", create_zip(**{"x.csv": PLAIN_CSV, "y.csv": PLAIN_CSV}), "holds 'x.csv', 'y.csv'"),
        ("a.zip", create_zip(zipfile.ZIP_BZIP2, a=PLAIN_CSV), "unpack it first"),
        ("a.zip", create_zip(a=PLAIN_CSV)[:-30], "cannot be read"),
        ("a.zip", b"", "cannot be read"),
        ("a.csv.gz", gzip.compress(PLAIN_CSV.encode())[:-10], "cannot be read"),
        ("a.parquet", PLAIN_CSV.encode(), "cannot be read"),
        ("a.feather", PLAIN_CSV.encode(), "cannot be read"),
        ("a.npy", PLAIN_CSV.encode(), "np.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_cause(workspace, name, content, cause):
    workspace.write_file(name, content)
    message = workspace.run_expecting_error("blend", name)
    assert name in message and cause in message


def test_repeated_column_names_can_be_draws(workspace):
    workspace.write_file("a.csv", "id,t,t\n1,1,2\n2,3,6\n")
    workspace.build({"sources": ["a.csv"], "test": {"draws": "t"}})
    assert workspace.read_values("target") == [1.5, 4.5]


def test_text_column_in_oof_file_is_ignored(workspace):
    labels = [0, 1, 0, 1, 1, 0]
    scores = [0.1, 0.9, 0.6, 0.5, 0.8, 0.2]
    workspace.write_table("oof.csv", id=range(6), patient="abcdef", t=labels, pred=scores)
    workspace.write_source("a.csv", [0.5])
    record = workspace.build(
        {"sources": {"a.csv": {"oof": "oof.csv", "test": "a.csv"}}, "labels": "t", "metric": "auc", "cv": 2}
    )
    assert record["score"]["in_sample"] == pytest.approx(8 / 9)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["id_column_last"] * 2, []),
        (["id_column_last", "id_column_last.sample"], []),
        (["id_column_last.sample", "id_column_last"], []),
        (["multilabel_7_columns"] * 2, []),
        (["r_writecsv_bare_labels", "r_writecsv_quoted_labels"], []),
        (["truefalse_sorted", "truefalse_shuffled", "truefalse_task_probabilities"], []),
        (["two_ids_quantiles"] * 2, ["--id", "site_id", "--id", "issue_date"]),
    ],
)
def test_real_submissions_blend_as_pandas_would(workspace, real_data_directory, names, options):
    paths = [real_data_directory / "formats" / f"{name}.csv" for name in names]
    if "id_column_last.sample" in names:
        assert "sample_as_source" in workspace.run_expecting_error("blend", *paths)
        workspace.run_successfully("blend", *paths, "--skip-check", "sample_as_source", *ALLOW_FRACTIONS)
    else:
        workspace.run_successfully("blend", *paths, *options, *ALLOW_FRACTIONS)
    ids = options[1::2] or [c for c in pd.read_csv(paths[0]) if c.lower().endswith("id")]
    actual, *frames = (pd.read_csv(path, index_col=ids).astype(float) for path in ["submission.csv", *paths])
    pd.testing.assert_frame_equal(actual, (sum(frames) / len(frames)).loc[frames[0].index])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no_header_raw_scores", "no header"), ("unnamed_index_float_labels", "no name"), ("two_ids_quantiles", "set id")],
)
def test_real_invalid_submissions_are_rejected(workspace, real_data_directory, name, cause):
    assert cause in workspace.run_expecting_error("blend", real_data_directory / "formats" / f"{name}.csv")
