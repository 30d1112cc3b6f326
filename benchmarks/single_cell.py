"""Time the single-cell recipe against a hand-tuned polars script, and compare their outputs.

    python benchmarks/single_cell.py DIRECTORY [--scale 1] [--cases build shuffled rank] [--repeats 3]

At scale 1 the inputs, which are generated once and kept in DIRECTORY, take 14 GB, and the outputs and cache 9 GB more.
"""

import copy
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from harness import KENSEMBLE, Measurement, create_parser, create_python_command, measure_interleaved, measure_process

SEGMENT_WEIGHTS = {"cite": [1.0, 0.7, 0.2], "multi": [1.0, 0.5, 0.3, 0.2, 0.2]}
SEGMENT_SHAPES = {"cite": (48_663, 140), "multi": (16_780, 3_512)}  # cells, rows per cell
PLUGIN_SOURCE = """
from kensemble import normalizer

@normalizer
def my_zscore(x):
    return (x - x.mean()) / x.std()
"""
EDITED_PLUGIN_SOURCE = PLUGIN_SOURCE.replace("x.std()", "(x.std() + 1e-9)")
# It reads only each source's own segment, joins by id only for the shuffled source, and validates nothing.
POLARS_SCRIPT = """
import json, sys
import polars as pl

registry = json.load(open(sys.argv[1]))
blends = []
for segment, segment_keys in registry["segments"].items():
    start, stop = segment_keys["rows"]
    row_count = stop - start
    sources = {name: source for name, source in registry["sources"].items() if source["segment"] == segment}
    total_weight = sum(source["weight"] for source in sources.values())
    index = pl.scan_parquet("index.parquet").slice(start, row_count)
    columns = []
    terms = []
    for name, source in sources.items():
        if "test" in source:
            values = index.select("row_id").join(pl.scan_csv(source["test"]), on="row_id", maintain_order="left")
        else:
            values = pl.scan_csv(f"{name}.csv").slice(start, row_count)
        columns.append(values.select(pl.col("target").alias(name)))
        x = pl.col(name)
        weight = source["weight"] / total_weight
        if registry["normalize"] == "rank":
            terms.append((x.rank() - 0.5) * (weight / row_count))
        else:
            terms.append((x - x.mean().over("cell")) * (weight / x.std(ddof=0).over("cell")))
    table = pl.concat([index, *columns], how="horizontal").with_columns(cell=pl.col("cell_id").rle_id().set_sorted())
    blends.append(table.select("row_id", target=pl.sum_horizontal(terms)))
pl.concat(blends).sink_csv("polars.csv")
"""


def prepare_registry(directory: Path, scale: float) -> dict:
    """Return the registry, after generating its inputs unless `directory` has them at this `scale`."""
    cell_sizes = {
        segment: np.full(round(cell_count * scale), rows_per_cell)
        for segment, (cell_count, rows_per_cell) in SEGMENT_SHAPES.items()
    }
    cite_row_count = int(cell_sizes["cite"].sum())
    row_count = cite_row_count + int(cell_sizes["multi"].sum())
    sources = {}
    for segment, weights in SEGMENT_WEIGHTS.items():
        for index, weight in enumerate(weights):
            sources[f"{segment}{index}"] = {"segment": segment, "weight": weight}

    marker_path = directory / f"generated-{row_count}"
    if not marker_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        for stale_marker in directory.glob("generated-*"):
            stale_marker.unlink()
        write_inputs(directory, list(sources), np.concatenate(list(cell_sizes.values())))
        marker_path.touch()
    return {
        "sample": "sample.parquet",
        "index": "index.parquet",
        "test": "{name}.csv",
        "segments": {"cite": {"rows": [0, cite_row_count]}, "multi": {"rows": [cite_row_count, row_count]}},
        "sources": sources,
        "normalize": {"use": "zscore", "per": "cell_id"},
    }


def write_inputs(directory: Path, source_names: list[str], cell_sizes: np.ndarray) -> None:
    rng = np.random.default_rng(7)
    row_count = int(cell_sizes.sum())
    ids = pl.DataFrame({"row_id": np.arange(row_count)})
    cell_names = pl.Series([rng.bytes(6).hex() for _ in cell_sizes], dtype=pl.Categorical)
    cell_ids = cell_names.gather(np.repeat(np.arange(len(cell_sizes)), cell_sizes))
    ids.with_columns(cell_id=cell_ids).write_parquet(directory / "index.parquet")
    ids.with_columns(target=0.0).write_parquet(directory / "sample.parquet")
    signal = rng.normal(size=row_count)
    for index, name in enumerate(source_names):
        dtype = np.float64 if index % 2 else np.float32  # printed with 17 and 8 digits
        values = ((signal + rng.normal(size=row_count)) * rng.uniform(0.3, 3)).astype(dtype)
        ids.with_columns(target=values).write_csv(directory / f"{name}.csv")
    ids.with_columns(target=values)[rng.permutation(row_count)].write_csv(directory / "shuffled.csv")


def edit_last_source(registry: dict, **keys: object) -> dict:
    edited = copy.deepcopy(registry)
    edited["sources"]["multi4"].update(keys)
    return edited


def measure_rebuild(directory: Path, registry: dict, plugin_source: str = PLUGIN_SOURCE) -> Measurement:
    """Build with the cache that the previous build left."""
    (directory / "registry.yaml").write_text(json.dumps(registry))
    (directory / "my_plugin.py").write_text(plugin_source)
    (directory / "kensemble.csv").unlink(missing_ok=True)
    return measure_process([*KENSEMBLE, "build", "registry.yaml", "-o", "kensemble.csv"], directory)


def measure_first_build(directory: Path, registry: dict) -> Measurement:
    shutil.rmtree(directory / "cache", ignore_errors=True)
    return measure_rebuild(directory, registry)


def measure_polars(directory: Path, registry: dict) -> Measurement:
    (directory / "registry.json").write_text(json.dumps(registry))
    (directory / "polars.csv").unlink(missing_ok=True)
    return measure_process([*create_python_command(POLARS_SCRIPT), "registry.json"], directory)


def compute_max_difference(directory: Path) -> float:
    actual = pl.read_csv(directory / "kensemble.csv")
    expected = pl.read_csv(directory / "polars.csv")
    assert actual["row_id"].equals(expected["row_id"])
    return (actual["target"] - expected["target"]).abs().max()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--cases", nargs="+", choices=["build", "shuffled", "rank"])
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    base = prepare_registry(directory, arguments.scale)
    with_minmax = base | {"normalize": {"use": "minmax", "per": "cell_id"}}
    with_plugin = base | {"plugins": "my_plugin.py", "normalize": {"use": "my_zscore", "per": "cell_id"}}
    registries = {
        "build": base,
        "shuffled": edit_last_source(base, test="shuffled.csv"),
        "rank": base | {"normalize": "rank"},
    }
    first_build = partial(measure_first_build, directory)
    rebuild = partial(measure_rebuild, directory)

    for case_name in arguments.cases or registries:
        registry = registries[case_name]
        cases = {"polars": partial(measure_polars, directory, registry), "first build": partial(first_build, registry)}
        if case_name == "build":  # each rebuild uses the cache of the first build before it
            cases |= {
                "rebuild, weight edited": partial(rebuild, edit_last_source(base, weight=0.4)),
                "rebuild, normalizer edited": partial(rebuild, with_minmax),
                "plugin: first build": partial(first_build, with_plugin),
                "plugin: weight edited": partial(rebuild, edit_last_source(with_plugin, weight=0.4)),
                "plugin: normalizer edited": partial(rebuild, with_plugin, EDITED_PLUGIN_SOURCE),
            }
        measurements = measure_interleaved(cases, arguments.repeats)
        for name, measurement in measurements.items():
            speedup = measurements["polars"].seconds / measurement.seconds
            print(f"{case_name:9} {name:27} {measurement} {speedup:6.2f}x", flush=True)
        rebuild(registry)  # the last timed build may have used an edited registry
        print(f"{case_name:9} maximum difference {compute_max_difference(directory):.1e}", flush=True)


if __name__ == "__main__":
    main()
