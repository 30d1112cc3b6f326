"""Time learned blends of many metrics, shapes and file formats, beside a scikit-learn script.

    python benchmarks/sweep_fits.py DIRECTORY [--only TEXT ...] [--scale 1] [--repeats 1]

A case is a task and a job, such as `mae/auto`. The script cross-validates a ridge or logistic regression with the
usual last step for the metric, refits it and writes a submission; for `inspect` it scores and correlates the sources.
The ratio is the script's time divided by kensemble's. Every run of kensemble starts with an empty cache. The inputs
are generated in DIRECTORY and reused by later runs. `--only huge` runs `compare` on 500 sources of 1,000,000 rows
(6 GB of files), with no script.
"""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from harness import KENSEMBLE, Measurement, create_parser, create_python_command, measure_interleaved, measure_process
from scipy.special import expit, softmax

FAMILY_COUNT = 5
METRIC_PLUGIN = """
import numpy as np
from kensemble import metric

@metric(higher_is_better=False)
def pseudo_huber(y, pred):
    return float(np.mean(np.sqrt(1 + (y - pred) ** 2) - 1))
"""
READ_SCRIPT = """
import json
import sys
import numpy as np
import pandas as pd

registry = json.load(open("linear.yaml"))
read_table = pd.read_csv if registry["oof"].endswith("csv") else pd.read_parquet

def read_sources(side):
    return {name: read_table(registry[side].format(name=name)).set_index("id") for name in registry["sources"]}
"""
API_SCRIPT = f"""{READ_SCRIPT}
import kensemble

keys = {{key: registry[key] for key in ("labels", "metric", "combine", "postprocess", "plugins") if key in registry}}
result = kensemble.blend(read_sources("test"), oof=read_sources("oof"), output="output.csv", **keys)
print(json.dumps({{"score": {{"held_out": result.score.held_out}}}}))
"""
BASELINE_SCRIPT = f"""{READ_SCRIPT}
from scipy import optimize, special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold

def fit_ridge(x, y):
    return Ridge().fit(x, y).predict

def fit_logistic(x, y, weight=None, **options):
    transform = special.logit if column_count == 1 or metric == "auc" else np.log
    model = LogisticRegression(max_iter=1000, **options).fit(transform(x), y, weight)
    return lambda x: model.predict_proba(transform(x))

def fit_binary(x, y):
    predict = fit_logistic(x, y)
    return lambda x: predict(x)[:, 1]

def fit_soft_labels(x, y):
    return fit_logistic(np.repeat(x, column_count, axis=0), np.tile(np.arange(column_count), len(y)), y.ravel())

def fit_balanced(x, y):
    predict = fit_logistic(x, y, class_weight="balanced")
    return lambda x: predict(x).argmax(axis=1)

def fit_threshold(x, y):
    predict = fit_binary(x, y)
    precision, recall, thresholds = metrics.precision_recall_curve(y, predict(x))
    threshold = thresholds[np.nanargmax((precision * recall / (precision + recall))[:-1])]
    return lambda x: (predict(x) >= threshold).astype(int)

def fit_cuts(x, y):
    predict = fit_ridge(x, y)
    scores = predict(x)
    compute_loss = lambda cuts: -compute_score(y, np.digitize(scores, np.sort(cuts)))
    cuts = np.sort(optimize.minimize(compute_loss, np.arange(y.max()) + 0.5, method="Nelder-Mead").x)
    return lambda x: np.digitize(predict(x), cuts)

def fit_columns(fit, x, y):
    if column_count == 1:
        return fit(x, y)
    models = [fit(x[:, index::column_count], y[:, index]) for index in range(column_count)]
    return lambda x: np.column_stack([predict(x[:, index::column_count]) for index, predict in enumerate(models)])

def compute_mean_spearman(y, p):
    return np.mean([stats.spearmanr(*columns).statistic for columns in zip(y.T, p.T)])

def read_matrix(side, ids):
    return np.hstack([frame.loc[ids].to_numpy() for frame in read_sources(side).values()])

metric = registry["metric"]
fit, compute_score = dict(
    mae=(fit_ridge, metrics.mean_absolute_error),
    logloss=(fit_logistic, metrics.log_loss),
    kl=(fit_soft_labels, lambda y, p: special.rel_entr(y, p).sum(axis=1).mean()),
    balanced_accuracy=(fit_balanced, metrics.balanced_accuracy_score),
    f1=(fit_threshold, metrics.f1_score),
    qwk=(fit_cuts, lambda y, p: metrics.cohen_kappa_score(y, p, weights="quadratic")),
    spearman=(lambda x, y: fit_columns(fit_ridge, x, y), compute_mean_spearman),
    pseudo_huber=(fit_ridge, lambda y, p: np.mean(np.sqrt(1 + (y - p) ** 2) - 1)),
    auc=(lambda x, y: fit_columns(fit_binary, x, y), metrics.roc_auc_score),
)[metric]
labels = pd.read_csv("labels.csv", index_col="id")
y = labels.squeeze().to_numpy()
if y.dtype == object:
    y = pd.factorize(y, sort=True)[0]
x = read_matrix("oof", labels.index)
column_count = x.shape[1] // len(registry["sources"])
test_ids = read_table(registry["test"].format(name=registry["sources"][0]))["id"]
x_test = read_matrix("test", test_ids)
if sys.argv[1] == "inspect":
    scores = [compute_score(y, column) for column in x.T]
    print(json.dumps(dict(scores=scores, correlations=[np.corrcoef(matrix.T).tolist() for matrix in (x, x_test)])))
    sys.exit()
splits = list(KFold(5, shuffle=True, random_state=0).split(x))
held_out = np.concatenate([fit(x[train], y[train])(x[valid]) for train, valid in splits])
score = compute_score(np.concatenate([y[valid] for _, valid in splits]), held_out)
pd.DataFrame(fit(x, y)(x_test), test_ids).to_csv("baseline.csv")
print(json.dumps({{"score": {{"held_out": score}}}}))
"""
JOB_COMMANDS = {
    "linear": [*KENSEMBLE, "build", "linear.yaml", "-o", "output.csv", "--json"],
    "auto": [*KENSEMBLE, "build", "auto.yaml", "-o", "output.csv", "--json"],
    "api": create_python_command(API_SCRIPT),
    "inspect": [*KENSEMBLE, "inspect", "linear.yaml", "--json"],
    "compare": [*KENSEMBLE, "compare", "linear.yaml", "--json"],
}


@dataclass(frozen=True)
class Task:
    metric: str
    label_kind: str  # "continuous", "grades", "binary", "classes" or "distribution"
    row_count: int
    source_count: int
    column_count: int = 1
    postprocess: str | None = None
    file_format: str = "parquet"
    jobs: tuple[str, ...] = ("linear", "api", "auto")
    is_default: bool = True  # other tasks run only if `--only` names them, and have no baseline


TASKS = {
    "mae": Task("mae", "continuous", 100_000, 50),
    "multiclass": Task("logloss", "classes", 10_000, 10, column_count=7),
    "soft-labels": Task("kl", "distribution", 5_000, 6, column_count=6),
    "balanced-accuracy": Task("balanced_accuracy", "classes", 20_000, 12, column_count=3, postprocess="multipliers"),
    "f1": Task("f1", "binary", 100_000, 20, postprocess="threshold"),
    "qwk": Task("qwk", "grades", 10_000, 20, postprocess="cuts"),
    "spearman": Task("spearman", "grades", 6_000, 7, column_count=30),
    "user-metric": Task("pseudo_huber", "continuous", 100_000, 20),
    "multi-label": Task("auc", "binary", 2_000, 4, column_count=200),
    "library-csv": Task("auc", "binary", 50_000, 200, file_format="csv", jobs=("linear", "inspect")),
    "library-parquet": Task("auc", "binary", 50_000, 200, jobs=("linear", "api", "inspect")),
    "huge": Task("auc", "binary", 1_000_000, 500, jobs=("compare",), is_default=False),
}


def generate_labels(task: Task, latent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample labels from `latent` (rows, columns). Classes are one column of names."""
    if task.label_kind == "continuous":
        return latent + rng.standard_t(3, latent.shape)
    if task.label_kind == "grades":
        return np.rint(latent + 3 + rng.normal(size=latent.shape)).clip(0, 5).astype(int)
    if task.label_kind == "binary":
        return (rng.random(latent.shape) < expit(latent)).astype(int)
    if task.label_kind == "distribution":
        return rng.multinomial(5, softmax(latent, axis=1)) / 5
    class_indices = (latent + rng.gumbel(size=latent.shape)).argmax(axis=1, keepdims=True)
    return np.char.add("c", class_indices.astype(str))


def convert_to_predictions(task: Task, scores: np.ndarray) -> np.ndarray:
    """Convert `scores` (rows, columns) from the latent scale to the scale of the labels."""
    if task.label_kind == "continuous":
        return scores
    if task.label_kind == "grades":
        return scores + 3
    if task.label_kind == "binary":
        return expit(scores)
    return softmax(scores, axis=1)


def write_table(path: Path, values: np.ndarray, column_names: list[str], first_id: int) -> None:
    frame = pl.DataFrame(values, schema=column_names, orient="row").with_row_index("id", first_id)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        frame.write_csv(path)
    else:
        frame.write_parquet(path, compression="snappy")


def generate_inputs(directory: Path, task: Task, row_count: int) -> None:
    """Write noisy estimates of one latent score. Sources of one family share most of their error."""
    rng = np.random.default_rng(0)
    column_names = [f"c{index}" for index in range(task.column_count)]
    label_names = ["target"] if task.label_kind == "classes" else column_names
    registry = {
        "id": "id",
        "metric": task.metric,
        "labels": {"path": "labels.csv", "columns": label_names},
        "oof": f"oof/{{name}}.{task.file_format}",
        "test": f"test/{{name}}.{task.file_format}",
        "sources": [f"model_{index}" for index in range(task.source_count)],
    }
    family_scales = rng.uniform(0.4, 0.8, task.source_count)
    noise_scales = rng.uniform(0.15, 0.45, task.source_count)
    column_means = np.linspace(-1.5, 0, task.column_count)
    for side, count, first_id in [("oof", row_count, 0), ("test", row_count // 2, row_count)]:
        latent = rng.normal(column_means, 1.5, (count, task.column_count))
        if side == "oof":
            write_table(directory / "labels.csv", generate_labels(task, latent, rng), label_names, first_id)
        family_errors = rng.standard_normal((FAMILY_COUNT, *latent.shape))
        for index, name in enumerate(registry["sources"]):
            error = family_scales[index] * family_errors[index % FAMILY_COUNT]
            error += rng.normal(0, noise_scales[index], latent.shape)
            predictions = convert_to_predictions(task, latent + error)
            write_table(directory / registry[side].format(name=name), predictions, column_names, first_id)
    if task.postprocess:
        registry["postprocess"] = task.postprocess
    if task.metric == "pseudo_huber":
        (directory / "user_metric.py").write_text(METRIC_PLUGIN)
        registry["plugins"] = ["user_metric.py"]
    for combiner in ("auto", "linear"):
        (directory / f"{combiner}.yaml").write_text(json.dumps(registry | {"combine": combiner}))


def measure_kensemble(directory: Path, job: str) -> Measurement:
    shutil.rmtree(directory / "cache", ignore_errors=True)
    (directory / "output.csv").unlink(missing_ok=True)
    return measure_process(JOB_COMMANDS[job], directory)


def format_measurement(measurement: Measurement) -> str:
    """Format the time, the peak memory, the CPU time and, for a build, the held-out score."""
    record = json.loads(measurement.stdout)
    score = f"{record['score']['held_out']:.5f}" if "score" in record else ""
    return f"{measurement} {measurement.cpu_seconds:7.2f} s {score:>9}"


def run_task(name: str, task: Task, jobs: list[str], directory: Path, repeats: int) -> None:
    """Measure `jobs` and their baselines on the inputs in `directory`, and print one row for each job."""
    baseline_jobs = {job: "inspect" if job == "inspect" else "build" for job in jobs if task.is_default}
    cases = {job: partial(measure_kensemble, directory, job) for job in jobs}
    for baseline_job in baseline_jobs.values():
        command = [*create_python_command(BASELINE_SCRIPT), baseline_job]
        cases[f"script: {baseline_job}"] = partial(measure_process, command, directory)
    measurements = measure_interleaved(cases, repeats)
    for job in jobs:
        line = f"{name + '/' + job:26}{format_measurement(measurements[job])}"
        if job in baseline_jobs:
            baseline = measurements[f"script: {baseline_jobs[job]}"]
            line += f" | {format_measurement(baseline)} | {baseline.seconds / measurements[job].seconds:5.2f}x"
        print(line, flush=True)


def main() -> None:
    parser = create_parser(__doc__, repeats=1)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="run the cases whose names contain one of these")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the row counts")
    arguments = parser.parse_args()
    columns = f"{'memory':>11}{'CPU':>10}{'held out':>10}"
    print(f"{'case':26}{'kensemble':>10}{columns} | {'script':>10}{columns} |  ratio", flush=True)
    for name, task in TASKS.items():
        if not task.is_default and name not in arguments.only:
            continue
        jobs = [job for job in task.jobs if any(text in f"{name}/{job}" for text in arguments.only or [""])]
        if not jobs:
            continue
        row_count = round(task.row_count * arguments.scale)
        directory = arguments.directory.resolve() / f"{name}-{row_count}"
        if not (directory / "linear.yaml").exists():
            generate_inputs(directory, task, row_count)
        run_task(name, task, jobs, directory, arguments.repeats)


if __name__ == "__main__":
    main()
