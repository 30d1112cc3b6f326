"""Joining, grouping, segmenting and writing sources, through the command line."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from pytest import approx

Z_SCORE = 1.224744871391589


def build_grouped(workspace, values, groups, step="zscore"):
    workspace.write_source("a.csv", values)
    workspace.write_table("index.csv", id=range(len(values)), g=groups)
    return workspace.build({"sources": ["a.csv"], "index": "index.csv", "normalize": {"use": step, "per": "g"}})


def test_rows_are_joined_by_id_and_written_in_sample_order(workspace):
    workspace.write_source("a.csv", [1, 2, 3], ids="xyz")
    workspace.write_source("b.csv", [30, 20, 10], ids="zyx")
    workspace.write_source("sample.csv", [0, 0, 0], ids="yzx")
    workspace.build({"sources": ["a.csv", "b.csv"], "sample": "sample.csv"})
    assert (workspace.path / "submission.csv").read_text() == "id,t\ny,11.0\nz,16.5\nx,5.5\n"


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["1", "2"], "1 id of a.csv missing: '3'"),
        (["1", "2", "3", "Total"], "1 extra id not in a.csv: 'Total'"),
        (["1", "2", "2"], "1 duplicate id: '2'"),
        (["1", "2", "3", "3"], "1 duplicate id: '3'"),
    ],
)
def test_mismatched_ids_are_rejected(workspace, ids, message):
    workspace.write_file("submission.csv", "an earlier output")
    workspace.write_source("a.csv", [1, 2, 3], ids=[1, 2, 3])
    workspace.write_source("b.csv", [1] * len(ids), ids=ids)
    error = workspace.run_expecting_error("blend", "a.csv", "b.csv")
    assert "b.csv" in error and message in error


def test_duplicate_ids_in_first_source_are_rejected(workspace):
    workspace.write_source("a.csv", [1, 2, 3], ids="xyy")
    assert "1 duplicate id" in workspace.run_expecting_error("blend", "a.csv")


def test_error_names_the_sample_when_sources_agree(workspace):
    for name in "ab":
        workspace.write_source(f"{name}.csv", [1, 2], ids="xy")
    workspace.write_source("sample.csv", [0, 0], ids="xq")
    assert "only sample.csv differs" in workspace.run_expecting_error(
        "blend", "a.csv", "b.csv", "--sample", "sample.csv"
    )


def test_id_without_group_is_rejected(workspace):
    workspace.write_source("a.csv", [1, 2, 3], ids="xyz")
    workspace.write_table("index.csv", id="xy", g="aa")
    error = workspace.build_expecting_error(
        {"sources": ["a.csv"], "index": "index.csv", "normalize": {"use": "zscore", "per": "g"}}
    )
    assert "index.csv: no 'g' for 1 id: 'z'" in error


def test_ids_are_written_back_unchanged(workspace):
    ids = ["007", "7", "NA", "1e5", "1.10", "1.1", "0187e96", str(2**63 + 1)]
    workspace.write_source("a.csv", range(8), ids=ids)
    workspace.write_source("b.csv", range(8)[::-1], ids=ids[::-1])
    workspace.run_successfully("blend", "a.csv", "b.csv")
    assert workspace.read_cells("id") == ids
    assert workspace.read_values() == list(range(8))


def test_float_formatted_ids_match_integer_ids(workspace):
    workspace.write_source("a.csv", [1, 2], ids=["1001", "100000"])
    workspace.write_source("b.csv", [2, 1], ids=["1e+05", "1001.0"])
    assert "'1e+05' with '100000'" in workspace.run_json("blend", "a.csv", "b.csv")["notes"][0]
    assert workspace.read_values() == [1, 2]
    workspace.run_successfully("blend", "b.csv", "a.csv")
    assert workspace.read_values() == [2, 1]


def test_columns_are_matched_by_name(workspace):
    workspace.write_table("a.csv", id=[1], p=[1], q=[10])
    workspace.write_table("b.csv", q=[30], id=[1], p=[3])
    workspace.run_successfully("blend", "a.csv", "b.csv")
    assert (workspace.read_values("p"), workspace.read_values("q")) == ([2], [20])


def test_composite_id_joins_rows(workspace):
    workspace.write_table("a.csv", site="aab", day=[1, 2, 1], t=[1, 2, 3])
    workspace.write_table("b.csv", day=[1, 2, 1], site="baa", t=[5, 4, 3])
    workspace.build({"sources": ["a.csv", "b.csv"], "id": ["site", "day"]})
    assert (workspace.path / "submission.csv").read_text() == "site,day,t\na,1,2.0\na,2,3.0\nb,1,4.0\n"


def test_zscore_normalizes_interleaved_groups(workspace):
    build_grouped(workspace, [1, 30, 2, 20, 3, 10], "ababab")
    assert workspace.read_values() == approx([-Z_SCORE, Z_SCORE, 0, 0, Z_SCORE, -Z_SCORE])


@pytest.mark.parametrize(
    ("first_value", "second_value"), [("7", "7.0"), ("7", "\uff17"), ("a b", "a\xa0b"), ("Z\xfcrich", "Zu\u0308rich")]
)
def test_equivalent_group_spellings_are_one_group(workspace, first_value, second_value):
    build_grouped(workspace, [1, 2, 3, 9], [second_value, first_value, second_value, "7.5"])
    assert workspace.read_values() == approx([-Z_SCORE, 0, Z_SCORE, 0])
    workspace.write_source("b.csv", [0] * 4)
    sources = {"a.csv": {"segment": "x"}, "b.csv": {"segment": "y"}}
    segments = {"x": {"where": {"g": second_value}}, "y": {"where": {"g": "7.5"}}}
    workspace.build({"sources": sources, "index": "index.csv", "segments": segments})
    assert workspace.read_values() == [1, 2, 3, 0]


def test_na_is_missing_among_numeric_groups_only(workspace):
    record = build_grouped(workspace, [1, 2, 4, 3], ["NA", "NA", "EU", "EU"])
    assert workspace.read_values() == approx([-1, 1, 1, -1])
    assert record["notes"] == ["'NA' in 'g' is taken for a group's name"]
    for blank in ("NA", "#DIV/0!"):
        workspace.write_table("index.csv", id=range(4), g=[blank, 7, 8, 8])
        assert f"no 'g' for 1 id: '0'; among numbers, '{blank}' is a blank" in workspace.run_expecting_error(
            "build", "registry.yaml"
        )


def test_one_column_sample_never_joins_by_position(workspace):
    workspace.write_source("a.csv", [1, 2, 3], ids=[1, 2, 3])
    workspace.write_source("b.csv", [5, 4, 3], ids=[3, 2, 1])
    workspace.write_table("ids.csv", id=[2, 3, 1])
    workspace.run_successfully("blend", "a.csv", "b.csv", "--sample", "ids.csv")
    assert (workspace.read_cells("id"), workspace.read_values()) == (["2", "3", "1"], [3, 4, 2])
    workspace.write_table("values.csv", t=[0, 0, 0])
    assert "values.csv: no column 'id'" in workspace.run_expecting_error(
        "blend", "a.csv", "b.csv", "--sample", "values.csv"
    )


def test_constant_groups_become_zeros_and_are_counted(workspace):
    record = build_grouped(workspace, [5, 5, 5, 0.1, 0.1, 0.1, 9], "aaabbbc")
    assert workspace.read_values() == [0] * 7
    assert record["notes"] == ["a.csv: constant groups that zscore set to 0: 3"]


@pytest.mark.parametrize("values", [[1e-9, 2e-9, 3e-9], [1e9 + 1, 1e9 + 2, 1e9 + 3], [1e-200, 2e-200, 3e-200]])
def test_zscore_is_accurate_at_extreme_scales(workspace, values):
    build_grouped(workspace, values, "aaa")
    assert workspace.read_values() == approx([-Z_SCORE, 0, Z_SCORE], abs=1e-12)


def test_rank_averages_ties(workspace):
    build_grouped(workspace, [5, 5, 5, 9, 1], "aaaab", "rank")
    assert workspace.read_values() == [0.375, 0.375, 0.375, 0.875, 0.5]


@pytest.mark.parametrize(
    ("second", "segment", "message"),
    [
        ([2, 5], ["one", "two"], "row 2 (id '2') is in two segments; row 5 (id '5') is in none"),
        ([3, 7], ["one", "two"], "segment 'two' ends at 7"),
        ([3, 6], "one", "segment 'two' has no source"),
    ],
)
def test_segments_must_partition_the_rows(workspace, second, segment, message):
    workspace.write_source("a.csv", range(6))
    segments = {"one": {"rows": [0, 3]}, "two": {"rows": second}}
    assert message in workspace.build_expecting_error(
        {"sources": {"a.csv": {"segment": segment}}, "segments": segments}
    )


@pytest.mark.parametrize("first", [[1, 2, 100, 200], [1, 2, "NaN", ""], [1, 2, "junk", "inf"], [1, 2]])
def test_values_outside_a_source_segment_are_ignored(workspace, first):
    workspace.write_source("a.csv", first)
    workspace.write_source("b.csv", [7, 5], ids=[2, 3])
    workspace.write_source("sample.csv", [0] * 4)
    sources = {"a.csv": {"segment": "one"}, "b.csv": {"segment": "two"}}
    segments = {"two": {"rows": [2, 4]}, "one": {"rows": [0, 2]}}
    workspace.build({"sources": sources, "segments": segments, "sample": "sample.csv", "normalize": "zscore"})
    assert workspace.read_values() == [-1, 1, 1, -1]


def test_interleaved_segments_keep_row_order(workspace):
    workspace.write_source("a.csv", [1, 2, 3, 4])
    workspace.write_source("b.csv", [10, 20, 30, 40])
    workspace.write_table("index.csv", id=[3, 2, 1, 0], kind="yxyx")
    segments = {kind: {"where": {"kind": kind}} for kind in "xy"}
    workspace.build(
        {"sources": {"a.csv": {"segment": "x"}, "b.csv": {"segment": "y"}}, "segments": segments, "index": "index.csv"}
    )
    assert workspace.read_values() == [1, 20, 3, 40]


def test_zero_weight_source_is_not_read(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_source("b.csv", ["nan", "inf"])
    record = workspace.run_json("blend", "a.csv", "b.csv", "--weights", "3,0")
    assert workspace.read_values() == [1, 2]
    assert (record["segments"][0]["weights"], record["left_out"]) == ({"a.csv": 1}, ["b.csv"])
    assert "every source has weight 0" in workspace.run_expecting_error("blend", "a.csv", "b.csv", "--weights", "0,0")


def test_weights_need_not_sum_to_one(workspace):
    for name, value in zip("abcde", [0.8, 0.9, 1.0, 1.0, 1.0]):
        workspace.write_source(f"{name}.csv", [value])
    workspace.run_successfully("blend", "a.csv", "b.csv", "--weights", "1,0.7")
    assert workspace.read_values() == approx([0.8412], abs=5e-5)
    workspace.run_successfully("blend", "c.csv", "d.csv", "e.csv", "--weights", ".1,.4,.1")
    assert workspace.read_values() == [1.0]
    record = workspace.run_json(
        "blend", "c.csv", "d.csv", "--weights", "2,3", "--combine", "{use: weighted, rescale: false}"
    )
    assert (workspace.read_values(), record["segments"][0]["weights"]) == ([5], {"c.csv": 2, "d.csv": 3})


def test_gmean_of_many_sources_does_not_underflow(workspace):
    for number in range(1500):
        workspace.write_source(f"s/{number}.csv", [0.5])
    workspace.run_successfully("blend", "s/*.csv", "--combine", "gmean")
    assert workspace.read_values() == [0.5]


def test_gmean_notes_zeros_and_rejects_negatives(workspace):
    for name, value in zip("abc", [0, 0.9, 0.9]):
        workspace.write_source(f"{name}.csv", [value, 1])
    files = ["a.csv", "b.csv", "c.csv"]
    assert workspace.run_json("blend", *files, "--combine", "gmean")["notes"][0].endswith("has a zero: 1")
    assert workspace.read_values() == [0, 1]
    workspace.run_successfully("blend", *files, "--combine", "{use: gmean, floor: 0.1}")
    assert workspace.read_values()[0] == approx((0.1 * 0.81) ** (1 / 3))
    assert "source 'a.csv'" in workspace.run_expecting_error(
        "blend", *files, "--combine", "gmean", "--normalize", "zscore"
    )


@pytest.mark.parametrize("combine", ["gmean", "median", "hmean", "max"])
@pytest.mark.parametrize("classes", [True, False])
def test_only_class_probabilities_are_renormalized(workspace, combine, classes):
    rng = np.random.default_rng(0)
    for name in "abc":
        values = rng.dirichlet([1, 1, 1], 20) if classes else rng.random((20, 3))
        workspace.write_table(f"{name}.csv", id=range(20), **dict(zip("pqr", values.T)))
    workspace.run_successfully("blend", "a.csv", "b.csv", "c.csv", "--combine", combine)
    assert np.allclose(np.sum([workspace.read_values(c) for c in "pqr"], axis=0), 1) == classes


def test_outlier_is_rejected_unless_combiner_is_robust(workspace):
    workspace.write_source("a.csv", [1.2e5, 1.5e5, 2e5], ids="xyz")
    workspace.write_source("b.csv", [1.3e5, 2.7e195, 2e5], ids="xyz")
    workspace.write_source("c.csv", [1.1e5, 1.6e5, 2e5], ids="xyz")
    assert "source 'b.csv' (b.csv): id 'y' is 2.7e+195" in workspace.run_expecting_error("blend", "a.csv", "b.csv")
    assert "id 'y'" in workspace.run_json("blend", "a.csv", "b.csv", "c.csv", "--combine", "median")["notes"][0]
    assert workspace.read_values()[1] == 1.6e5
    workspace.run_successfully("blend", "a.csv", "b.csv", "--keep-outliers")
    assert workspace.read_values()[1] == 1.35e195


def test_heavy_tails_and_other_scales_are_not_outliers(workspace):
    sales = np.random.default_rng(0).lognormal(0, 4, 2000)
    workspace.write_source("a.csv", sales)
    workspace.write_source("b.csv", sales * 1.5)
    workspace.write_source("c.csv", np.linspace(0, 1, 2000))
    assert workspace.run_json("blend", "a.csv", "b.csv")["notes"] == []
    assert workspace.run_json("blend", "a.csv", "b.csv", "c.csv", "--normalize", "zscore")["notes"] == []


def test_floats_round_trip(workspace):
    values = [1e-7, 2e-7, 1 - 2e-8, 1 - 1e-8, 0.1 + 0.2]
    workspace.write_source("a.csv", values)
    workspace.run_successfully("blend", "a.csv")
    assert workspace.read_values() == values


def test_digits_and_transform_change_the_file(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.build({"sources": ["a.csv"], "output": {"path": "out.csv", "transform": "expm1", "digits": 2}})
    assert workspace.read_cells("t", "out.csv") == ["1.72", "6.39"]


@pytest.mark.parametrize("labels", [[1, 1, 0], [True, True, False]])
def test_mean_of_hard_labels_is_rejected(workspace, labels):
    for name, label in zip("abc", labels):
        workspace.write_source(f"{name}.csv", [label, labels[0], labels[2]] * 10)
    assert "fractions such as 0.667" in workspace.run_expecting_error("blend", "a.csv", "b.csv", "c.csv")


def test_glob_without_matches_is_rejected(workspace):
    assert "matches no file" in workspace.build_expecting_error({"sources": ["subs/*.csv"]})


def test_output_path_of_an_input_is_rejected(workspace):
    before = workspace.write_source("a.csv", [1]).read_bytes()
    assert "also an input" in workspace.run_expecting_error("blend", "a.csv", "-o", "./a.csv")
    assert (workspace.path / "a.csv").read_bytes() == before


def test_zscore_improves_blend_of_different_scales(workspace):
    rng = np.random.default_rng(0)
    y, first, second = rng.standard_normal((3, 50_000))
    workspace.write_source("a.csv", y + 0.5 * first)
    workspace.write_source("b.csv", 4 * (y + 0.5 * second))
    workspace.run_successfully("blend", "a.csv", "b.csv")
    assert round(np.corrcoef(workspace.read_values(), y)[0, 1], 2) == 0.92
    workspace.run_successfully("blend", "a.csv", "b.csv", "--normalize", "zscore")
    assert round(np.corrcoef(workspace.read_values(), y)[0, 1], 2) == 0.94


def test_every_format_is_read(workspace):
    frame = pd.DataFrame({"id": ["b", "a", "c"], "p": [0.5, 1.5, 2.5], "q": [1.0, 2.0, 4.0]})
    frame.to_csv("a.csv", index=False)
    frame[::-1].to_csv("b.csv.gz", index=False)
    frame.to_csv("c.zip", index=False)
    frame[::-1].to_parquet("d.parquet")
    frame.to_feather("e.feather")
    np.save("f.npy", frame[["p", "q"]].to_numpy())
    record = workspace.run_json(
        "blend", "f.npy", "a.csv", "b.csv.gz", "c.zip", "d.parquet", "e.feather", "--sample", "a.csv"
    )
    pd.testing.assert_frame_equal(pd.read_csv("submission.csv"), frame)
    assert "f.npy: no ids to join on, so rows are matched by position" in record["notes"]


def test_every_format_is_written(workspace):
    workspace.write_source("a.csv", [0.25, 1e-9], ids=["007", "x"])
    for name in ("o.csv", "o.csv.gz", "o.zip", "o.parquet"):
        workspace.run_successfully("blend", "a.csv", "-o", name)
    plain = (workspace.path / "o.csv").read_bytes()
    assert gzip.decompress((workspace.path / "o.csv.gz").read_bytes()) == plain
    with zipfile.ZipFile("o.zip") as archive:
        assert [archive.read(name) for name in archive.namelist()] == [plain]
    assert pd.read_parquet("o.parquet").to_dict("list") == {"id": ["007", "x"], "t": [0.25, 1e-9]}
    assert "must end in" in workspace.run_expecting_error("blend", "a.csv", "-o", "o.xlsx")


def test_check_reports_all_sources_and_writes_nothing(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_source("b.csv", [1])
    workspace.write_source("c.csv", [1, "x"])
    error = workspace.run_expecting_error(
        "check", workspace.write_file("r.yaml", {"sources": ["a.csv", "b.csv", "c.csv"]})
    )
    assert "b.csv: 1 id" in error and "c.csv: column 't', id '1': 'x'" in error
    assert workspace.run_json("check", workspace.write_file("r.yaml", {"sources": ["a.csv"]}))["ok"]
    assert sorted(path.name for path in workspace.path.iterdir()) == ["a.csv", "b.csv", "c.csv", "r.yaml"]


def test_column_missing_from_first_source_is_noted(workspace):
    workspace.write_table("a.csv", id=[1, 2], p=[0.1, 0.3])
    workspace.write_table("b.csv", id=[1, 2], p=[0.3, 0.5], q=[4, 5])
    [line] = workspace.run_json("blend", "a.csv", "b.csv")["notes"]
    assert line.startswith("a.csv") and "'q' is left out" in line
