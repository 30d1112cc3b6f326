"""Make this example's predictions: three small models on scikit-learn's digits, with test-time augmentation.

    python registries/digits/make.py [OUTPUT_DIRECTORY]

The task is to classify digits as odd or even. Each draw uses an independent random rotation, shift and pixel noise.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.ndimage import affine_transform
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neural_network import MLPClassifier

FOLD_COUNT = 3
DRAW_COUNT = 11
TEST_ROW_COUNT = 200
TRAINING_COPY_COUNT = 3
MODELS = {
    "logistic": LogisticRegression(C=0.3, max_iter=1000),
    "trees": ExtraTreesClassifier(60, min_samples_leaf=3, random_state=0),
    "network": MLPClassifier((32,), alpha=0.3, learning_rate_init=0.01, random_state=0),
}
Array = NDArray[np.float64]


def augment_images(images: Array, rng: np.random.Generator) -> Array:
    """Rotate each image by up to 15 degrees, shift it by up to 0.7 pixels and add noise; return (images, 64)."""
    rows = []
    centre = np.full(2, 3.5)
    for image in images:
        angle = np.radians(rng.uniform(-15, 15))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        offset = centre - rotation @ centre + rng.uniform(-0.7, 0.7, 2)
        rows.append(affine_transform(image, rotation, offset, order=1, mode="grid-constant").ravel())
    return np.array(rows) + rng.normal(0, 0.05, (len(images), 64))


def main(output_directory: Path) -> None:
    digits = load_digits()
    rng = np.random.default_rng(0)
    images = digits.images / 16
    is_odd = digits.target % 2
    ids = np.array([f"digit_{number:04}" for number in range(len(is_odd))])
    split = train_test_split(np.arange(len(is_odd)), test_size=TEST_ROW_COUNT, stratify=is_odd, random_state=0)
    train, test = map(np.sort, split)
    splits = list(StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(train, is_odd[train]))
    for name, template in MODELS.items():
        oof = np.empty((len(train), DRAW_COUNT))
        fold_ids = np.empty(len(train), int)
        test_draws = []
        for fold, (fit_rows, held_out_rows) in enumerate(splits):
            repeated_rows = np.tile(train[fit_rows], TRAINING_COPY_COUNT)
            model = clone(template).fit(augment_images(images[repeated_rows], rng), is_odd[repeated_rows])
            fold_ids[held_out_rows] = fold
            for draw in range(DRAW_COUNT):
                oof[held_out_rows, draw] = model.predict_proba(augment_images(images[train[held_out_rows]], rng))[:, 1]
                test_draws.append(model.predict_proba(augment_images(images[test], rng))[:, 1])
        (output_directory / name).mkdir(parents=True, exist_ok=True)
        metadata = {"oof": {"image": ids[train], "odd": is_odd[train], "fold": fold_ids}, "test": {"image": ids[test]}}
        for side, draws in (("oof", oof), ("test", np.column_stack(test_draws))):
            table = pd.concat([pd.DataFrame(metadata[side]), pd.DataFrame(draws.clip(0.001, 0.999).round(3))], axis=1)
            table.to_csv(
                output_directory / name / f"{side}.csv.gz", index=False, compression={"method": "gzip", "mtime": 0}
            )
    pd.DataFrame({"image": ids[test], "odd": 0.5}).to_csv(output_directory / "sample_submission.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
