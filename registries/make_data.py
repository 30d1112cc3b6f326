"""Make the predictions in data/ with scikit-learn models on scikit-learn's bundled data sets, or by simulation.

python registries/make_data.py
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import StratifiedKFold, cross_val_predict, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DATA = Path(__file__).parent / "data"


def write_table(path: str, **columns: object) -> None:
    (DATA / path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(DATA / path, index=False, float_format="%.6g", lineterminator="\n")


def make_tumours() -> None:
    """Write a binary classification. Each model uses a different subset of features, so that their errors differ."""
    x, benign = load_breast_cancer(return_X_y=True)
    y = 1 - benign
    ids = np.array([f"t{number:03}" for number in range(len(x))])
    train, test = (np.sort(rows) for rows in train_test_split(np.arange(len(x)), stratify=y, random_state=0))
    models = {
        "logistic": (make_pipeline(StandardScaler(), LogisticRegression()), [1, 4, 8, 13]),
        "forest": (RandomForestClassifier(200, min_samples_leaf=3, random_state=0), [0, 9, 11, 14]),
        "neighbours": (make_pipeline(StandardScaler(), KNeighborsClassifier(25)), [21, 24, 26, 28]),
        "bayes": (GaussianNB(), [5, 10, 18, 29]),
    }
    write_table("tumours/train.csv", id=ids[train], malignant=y[train])
    write_table("tumours/sample_submission.csv", id=ids[test], malignant=0.5)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, (model, features) in models.items():
        train_features = x[train][:, features]
        oof = cross_val_predict(model, train_features, y[train], cv=folds, method="predict_proba")
        write_table(f"tumours/{name}/oof.csv", id=ids[train], malignant=oof[:, 1])
        predicted = model.fit(train_features, y[train]).predict_proba(x[test][:, features])
        write_table(f"tumours/{name}/submission.csv", id=ids[test], malignant=predicted[:, 1])


def make_pixels() -> None:
    """Write predictions of each digit's masked half: one group of rows per image, in two segments."""
    images = load_digits().images
    train, test = images[:1500], images[1500:1560]
    halves = {"bottom": (np.s_[:, :4], np.s_[:, 4:], test[:30]), "right": (np.s_[:, :, :4], np.s_[:, :, 4:], test[30:])}
    models = {
        "ridge": (Ridge(100), 1, ["bottom", "right"]),
        "neighbours": (KNeighborsRegressor(10), 1 / 16, ["bottom"]),
        "trees": (ExtraTreesRegressor(100, random_state=0), 255 / 16, ["right"]),
    }
    rows = np.arange(len(test) * 32)
    write_table("pixels/index.csv", row_id=rows, image=rows // 32, half=np.repeat(list(halves), len(rows) // 2))
    write_table("pixels/sample_submission.csv", row_id=rows, target=0)
    for name, (model, scale, predicted_halves) in models.items():
        parts = []
        for half, (visible, hidden, queries) in halves.items():
            model.fit(train[visible].reshape(-1, 32), train[hidden].reshape(-1, 32) * scale)
            predicted = model.predict(queries[visible].reshape(-1, 32)).ravel()
            parts.append(predicted if half in predicted_halves else 0 * predicted)
        write_table(f"pixels/{name}.csv", row_id=rows, target=np.concatenate(parts))


def make_clinics() -> None:
    """Simulate visits to three sites. Each model is accurate at another site, and neither uses the age."""
    rng = np.random.default_rng(0)
    ids = np.arange(800)
    site = np.repeat(rng.choice(["north", "south", "east"], len(ids) // 4), 4)
    age = np.repeat(rng.integers(20, 90, len(ids) // 4), 4)
    signal = rng.normal(10, 2, len(ids))
    train, test = ids[:600], ids[600:]
    columns = {"id": ids, "patient": ids // 4, "site": site, "age": age}
    days = signal + (age - 55) / 25 + rng.normal(0, 0.5, len(ids))
    write_table(
        "clinics/train.csv", **{name: values[train] for name, values in columns.items()}, days=days[train].round(2)
    )
    write_table("clinics/test.csv", **{name: values[test] for name, values in columns.items()})
    for name, best_site in (("trees", "north"), ("network", "south")):
        predicted = (signal + rng.normal(0, np.where(site == best_site, 0.3, 1.5))).round(2)
        write_table(f"clinics/{name}/oof.csv", id=train, days=predicted[train])
        write_table(f"clinics/{name}/submission.csv", id=test, days=predicted[test])


if __name__ == "__main__":
    make_tumours()
    make_pixels()
    make_clinics()
