"""Time `build` with greedy selection, and `compare`, against one fit of AutoGluon's ensemble selection.

    python benchmarks/weight_search.py PYTHON [--rows 500000] [--sources 50] [--metrics auc rmse] [--compare]

PYTHON is an interpreter that has autogluon.core. At the default size its AUC fit takes minutes; since all its rounds
cost the same, `--baseline-rounds N` times only N of the 100 and scales the time. Its error is then that of N rounds.
"""

import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from harness import KENSEMBLE, create_parser, create_python_command, measure_process

METRICS = ["auc", "logloss", "rmse"]
AUTOGLUON_SCRIPT = """
import json, sys, time
import numpy as np
from autogluon.core.metrics import get_metric
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection

problems = {"auc": ("binary", "roc_auc"), "logloss": ("binary", "log_loss"), "rmse": ("regression", "rmse")}
problem_type, metric_name = problems[sys.argv[1]]
predictions = [np.load(f"{source}.oof.npy") for source in json.load(open("registry.yaml"))["sources"]]
y = np.load("y.npy")
round_count = int(sys.argv[2])
selection = EnsembleSelection(round_count, problem_type, get_metric(metric_name, problem_type))
start = time.perf_counter()
selection.fit(predictions, y)
print((time.perf_counter() - start) * 100 / round_count, selection.train_score_)
"""


def write_inputs(directory: Path, metric: str, row_count: int, source_count: int) -> None:
    """Write sources whose errors are correlated through six shared factors, with half as many test rows as OOF rows."""
    rng = np.random.default_rng(0)
    test_row_count = row_count // 2
    signal, label_noise, *error_factors = rng.normal(size=(8, row_count + test_row_count))
    source_names = [f"s{index}" for index in range(source_count)]
    for name in source_names:
        predictions = rng.normal(signal, rng.uniform(0.1, 0.3))
        predictions += rng.uniform(0.2, 0.5) * rng.dirichlet([0.2] * 6) @ error_factors
        if metric != "rmse":
            predictions = 0.5 + 0.5 * np.tanh(0.8 * (predictions - 1))
        np.save(directory / f"{name}.oof.npy", predictions[:row_count])
        np.save(directory / f"{name}.test.npy", predictions[row_count:])
    y = (signal + label_noise)[:row_count]
    if metric != "rmse":
        y = (y > 1).astype(int)
    np.save(directory / "y.npy", y)
    pl.DataFrame({"y": y}).with_row_index("id").write_csv(directory / "train.csv")
    pl.DataFrame({"y": np.zeros(test_row_count)}).with_row_index("id").write_csv(directory / "sample.csv")
    registry = {
        "sources": source_names,
        "oof": "{name}.oof.npy",
        "test": "{name}.test.npy",
        "sample": "sample.csv",
        "labels": {"path": "train.csv", "columns": "y"},
        "metric": metric,
        "combine": {"use": "greedy", "rounds": 100},
    }
    (directory / "registry.yaml").write_text(json.dumps(registry))


def measure_once(
    directory: Path, metric: str, interpreter: str, baseline_rounds: int, include_compare: bool
) -> dict[str, float]:
    """Return the seconds and the in-sample errors of one run of each program."""
    command = [*create_python_command(AUTOGLUON_SCRIPT, interpreter), metric, str(baseline_rounds)]
    autogluon = measure_process(command, directory)
    autogluon_seconds, autogluon_error = map(float, autogluon.stdout.split())
    build = measure_process([*KENSEMBLE, "build", "registry.yaml", "--json"], directory)
    result = json.loads(build.stdout)
    score = result["score"]["in_sample"]
    sample = {
        "autogluon_seconds": autogluon_seconds,
        "autogluon_error": autogluon_error,
        "fit_seconds": result["seconds"]["fit"],
        "build_seconds": build.seconds,
        "error": 1 - score if metric == "auc" else score,
    }
    if include_compare:
        sample["compare_seconds"] = measure_process([*KENSEMBLE, "compare", "registry.yaml"], directory).seconds
    return sample


def print_medians(metric: str, samples: list[dict[str, float]]) -> None:
    medians = {name: median(sample[name] for sample in samples) for name in samples[0]}
    baseline_seconds = medians["autogluon_seconds"]
    print(f"{metric:8} AutoGluon's fit {baseline_seconds:8.2f} s, error {medians['autogluon_error']:.6f}")
    seconds = medians["fit_seconds"]
    print(
        f"{metric:8} one fit         {seconds:8.2f} s, error {medians['error']:.6f} {baseline_seconds / seconds:7.1f}x"
    )
    seconds = medians["build_seconds"]
    print(f"{metric:8} whole build     {seconds:8.2f} s {baseline_seconds / seconds:23.1f}x", flush=True)
    if "compare_seconds" in medians:
        seconds = medians["compare_seconds"]
        print(f"{metric:8} whole compare   {seconds:8.2f} s, or {seconds / baseline_seconds:.2f} of AutoGluon's fits")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("python")
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=METRICS)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--sources", type=int, default=50)
    parser.add_argument("--baseline-rounds", type=int, default=100)
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    for metric in arguments.metrics:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_inputs(directory, metric, arguments.rows, arguments.sources)
            samples = [
                measure_once(directory, metric, arguments.python, arguments.baseline_rounds, arguments.compare)
                for _ in range(arguments.repeats)
            ]
        print_medians(metric, samples)


if __name__ == "__main__":
    main()
