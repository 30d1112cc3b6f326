"""Time `build`, `compare` and ablations on a large library of binary classifiers, beside a scikit-learn script.

    python benchmarks/library.py DIRECTORY [--rows 600000] [--sources 200] [--cases linear auto ...]

The inputs are generated in DIRECTORY (1.5 GB at the default size) and reused by later runs. Every run of kensemble
starts with an empty cache.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from harness import KENSEMBLE, Measurement, create_parser, create_python_command, measure_interleaved, measure_process
from scipy.special import expit

FAMILY_COUNT = 5
BASELINE_SCRIPT = """
import json
import sys
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

names = json.load(open("registry.yaml"))["sources"]

def read_logits(side):
    probabilities = (np.load(f"{side}/{name}.npy").astype("float32") for name in names)
    return np.stack([np.log(p / (1 - p)) for p in probabilities], axis=1)

def cross_validate(x):
    held_out = np.empty(len(y))
    for train, valid in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
        held_out[valid] = LogisticRegression(max_iter=1000).fit(x[train], y[train]).decision_function(x[valid])
    return roc_auc_score(y, held_out)

x = read_logits("oof")
y = pd.read_csv("labels.csv")["target"].to_numpy()
score = cross_validate(x)
print(json.dumps({"score": {"held_out": score}}))
if sys.argv[1] == "ablate":
    cross_validate(x[:, 1:])
    sys.exit()
model = LogisticRegression(max_iter=1000).fit(x, y)
submission = pd.read_csv("sample.csv")
submission["target"] = model.predict_proba(read_logits("test"))[:, 1]
submission.to_csv("baseline.csv", index=False)
"""
# The arguments of each case, and the job of the baseline script that it is compared with.
CASES = {
    "linear": (["build", "registry.yaml", "-o", "output.csv"], "build"),
    "auto": (["build", "auto.yaml", "-o", "output.csv"], "build"),
    "compare": (["compare", "registry.yaml"], "build"),
    "ablate-one": (["compare", "registry.yaml", "--ablate", "model_0"], "ablate"),
    "ablate-all": (["compare", "registry.yaml", "--ablate", "*"], "ablate"),
}


def generate_library(directory: Path, row_count: int, source_count: int) -> None:
    """Write noisy estimates of one latent score. Sources of one family share most of their error."""
    registry = {
        "id": "id",
        "metric": "auc",
        "sample": "sample.csv",
        "labels": {"path": "labels.csv", "columns": "target"},
        "oof": "oof/{name}.npy",
        "test": "test/{name}.npy",
        "sources": [f"model_{index}" for index in range(source_count)],
        "combine": "linear",
    }
    rng = np.random.default_rng(0)
    family_scales = rng.uniform(0.4, 0.8, source_count)
    family_scales[0] = 0.4  # the ablated source is a good one, so that the blend uses it
    noise_scales = rng.uniform(0.15, 0.45, source_count)
    noise_scales[0] = 0.15
    for side, table_name, count in [("oof", "labels.csv", row_count), ("test", "sample.csv", row_count // 2)]:
        (directory / side).mkdir(parents=True)
        latent = rng.normal(-1.5, 1.5, count)
        labels = rng.random(count) < expit(latent) if side == "oof" else np.zeros(count)
        ids = np.arange(count) + (row_count if side == "test" else 0)
        pl.DataFrame({"id": ids, "target": labels.astype(int)}).write_csv(directory / table_name)
        family_errors = rng.standard_normal((FAMILY_COUNT, count))
        for index, name in enumerate(registry["sources"]):
            error = family_scales[index] * family_errors[index % FAMILY_COUNT] + rng.normal(
                0, noise_scales[index], count
            )
            np.save(directory / side / f"{name}.npy", expit(latent + error))
    (directory / "auto.yaml").write_text(json.dumps(registry | {"combine": "auto"}))
    (directory / "registry.yaml").write_text(json.dumps(registry))


def measure_kensemble(directory: Path, arguments: list[str]) -> Measurement:
    shutil.rmtree(directory / "cache", ignore_errors=True)
    (directory / "output.csv").unlink(missing_ok=True)
    return measure_process([*KENSEMBLE, *arguments, "--json"], directory)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--sources", type=int, default=200)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    directory = arguments.directory.resolve() / f"{arguments.rows}x{arguments.sources}"
    if not (directory / "registry.yaml").exists():
        generate_library(directory, arguments.rows, arguments.sources)

    cases = {}
    for name in arguments.cases:
        kensemble_arguments, job = CASES[name]
        cases[f"script: {job}"] = partial(measure_process, [*create_python_command(BASELINE_SCRIPT), job], directory)
        cases[name] = partial(measure_kensemble, directory, kensemble_arguments)
    measurements = measure_interleaved(cases, arguments.repeats)
    for name, measurement in measurements.items():
        baseline = measurements[f"script: {CASES[name][1]}"] if name in CASES else measurement
        record = json.loads(measurement.stdout)
        score = record["score"]["held_out"] if "score" in record else record["rows"][0]["held_out"]
        print(f"{name:15}{measurement} {baseline.seconds / measurement.seconds:6.2f}x   held-out AUC {score:.6f}")


if __name__ == "__main__":
    main()
