"""Test predictions that are class labels, ranked lists, quantiles or run-length encoded masks."""

import csv
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, cohen_kappa_score, f1_score, mean_pinball_loss

from kensemble._utils.labels import infer_class_names, parse_quantile_levels
from kensemble.builtin.metrics import mapk
from kensemble.builtin.text_combiners import fusion, vote

ANIMALS = ["cat", "dog", "fox", "owl"]
LABELLED_REGISTRY = {"oof": "{name}_oof.csv", "test": "{name}.csv", "sources": ["a", "b", "c"], "labels": "y"}


def run_blend(workspace, *columns, options=(), combine="vote"):
    files = [workspace.write_source(f"{index}.csv", column) for index, column in enumerate(columns)]
    workspace.run_successfully("blend", *files, "--combine", combine, *options)
    return workspace.read_cells("t")


def read_cells_by_id(path):
    with open(path, newline="") as file:
        return dict(list(csv.reader(file))[1:])


def compute_average_precision(actual, predicted, k):
    hits = [rank for rank, item in enumerate(predicted[:k], 1) if item in actual and item not in predicted[: rank - 1]]
    return sum(count / rank for count, rank in enumerate(hits, 1)) / min(len(actual), k)


@pytest.mark.parametrize("class_count", [3, 200])
def test_vote_matches_counter_oracle(class_count):
    rng = np.random.default_rng(0)
    preds = rng.zipf(1.5, (6, 800)).clip(max=class_count).astype(str).astype(object)
    integer_weights = [1, 2, 3, 1, 3, 2]
    expected = []
    for cells in preds.T:
        votes = Counter()
        for source in sorted(range(6), key=lambda source: -integer_weights[source]):
            votes[cells[source]] += integer_weights[source]
        expected.append(votes.most_common(1)[0][0])
    assert vote(preds, np.array(integer_weights) / 10).tolist() == expected


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("0", ["1", "0"]),
        ("0.0", ["1.0", "0.0"]),
        ("0.5", ["1", "0"]),
        ("FALSE", ["TRUE", "FALSE"]),
        ("True", ["True", "False"]),
    ],
)
def test_equivalent_labels_are_merged_and_formatted_like_sample(workspace, sample, expected):
    options = ["--sample", workspace.write_source("sample.csv", [sample] * 2)]
    columns = ["0", "1"], ["1.0", "false"], ["TRUE", "0.000000000000000000e+00"]
    assert run_blend(workspace, *columns, options=options) == expected


def test_distinct_text_labels_are_preserved(workspace):
    labels = ["007", "7", "NA", "1.10", "1.1", "true", "half-true", '"a,b"', "é", ""]
    assert run_blend(workspace, ["x"] * 10, labels, labels) == [label.strip('"') for label in labels]
    assert (workspace.path / "submission.csv").read_bytes().endswith(b"\n9,\n")


def test_mismatched_cell_types_and_negative_weights_are_rejected(workspace):
    labels_path = workspace.write_source("words.csv", ["cat", "dog"])
    fractions_path = workspace.write_source("fractions.csv", [0.123456, 0.5])
    message = workspace.run_expecting_error("blend", labels_path, labels_path)
    assert "combine: vote" in message
    assert "fusion" in message
    assert "fractions.csv': it holds 0.123456" in workspace.run_expecting_error(
        "blend", labels_path, fractions_path, "--combine", "vote"
    )
    assert "negative" in workspace.run_expecting_error(
        "blend", labels_path, labels_path, "--combine", "vote", "--weights", "2,-1"
    )
    workspace.run_successfully("blend", fractions_path, fractions_path, "--combine", "{use: vote, fractions: true}")
    assert workspace.read_values() == [0.123456, 0.5]


def generate_lists(rng, shape):
    lists = [" ".join(rng.choice(list("abcdefg"), rng.integers(0, 5))) for _ in range(np.prod(shape))]
    return np.array(lists, object).reshape(shape)


@pytest.mark.parametrize(("k", "offset"), [(None, 0), (3, 60)])
def test_fusion_matches_rational_arithmetic(k, offset):
    preds = generate_lists(np.random.default_rng(1), (4, 600))
    weights = [1, 3, 2, 3]
    expected = []
    for cells in preds.T:
        scores = Counter()
        for source in (1, 3, 2, 0):
            items = cells[source].split()
            for item in dict.fromkeys(items):
                scores[item] += Fraction(weights[source], offset + 1 + items.index(item))
        max_length = max((cell.split().index(item) + 1 for cell in cells for item in cell.split()), default=0)
        expected.append(" ".join(item for item, _ in scores.most_common(k or max_length)))
    assert fusion(preds, np.array(weights, float), k=k, offset=offset).tolist() == expected


def test_mapk_matches_average_precision_oracle():
    y, pred = generate_lists(np.random.default_rng(2), (2, 500))
    row_scores = [
        compute_average_precision(set(actual.split()), predicted.split(), 3) if actual else 0
        for actual, predicted in zip(y, pred)
    ]
    assert mapk(y, pred, k=3) == pytest.approx(np.mean(row_scores))


@pytest.mark.parametrize("combine", ["vote", "fusion"])
def test_output_is_independent_of_block_size(workspace, monkeypatch, combine):
    columns = generate_lists(np.random.default_rng(3), (3, 700))
    single_block_cells = run_blend(workspace, *columns, combine=combine)
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "37")
    assert run_blend(workspace, *columns, combine=combine) == single_block_cells


def write_label_sources(workspace, names, format_label=str):
    """Write three sources of noisy labels; return the true labels, the predictions and their majority vote."""
    rng = np.random.default_rng(4)
    y = rng.choice(names, 300)
    preds = [np.where(rng.random(300) < accuracy, y, rng.choice(names, 300)) for accuracy in (0.4, 0.8, 0.5)]
    for name, pred in zip("abc", preds):
        workspace.write_table(f"{name}_oof.csv", id=range(300), y=y, t=list(map(format_label, pred)))
        workspace.write_source(f"{name}.csv", pred)
    return y, preds, [Counter(cells).most_common(1)[0][0] for cells in zip(*preds)]


def test_vote_scores_match_scikit_learn(workspace):
    y, preds, majority = write_label_sources(workspace, ANIMALS)
    for metric, expected in (("accuracy", accuracy_score(y, majority)), ("f1", f1_score(y, majority, average="macro"))):
        record = workspace.build(LABELLED_REGISTRY | {"metric": metric, "combine": "vote"})
        assert record["score"]["held_out"] == pytest.approx(expected)
    record = workspace.build(LABELLED_REGISTRY | {"metric": "accuracy", "combine": {"use": "best", "text": True}})
    assert record["score"]["held_out"] == pytest.approx(accuracy_score(y, preds[1]))
    assert workspace.read_cells("t") == list(preds[1])
    assert "needs numbers" in workspace.build_expecting_error(LABELLED_REGISTRY | {"metric": "rmse", "combine": "vote"})


def test_binary_f1_on_text_requires_positive_label(workspace):
    y, _, majority = write_label_sources(workspace, ["fraud", "ok"])
    registry = LABELLED_REGISTRY | {"metric": "f1", "combine": "vote"}
    assert "positive" in workspace.build_expecting_error(registry)
    assert "Did you mean 'fraud'" in workspace.build_expecting_error(
        registry | {"labels": {"columns": "y", "positive": "froud"}}
    )
    record = workspace.build(registry | {"labels": {"columns": "y", "positive": "fraud"}})
    assert record["score"]["held_out"] == pytest.approx(f1_score(y, majority, pos_label="fraud"))


@pytest.mark.parametrize(
    ("metric", "names", "oracle"),
    [("f1", [0, 1], f1_score), ("qwk", [1, 2, 3], lambda y, pred: cohen_kappa_score(y, pred, weights="quadratic"))],
)
def test_float_formatted_labels_score_as_integers(workspace, metric, names, oracle):
    y, _, majority = write_label_sources(workspace, names, float)
    record = workspace.build(LABELLED_REGISTRY | {"metric": metric, "combine": "vote"})
    assert record["score"]["held_out"] == pytest.approx(oracle(y, majority))


def test_argmax_and_topk_convert_probabilities_with_equal_mapk(workspace):
    rng = np.random.default_rng(5)
    y = rng.choice(ANIMALS[:3], 200)
    preds = rng.dirichlet(np.ones(4), (3, 200))
    for name, pred in zip("abc", preds):
        columns = {f"prob_{animal}": column for animal, column in zip(ANIMALS, pred.T)}
        workspace.write_table(f"{name}_oof.csv", id=range(200), y=y, **columns)
        workspace.write_table(f"{name}.csv", id=range(200), **columns)
    ranked = [[ANIMALS[index] for index in np.argsort(-row)] for row in preds.mean(axis=0)]
    workspace.write_source("sample.csv", ["dog"] * 200)
    unlabelled = {"sources": ["a.csv", "b.csv", "c.csv"], "sample": "sample.csv"}
    assert "topk" in workspace.build_expecting_error(unlabelled)
    workspace.build(unlabelled | {"postprocess": "argmax"})
    assert workspace.read_cells("t") == [row[0] for row in ranked]

    expected = np.mean([compute_average_precision({actual}, row, 2) for actual, row in zip(y, ranked)])
    record = workspace.build(LABELLED_REGISTRY | {"metric": {"use": "mapk", "k": 2}})
    assert record["score"]["held_out"] == pytest.approx(expected)
    registry = LABELLED_REGISTRY | {"metric": "mapk", "sample": "sample.csv", "postprocess": {"use": "topk", "k": 2}}
    assert workspace.build(registry)["score"]["held_out"] == pytest.approx(expected)
    assert workspace.read_cells("t") == [" ".join(row[:2]) for row in ranked]
    assert workspace.build(registry | {"combine": "greedy"})["score"]["in_sample"] > 0.25

    for name in "abc":
        workspace.write_table(f"{name}_oof.csv", id=range(200), y=y, t=[" ".join(row[:2]) for row in ranked])
        workspace.write_source(f"{name}.csv", ["cat dog"])
    record = workspace.build(LABELLED_REGISTRY | {"metric": "mapk", "combine": "fusion"})
    assert record["score"]["held_out"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("columns", "observed_labels", "expected"),
    [
        (["prob_cat", "prob_cow"], ["cat"], ("cat", "cow")),
        (["Class_1", "Class_2"], ["Class_1"], ("Class_1", "Class_2")),
        (["p1", "p2", "p11"], ["1"], ("1", "2", "11")),
        (["bobcat", "bobwhite"], ["cat"], ("bobcat", "bobwhite")),
    ],
)
def test_class_names_are_inferred_from_columns(columns, observed_labels, expected):
    assert infer_class_names(columns, observed_labels) == expected


def test_quantile_levels_must_surround_median():
    assert parse_quantile_levels(["v_90", "v_10", "v_50"]) == [0.9, 0.1, 0.5]
    assert parse_quantile_levels(["q0.025", "q0.975"]) == [0.025, 0.975]
    for names in (["c1", "c2", "c3"], ["0", "1"], [f"c{index}" for index in range(1, 100)], ["a10", "b90"]):
        assert parse_quantile_levels(names) is None


@pytest.mark.parametrize("names", [("q10", "q50", "q90"), ("low", "mid", "high")])
def test_crossed_quantiles_are_sorted_or_rejected(workspace, names):
    preds = np.sort(np.random.default_rng(6).normal(size=(2, 60, 3)), axis=2)
    for name, pred in zip("ab", preds):
        workspace.write_table(f"{name}.csv", id=range(60), **dict(zip(names, pred.T)))
    registry = {"sources": {"a.csv": 2, "b.csv": -1}}
    crossed = 2 * preds[0] - preds[1]
    if "low" in names:
        assert "crossed_quantiles" in workspace.build_expecting_error(registry)
        registry["skip_checks"] = ["crossed_quantiles"]
    assert any("crossed" in line for line in workspace.build(registry)["notes"])
    expected = np.sort(crossed, axis=1) if "q10" in names else crossed
    np.testing.assert_allclose(np.transpose([workspace.read_values(name) for name in names]), expected)
    workspace.build(registry | {"postprocess": {"use": "ordered", "rising": names[::-1]}})
    np.testing.assert_allclose(
        np.transpose([workspace.read_values(name) for name in names[::-1]]), np.sort(crossed, axis=1)
    )


def test_pinball_scores_every_quantile_against_one_label_column(workspace):
    rng = np.random.default_rng(7)
    levels = [0.1, 0.5, 0.9]
    y = rng.normal(size=80)
    pred = rng.normal(size=(80, 3))
    for name in "abc":
        workspace.write_table(f"{name}_oof.csv", id=range(80), y=y, **dict(zip(("q10", "q50", "q90"), pred.T)))
        workspace.write_table(f"{name}.csv", id=range(80), **dict(zip(("q10", "q50", "q90"), pred.T)))
    record = workspace.build(
        LABELLED_REGISTRY | {"metric": {"use": "pinball", "quantile": levels}, "postprocess": "ordered"}
    )
    losses = [mean_pinball_loss(y, column, alpha=level) for column, level in zip(np.sort(pred, axis=1).T, levels)]
    assert record["score"]["held_out"] == pytest.approx(np.mean(losses))


def test_mask_vote_takes_pixelwise_majority(workspace, project_directory):
    def encode_mask(mask):
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        return " ".join(f"{start + 1} {stop - start}" for start, stop in runs)

    y, *masks = np.random.default_rng(8).random((4, 40, 30)) < np.linspace(0, 0.8, 40)[:, None]
    for name, source_masks in zip("abc", masks):
        workspace.write_table(
            f"{name}_oof.csv", id=range(40), y=list(map(encode_mask, y)), t=list(map(encode_mask, source_masks))
        )
        workspace.write_source(f"{name}.csv", list(map(encode_mask, source_masks)))
    registry = LABELLED_REGISTRY | {
        "plugins": str(project_directory / "plugins/rle_masks.py"),
        "metric": "dice",
        "combine": "mask_vote",
    }
    record = workspace.build(registry)
    majority = np.sum(masks, axis=0) >= 2
    assert workspace.read_cells("t") == list(map(encode_mask, majority))
    scores = [f1_score(actual, predicted, zero_division=1) for actual, predicted in zip(y, majority)]
    assert record["score"]["held_out"] == pytest.approx(np.mean(scores))
    workspace.write_source("b.csv", ["1 2 3"] * 40)
    assert "source 'b': '1 2 3' is not pairs" in workspace.build_expecting_error(registry)


def test_mlwave_votes_match_published_files(workspace, real_data_directory):
    source_directory = real_data_directory / "mlwave/sub"
    expected_directory = real_data_directory / "mlwave/expected"
    workspace.run_successfully("blend", *sorted(source_directory.glob("method*")), "--combine", "vote")
    assert read_cells_by_id("submission.csv") == read_cells_by_id(expected_directory / "kaggle_vote.csv")
    workspace.run_successfully(
        "blend", *sorted(source_directory.glob("_w*")), "--combine", "vote", "--weights", "2,2,3"
    )
    assert read_cells_by_id("submission.csv") == read_cells_by_id(expected_directory / "kaggle_vote_weighted.csv")


@pytest.mark.parametrize(
    "pair", [("r_writecsv_bare_labels", "r_writecsv_quoted_labels"), ("truefalse_sorted", "truefalse_shuffled")]
)
def test_vote_on_real_label_formats_follows_larger_weight(workspace, real_data_directory, pair):
    files = [real_data_directory / f"formats/{name}.csv" for name in pair]
    workspace.run_successfully("blend", *files, "--combine", "vote", "--weights", "1,2")
    assert read_cells_by_id("submission.csv") == read_cells_by_id(files[1]) != read_cells_by_id(files[0])


def test_fusion_of_real_lists_keeps_top_items(workspace, real_data_directory):
    files = [real_data_directory / f"formats/map5_{name}.csv" for name in "ab"]
    workspace.run_successfully("blend", *files, "--combine", "fusion", "--weights", "2,1")
    first, second = map(read_cells_by_id, files)
    for image, cell in read_cells_by_id("submission.csv").items():
        assert len(set(cell.split())) == 5
        assert set(cell.split()) <= {*first[image].split(), *second[image].split()}
        assert {first[image].split()[0], second[image].split()[0]} <= set(cell.split())
