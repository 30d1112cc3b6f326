"""Write files of draws for the tests that read them."""

import numpy as np
import pandas as pd


def write_draws(workspace, name, draws, prefix="", ids=None, **columns):
    """Write `draws` (rows, draws) after the ids and `columns`. NaN becomes a blank cell."""
    draw_frame = pd.DataFrame(draws, columns=[f"{prefix}{index}" for index in range(draws.shape[1])])
    metadata = pd.DataFrame({"id": range(len(draws)) if ids is None else ids, **columns})
    return workspace.write_file(name, pd.concat([metadata, draw_frame], axis=1).to_csv(index=False).encode())


def write_noisy_sources(workspace, row_count=1500, source_count=3, informative=True, seed=0):
    """Write a regression whose noise differs by row and source. The draws' spread follows it only if `informative`.

    Return the registry and, by side, the labels (rows,) and the draws (sources, rows, models, 8).
    """
    rng = np.random.default_rng(seed)
    data_by_side = {}
    for side, model_count in (("oof", 1), ("test", 2)):
        y = rng.normal(size=row_count)
        noise, unrelated_noise = rng.lognormal(-1, 0.8, (2, source_count, row_count, 1, 1))
        means = y[:, None, None] + noise * rng.normal(size=noise.shape)
        deviations = 0.5 * (noise if informative else unrelated_noise)
        draws = means + deviations * rng.normal(size=(source_count, row_count, model_count, 8))
        labels = {"y": y} if side == "oof" else {}
        for index, source_draws in enumerate(draws):
            write_draws(workspace, f"s{index}/{side}.csv", source_draws.reshape(row_count, -1), **labels)
        data_by_side[side] = y, draws
    registry = {
        "metric": "rmse",
        "labels": "y",
        "oof": {"path": "{name}/oof.csv", "draws": "0..7"},
        "test": {"path": "{name}/test.csv", "draws": "0..15", "models": 2},
        "sources": [f"s{index}" for index in range(source_count)],
    }
    return registry, data_by_side


def compute_rmse(y, pred):
    return np.sqrt(np.mean((y - pred) ** 2))
