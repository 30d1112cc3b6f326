"""Time `kensemble runs` on a short and a long ledger, and the cost of writing and recording a small build.

python benchmarks/ledger.py [--runs 10000] [--repeats 9]
"""

import os
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

from harness import KENSEMBLE, create_parser, measure_interleaved, measure_process

import kensemble


def create_ledger(directory: Path, run_count: int) -> None:
    """Record one build in `directory`, then copy its ledger rows until there are `run_count` runs."""
    directory.mkdir()
    for source_index in range(8):
        rows = "".join(f"{row},{row * (source_index + 1) % 11}\n" for row in range(100))
        (directory / f"m{source_index}.csv").write_text("id,t\n" + rows)
    (directory / "registry.yaml").write_text("sources: ['m*.csv']")
    measure_process([*KENSEMBLE, "build", "registry.yaml"], directory)

    with closing(sqlite3.connect(directory / "ledger/ledger.sqlite")) as connection, connection:
        run = connection.execute("SELECT * FROM runs").fetchone()
        details = connection.execute("SELECT * FROM details").fetchone()
        placeholders = ", ".join("?" * len(run))
        for number in range(2, run_count + 1):
            run_id = f"{number:08x}"
            connection.execute(f"INSERT INTO runs VALUES ({placeholders})", (number, run_id, *run[2:]))
            connection.execute("INSERT INTO details VALUES (?, ?, ?)", (run_id, *details[1:]))


def main() -> None:
    parser = create_parser(__doc__, repeats=9)
    parser.add_argument("--runs", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        directories = {"short": Path(root, "short"), "long": Path(root, "long")}
        create_ledger(directories["short"], 10)
        create_ledger(directories["long"], arguments.runs)
        for command in (["runs"], ["runs", "--json"]):
            cases = {
                name: partial(measure_process, [*KENSEMBLE, *command, "registry.yaml"], directory)
                for name, directory in directories.items()
            }
            measurements = measure_interleaved(cases, arguments.repeats)
            short_ms = 1000 * measurements["short"].seconds
            long_ms = 1000 * measurements["long"].seconds
            print(
                f"{' '.join(command)}: {short_ms:.0f} ms with 10 runs, {long_ms:.0f} ms with {arguments.runs:,}; "
                f"ratio {long_ms / short_ms:.2f}"
            )

        directory = directories["long"]
        os.environ.update(KENSEMBLE_HOME=str(directory / "ledger"), KENSEMBLE_CACHE=str(directory / "cache"))
        for write in (False, True):
            build = partial(
                kensemble.build,
                directory / "registry.yaml",
                directory / "submission.csv" if write else None,
                write=write,
            )
            seconds = median(repeat(build, number=1, repeat=5 * arguments.repeats))
            print(f"kensemble.build(write={write}): {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
