"""Time `kensemble tta` against a pandas and numpy script that computes the same statistics.

    python benchmarks/tta.py DIRECTORY [--rows 33126] [--draws 1500] [--repeats 3]

An OOF file in the melanoma layout, about 600 MB at the default size, is generated once and kept in DIRECTORY.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from harness import KENSEMBLE, Measurement, create_parser, create_python_command, measure_interleaved, measure_process

BASELINE_SCRIPT = """
import json, sys
import numpy as np, pandas as pd
from sklearn.metrics import roc_auc_score

frame = pd.read_csv(sys.argv[1])
y = frame["target"].to_numpy()
draws = frame.iloc[:, 4:].to_numpy()
mean = draws.mean(axis=1)
std = draws.std(axis=1, ddof=1)
reductions = [mean, np.exp(np.log(draws).mean(axis=1)), np.median(draws, axis=1)]
lower_quartile, upper_quartile = np.percentile(draws, [25, 75], axis=1)
squares = (draws - mean[:, None]) ** 2
kurtosis = (squares**2).mean(axis=1) / squares.mean(axis=1) ** 2
statistics = [roc_auc_score(y, predictions) for predictions in reductions]
statistics += [std.mean(), (upper_quartile - lower_quartile).mean(), np.ptp(draws, axis=1).mean()]
for n in range(2, min(draws.shape[1], 100) + 1):
    for error in (std / np.sqrt(n) / mean, np.sqrt((kurtosis - (n - 3) / (n - 1)) / n) / 2):
        statistics += [error.mean(), error.std(), error.max()]
    statistics.append(roc_auc_score(y, draws[:, :n].mean(axis=1)))
print(json.dumps(statistics))
"""
CHUNK_ROW_COUNT = 2000


def write_oof(path: Path, row_count: int, draw_count: int) -> None:
    """Write float32 probabilities with 1.8% positive labels and a different noise level in each row."""
    rng = np.random.default_rng(0)
    temporary_path = path.with_suffix(".part")
    with temporary_path.open("wb") as file:
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            indices = np.arange(start, min(start + CHUNK_ROW_COUNT, row_count))
            y = (rng.random(len(indices)) < 0.018).astype(int)
            logit_mean = rng.normal(2.2 * y - 4.5, 1.2)
            logit_std = rng.lognormal(-0.8, 0.4, len(indices))
            logits = rng.normal(logit_mean[:, None], logit_std[:, None], (len(indices), draw_count))
            draws = (1 / (1 + np.exp(-logits))).astype(np.float32)
            ids = [f"ISIC_{index:07}" for index in indices]
            frame = pl.DataFrame({"image_name": ids, "target": y, "pred": draws.mean(axis=1), "fold": indices % 3})
            draw_columns = pl.DataFrame(draws, schema=list(map(str, range(draw_count))), orient="row")
            frame.hstack(draw_columns).write_csv(file, include_header=start == 0)
    temporary_path.replace(path)


def parse_statistics(stdout: str) -> list[float]:
    """Return the statistics of `tta --json` in the order that the baseline prints them."""
    source = json.loads(stdout)["parts"][0]["sources"][0]
    statistics = [*source["scores"].values(), *source["spread"].values()]
    for point in source["convergence"][1:100]:
        statistics += [*point["rse_mean"].values(), *point["rse_std"].values(), point["score"]]
    return statistics


def measure_tta(directory: Path, clear_cache: bool) -> Measurement:
    if clear_cache:
        shutil.rmtree(directory / "cache", ignore_errors=True)
    return measure_process([*KENSEMBLE, "tta", "tta.yaml", "--json"], directory)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=33_126)
    parser.add_argument("--draws", type=int, default=1500)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    file_name = f"oof_{arguments.rows}x{arguments.draws}.csv"
    if not (directory / file_name).exists():
        write_oof(directory / file_name, arguments.rows, arguments.draws)
    oof = {"path": file_name, "draws": f"0..{arguments.draws - 1}"}
    registry = {"id": "image_name", "metric": "auc", "labels": "target", "oof": oof, "sources": ["model"]}
    (directory / "tta.yaml").write_text(json.dumps(registry))

    cases = {
        "pandas and numpy": partial(measure_process, [*create_python_command(BASELINE_SCRIPT), file_name], directory),
        "tta, first run": partial(measure_tta, directory, clear_cache=True),
        "tta, cached": partial(measure_tta, directory, clear_cache=False),
    }
    measurements = measure_interleaved(cases, arguments.repeats)
    baseline = measurements["pandas and numpy"]
    for name, measurement in measurements.items():
        speedup = baseline.seconds / measurement.seconds
        memory_ratio = measurement.peak_megabytes / baseline.peak_megabytes
        print(f"{name:17} {measurement}  {speedup:5.2f}x as fast, in {memory_ratio:4.0%} of the memory")
    ratios = np.divide(parse_statistics(measurements["tta, first run"].stdout), json.loads(baseline.stdout))
    print(f"maximum relative difference {np.abs(ratios - 1).max():.1e}")


if __name__ == "__main__":
    main()
