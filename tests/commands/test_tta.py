"""Test `kensemble tta` against numpy and scipy."""

import heapq
import json
import time
from unittest.mock import Mock

import numpy as np
import pytest
from draw_cases import compute_rmse, write_draws, write_noisy_sources
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import log_loss, roc_auc_score

from kensemble.diagnostics import draw_statistics
from kensemble.diagnostics.draw_budget import allocate_draws
from kensemble.pipeline.draws import summarize_draws

RNG = np.random.default_rng(0)
Y = (RNG.random(600) < 0.3).astype(int)
LOGIT_MEANS = RNG.normal(Y - 1)[:, None]
LOGIT_STDS = RNG.uniform(0.5, 3, (600, 1))
DRAWS = special.expit(RNG.normal(LOGIT_MEANS, LOGIT_STDS, (600, 12)))


def write_oof_registry(workspace, draws=DRAWS, y=Y, **keys):
    write_draws(workspace, "oof.csv", draws, y=y, half=np.arange(len(y)) % 2)
    oof = {"path": "oof.csv", "draws": f"0..{draws.shape[1] - 1}"}
    return workspace.write_file("registry.yaml", {"oof": oof, "labels": "y", "metric": "auc", "sources": ["a"], **keys})


def write_test_registry(workspace, draws, **keys):
    write_draws(workspace, "test.csv", draws, ids=[f"{row:05}" for row in range(len(draws))])
    test = {"path": "test.csv", "draws": f"0..{draws.shape[1] - 1}", **keys}
    return workspace.write_file("registry.yaml", {"test": test, "sources": ["a"]})


def analyze_draws(workspace, registry, *arguments):
    """Run `tta` and return the record of the first source in the first part."""
    return workspace.run_json("tta", registry, *arguments)["parts"][0]["sources"][0]


def approximate_error_summary(errors):
    return pytest.approx({"mean": errors.mean(), "spread": errors.std(), "worst": errors.max()})


@pytest.mark.parametrize("block_rows", ["100000", "7"])
def test_statistics_match_numpy_and_scipy(workspace, monkeypatch, block_rows):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", block_rows)
    analysis = analyze_draws(workspace, write_oof_registry(workspace))
    mean = DRAWS.mean(axis=1)
    std = DRAWS.std(axis=1, ddof=1)
    kurtosis = stats.kurtosis(DRAWS, axis=1, fisher=False)
    reduced = {"mean": mean, "gmean": stats.gmean(DRAWS, axis=1), "median": np.median(DRAWS, axis=1)}
    assert analysis["scores"] == pytest.approx({name: roc_auc_score(Y, pred) for name, pred in reduced.items()})
    spread = {"std": std, "iqr": stats.iqr(DRAWS, axis=1), "range": np.ptp(DRAWS, axis=1)}
    assert analysis["spread"] == pytest.approx({name: values.mean() for name, values in spread.items()})

    curve = [roc_auc_score(Y, DRAWS[:, :draw_count].mean(axis=1)) for draw_count in range(1, 13)]
    assert_allclose([point["score"] for point in analysis["convergence"]], curve)
    for draw_count, point in enumerate(analysis["convergence"][1:], 2):
        assert point["rse_mean"] == approximate_error_summary(std / np.sqrt(draw_count) / mean)
        assert point["rse_std"] == approximate_error_summary(
            np.sqrt((kurtosis - (draw_count - 3) / (draw_count - 1)) / draw_count) / 2
        )
    target_score = curve[0] + 0.9 * (curve[-1] - curve[0])
    assert analysis["enough_for_score"] == next(
        draw_count for draw_count in range(1, 13) if min(curve[draw_count - 1 :]) >= target_score
    )

    # "beyond_mean" is a partial rank correlation that controls for a piecewise linear function of the mean's rank.
    mean_ranks = stats.rankdata(mean)
    error_ranks = stats.rankdata(np.abs(mean - Y))
    bins = np.eye(6)[((mean_ranks - 0.5) // 100).astype(int)]
    design = np.hstack([bins, bins * mean_ranks[:, None]])
    for name, values in spread.items():
        residuals = [
            ranks - design @ np.linalg.lstsq(design, ranks)[0] for ranks in (stats.rankdata(values), error_ranks)
        ]
        assert analysis["signal"][name]["alone"] == pytest.approx(stats.spearmanr(values, error_ranks)[0])
        assert analysis["signal"][name]["beyond_mean"] == pytest.approx(stats.pearsonr(*residuals)[0])


def test_standard_errors_and_sufficient_draw_count_match_simulation(workspace):
    rng = np.random.default_rng(1)
    row_means = rng.normal(20, 1, (400, 1))
    analysis = analyze_draws(
        workspace,
        write_test_registry(workspace, rng.normal(row_means, 0.5, (400, 3 * 130)), models=3),
        "--tolerance",
        0.1,
    )
    assert [point["draws"] for point in analysis["convergence"]] == [*range(1, 101), 130]
    trials = rng.normal(20, 0.5, (20_000, 3, 10))
    point = analysis["convergence"][9]
    assert point["rse_mean"]["mean"] == pytest.approx(stats.variation(trials.mean(axis=(1, 2))), rel=0.03)
    assert point["rse_std"]["mean"] == pytest.approx(stats.variation(trials.std(axis=2).mean(axis=1)), rel=0.04)
    assert analysis["enough"] == np.ceil((0.5 / (0.1 * row_means.std())) ** 2 / 3)


@pytest.mark.parametrize("informative", [True, False])
def test_spread_correlates_with_error_only_when_informative(workspace, informative):
    registry, _ = write_noisy_sources(workspace, source_count=1, informative=informative)
    low, high = analyze_draws(workspace, workspace.write_file("registry.yaml", registry))["signal"]["std"]["interval"]
    if informative:
        assert low > 0.4
    else:
        assert low < 0.15
        assert high - low < 0.15


def test_spread_proportional_to_mean_has_no_partial_correlation(workspace):
    rng = np.random.default_rng(2)
    p = rng.beta(1, 9, 4000)
    draws = p[:, None] * (1 + 0.1 * rng.uniform(0.9, 1.1, (4000, 1)) * np.array([-1, 0, 1]))
    signal = analyze_draws(workspace, write_oof_registry(workspace, draws, (rng.random(4000) < p).astype(int)))[
        "signal"
    ]["std"]
    assert signal["alone"] > 0.7
    assert signal["interval"][0] < 0 < signal["interval"][1]


def test_missing_draws_are_skipped_per_row(workspace):
    ragged = np.where(np.random.default_rng(3).random(DRAWS.shape) < 0.3, np.nan, DRAWS)
    analysis = analyze_draws(workspace, write_oof_registry(workspace, ragged))
    valid_draws = [row[~np.isnan(row)] for row in ragged]
    assert analysis["fewest_draws"] == min(map(len, valid_draws))
    assert analysis["scores"]["median"] == pytest.approx(roc_auc_score(Y, np.nanmedian(ragged, axis=1)))
    assert analysis["spread"]["iqr"] == pytest.approx(np.mean(list(map(stats.iqr, valid_draws))))
    for draw_count in (1, 9):
        expected = roc_auc_score(Y, [row[:draw_count].mean() for row in valid_draws])
        assert analysis["convergence"][draw_count - 1]["score"] == pytest.approx(expected)


def test_segments_are_scored_after_reduction_and_normalization(workspace):
    segments = {"even": {"where": {"half": "0"}}, "odd": {"where": {"half": "1"}}}
    sources = {"a": {"oof": {"models": 3}, "reduce": {"models": "max"}}}
    registry = write_oof_registry(workspace, metric="rmse", normalize="zscore", segments=segments, sources=sources)
    for parity, part in enumerate(workspace.run_json("tta", registry)["parts"]):
        y = Y[parity::2]
        draws = DRAWS[parity::2].reshape(-1, 3, 4)
        analysis = part["sources"][0]
        assert analysis["scores"]["median"] == pytest.approx(
            compute_rmse(y, stats.zscore(np.median(draws, axis=2).max(axis=1)))
        )
        two_draw_prediction = stats.zscore(draws[:, :, :2].mean(axis=2).max(axis=1))
        assert analysis["convergence"][1]["score"] == pytest.approx(compute_rmse(y, two_draw_prediction))


def test_multiclass_draws_match_log_loss(workspace):
    draws = np.random.default_rng(4).dirichlet([2, 3, 4], (200, 5))
    y = np.arange(200) % 3
    np.save("oof.npy", draws)
    workspace.write_table("train.csv", id=range(200), y=y)
    keys = {"oof": "oof.npy", "labels": {"path": "train.csv", "columns": "y"}, "metric": "logloss", "sources": ["a"]}
    analysis = analyze_draws(workspace, workspace.write_file("registry.yaml", keys))
    median = np.median(draws, axis=1)
    assert analysis["scores"]["median"] == pytest.approx(log_loss(y, median / median.sum(axis=1)[:, None]))
    assert analysis["convergence"][2]["score"] == pytest.approx(log_loss(y, draws[:, :3].mean(axis=1)))
    assert analysis["convergence"][0]["rse_mean"] == approximate_error_summary(
        draws.std(axis=1, ddof=1) / draws.mean(axis=1)
    )


def test_convergence_of_large_file_is_sampled_with_a_note(workspace, monkeypatch):
    monkeypatch.setattr(draw_statistics, "_MAX_PREFIX_VALUES", 1)
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "33")
    record = workspace.run_json("tta", write_oof_registry(workspace))
    score = record["parts"][0]["sources"][0]["convergence"][3]["score"]
    assert score == pytest.approx(roc_auc_score(Y[::2], DRAWS[::2, :4].mean(axis=1)))
    assert "300 evenly spaced rows" in " ".join(record["notes"])


def test_negative_draws_have_no_gmean_and_constant_draws_have_zero_spread(workspace):
    assert analyze_draws(workspace, write_oof_registry(workspace, DRAWS - 0.5))["scores"]["gmean"] is None
    registry = write_test_registry(workspace, np.repeat([[0.1], [0.0], [0.7]], 3, axis=1))
    analysis = analyze_draws(workspace, registry, "--budget", 6)
    assert (analysis["spread"], analysis["enough"]) == ({"std": 0, "iqr": 0, "range": 0}, 1)
    assert workspace.read_values("more_draws", "draw_budget.csv") == [2, 2, 2]
    assert "nan" not in workspace.run_successfully("tta", registry, "--budget", 6)


@pytest.mark.parametrize("budget", [1, 37, 5000])
def test_allocation_matches_greedy_heap_allocation(budget):
    rng = np.random.default_rng(budget)
    variance = rng.choice([0, 0.5, 0.5, 1, 7, 30.0], 50)
    draws = rng.integers(1, 9, 50)
    counts = draws.copy()
    heap = [(-reduction, row) for row, reduction in enumerate(variance / draws / (draws + 1))]
    heapq.heapify(heap)
    for _ in range(budget):
        row = heapq.heappop(heap)[1]
        counts[row] += 1
        heapq.heappush(heap, (-variance[row] / counts[row] / (counts[row] + 1), row))
    extra_draws = allocate_draws(variance, draws, budget)
    assert extra_draws.sum() == budget
    assert np.sum(variance / (draws + extra_draws)) == pytest.approx(np.sum(variance / counts), rel=1e-12)


@pytest.mark.parametrize("log_std_sigma", [0, 0.8])
def test_reported_budget_saving_matches_true_variances(workspace, log_std_sigma):
    rng = np.random.default_rng(5)
    std = rng.lognormal(0, log_std_sigma, 3000)
    registry = write_test_registry(workspace, rng.normal(0, std[:, None], (3000, 8)))
    reported = workspace.run_json("tta", registry, "--budget", 30_000, "-o", "more.csv")["budget"]["sources"]["a"]
    extra_draws = np.array(workspace.read_values("more_draws", "more.csv"))
    assert extra_draws.sum() == 30_000
    assert workspace.read_cells("id", "more.csv")[7] == "00007"
    actual_saving = 1 - np.sqrt(np.mean(std**2 / (8 + extra_draws)) / np.mean(std**2 / 18))
    assert actual_saving > (0.15 if log_std_sigma else -0.002)
    assert reported["saved"] == pytest.approx(actual_saving, abs=0.025)


def test_budget_is_allocated_per_source_within_its_segments(workspace):
    registry, _ = write_noisy_sources(workspace, row_count=100, source_count=2)
    segments = {name: {"rows": rows, "oof_rows": rows} for name, rows in (("x", [0, 40]), ("z", [40, 100]))}
    keys = {"segments": segments, "sources": {"s0": {}, "s1": {"segment": "z"}}}
    record = workspace.run_json("tta", workspace.write_file("r.yaml", registry | keys), "--budget", 500)
    assert record["budget"]["side"] == "test"
    s0_draws = workspace.read_values("more_draws_s0", "draw_budget.csv")
    s1_draws = workspace.read_values("more_draws_s1", "draw_budget.csv")
    assert (sum(s0_draws), sum(s1_draws), sum(s1_draws[:40])) == (500, 500, 0)
    assert sum(s0_draws[:40]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 0], "from 1 to"),
        (["--budget", 5, "-o", "oof.csv"], "also an input"),
        (["--budget", 5, "-o", "more.txt"], "must end in"),
        (["-o", "more.csv"], "add --budget"),
        (["--tolerance", "nan"], "tolerance"),
    ],
)
def test_invalid_arguments_are_rejected(workspace, arguments, message):
    assert message in workspace.run_expecting_error("tta", write_oof_registry(workspace), *arguments)


def test_registry_without_draws_error_shows_draws_key(workspace):
    workspace.write_source("a.csv", [1, 2])
    assert "draws: 0..10" in workspace.run_expecting_error("tta", workspace.write_file("r.yaml", "sources: [a.csv]"))


@pytest.mark.parametrize("width", [40, 80, 160])
def test_tables_fit_terminal_width_without_truncating_scores(workspace, width):
    lines = workspace.run_successfully(
        "tta", write_oof_registry(workspace), "--budget", 99, env={"COLUMNS": str(width)}
    ).splitlines()
    assert max(map(len, lines)) <= width
    assert f"{roc_auc_score(Y, np.median(DRAWS, axis=1)):.5f}" in "".join(lines)


@pytest.fixture
def analyze_with_cache(workspace, monkeypatch):
    """A function that runs `tta` with every file cached, and returns its analysis and whether draws were scanned."""
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")
    scan_draws = Mock(wraps=draw_statistics._scan_draws)
    monkeypatch.setattr(draw_statistics, "_scan_draws", scan_draws)

    def run_tta(registry, *arguments):
        time.sleep(0.03)  # a file with a very recent mtime is not cached
        scan_draws.reset_mock()
        return analyze_draws(workspace, registry, *arguments), scan_draws.called

    return run_tta


def test_statistics_are_cached_until_draws_or_reduction_change(workspace, analyze_with_cache):
    registry = write_oof_registry(workspace)
    first_analysis, _ = analyze_with_cache(registry)
    assert analyze_with_cache(registry) == (first_analysis, False)
    expected = analyze_draws(workspace, registry, "--tolerance", "0.5", "--no-cache")
    assert analyze_with_cache(registry, "--tolerance", "0.5") == (expected, False)
    keys = json.loads(registry.read_text())
    three_models = {"oof": keys["oof"] | {"models": 3}}
    for change in (
        three_models,
        three_models | {"reduce": {"models": "max"}},
        {"oof": keys["oof"] | {"draws": "0..5"}},
    ):
        workspace.write_file("registry.yaml", keys | change)
        assert analyze_with_cache(registry) == (analyze_draws(workspace, registry, "--no-cache"), True)
    assert analyze_with_cache(write_oof_registry(workspace, DRAWS**2)) == (
        analyze_draws(workspace, registry, "--no-cache"),
        True,
    )


def test_corrupt_cached_statistics_are_recomputed(workspace, analyze_with_cache):
    registry = write_oof_registry(workspace)
    first_analysis, _ = analyze_with_cache(registry)
    array_name = np.array("kurtosis").tobytes()
    [entry] = [path for path in (workspace.path.parent / "cache").iterdir() if array_name in path.read_bytes()]
    original_bytes = entry.read_bytes()
    # Corrupt the stream's header, an array's dtype, an array's name and a value. Arrow's padding is never read.
    for offset in (0, original_bytes.index(b"<f8"), original_bytes.index(array_name), len(original_bytes) // 2):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[offset] ^= 4
        entry.write_bytes(corrupt_bytes)
        assert analyze_with_cache(registry) == (first_analysis, True)
        assert entry.read_bytes() == original_bytes


@pytest.mark.parametrize("draw_count", [3, 10, 47])
def test_gmean_is_accurate_when_product_would_overflow(draw_count):
    draws = RNG.uniform(0.5, 2, (7, draw_count)) * np.array([1, 1e-29, 1e29, 1e-200, 1e200, 1, 1])[:, None]
    draws[5, 1] = 0
    draws[6, 1] = np.nan
    with np.errstate(all="ignore"):
        expected = stats.gmean(draws, axis=1, nan_policy="omit")
    assert_allclose(summarize_draws(draws[None], extended=True).gmean[0], expected, rtol=1e-12)
