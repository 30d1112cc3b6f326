"""Time commands and API calls as whole processes against equivalent pandas, polars or scikit-learn scripts.

python benchmarks/sweep_commands.py DIRECTORY [--only WORD ...] [--scale 1] [--repeats 3]
"""

import gzip
import json
import shutil
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from harness import (
    KENSEMBLE,
    Measurement,
    create_parser,
    create_python_command,
    measure_interleaved,
    measure_process,
    print_comparison,
)

PANDAS_IMPORTS = "import glob, numpy as np, pandas as pd\n"
POLARS_IMPORTS = "import glob, numpy as np, polars as pl\n"
DATASET_SHAPES = {  # sources, rows, columns
    "small": (25, 10_982, 1),
    "long": (4, 5_000_000, 1),
    "text ids": (4, 3_000_000, 1),
    "shuffled": (4, 3_000_000, 1),
    "200 columns": (4, 50_000, 200),
    "500 sources": (500, 50_000, 1),
    "groups": (3, 10_000_000, 1),
}
OOF_ROW_COUNTS = {"small": 2_000, "large": 300_000}
MIN_ROW_COUNT = 200

NUMPY_MEAN_SCRIPT = """
mean = np.mean([np.load(path) for path in glob.glob('long/s*.npy')], axis=0)
pl.read_parquet('long/s0.parquet').with_columns(c0=mean).write_csv('out.csv')
"""
GROUPED_ZSCORE_SCRIPT = """
index = pl.read_parquet('groups.parquet')
x = pl.col('c0')
zscore = (x - x.mean().over('group')) / x.std(0).over('group')
frames = [index.hstack(pl.read_csv(path).select('c0')).select(zscore) for path in glob.glob('groups/*')]
index.select('id').hstack((frames[0] + frames[1] + frames[2]) / 3).write_csv('out.csv')
"""
CHECK_FILE_SCRIPT = """
frame = pd.read_csv('long/s0.csv')
sample = pd.read_csv('long/s1.csv')
assert list(frame) == list(sample) and np.isfinite(frame.c0).all()
assert frame.id.is_unique and frame.id.isin(sample.id).all()
"""
LOAD_OOF_TEMPLATE = """
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

def read_frames(prefix):
    return [pd.read_csv(path, index_col='id') for path in sorted(glob.glob('oof-{size}/' + prefix + '_*'))]

def cross_validate(model):
    return roc_auc_score(y, cross_val_predict(model, logit(x), y, method='predict_proba')[:, 1])

oof = read_frames('oof')
test = pd.concat(read_frames('sub'), axis=1)
x = pd.concat([frame.pred for frame in oof], axis=1).to_numpy()
y = oof[0].y
"""
BUILD_SCRIPT = """
cross_validate(LogisticRegression())
model = LogisticRegression().fit(logit(x), y)
pd.Series(model.predict_proba(logit(test.values))[:, 1], test.index).to_csv('out.csv')
"""
COMPARE_SCRIPT = """
from xgboost import XGBClassifier
best = max(x.T, key=lambda column: roc_auc_score(y, column))
blends = [x.mean(1), np.log(x).mean(1), np.median(x, 1), pd.DataFrame(x).rank().mean(axis=1).values]
cross_validate(LogisticRegression())
cross_validate(XGBClassifier(n_estimators=300, max_depth=3))
for rows in np.random.randint(len(y), size=(50, len(y))):
    scores = [roc_auc_score(y.values[rows], blend[rows]) for blend in (best, *blends)]
"""
INSPECT_SCRIPT = """
fold_scores = [roc_auc_score(y[fold::5], column[fold::5]) for column in x.T for fold in range(5)]
leave_one_out_scores = [roc_auc_score(y, np.delete(x, source, 1).mean(1)) for source in range(20)]
np.corrcoef(x.T)
pd.DataFrame(x).corr('spearman')
test.describe()
"""


class Case(NamedTuple):
    name: str
    command: list[str]
    baselines: dict[str, str]  # name -> Python source


def write_test_files(directory: Path, scale: float, rng: np.random.Generator) -> None:
    for name, (source_count, full_row_count, column_count) in DATASET_SHAPES.items():
        row_count = max(MIN_ROW_COUNT, round(full_row_count * scale))
        (directory / name).mkdir(parents=True, exist_ok=True)
        ids = pl.Series("id", np.arange(row_count))
        if name in ("small", "text ids", "shuffled"):
            ids = ("img_" + ids.hash().cast(pl.String).str.slice(0, 16)).alias("id")
        for source_index in range(source_count):
            columns = [pl.Series(f"c{index}", rng.random(row_count)) for index in range(column_count)]
            frame = pl.DataFrame([ids, *columns])
            if name == "shuffled":
                frame = frame[rng.permutation(row_count)]
            path = directory / name / f"s{source_index}.csv"
            frame.write_csv(path)
            if name == "long":
                write_other_formats(frame, path)
        if name == "groups":
            pl.DataFrame({"id": ids, "group": ids // 10}).write_parquet(directory / "groups.parquet")
    registry = {"sources": "groups/s*.csv", "index": "groups.parquet", "normalize": {"use": "zscore", "per": "group"}}
    (directory / "groups.yaml").write_text(json.dumps(registry))


def write_other_formats(frame: pl.DataFrame, csv_path: Path) -> None:
    frame.write_parquet(csv_path.with_suffix(".parquet"))
    frame.write_ipc(csv_path.with_suffix(".feather"))
    np.save(csv_path.with_suffix(".npy"), frame["c0"].to_numpy())
    csv_path.with_suffix(".gz").write_bytes(gzip.compress(csv_path.read_bytes(), 1))
    with zipfile.ZipFile(csv_path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(csv_path, csv_path.name)


def write_labelled_files(directory: Path, scale: float, rng: np.random.Generator) -> None:
    """Write OOF and test files with their registries, and record four runs for the commands that read the ledger."""
    for size, full_row_count in OOF_ROW_COUNTS.items():
        row_count = max(MIN_ROW_COUNT, round(full_row_count * scale))
        root = directory / f"oof-{size}"
        root.mkdir(exist_ok=True)
        signal = rng.normal(size=row_count)
        labels = pl.DataFrame({"id": np.arange(row_count), "y": (rng.normal(signal) > 1).astype(int)})
        for source_index in range(20):
            predictions = 1 / (1 + np.exp(-rng.normal(signal, 0.7)))
            labels.with_columns(pred=predictions).write_csv(root / f"oof_{source_index}.csv")
            labels.select("id", y=predictions[::-1].copy()).write_csv(root / f"sub_{source_index}.csv")
        registry = {
            "root": root.name,
            "sources": "*",
            "oof": "oof_{name}.csv",
            "test": "sub_{name}.csv",
            "labels": "y",
            "metric": "auc",
            "combine": "linear",
        }
        (directory / f"{size}.yaml").write_text(json.dumps(registry))

        variants = {name: {"combine": name} for name in ("mean", "median", "gmean", "linear")}
        (directory / f"runs-{size}.yaml").write_text(json.dumps(registry | {"variants": variants}))
        for name in variants:
            arguments = ["build", f"runs-{size}.yaml", "--variant", name, "-o", f"run-{size}-{name}.csv"]
            measure_process([*KENSEMBLE, *arguments], directory)


def create_mean_baselines(
    pattern: str, input_format: str = "csv", output: str = "out.csv", is_aligned: bool = True
) -> dict[str, str]:
    """Return scripts that average the files: joined by id and, if `is_aligned`, by position without validation."""
    output_format = "parquet" if output.endswith("parquet") else "csv"
    paths = f"sorted(glob.glob({pattern!r}))"
    baselines = {
        "pandas": f"{PANDAS_IMPORTS}frames = [pd.read_{input_format}(path).set_index('id') for path in {paths}]\n"
        f"(sum(frames) / len(frames)).to_{output_format}({output!r})"
    }
    if pattern.endswith("zip") or output.endswith(("gz", "zip")):
        return baselines

    polars_format = input_format.replace("feather", "ipc")
    read = (
        f"{POLARS_IMPORTS}frames = [pl.read_{polars_format}(path) for path in {paths}]\nids = frames[0].select('id')\n"
    )
    join = "frames[1:] = [ids.join(frame, on='id', maintain_order='left') for frame in frames[1:]]\n"
    average = (
        "total = frames[0].drop('id')\n"
        "for frame in frames[1:]: total = total + frame.drop('id')\n"
        f"ids.hstack(total / len(frames)).write_{output_format}({output!r})"
    )
    baselines["polars"] = read + join + average
    if is_aligned:
        baselines["by position"] = read + average
    return baselines


def iter_file_cases() -> Iterator[Case]:
    blend = [*KENSEMBLE, "blend", "-o"]
    for name in DATASET_SHAPES:
        if name != "groups":
            pattern = f"{name}/s*.csv"
            baselines = create_mean_baselines(pattern, is_aligned=name != "shuffled")
            yield Case(f"blend: {name}", [*blend, "out.csv", pattern], baselines)
    for suffix, input_format in {"gz": "csv", "zip": "csv", "parquet": "parquet", "feather": "feather"}.items():
        pattern = f"long/s*.{suffix}"
        yield Case(f"read {suffix}", [*blend, "out.csv", pattern], create_mean_baselines(pattern, input_format))
    command = [*blend, "out.csv", "long/s*.npy", "--sample", "long/s0.parquet"]
    yield Case("read npy", command, {"by position": POLARS_IMPORTS + NUMPY_MEAN_SCRIPT})
    for suffix in ("csv.gz", "zip", "parquet"):
        output = f"out.{suffix}"
        yield Case(
            f"write {suffix}", [*blend, output, "long/s*.csv"], create_mean_baselines("long/s*.csv", output=output)
        )
    command = [*KENSEMBLE, "build", "groups.yaml", "-o", "out.csv"]
    yield Case("build: a million groups", command, {"by position": POLARS_IMPORTS + GROUPED_ZSCORE_SCRIPT})
    command = [*KENSEMBLE, "check", "long/s0.csv", "--sample", "long/s1.csv"]
    yield Case("check FILE", command, {"pandas": PANDAS_IMPORTS + CHECK_FILE_SCRIPT})


def iter_api_cases() -> Iterator[Case]:
    setup = PANDAS_IMPORTS + "frames = [pd.read_parquet(path) for path in glob.glob('long/s*.parquet')]\n"
    code = "import kensemble\nkensemble.blend(dict(zip('abcd', frames)), normalize='rank').to_pandas()"
    baseline = "(sum(frame.set_index('id').rank(pct=True) for frame in frames) / 4).reset_index()"
    yield Case("API blend", create_python_command(setup + code), {"pandas": setup + baseline})

    setup += "frames = [frame.set_index('id') for frame in frames]\n"
    code = "import kensemble\nkensemble.blend(frames).to_pandas()"
    yield Case("API mean", create_python_command(setup + code), {"pandas": setup + "(sum(frames) / 4).reset_index()"})


def iter_labelled_cases(size: str) -> Iterator[Case]:
    setup = PANDAS_IMPORTS + LOAD_OOF_TEMPLATE.format(size=size)
    registry = f"{size}.yaml"
    frozen_file = f"{size}.frozen.json"
    commands = {
        "build, learned": (["build", registry, "-o", "out.csv"], BUILD_SCRIPT),
        "freeze": (["freeze", registry, "-o", frozen_file], BUILD_SCRIPT),
        "compare": (["compare", registry, "--skip", "auto,greedy"], COMPARE_SCRIPT),
        "inspect": (["inspect", registry], INSPECT_SCRIPT),
        "check": (["check", registry], "assert all(frame.y.equals(y) for frame in oof) and test.notna().all().all()"),
        "init": (["init", f"oof-{size}", "-o", "out/draft.yaml"], "[frame.describe() for frame in oof]"),
    }
    for name, (arguments, baseline) in commands.items():
        yield Case(f"{name}: {size}", [*KENSEMBLE, *arguments], {"scikit-learn": setup + baseline})
    command = [*KENSEMBLE, "apply", frozen_file, "-o", "out.csv"]
    yield Case(f"apply: {size}", command, create_mean_baselines(f"oof-{size}/sub_*"))
    command = create_python_command(f"import kensemble; kensemble.build({registry!r}, 'out.csv')")
    yield Case(f"API build: {size}", command, {"scikit-learn": setup + BUILD_SCRIPT})


def iter_ledger_cases(size: str) -> Iterator[Case]:
    list_files = "print(pd.DataFrame({'file': glob.glob('run-*')}))"
    correlate_files = (
        f"frames = [pd.read_csv(path, index_col='id') for path in glob.glob('run-{size}-*')]\n"
        "print(pd.concat(frames, axis=1).corr('spearman'))"
    )
    registry = f"runs-{size}.yaml"
    yield Case(f"runs: {size}", [*KENSEMBLE, "runs", registry], {"pandas": PANDAS_IMPORTS + list_files})
    yield Case(f"pick: {size}", [*KENSEMBLE, "pick", registry, "--all"], {"pandas": PANDAS_IMPORTS + correlate_files})


def iter_cases() -> Iterator[Case]:
    for argument in ("--help", "plugins", "schema"):
        yield Case(argument, [*KENSEMBLE, argument], {"import pandas": PANDAS_IMPORTS})
    yield from iter_file_cases()
    yield from iter_api_cases()
    for size in OOF_ROW_COUNTS:
        yield from iter_labelled_cases(size)
        yield from iter_ledger_cases(size)


def measure_uncached(command: list[str], directory: Path) -> Measurement:
    """Measure `command` with an empty cache and no earlier output."""
    for name in ("cache", "out"):
        shutil.rmtree(directory / name, ignore_errors=True)
    for output_path in directory.glob("out.*"):
        output_path.unlink()
    return measure_process(command, directory)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names contain one of these")
    parser.add_argument("--without", nargs="+", default=[], help="baselines to skip, such as pandas")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the row counts")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve() / f"scale-{arguments.scale:g}"
    marker_path = directory / "generated"
    if not marker_path.exists():
        rng = np.random.default_rng(11)
        write_test_files(directory, arguments.scale, rng)
        write_labelled_files(directory, arguments.scale, rng)
        marker_path.touch()

    for case in iter_cases():
        if not any(word in case.name for word in arguments.only):
            continue
        commands = {"kensemble": case.command}
        for name, code in case.baselines.items():
            if name not in arguments.without:
                commands[name] = create_python_command(code)
        cases = {name: partial(measure_uncached, command, directory) for name, command in commands.items()}
        print_comparison(case.name, measure_interleaved(cases, arguments.repeats))


if __name__ == "__main__":
    main()
