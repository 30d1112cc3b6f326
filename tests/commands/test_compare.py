import csv
import json
import weakref

import numpy as np
import pytest
import yaml
from pytest import approx
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import kensemble
from kensemble.commands.compare import iter_comparison, scores
from kensemble.commands.compare.candidates import RowSelection
from kensemble.commands.resolve import load_registry
from kensemble.pipeline import cross_validation, transform

DEFAULT_ROWS = {
    "best single",
    "mean",
    "gmean",
    "median",
    "weighted",
    "rank mean",
    "greedy",
    "linear",
    "stacked",
    "auto",
}
REGISTRY = {
    "oof": "oof_{name}.csv",
    "test": "sub_{name}.csv",
    "labels": {"path": "train.csv", "columns": "y"},
    "metric": "rmse",
    "sources": ["a", "b"],
}
THREE_SOURCES = REGISTRY | {"sources": ["a", "b", "c"]}


def generate_sources(row_count=200, source_count=2):
    rng = np.random.default_rng(0)
    y = rng.normal(size=row_count)
    return y, y + rng.normal(size=(source_count, row_count))


def write_library(workspace, y, preds, names="abcdefgh", **columns):
    workspace.write_table("train.csv", id=range(len(y)), y=y, **columns)
    for name, values in zip(names, preds):
        workspace.write_source(f"oof_{name}.csv", values)
        workspace.write_source(f"sub_{name}.csv", values[::-1])


def run_compare(workspace, registry, *flags):
    record = workspace.run_json("compare", workspace.write_file("r.yaml", registry), *flags)
    return record, {row["name"]: row for row in record["rows"]}


@pytest.fixture
def binary_library(workspace):
    y, preds = generate_sources(300, 3)
    write_library(workspace, (y > 0) * 1, expit(preds))
    return y > 0, expit(preds)


def test_default_rows_are_sorted_best_first(workspace, binary_library):
    y, preds = binary_library
    record, rows = run_compare(workspace, THREE_SOURCES | {"metric": "auc", "variants": {"top": {"combine": "max"}}})
    assert set(rows) == DEFAULT_ROWS | {"top"}
    held_out = [row["held_out"] for row in record["rows"]]
    assert held_out == sorted(held_out, reverse=True)
    assert rows["best single"]["in_sample"] == approx(max(roc_auc_score(y, pred) for pred in preds))
    assert rows["rank mean"]["held_out"] == approx(
        roc_auc_score(y, stats.rankdata(preds, axis=1).mean(axis=0)), abs=1e-4
    )
    assert rows["top"]["held_out"] == approx(roc_auc_score(y, preds.max(axis=0)))
    mean = rows["mean"]
    assert mean["gain"] == approx(mean["held_out"] - rows["best single"]["held_out"])
    assert 0 < mean["interval"][0] < mean["gain"] < mean["interval"][1]
    assert (mean["sources_used"], rows["best single"]["sources_used"]) == (3, 1)
    assert record["verdict"].startswith(record["rows"][0]["name"])


def test_adoption_yaml_builds_the_row(workspace, binary_library):
    registry = THREE_SOURCES | {"metric": "auc", "variants": {"v": {"normalize": "logit", "postprocess": "sigmoid"}}}
    _, rows = run_compare(workspace, registry, "--only", "rank mean,greedy,v")
    assert len(rows) == 4
    for row in rows.values():
        assert workspace.build(registry | yaml.safe_load(row["adopt"]))["score"]["held_out"] == row["held_out"]


def test_folds_won_counts_folds_with_a_better_score(workspace):
    y, preds = generate_sources()
    fold = np.arange(200) % 4
    preds[1] = np.where(fold == 0, preds[1] + 10, y + 1.2 * (preds[1] - y))
    write_library(workspace, y, preds, fold=fold)
    _, rows = run_compare(workspace, REGISTRY | {"cv": {"column": "fold"}}, "--only", "mean")
    errors = np.array([[np.mean((p - y)[fold == k] ** 2) for k in range(4)] for p in (*preds, preds.mean(axis=0))])
    chosen = (errors[:2].sum(axis=1, keepdims=True) - errors[:2]).argmin(axis=0)
    assert rows["mean"]["folds_won"] == (errors[2] < errors[chosen, range(4)]).sum() == 3


def test_inapplicable_rows_give_a_reason(workspace):
    write_library(workspace, *generate_sources())
    record, rows = run_compare(
        workspace, {key: value for key, value in REGISTRY.items() if key != "test"}, "--skip", "stacked,auto"
    )
    assert "negative values" in rows["gmean"]["reason"]
    assert "only their order" in rows["rank mean"]["reason"]
    assert [row["held_out"] for row in record["rows"][-2:]] == [None, None]


def test_crossing_normalizers_with_combiners(workspace, binary_library):
    y, preds = binary_library
    _, rows = run_compare(
        workspace, THREE_SOURCES | {"metric": "auc"}, "--normalize", "none,{use: power, p: 3}", "--combine", "mean,min"
    )
    assert set(rows) == {"best single", "raw > mean", "raw > min", "power(p=3.0) > mean", "power(p=3.0) > min"}
    assert rows["power(p=3.0) > mean"]["held_out"] == approx(roc_auc_score(y, (preds**3).mean(axis=0)))
    assert "Did you mean 'median'?" in workspace.run_expecting_error("compare", "r.yaml", "--only", "medain")


def test_verdict_claims_no_gain_on_noise(workspace):
    rng = np.random.default_rng(0)
    write_library(workspace, rng.integers(0, 2, 500), rng.random((8, 500)))
    record, rows = run_compare(
        workspace, REGISTRY | {"metric": "auc", "sources": list("abcdefgh")}, "--only", "greedy,mean"
    )
    assert rows["greedy"]["in_sample"] > rows["greedy"]["held_out"] + 0.02
    assert "clear of 0" not in record["verdict"]


def test_exports_keep_names_as_text(workspace, binary_library):
    registry = THREE_SOURCES | {"metric": "auc", "variants": {"=1+1": {"combine": "max"}, "<b>|x": {"combine": "min"}}}
    flags = ["--only", "=1+1,<b>|x", *(part for name in ("t.csv", "t.md", "t.json") for part in ("--export", name))]
    record, rows = run_compare(workspace, registry, *flags)
    with open("t.csv", newline="") as file:
        exported = {row["name"]: float(row["held_out"]) for row in csv.DictReader(file)}
    assert exported["'=1+1"] == rows["=1+1"]["held_out"]
    assert "| \\<b\\>\\|x |" in (workspace.path / "t.md").read_text()
    assert json.loads((workspace.path / "t.json").read_text()) == record
    assert "also an input" in workspace.run_expecting_error("compare", "r.yaml", "--export", "oof_a.csv")


def test_unlabelled_comparison_reports_similarities(workspace, binary_library):
    _, preds = binary_library
    _, rows = run_compare(workspace, {"sources": ["sub_a.csv", "sub_b.csv", "sub_c.csv"]})
    mean, median = preds.mean(axis=0), np.median(preds, axis=0)
    assert rows["median"]["likeness"]["mean"] == approx(stats.spearmanr(mean, median).statistic)
    assert rows["median"]["shift"] == approx(np.abs(mean - median).mean())
    assert rows["mean"]["nearest"][1] == approx(max(stats.spearmanr(mean, pred).statistic for pred in preds))
    assert "labels" in rows["auto"]["reason"]
    assert "differ most" in workspace.run_successfully("compare", "r.yaml")


def test_variant_is_scored_on_its_own_files(workspace, binary_library):
    y, preds = binary_library
    variants = {"swapped": {"sources": {"a": {"oof": "oof_c.csv"}}}}
    _, rows = run_compare(workspace, THREE_SOURCES | {"metric": "auc", "variants": variants}, "--only", "mean,swapped")
    assert rows["swapped"]["held_out"] == approx(roc_auc_score(y, preds[2]))
    assert rows["mean"]["held_out"] == approx(roc_auc_score(y, preds.mean(axis=0)))


def test_unlabelled_variant_reads_its_own_files(workspace, binary_library):
    _, preds = binary_library
    variants = {"swapped": {"sources": {"a": {"test": "sub_c.csv"}}}}
    registry = {"test": "sub_{name}.csv", "sources": ["a", "b"], "variants": variants}
    _, rows = run_compare(workspace, registry, "--only", "mean,swapped")
    assert rows["swapped"]["shift"] == approx(np.abs(preds[2] - preds[:2].mean(axis=0)).mean())


def test_text_has_a_best_single_source_that_can_be_adopted(workspace):
    y = ["cat", "dog"] * 10
    for name, error_count in (("a", 2), ("b", 6), ("c", 8)):
        workspace.write_table(f"oof_{name}.csv", id=range(20), y=y, t=["fox"] * error_count + y[error_count:])
        workspace.write_source(f"sub_{name}.csv", y)
    registry = {"oof": "oof_{name}.csv", "test": "sub_{name}.csv", "labels": "y", "metric": "accuracy"}
    registry |= {"sources": ["a", "b", "c"], "combine": "vote"}
    _, rows = run_compare(workspace, registry)
    assert rows["best single"]["held_out"] == approx(0.9)
    workspace.run_successfully(
        "check", workspace.write_file("r.yaml", registry | yaml.safe_load(rows["best single"]["adopt"]))
    )


def build_score(workspace, registry):
    return workspace.build(registry)["score"]["held_out"]


@pytest.mark.parametrize("keys", [{"combine": "linear"}, {"combine": "greedy", "cv": {"repeats": 2}}, {}])
def test_ablation_gain_is_the_difference_of_two_builds(workspace, keys):
    write_library(workspace, *generate_sources(source_count=3))
    registry = THREE_SOURCES | keys
    record, rows = run_compare(workspace, registry, "--ablate", "c,[a]")
    score = build_score(workspace, registry)
    assert {name: row["held_out"] for name, row in rows.items()} == {"registry": score}
    gains = {ablation["name"]: ablation["gain"] for ablation in record["ablations"]}
    expected = {
        name: build_score(workspace, registry | {"sources": [other, "b"]}) - score for name, other in ("ac", "ca")
    }
    assert gains == approx(expected, abs=2e-3 if "cv" in keys else 1e-9)
    assert all(
        low < ablation["gain"] < high for ablation in record["ablations"] for low, high in [ablation["interval"]]
    )
    inspected = workspace.run_json("inspect", "r.yaml")["parts"][0]["sources"]
    assert inspected[0]["loss_without"]["value"] == approx(gains["a"])


def test_ablation_of_a_large_mean_subtracts_the_source(workspace, monkeypatch):
    y, preds = generate_sources(source_count=3)
    write_library(workspace, y, preds)
    monkeypatch.setattr(cross_validation, "_MIN_SUBTRACTED_VALUE_COUNT", 0)
    record, _ = run_compare(workspace, REGISTRY | {"sources": {"a": 1, "b": 2, "c": 3}}, "--ablate", "b")
    blends = [np.average(preds, axis=0, weights=weights) for weights in ([1, 0, 3], [1, 2, 3])]
    without_b, with_b = (np.sqrt(np.mean((blend - y) ** 2)) for blend in blends)
    assert record["ablations"][0]["gain"] == approx(without_b - with_b)


def test_ablation_covers_all_segments_and_keeps_a_segments_only_source(workspace):
    y, preds = generate_sources(source_count=3)
    is_north = np.arange(200) % 2 == 0
    write_library(workspace, y, preds, site=np.where(is_north, "north", "south"))
    registry = {key: value for key, value in REGISTRY.items() if key != "test"}
    registry["segments"] = {site: {"where": {"site": site}} for site in ("north", "south")}
    registry["sources"] = {"a": {"segment": "north"}, "b": {"segment": "north"}, "c": {"segment": "south"}}
    record, _ = run_compare(workspace, registry, "--ablate", "b,c")
    blends = [np.where(is_north, north, preds[2]) for north in (preds[0], preds[:2].mean(axis=0))]
    without_b, with_b = (np.sqrt(np.mean((blend - y) ** 2)) for blend in blends)
    assert [ablation["gain"] for ablation in record["ablations"]] == [approx(without_b - with_b), None]
    assert "only source of its segment" in record["ablations"][1]["verdict"]


def test_ablation_rarely_calls_a_useless_source_useful():
    useful_count = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=200)
        oof = {"a": y + rng.normal(size=200), "b": y + rng.normal(size=200), "noise": rng.normal(size=200)}
        sources = {name: {"oof": values} for name, values in oof.items()}
        registry = {"sources": sources, "labels": {"path": y, "columns": "0"}, "metric": "rmse", "combine": "linear"}
        useful_count += kensemble.compare(registry, ablate="noise").ablations[0].interval[0] > 0
    assert useful_count <= 2


def test_ablation_report_collapses_long_lists_and_exports_all(workspace):
    names = [f"m{index}" for index in range(32)]
    write_library(workspace, *generate_sources(source_count=32), names=names)
    workspace.write_file("r.yaml", REGISTRY | {"sources": names})
    report = workspace.run_successfully("compare", "r.yaml", "--ablate", "*", "--export", "t.csv", "--html", "t.html")
    assert "20 more sources" in report
    assert report.count(", 95% interval") == 12
    assert workspace.run_successfully("compare", "r.yaml", "--ablate", "*", "--all").count(", 95% interval") == 32
    assert sorted(workspace.read_cells("name", "t.csv")) == sorted(names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ablate", "z"], "no source 'z'"),
        (["--ablate", "a", "--only", "mean"], "only the registry's blend"),
        (["--against", "medain"], "Did you mean 'median'?"),
        (["--against", "gmean", "--only", "mean"], "cannot compare against 'gmean'"),
    ],
)
def test_invalid_ablate_or_against_is_rejected(workspace, flags, message):
    write_library(workspace, *generate_sources())
    assert message in workspace.run_expecting_error("compare", workspace.write_file("r.yaml", REGISTRY), *flags)


@pytest.mark.parametrize(("against", "baseline"), [("median", "median"), ("top", "top"), ("registry", "linear")])
def test_against_measures_gains_from_a_row_or_variant(workspace, against, baseline):
    write_library(workspace, *generate_sources(source_count=3))
    registry = THREE_SOURCES | {"combine": "linear", "cv": {"repeats": 2}, "variants": {"top": {"combine": "max"}}}
    record, rows = run_compare(workspace, registry, "--only", "mean,greedy", "--against", against)
    assert record["baseline"] == baseline
    assert set(rows) == {"best single", "mean", "greedy", baseline}
    for row in rows.values():
        assert row["gain"] == approx(rows[baseline]["held_out"] - row["held_out"])


def test_against_a_run_uses_the_blend_of_that_run(workspace):
    write_library(workspace, *generate_sources(source_count=3))
    run = workspace.build(REGISTRY | {"combine": "linear"})
    workspace.write_file("registry.yaml", THREE_SOURCES | {"normalize": {"use": "clip", "high": 2}})
    for name in (run["id"], "last"):
        record = workspace.run_json("compare", "registry.yaml", "--only", "mean", "--against", name)
        rows = {row["name"]: row for row in record["rows"]}
        assert record["baseline"] == f"run {run['id']}"
        assert rows["mean"]["gain"] == approx(run["score"]["held_out"] - rows["mean"]["held_out"])


@pytest.mark.parametrize(
    ("options", "plain_name"), [({"per": "site"}, "linear"), ({"features": ["site"], "negative": True}, None)]
)
def test_registry_with_metadata_is_compared_with_and_without_it(workspace, options, plain_name):
    y, preds = generate_sources()
    site = np.arange(200) % 2
    write_library(workspace, y + 3 * site, preds, site=site)
    registry = {key: value for key, value in REGISTRY.items() if key != "test"}
    plain_name = plain_name or "registry without metadata"
    _, rows = run_compare(
        workspace, registry | {"combine": {"use": "linear", **options}}, "--only", f"registry,{plain_name}"
    )
    assert rows["registry"]["held_out"] < 0.5 * rows[plain_name]["held_out"]


def test_rows_are_yielded_before_later_ones_are_fitted(workspace):
    fit_count = 0

    @kensemble.combiner(learned=True)
    def count_fits(training):
        nonlocal fit_count
        fit_count += 1
        return lambda preds: preds[0]

    write_library(workspace, *generate_sources())
    results = iter_comparison(
        load_registry(REGISTRY | {"combine": count_fits}), RowSelection(only=("mean", "registry"))
    )
    assert [next(results).name for _ in range(2)] == ["best single", "mean"]
    assert fit_count == 0
    assert len(list(results)[-1].rows) == 3
    assert fit_count >= 6


@pytest.mark.parametrize(("rounds", "row_name"), [(100, "greedy"), (7, "registry")])
def test_registry_has_its_own_row_only_if_it_differs_from_the_defaults(workspace, rounds, row_name):
    write_library(workspace, *generate_sources())
    _, rows = run_compare(workspace, REGISTRY | {"combine": {"use": "greedy", "rounds": rounds}}, "--only", "registry")
    assert set(rows) == {"best single", row_name}


def test_large_library_is_never_in_memory_as_float64_and_float32_at_once(workspace, binary_library, monkeypatch):
    arguments = (workspace, THREE_SOURCES | {"metric": "auc"}, "--only", "mean", "--only", "linear")
    _, expected_rows = run_compare(*arguments)
    read_all = transform.SegmentStream.read_all
    matrix_references = {}

    def read_and_track(stream, *args):
        assert all(reference() is None for reference in matrix_references.values())
        preds, spread = read_all(stream, *args)
        matrix_references[preds.dtype.name] = weakref.ref(preds)
        return preds, spread

    monkeypatch.setattr(transform.SegmentStream, "read_all", read_and_track)
    monkeypatch.setattr(transform, "_MIN_FLOAT32_VALUE_COUNT", 0)
    monkeypatch.setattr(scores, "_MIN_SEPARATE_FLOAT32_VALUE_COUNT", 0)
    _, rows = run_compare(*arguments)
    assert list(matrix_references) == ["float64", "float32"]
    assert rows["mean"]["held_out"] == expected_rows["mean"]["held_out"]
    assert rows["linear"]["held_out"] == approx(expected_rows["linear"]["held_out"], abs=1e-4)
