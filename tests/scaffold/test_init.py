"""Test `kensemble init`, which drafts a registry from a directory of predictions."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml
from jsonschema import Draft7Validator
from scipy.special import logit, softmax
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score, root_mean_squared_error

MODELS = ("lgbm", "xgb", "cat_v2")
ROW_COUNT = 240
TEST_ROW_COUNT = 50


class Competition:
    """Three models' predictions, saved under data/ in the layout that a test chooses."""

    def __init__(self, workspace, regression=False, models=MODELS):
        rng = np.random.default_rng(0)
        self.workspace = workspace
        self.models = models
        self.ids = np.arange(ROW_COUNT)
        self.test_ids = np.arange(1000, 1000 + TEST_ROW_COUNT)
        self.y = rng.normal(size=ROW_COUNT) if regression else rng.integers(0, 2, ROW_COUNT)
        self.oof = 1 / (1 + np.exp(0.5 - self.y - rng.normal(size=(3, ROW_COUNT)) * 0.7))
        self.test = rng.random((3, TEST_ROW_COUNT))
        self.fold = np.arange(ROW_COUNT) % 4

    def iter_models(self):
        return zip(self.models, self.oof, self.test)

    def save(self, name, array=None, **columns):
        path = self.workspace.path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if array is not None:
            np.save(path, array)
        elif name.endswith(".parquet"):
            pd.DataFrame(columns).to_parquet(path)
        else:
            pd.DataFrame(columns).to_csv(path, index=False)

    def save_inputs(self, label="target"):
        noise = np.random.default_rng(1).random((2, ROW_COUNT))
        self.save("train.csv", id=self.ids, age=noise[0], size=noise[1], **{label: self.y})
        self.save("test.csv", id=self.test_ids, age=noise[0, :TEST_ROW_COUNT], size=noise[1, :TEST_ROW_COUNT])
        self.save("sample_submission.csv", id=self.test_ids, **{label: 0.5})

    def save_pairs(self, oof_path, test_path):
        for number, (name, oof, test) in enumerate(self.iter_models()):
            order = np.random.default_rng(number).permutation(ROW_COUNT)
            self.save(oof_path.format(name, number), id=self.ids[order], target=self.y[order], pred=oof[order])
            self.save(test_path.format(name, number), id=self.test_ids, target=test)

    def assert_draft_blends_models(self, score=roc_auc_score, column="target"):
        """Assert that the mean of the drafted sources is that of the three models, on OOF and test rows."""
        registry = run_init(self.workspace)
        record = self.workspace.build(registry | {"combine": "mean"})
        np.testing.assert_allclose(self.workspace.read_values(column), self.test.mean(axis=0))
        assert record["score"]["held_out"] == pytest.approx(score(self.y, self.oof.mean(axis=0)))
        return registry


def run_init(workspace, *options, **runner_options):
    workspace.run_successfully("init", "data", "-o", "draft.yaml", *options, **runner_options)
    text = (workspace.path / "draft.yaml").read_text(encoding="utf-8")
    print(text)  # shown if the test fails
    return yaml.safe_load(text)


def compare_mean(workspace, registry="draft.yaml"):
    """Return the held-out score of the mean of the registry's sources."""
    rows = workspace.run_json("compare", registry, "--only", "mean")["rows"]
    return next(row["held_out"] for row in rows if row["name"] == "mean")


def find_exclusion_reason(workspace, path):
    """Return the comment of the draft that says why `path` is not used."""
    lines = (workspace.path / "draft.yaml").read_text().splitlines()
    return next(line for line in lines if line.startswith("# Left out") and path in line)


@pytest.fixture
def competition(workspace):
    return Competition(workspace)


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize(
    ("oof", "test"),
    [
        ("{}/oof.csv", "{}/submission.csv"),
        ("runs/{}/out/valid.csv", "runs/{}/out/test.csv"),
        ("{}/train.csv", "{}/test.csv"),
        ("oof_{}.csv", "sub_{}.csv"),
        ("{}_oof.parquet", "{}_preds.parquet"),
        ("oof/{}.csv.gz", "submissions/{}.csv"),
        ("train_{}.csv", "test_{}.csv"),
        ("{0}/{0}_oof_preds.csv", "{0}/{0}_test_preds.csv"),
        ("OOF_{0}_cv0.9{1}1.csv", "Submission_{0}_lb0.8{1}.csv"),
        ("first/{}.csv", "second/{}.csv"),
        ("oof_{1}.csv", "submission_{1}.csv"),
    ],
)
def test_draft_blends_models_in_each_directory_layout(competition, oof, test, with_data):
    competition.save_pairs(oof, test)
    if with_data:
        competition.save_inputs()
    competition.assert_draft_blends_models()


def test_source_names_and_templates_are_minimal(competition):
    competition.save_pairs("oof/oof_{}.csv", "sub/submission_{}.csv")
    registry = competition.assert_draft_blends_models()
    assert registry["sources"] == sorted(MODELS)
    assert (registry["root"], registry["test"]) == ("data", "sub/submission_{name}.csv")
    first = (competition.workspace.path / "draft.yaml").read_text().splitlines()[0]
    schema = (competition.workspace.path / first.removeprefix("# yaml-language-server: $schema=")).read_text()
    Draft7Validator(json.loads(schema)).validate(registry)


@pytest.mark.parametrize("models", [("a b", "x, y #1", "it's {é}"), ("007", "no", "0.810"), ("m[1]", "@b", "null")])
def test_source_names_with_special_characters(workspace, models):
    competition = Competition(workspace, models=models)
    competition.save_pairs("{}/oof.csv", "{}/sub.csv")
    assert set(competition.assert_draft_blends_models()["sources"]) == set(models)


def test_unrelated_files_are_excluded(competition, workspace):
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    competition.save_inputs()
    for name in MODELS:
        competition.save(f"importance_{name}.csv", feature=list("abcdef"), gain=np.linspace(0.1, 0.9, 6))
    competition.save("sub_blend.csv", id=competition.test_ids, target=competition.test[0])
    competition.save("oof_debug.csv", id=[0, 1], target=[0, 1], pred=[0.5, 0.7])
    competition.save(".ipynb_checkpoints/oof_lgbm.csv", id=[0, 1], pred=[0.5, 0.7])
    competition.save("oof_lgbm.npy", competition.oof[0])
    competition.save("embeddings.npy", np.zeros((7, 9, 2, 2)))
    for name, content in {"empty.csv": b"", "notes.txt": b"hi", "w.zip": b"PK", "model.pkl": b"\x80"}.items():
        workspace.write_file(f"data/{name}", content)
    assert len(competition.assert_draft_blends_models()["sources"]) == 3
    text = (workspace.path / "draft.yaml").read_text()
    assert all(name in text for name in ("sub_blend.csv", "oof_debug.csv", "empty.csv"))


@pytest.mark.parametrize("labels", ["train.csv", "y_train.npy"])
def test_npy_files_are_drafted_as_sources(competition, labels):
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.npy", oof)
        competition.save(f"pred_{name}.npy", np.stack([test - 0.1, test + 0.1]))
    competition.save_inputs()
    if labels != "train.csv":
        (competition.workspace.path / "data/train.csv").unlink()
        competition.save(labels, competition.y)
    assert competition.assert_draft_blends_models()["labels"]["path"] == labels


def test_folds_beside_arrays_are_joined_by_id(competition, workspace):
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.npy", oof)
        competition.save(f"test_{name}.npy", test)
    competition.save_inputs()
    competition.save("folds.csv", id=competition.ids, kfold=competition.fold)
    registry = run_init(workspace)
    scores = []
    for order in (competition.ids, np.random.default_rng(0).permutation(ROW_COUNT)):
        competition.save("folds.csv", id=competition.ids[order], kfold=competition.fold[order])
        scores.append(workspace.build(registry | {"combine": "greedy"})["score"]["held_out"])
    assert registry["cv"] == {"path": "folds.csv", "column": "kfold"}
    assert scores[0] == scores[1]


def test_arrays_of_both_classes(competition):
    for name, oof, test in competition.iter_models():
        competition.save(f"{name}_oof.npy", np.c_[1 - oof, oof])
        competition.save(f"{name}_test.npy", np.c_[1 - test, test])
    competition.save_inputs()
    competition.assert_draft_blends_models()


@pytest.mark.parametrize("fold", ["_fold{}", "_{}", "/fold_{}/preds"])
def test_one_file_per_fold(competition, fold):
    for name, oof, test in competition.iter_models():
        for number, shift in enumerate((-0.2, -0.1, 0.1, 0.2)):
            rows = competition.fold == number
            suffix = fold.format(number)
            competition.save(
                f"oof_{name}{suffix}.csv",
                id=competition.ids[rows],
                target=competition.y[rows],
                p=oof[rows],
                fold=number,
            )
            competition.save(f"test_{name}{suffix}.csv", id=competition.test_ids, target=test + shift)
    assert competition.assert_draft_blends_models()["cv"] == {"column": "fold"}


def test_numbered_columns_are_drafted_as_draws(competition):
    for name, oof, test in competition.iter_models():
        competition.save(
            f"{name}/oof.csv", id=competition.ids, target=competition.y, **{"0": oof - 0.01, "1": oof + 0.01}
        )
        competition.save(f"{name}/test.csv", id=competition.test_ids, **{f"tta{n}": test + n - 2.5 for n in range(6)})
    registry = competition.assert_draft_blends_models()
    assert (registry["oof"]["draws"], registry["test"]["models"]) == ("0..1", 3)


def test_oof_prediction_column_with_the_label_name(competition):
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, Exited=oof)
        competition.save(f"sub_{name}.csv", id=competition.test_ids, Exited=test)
    competition.save_inputs("Exited")
    competition.assert_draft_blends_models(column="Exited")


def test_one_column_per_model(competition):
    competition.save(
        "oof.csv",
        id=competition.ids,
        target=competition.y,
        **{f"oof_{n}": oof for n, oof, _ in competition.iter_models()},
    )
    competition.save(
        "test_preds.csv", id=competition.test_ids, **{f"pred_{n}": test for n, _, test in competition.iter_models()}
    )
    competition.save_inputs()
    assert list(competition.assert_draft_blends_models()["sources"]) == list(MODELS)


def test_logits_of_classes_are_not_draws(competition, workspace):
    rng = np.random.default_rng(3)
    y = rng.integers(0, 3, ROW_COUNT)
    logits = rng.normal(size=(3, ROW_COUNT, 3)) + 2 * np.eye(3)[y]
    for name, values in zip(MODELS, logits):
        competition.save(
            f"oof_{name}.csv", id=competition.ids, label=y, **{f"pred_{k}": values[:, k] for k in range(3)}
        )
        competition.save(f"test_{name}.csv", id=[7, 8], **{f"pred_{k}": values[:2, k] for k in range(3)})
    score = workspace.build(run_init(workspace) | {"combine": "mean"})["score"]["held_out"]
    assert score == pytest.approx(log_loss(y, softmax(logits, axis=2).mean(axis=0)))


def test_shuffled_index_is_not_read_as_row_numbers(competition, workspace):
    competition.save_inputs()
    for name, oof, test in competition.iter_models():
        pd.DataFrame({"pred": oof})[::-1].to_csv(workspace.path / f"data/oof_{name}.csv")
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    assert "first column has no name" in workspace.build_expecting_error(run_init(workspace))


@pytest.mark.parametrize("form", ["no ids", "row numbers", "another name"])
def test_oof_files_without_the_test_files_id(competition, workspace, form):
    for name, oof, test in competition.iter_models():
        frame = pd.DataFrame({"target": competition.y, "pred": oof})
        frame.index.name = "row_id" if form == "another name" else None
        frame.to_csv(workspace.write_file(f"data/oof_{name}.csv", ""), index=form != "no ids")
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    competition.assert_draft_blends_models()


def test_fractional_label_is_identified_by_its_repeated_values(workspace):
    competition = Competition(workspace, regression=True)
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, a=competition.y, **{name: oof})
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    assert competition.assert_draft_blends_models(root_mean_squared_error)["labels"] == {"columns": "a"}


def test_ambiguous_prediction_column_is_marked_or_prompted(workspace):
    competition = Competition(workspace, regression=True)
    competition.save("oof.csv", id=competition.ids, a=competition.y, b=competition.oof[0])
    competition.save("sub.csv", id=competition.test_ids, target=competition.test[0])
    competition.save("sample_submission.csv", id=competition.test_ids, target=0)
    registry = run_init(workspace)
    assert "CHOOSE_ONE" in workspace.build_expecting_error(registry | {"labels": "a", "metric": "rmse"})
    assert "# CHECK: Which column" in (workspace.path / "draft.yaml").read_text()
    (workspace.path / "draft.yaml").unlink()
    run_init(workspace, "--ask", input="c\nb\nmae\n")
    assert "CHECK" not in (workspace.path / "draft.yaml").read_text()
    score = workspace.run_json("build", "draft.yaml")["score"]
    assert score["metric"] == "mae" and score["in_sample"] <= np.abs(competition.y - competition.oof[0]).mean() + 1e-9


@pytest.mark.parametrize("has_log_labels", [False, True])
def test_logarithms_are_inverted(workspace, has_log_labels):
    competition = Competition(workspace, regression=True)
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, pred=oof + 10)
        competition.save(f"sub_{name}.csv", id=competition.test_ids, price=test + 10)
    competition.save(
        "train.csv", id=competition.ids, price=competition.y + 10 if has_log_labels else np.expm1(competition.y + 10)
    )
    competition.save("sample_submission.csv", id=competition.test_ids, price=30_000)
    workspace.build(run_init(workspace) | {"combine": "mean"})
    logs = competition.test.mean(axis=0, keepdims=True) if has_log_labels else competition.test
    np.testing.assert_allclose(workspace.read_values("price"), np.expm1(logs + 10).mean(axis=0))


def test_placeholder_beside_test_predictions_is_not_blended(competition):
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    competition.save_inputs()
    for name, _, test in competition.iter_models():
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=0.5, score=test)
    competition.assert_draft_blends_models()


def test_text_labels_and_groups(competition):
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, score=oof)
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    competition.save(
        "train.csv", id=competition.ids, patient_id=competition.ids // 3, status=np.where(competition.y, "fraud", "ok")
    )
    registry = competition.assert_draft_blends_models()
    assert (registry["labels"]["positive"], registry["cv"]["group"]) == ("fraud", "patient_id")


@pytest.mark.parametrize("sample", ["probabilities", "label", "list"])
def test_class_probability_columns_are_drafted(competition, workspace, sample):
    rng = np.random.default_rng(2)
    classes = np.array(["cat", "dog", "fox"])
    y = rng.choice(classes, ROW_COUNT)
    oof = 0.8 * rng.dirichlet([1] * 3, (3, ROW_COUNT)) + 0.2 * (y[:, None] == classes)
    test = rng.dirichlet([1] * 3, (3, TEST_ROW_COUNT))
    for name, oof_values, test_values in zip(MODELS, oof, test):
        competition.save(
            f"oof_{name}.csv", id=competition.ids, **{f"prob_{c}": p for c, p in zip(classes, oof_values.T)}
        )
        competition.save(
            f"test_{name}.csv", id=competition.test_ids, **{f"prob_{c}": p for c, p in zip(classes, test_values.T)}
        )
    competition.save("train.csv", id=competition.ids, age=rng.random(ROW_COUNT), animal=y)
    cells = {"probabilities": dict.fromkeys(classes, 0.3), "label": {"animal": "cat"}, "list": {"animal": "cat dog"}}
    competition.save("sample_submission.csv", id=competition.test_ids, **cells[sample])
    score = workspace.build(run_init(workspace) | {"combine": "mean"})["score"]["held_out"]
    ranked = classes[np.argsort(-test.mean(axis=0), axis=1)]
    if sample == "probabilities":
        assert score == pytest.approx(log_loss(y, oof.mean(axis=0)))
    elif sample == "label":
        assert score == pytest.approx(accuracy_score(y, classes[oof.mean(axis=0).argmax(axis=1)]))
        assert workspace.read_cells("animal") == list(ranked[:, 0])
    else:
        assert workspace.read_cells("animal") == [" ".join(row[:2]) for row in ranked]


def test_test_files_without_oof_files(competition, workspace):
    for name, test in zip(("0.812.csv", "public/best one.csv", "submission.csv"), competition.test):
        competition.save(name, id=competition.test_ids, target=test)
    competition.save_inputs()
    competition.save("test.csv", id=competition.test_ids, only_feature=competition.test[0])
    run_init(workspace)
    workspace.run_successfully("build", "draft.yaml")
    np.testing.assert_allclose(workspace.read_values("target", "blend.csv"), competition.test.mean(axis=0))


def test_submitted_labels_are_voted_on(competition, workspace):
    for name, _, test in competition.iter_models():
        competition.save(f"{name}.csv", id=competition.test_ids, Transported=test > 0.5)
    workspace.build(run_init(workspace))
    assert workspace.read_cells("Transported") == [str(votes >= 2) for votes in (competition.test > 0.5).sum(axis=0)]


def test_long_files_are_read_in_part(workspace):
    rows = "".join(f"{row},0.{row % 997}\n" for row in range(400_000))
    for name in "ab":
        workspace.write_file(f"data/{name}.csv", f"id,t\n{rows}a,line,that,no,reader,accepts\n".encode())
    assert run_init(workspace)["sources"] == ["a.csv", "b.csv"]


def test_teammates_directories_in_different_layouts(competition):
    competition.save_inputs()
    lgbm, xgb, cat = competition.oof
    competition.save("ana/oof_gbm.csv", id=competition.ids[::-1], y_true=competition.y[::-1], y_pred=lgbm[::-1])
    competition.save("ana/sub_gbm.csv", id=competition.test_ids, target=competition.test[0])
    competition.save("ben/exp01/gbm/oof.npy", np.c_[1 - xgb, xgb])
    competition.save("ben/exp01/gbm/submission.csv", id=competition.test_ids, target=competition.test[1])
    competition.save("cho/stage1/gbm.parquet", ID=competition.ids, fold=competition.fold, score=cat)
    competition.save("cho/final/gbm.parquet", ID=competition.test_ids, score=competition.test[2])
    assert list(competition.assert_draft_blends_models()["sources"]) == ["ana", "ben", "cho"]


def test_logits_of_one_source_get_a_sigmoid(competition):
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    competition.save("oof_xgb.csv", id=competition.ids, target=competition.y, logit=logit(competition.oof[1]))
    competition.save("sub_xgb.csv", id=competition.test_ids, target=logit(competition.test[1]))
    assert competition.assert_draft_blends_models()["sources"]["xgb"]["normalize"] == "sigmoid"


@pytest.mark.parametrize("has_test_files", [False, True])
def test_score_and_importance_tables_are_not_test_files(competition, workspace, has_test_files):
    rng = np.random.default_rng(0)
    for name, oof, test in competition.iter_models():
        competition.save(f"{name}/oof.csv", id=competition.ids, target=competition.y, pred=oof)
        competition.save(f"{name}/test_scores.csv", fold=range(5), auc=rng.random(5))
        competition.save(f"{name}/metrics.csv", metric=["auc", "f1"], value=rng.random(2))
        competition.save(f"{name}/history.csv", epoch=range(80), train_loss=rng.random(80), val_loss=rng.random(80))
        competition.save(f"{name}/importance.csv", feature=[f"f{index}" for index in range(99)], gain=rng.random(99))
        competition.save(f"{name}/importance.npy", rng.random(99))
        if has_test_files:
            competition.save(f"{name}/output.csv", id=competition.test_ids, target=test)
    assert run_init(workspace).get("test") == ("{name}/output.csv" if has_test_files else None)
    assert compare_mean(workspace) == pytest.approx(roc_auc_score(competition.y, competition.oof.mean(axis=0)))


@pytest.mark.parametrize("model_count", [1, 3])
@pytest.mark.parametrize("label_path", [None, "train.csv"])
def test_predicted_class_is_not_the_label(competition, workspace, model_count, label_path):
    if label_path:
        competition.save(label_path, id=competition.ids, churned=competition.y)
    labels = {} if label_path else {"churned": competition.y}
    for name, oof in zip(MODELS[:model_count], competition.oof):
        competition.save(f"oof_{name}.csv", id=competition.ids, label=(oof > 0.5).astype(int), prob=oof, **labels)
    assert run_init(workspace)["labels"]["columns"] == "churned"


@pytest.mark.parametrize("columns", [("prediction_label", "prediction_score"), ("label", "confidence")])
@pytest.mark.parametrize("confidence_count", [1, 3])
def test_confidence_is_not_a_probability_of_class_1(competition, workspace, columns, confidence_count):
    competition.save_inputs()
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    for name, oof, test in list(competition.iter_models())[:confidence_count]:
        for prefix, ids, values in [("oof", competition.ids, oof), ("sub", competition.test_ids, test)]:
            cells = [(values > 0.5).astype(int), np.maximum(values, 1 - values)]
            competition.save(f"{prefix}_{name}.csv", id=ids, **dict(zip(columns, cells)))
    registry = run_init(workspace)
    workspace.run_successfully("build", "draft.yaml")
    if confidence_count == 1:
        assert list(registry["sources"]) == ["cat_v2", "xgb"]
    else:
        assert workspace.read_values("target") == list((competition.test > 0.5).sum(axis=0) >= 2)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("shuffled", "chance"), ("reversed", "chance"), ("in sample", "perfectly"), ("label copy", "classes")],
)
def test_source_with_an_implausible_score_is_excluded(competition, workspace, fault, reason):
    rng = np.random.default_rng(5)
    competition.save_inputs()
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    values = {
        "shuffled": rng.permutation(competition.oof[0]),
        "reversed": 1 - competition.oof[0],
        "in sample": 0.9 * competition.y + 0.1 * rng.random(ROW_COUNT),
        "label copy": competition.y,
    }
    competition.save("oof_bad.csv", id=competition.ids, pred=values[fault])
    competition.save("sub_bad.csv", id=competition.test_ids, target=competition.test[0])
    competition.assert_draft_blends_models()
    assert reason in find_exclusion_reason(workspace, "oof_bad.csv")


def test_labels_that_no_source_predicts_are_marked(competition, workspace):
    competition.save("train.csv", target=np.random.default_rng(5).permutation(competition.y))
    for name, oof, _ in competition.iter_models():
        competition.save(f"oof_{name}.npy", oof)
    assert "No source scores better than chance" in workspace.run_json("init", "data")["doubts"][0]


def test_sources_that_are_all_perfect_are_kept_and_marked(competition, workspace):
    for name, oof, _ in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, target=competition.y, pred=(competition.y + oof) / 2)
    record = workspace.run_json("init", "data")
    assert record["sources"] == sorted(MODELS)
    assert "perfect" in record["doubts"][0]


def test_probabilities_are_preferred_to_submitted_labels(competition):
    competition.save_inputs()
    for name, oof, test in competition.iter_models():
        competition.save(f"{name}/oof.npy", oof)
        competition.save(f"{name}/submission.csv", id=competition.test_ids, target=(test > 0.5).astype(int))
        competition.save(f"{name}/test_proba.npy", test)
    assert competition.assert_draft_blends_models()["test"] == "{name}/test_proba.npy"


def test_test_files_in_other_units_are_marked_and_not_paired(workspace):
    competition = Competition(workspace, regression=True)
    for name, oof, test in competition.iter_models():
        competition.save(f"oof_{name}.csv", id=competition.ids, target=competition.y + 10, pred=oof + 10)
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=np.expm1(test + 10))
    record = workspace.run_json("init", "data")
    assert record["commands"] == ["compare"]
    assert "same units" in record["doubts"][0]


def test_unpaired_files_in_one_directory_are_not_paired_with_each_other(competition):
    competition.save_pairs("out/oof_{}.csv", "out/sub_{}.csv")
    competition.save("out/oof_knn.csv", id=competition.ids, target=competition.y, pred=competition.oof[0] ** 2)
    competition.save("out/sub_blend.csv", id=competition.test_ids, target=competition.test[0])
    competition.assert_draft_blends_models()


@pytest.mark.parametrize(
    "form", ["blank first fold", "extra rows", "repeats", "repeats as folds", "no ids", "other ids"]
)
def test_irregular_oof_files_are_drafted(competition, workspace, form):
    competition.save_inputs()
    is_scored = competition.ids >= (60 if form == "blank first fold" else 0)
    for name, oof, test in competition.iter_models():
        frame = pd.DataFrame({"id": competition.ids, "pred": np.where(is_scored, oof, np.nan)})
        if form == "extra rows" and name != "xgb":
            frame = pd.concat([frame, frame[:30].assign(id=competition.ids[:30] + 5000)])
        elif form.startswith("repeats"):
            frame = pd.concat(frame.assign(pred=oof * factor) for factor in (0.99, 1.01))
            frame.insert(1, "repeat" if form == "repeats" else "fold", np.repeat([0, 1], ROW_COUNT))
        elif form == "no ids":
            frame = frame.drop(columns="id").assign(fold=competition.fold)
        elif form == "other ids":
            frame = pd.DataFrame({"week": frame.id // 4, "store": frame.id % 4, "y_true": competition.y, "y_pred": oof})
        competition.save(f"oof_{name}.csv", **frame)
        competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    score = workspace.build(run_init(workspace) | {"combine": "mean"})["score"]["held_out"]
    assert score == pytest.approx(roc_auc_score(competition.y[is_scored], competition.oof.mean(axis=0)[is_scored]))
    np.testing.assert_allclose(workspace.read_values("target"), competition.test.mean(axis=0))


@pytest.mark.parametrize("test_layout", ["columns", "files"])
def test_model_columns_without_a_prefix(competition, test_layout):
    competition.save("oof.csv", id=competition.ids, target=competition.y, **dict(zip(MODELS, competition.oof)))
    competition.save("sub_blend.csv", id=competition.test_ids, target=competition.test[0])
    if test_layout == "columns":
        competition.save("test_preds.csv", id=competition.test_ids, **dict(zip(MODELS, competition.test)))
    else:
        for name, _, test in competition.iter_models():
            competition.save(f"sub_{name}.csv", id=competition.test_ids, target=test)
    assert competition.assert_draft_blends_models()["oof"] == {"path": "oof.csv", "columns": "{name}"}


@pytest.mark.parametrize(
    ("predicted_class", "template"), [("predict", "{}"), (".pred_class", ".pred_{}"), ("label", "prediction_{}")]
)
def test_class_columns_beside_a_predicted_class(competition, workspace, predicted_class, template):
    rng = np.random.default_rng(2)
    classes = np.array(["Not Remote", "On site", "Part-time"])
    codes = rng.integers(0, 3, ROW_COUNT)
    probabilities = softmax(rng.normal(size=(3, ROW_COUNT, 3)) + 2 * np.eye(3)[codes], axis=2)
    competition.save("train.csv", id=competition.ids, age=rng.random(ROW_COUNT), contract=classes[codes])
    competition.save("sample_submission.csv", id=competition.ids + 1000, contract="On site")
    for name, values in zip(MODELS, probabilities):
        columns = {predicted_class: classes[values.argmax(axis=1)]}
        columns |= {template.format(re.sub("[ -]", ".", label)): column for label, column in zip(classes, values.T)}
        competition.save(f"{name}_oof.csv", id=competition.ids, **columns)
        competition.save(f"{name}_test.csv", id=competition.ids + 1000, **columns)
    expected = classes[probabilities.mean(axis=0).argmax(axis=1)]
    score = workspace.build(run_init(workspace) | {"combine": "mean"})["score"]["held_out"]
    assert score == pytest.approx(accuracy_score(classes[codes], expected))
    assert workspace.read_cells("contract") == list(expected)


@pytest.mark.parametrize("class_names", [("low", "medium", "high"), (1, 2, 0)])
def test_array_columns_are_reordered_to_match_the_classes(competition, workspace, class_names):
    rng = np.random.default_rng(2)
    classes = np.array(class_names).astype(str)
    codes = rng.integers(0, 3, ROW_COUNT)
    probabilities = softmax(rng.normal(size=(3, ROW_COUNT, 3)) + 2 * np.eye(3)[codes], axis=2)
    competition.save("train.csv", id=competition.ids, risk=classes[codes])
    competition.save("sample_submission.csv", id=competition.test_ids, risk=classes[0])
    for name, values in zip(MODELS, probabilities):
        competition.save(f"oof_{name}.npy", values)
        competition.save(f"test_{name}.npy", values[:TEST_ROW_COUNT])
    workspace.build(run_init(workspace) | {"combine": "mean"})
    assert workspace.read_cells("risk") == list(classes[probabilities.mean(axis=0).argmax(axis=1)][:TEST_ROW_COUNT])


def test_automl_files_without_ids(competition):
    competition.save_inputs()
    for name, oof, test in competition.iter_models():
        for file_name, values in [("holdout.csv", oof), ("test_predictions.csv", test)]:
            competition.save(f"{name}/{file_name}", predict=(values > 0.4).astype(int), p0=1 - values, p1=values)
    competition.assert_draft_blends_models()


def test_two_column_npz_arrays_are_drafted_as_binary(competition, workspace):
    competition.save_inputs()
    for name, oof, test in competition.iter_models():
        np.savez(workspace.path / f"data/{name}.npz", oof=np.c_[1 - oof, oof], test=np.c_[1 - test, test])
    competition.assert_draft_blends_models()


@pytest.mark.parametrize(("id_column", "reason"), [("row_id", "other id columns"), ("", "has no name")])
def test_files_that_cannot_be_joined_are_excluded(competition, workspace, id_column, reason):
    competition.save_inputs()
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    competition.save("oof_knn.csv", id=competition.ids, pred=competition.oof[0] ** 2)
    competition.save("sub_knn.csv", **{id_column: competition.test_ids}, pred=competition.test[0])
    competition.assert_draft_blends_models()
    assert reason in find_exclusion_reason(workspace, "sub_knn.csv")


def test_feature_tables_are_not_sources(competition):
    rng = np.random.default_rng(2)
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    for version in ("a", "b"):
        features = {name: competition.y + rng.normal(size=ROW_COUNT) for name in ("age", "size", "mass")}
        competition.save(f"train_{version}.parquet", id=competition.ids, target=competition.y, **features)
        features = {name: rng.normal(size=TEST_ROW_COUNT) for name in features}
        competition.save(f"test_{version}.parquet", id=competition.test_ids, **features)
    competition.assert_draft_blends_models()


def test_fold_files_beside_their_concatenation_are_one_source(competition):
    competition.save_pairs("{}/oof.csv", "{}/submission.csv")
    for name, oof, test in competition.iter_models():
        for number in range(4):
            rows = competition.fold == number
            competition.save(f"{name}/fold{number}/val_preds.csv", id=competition.ids[rows], prob=oof[rows])
            competition.save(f"{name}/fold{number}/test_preds.npy", test**2)
    assert competition.assert_draft_blends_models()["sources"] == sorted(MODELS)


def test_descriptive_columns_are_not_predictions(competition, workspace):
    descriptions = {"date": "2025-01-02", "team": [f"T{index % 7}" for index in competition.test_ids]}
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    competition.save("sample_submission.csv", id=competition.test_ids, **descriptions, target=0.5)
    for name, _, test in competition.iter_models():
        competition.save(f"sub_{name}.csv", id=competition.test_ids, **descriptions, target=test)
    competition.assert_draft_blends_models()
    assert workspace.read_cells("team") == descriptions["team"]


@pytest.mark.parametrize("layout", ["one array per file", "all arrays in one file", "with ids"])
def test_npz_layouts_are_drafted(competition, workspace, layout):
    competition.save_inputs()
    for name, oof, test in competition.iter_models():
        if layout == "one array per file":
            np.savez(workspace.path / f"data/oof_{name}.npz", oof)
            np.savez(workspace.path / f"data/test_{name}.npz", test)
        elif layout == "with ids":
            np.savez(workspace.path / f"data/oof_{name}.npz", id=competition.ids[::-1], pred=oof[::-1])
            np.savez(workspace.path / f"data/test_{name}.npz", id=competition.test_ids[::-1], pred=test[::-1])
        else:
            np.savez(workspace.path / f"data/{name}.npz", oof=oof, test=test, y=competition.y)
    competition.assert_draft_blends_models()


def test_parquet_list_columns_are_drafted_as_classes(competition, workspace):
    rng = np.random.default_rng(2)
    y = rng.integers(0, 3, ROW_COUNT)
    probabilities = softmax(rng.normal(size=(3, ROW_COUNT, 3)) + 2 * np.eye(3)[y], axis=2)
    for name, values in zip(MODELS, probabilities):
        competition.save(f"oof_{name}.parquet", id=competition.ids, label=y, probs=list(values))
    run_init(workspace)
    assert compare_mean(workspace) == pytest.approx(log_loss(y, probabilities.mean(axis=0)))


@pytest.mark.parametrize("order", ["shuffled", "sorted by label", "blank first fold"])
def test_sources_are_verified_from_truncated_previews(workspace, monkeypatch, order):
    monkeypatch.setattr("kensemble.scaffold.preview._MAX_FILE_BYTES", 20_000)
    competition = Competition(workspace)
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(0, 2, 12_000)) if order == "sorted by label" else rng.integers(0, 2, 12_000)
    competition.save("train.csv", id=range(len(y)), target=y)
    for name, signal in [("a", 0.3), ("b", 0.3), ("noise", 0)]:
        rows = rng.permutation(len(y)) if order == "shuffled" else np.arange(len(y))
        values = signal * y + 0.7 * rng.random(len(y))
        if order == "blank first fold":
            values[:4000] = np.nan
        competition.save(f"oof_{name}.csv", id=rows, pred=values[rows])
    registry = run_init(workspace)
    assert registry["labels"] == {"path": "train.csv", "columns": "target"}
    assert registry["sources"] == ["a", "b"]


def test_nothing_is_overwritten_and_root_follows_the_registry(competition, workspace):
    competition.save_pairs("oof_{}.csv", "sub_{}.csv")
    existing_paths = [
        workspace.write_file(name, "mine") for name in ("registry.yaml", "far/away/kensemble.schema.json")
    ]
    assert "never overwrites" in workspace.run_expecting_error("init", "data")
    workspace.run_successfully("init", "data", "-o", "far/away/r.yaml")
    assert [path.read_text() for path in existing_paths] == ["mine", "mine"]
    workspace.run_successfully("check", "far/away/r.yaml")


def test_directory_without_predictions(competition, workspace):
    assert "no such directory" in workspace.run_expecting_error("init", "data")
    competition.save_inputs()
    assert "found no predictions" in workspace.run_expecting_error("init", "data")
    assert not (workspace.path / "registry.yaml").exists()


@pytest.mark.parametrize(
    ("name", "sources", "metric", "mean"),
    [
        ("melanoma", 25, "auc", 0.939367),
        ("pawpularity", 24, "rmse", 0.17195449),
        ("hms", 6, "kl", 0.606638),
        ("essays", 7, "qwk", None),
        ("houseprices", 7, "rmse", None),
        ("mayo", 20, "auc", None),
        ("mallorn", 3, "accuracy", None),
    ],
)
def test_real_directories_give_expected_sources_metric_and_score(
    workspace, real_data_directory, name, sources, metric, mean
):
    record = workspace.run_json("init", real_data_directory / name)
    assert len(record["sources"]) == sources
    assert yaml.safe_load(record["text"])["metric"] == metric
    score = compare_mean(workspace, "registry.yaml")
    assert score == pytest.approx(mean, abs=1e-6) if mean else 0.05 < score < 0.99
