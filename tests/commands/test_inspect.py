"""Test `kensemble inspect` against numpy and scipy, and on sources with known defects."""

import re

import numpy as np
import pytest
from draw_cases import compute_rmse, write_noisy_sources
from numpy.testing import assert_allclose
from scipy import stats

from kensemble.diagnostics import source_scan

RNG = np.random.default_rng(0)
Y, TEST_Y = RNG.normal(size=(2, 600))
FOLD = (np.arange(600) + 2) % 3
NOISE_STDS = [[0.4], [0.5], [0.6], [0.7]]
OOF = dict(zip("abcd", Y + RNG.normal(0, NOISE_STDS, (4, 600))))
TEST = dict(zip("abcd", TEST_Y + RNG.normal(0, NOISE_STDS, (4, 600))))


def write_registry(workspace, oof=OOF, test=TEST, folds=None, **keys):
    """Write the predictions in `oof` and `test`, by source name, and their registry; keys set to None are omitted."""
    for name, pred in oof.items():
        workspace.write_table(f"{name}/oof.csv", id=range(600), y=Y, fold=(folds or {}).get(name, FOLD), pred=pred)
    for name, pred in test.items():
        workspace.write_source(f"{name}/test.csv", pred)
    oof_keys = {"oof": "{name}/oof.csv", "labels": "y", "metric": "rmse", "cv": {"column": "fold"}} if oof else {}
    test_keys = {"test": "{name}/test.csv"} if test else {}
    keys = {"sources": list(oof or test), **oof_keys, **test_keys, **keys}
    return workspace.write_file("registry.yaml", {key: value for key, value in keys.items() if value is not None})


def collect_findings(workspace, path):
    """Run `inspect` and return each finding's detail, by (side, kind, *source names)."""
    details = {}
    for part in workspace.run_json("inspect", path)["parts"]:
        for finding in part["findings"]:
            details[part["side"], finding["kind"], *finding["sources"]] = finding["detail"]
    return details


def test_statistics_match_numpy_and_scipy(workspace):
    oof, test = workspace.run_json("inspect", write_registry(workspace))["parts"]
    for part, values in ((oof, list(OOF.values())), (test, list(TEST.values()))):
        assert_allclose(part["correlation"]["pearson"], np.corrcoef(values))
        rank_correlation = stats.spearmanr(values, axis=1)[0]
        assert_allclose(part["correlation"]["spearman"], rank_correlation)
        assert part["sources"][0]["likeness"] == pytest.approx(np.median(rank_correlation[0, 1:]))
        summary = [[source[key] for key in ("low", "mean", "high", "std")] for source in part["sources"]]
        assert_allclose(summary, [[pred.min(), pred.mean(), pred.max(), pred.std()] for pred in values])
        assert part["findings"] == []
    blend_score = compute_rmse(Y, np.mean(list(OOF.values()), axis=0))
    assert (oof["folds"], oof["blend_score"]) == (["0", "1", "2"], pytest.approx(blend_score))
    for name, source, test_source in zip(OOF, oof["sources"], test["sources"]):
        assert source["score"] == pytest.approx(compute_rmse(Y, OOF[name]))
        assert_allclose(
            source["fold_scores"], [compute_rmse(Y[fold == FOLD], OOF[name][fold == FOLD]) for fold in range(3)]
        )
        ablated_blend = np.mean([pred for other, pred in OOF.items() if other != name], axis=0)
        loss = source["loss_without"]
        assert loss["low"] < loss["value"] == pytest.approx(compute_rmse(Y, ablated_blend) - blend_score)
        assert test_source["drift"] == pytest.approx(
            {
                "distance": stats.ks_2samp(OOF[name], TEST[name]).statistic,
                "shift": (TEST[name].mean() - OOF[name].mean()) / OOF[name].std(),
                "scale": TEST[name].std() / OOF[name].std(),
                "clear": False,
            }
        )


def test_ablation_refits_learned_blend(workspace):
    def compute_held_out_score(names):
        return workspace.run_json("build", write_registry(workspace, combine="greedy", sources=names))["score"][
            "held_out"
        ]

    expected = compute_held_out_score(list("bcd")) - compute_held_out_score(list("abcd"))
    source = workspace.run_json("inspect", write_registry(workspace, combine="greedy"))["parts"][0]["sources"][0]
    assert source["loss_without"]["value"] == pytest.approx(expected)


def test_expensive_ablation_is_skipped_unless_refit_is_given(workspace, monkeypatch):
    path = write_registry(
        workspace, {f"m{number}": OOF["a"] + number * OOF["b"] for number in range(11)}, {}, combine="best"
    )
    assert workspace.run_json("inspect", path)["parts"][0]["blend"] == "best"
    monkeypatch.setattr("kensemble.commands.inspect._MAX_REFITTED_VALUE_COUNT", 0)
    record = workspace.run_json("inspect", path)
    assert record["parts"][0]["blend"] is None
    assert "--refit" in record["notes"][0]
    assert workspace.run_json("inspect", path, "--refit")["parts"][0]["blend"] == "best"


@pytest.mark.parametrize("side", ["oof", "test"])
def test_ablation_without_labels_reports_mean_absolute_change(workspace, side):
    keys = {"labels": None, "metric": None, "sources": {"a": 3, "b": 1}}
    path = write_registry(workspace, OOF, {}, **keys) if side == "oof" else write_registry(workspace, {}, TEST, **keys)
    if side == "oof":
        path.write_text(path.read_text().replace('"{name}/oof.csv"', '{"path": "{name}/oof.csv", "columns": "pred"}'))
    [part] = workspace.run_json("inspect", path)["parts"]
    preds = OOF if side == "oof" else TEST
    mean_distance = np.abs(preds["a"] - preds["b"]).mean()
    assert (part["side"], part["sources"][0]["score"]) == (side, None)
    assert_allclose(
        [source["move_without"] for source in part["sources"]], [0.75 * mean_distance, 0.25 * mean_distance]
    )


def test_side_option_reads_only_that_side(workspace):
    path = write_registry(workspace, OOF, {"z": Y}, combine="auto")
    assert "test.csv" in workspace.run_expecting_error("inspect", path)
    assert [part["side"] for part in workspace.run_json("inspect", path, "--side", "oof")["parts"]] == ["oof"]
    record = workspace.run_json("inspect", write_registry(workspace), "--side", "test")
    assert [part["side"] for part in record["parts"]] == ["test"]


def test_spread_correlation_matches_numpy_and_scipy(workspace):
    keys, data_by_side = write_noisy_sources(workspace, row_count=200)
    for part in workspace.run_json("inspect", workspace.write_file("r.yaml", keys))["parts"]:
        std = data_by_side[part["side"]][1].std(axis=3, ddof=1).mean(axis=2)
        assert_allclose(part["spread_correlation"]["pearson"], np.corrcoef(std))
        assert_allclose(part["spread_correlation"]["spearman"], stats.spearmanr(std, axis=1)[0])


def test_findings_match_injected_defects_exactly(workspace):
    with_outlier = np.where(np.arange(600) == 77, 2.7e195, TEST["c"])
    oof = OOF | {"twin": np.exp(OOF["a"] / 9), "leak": Y + OOF["a"] / 1000, "flat": Y * 0, "minus": -OOF["b"]}
    test = TEST | {
        "b": TEST["b"] + 1,
        "c": with_outlier,
        "twin": np.exp(TEST["d"][::-1] / 9),
        "leak": TEST_Y,
        "flat": Y * 0,
    }
    folds = {"b": 7 - FOLD, "d": np.arange(600) // 120}
    findings = collect_findings(workspace, write_registry(workspace, oof, test | {"minus": -TEST["a"]}, folds))
    assert set(findings) == {
        ("oof", "likely leak", "leak"),
        ("oof", "near-duplicates", "a", "twin"),
        ("oof", "differing folds", "d"),
        *((side, "constant", "flat") for side in ("oof", "test")),
        *((side, "reversed", "minus") for side in ("oof", "test")),
        ("test", "drift", "b"),
        ("test", "outlier", "c"),
        ("test", "unrelated", "twin"),
    }
    assert "id '77' is 2.7e+195" in findings["test", "outlier", "c"]


def test_swapped_class_columns_are_detected_on_both_sides(workspace):
    rng = np.random.default_rng(1)
    y = np.arange(300) % 3
    for name in "abc":
        p = rng.dirichlet([1] * 3, 300) / 2 + np.eye(3)[y] / 2
        columns = dict(zip(["cat", "dog", "fox"], p.T[[2, 1, 0] if name == "b" else [0, 1, 2]]))
        workspace.write_table(f"{name}/oof.csv", id=range(300), y=np.array(["cat", "dog", "fox"])[y], **columns)
        workspace.write_table(f"{name}/test.csv", id=range(300), **columns)
    keys = {"oof": "{name}/oof.csv", "test": "{name}/test.csv", "labels": "y", "metric": "logloss"}
    findings = collect_findings(workspace, workspace.write_file("r.yaml", keys | {"sources": list("abc")}))
    assert set(findings) == {("oof", "swapped columns", "b"), ("test", "swapped columns", "b")}
    assert all("'cat' looks like 'fox', 'fox' looks like 'cat'" in detail for detail in findings.values())


def test_segments_are_inspected_separately(workspace):
    segments = {"head": {"rows": [0, 100]}, "tail": {"rows": [100, 600]}}
    sources = {"a": {}, "b": {"segment": "tail"}}
    head, tail = workspace.run_json("inspect", write_registry(workspace, {}, segments=segments, sources=sources))[
        "parts"
    ]
    assert [source["name"] for source in head["sources"]] == ["a"]
    assert tail["correlation"]["pearson"][0][1] == pytest.approx(np.corrcoef(TEST["a"][100:], TEST["b"][100:])[0, 1])


def test_large_files_are_sampled_but_outliers_use_every_row(workspace, monkeypatch):
    monkeypatch.setattr(source_scan, "_SAMPLE_VALUE_COUNT", 1)
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "500")
    values = np.random.default_rng(2).normal(size=(2, 6000))
    values[0, 1] = 1e12
    path = write_registry(workspace, {}, dict(zip("ab", values)))
    [part] = workspace.run_json("inspect", path)["parts"]
    assert part["correlation"]["pearson"][0][1] == pytest.approx(np.corrcoef(values[:, ::3])[0, 1])
    assert [finding["kind"] for finding in part["findings"]] == ["outlier"]
    assert "sample of 2,000 rows" in workspace.run_successfully("inspect", path)


def test_text_labels_are_compared_by_agreement(workspace):
    votes = {"a": list("xxyy"), "b": list("xxyz"), "c": list("zxzz")}
    [part] = workspace.run_json("inspect", write_registry(workspace, {}, votes, combine="vote"))["parts"]
    assert part["correlation"] == {"agreement": [[1, 0.75, 0.25], [0.75, 1, 0.5], [0.25, 0.5, 1]]}


@pytest.mark.parametrize("width", [40, 80, 160])
def test_matrix_of_100_sources_is_clustered_and_fits_terminal_width(workspace, width):
    rng = np.random.default_rng(3)
    families = rng.normal(size=(2, 60))
    test = {f"family{index % 2}_model{index:03}": families[index % 2] + rng.normal(0, 0.3, 60) for index in range(100)}
    lines = workspace.run_successfully(
        "inspect", write_registry(workspace, {}, test), "--all", env={"COLUMNS": str(width)}
    ).splitlines()
    assert max(map(len, lines)) <= width
    rows = {}
    for line in lines:
        match = re.fullmatch(r"fami\S* +(\d+) ([-\d]+)", line)
        if match:
            number = int(match[1])
            rows[number] = rows.get(number, "") + match[2]
    levels = np.array([[int(cell.replace("-", "9")) for cell in rows[number]] for number in range(1, 101)])
    # Each family is a contiguous block of the matrix, with similarity levels of at least 5.
    assert min(levels[:50, :50].min(), levels[50:, 50:].min()) >= max(levels[:50, 50:].max(), 5)


def test_melanoma_scores_match_reference_values(workspace, real_data_directory):
    oof = {"path": "oof/oof_{name}.csv", "columns": "pred"}
    keys = {
        "root": str(real_data_directory / "melanoma"),
        "oof": oof,
        "labels": "target",
        "metric": "auc",
        "sources": "*",
    }
    [part] = workspace.run_json("inspect", workspace.write_file("r.yaml", keys))["parts"]
    assert max(source["score"] for source in part["sources"]) == pytest.approx(0.933236, abs=1e-6)
    assert part["blend_score"] == pytest.approx(0.939367, abs=1e-6)
    assert "differing folds" in {finding["kind"] for finding in part["findings"]}
