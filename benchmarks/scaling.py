"""Measure a build's CPU time and peak memory at 1x and 10x the rows, sources, columns and groups, and by CSV dialect.

python benchmarks/scaling.py [CASE...]

Each build runs in its own process, without the cache. `start-up` is a build of two rows.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from harness import KENSEMBLE, measure_process

DIALECTS = {
    "standard": lambda data: data,
    "trailing-comma": lambda data: data.replace(b"\n", b",\n"),
    "padded": lambda data: data.replace(b",", b" , "),
    "decimal-commas": lambda data: data.replace(b",", b";").replace(b".", b","),
    "quoted": lambda data: (b'"' + data.replace(b",", b'","').replace(b"\n", b'"\n"'))[:-1],
    "doubled-returns": lambda data: data.replace(b"\n", b"\r\r\n"),
}


@dataclass(frozen=True)
class Workload:
    row_count: int
    source_count: int = 2
    column_count: int = 1
    group_count: int = 0
    is_shuffled: bool = False
    dialect: str = "standard"


# The base workload, and the field that is multiplied by ten.
SCALING_CASES = {
    "rows": (Workload(500_000), "row_count"),
    "shuffled-rows": (Workload(200_000, is_shuffled=True), "row_count"),
    "sources": (Workload(50_000, source_count=20), "source_count"),
    "names": (Workload(100, source_count=500), "source_count"),
    "columns": (Workload(1_000, column_count=1_000), "column_count"),
    "groups": (Workload(1_000_000, group_count=20_000), "group_count"),
}


def write_inputs(directory: Path, workload: Workload) -> None:
    rng = np.random.default_rng(0)
    values = rng.random((workload.row_count, workload.column_count)).round(6)
    frame = pl.DataFrame(values, orient="row").with_row_index("id")
    if workload.is_shuffled:
        frame = frame.with_columns(pl.format("row_{}", "id").alias("id"))
    registry = {"sources": [f"{index}.csv" for index in range(workload.source_count)]}
    data = DIALECTS[workload.dialect](frame.write_csv().encode())
    for file_name in registry["sources"]:
        if workload.is_shuffled:
            data = frame[rng.permutation(workload.row_count)].write_csv().encode()
        (directory / file_name).write_bytes(data)
    if workload.group_count:
        group_size = workload.row_count // workload.group_count
        frame.select("id", group=pl.col("id") // group_size).write_csv(directory / "index.csv")
        registry |= {"index": "index.csv", "normalize": {"use": "zscore", "per": "group"}}
    (directory / "registry.yaml").write_text(json.dumps(registry))


def run_workload(title: str, workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), workload)
        measurement = measure_process([*KENSEMBLE, "build", "registry.yaml", "--no-cache"], Path(directory))
    print(f"{title:30} {measurement.cpu_seconds:7.2f} s CPU {measurement.peak_megabytes:6.0f} MB", flush=True)


def main(case_names: list[str]) -> None:
    run_workload("start-up", Workload(2))
    for name in case_names or [*SCALING_CASES, *DIALECTS]:
        if name in DIALECTS:
            run_workload(f"{name}, 2 x 2,000,000", Workload(2_000_000, dialect=name))
            continue
        workload, field_name = SCALING_CASES[name]
        for factor in (1, 10):
            size = factor * getattr(workload, field_name)
            run_workload(f"{name} {size:,}", replace(workload, **{field_name: size}))


if __name__ == "__main__":
    main(sys.argv[1:])
