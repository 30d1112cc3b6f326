"""Measure the time and peak memory of whole processes. Requires Linux or macOS."""

import argparse
import compileall
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import kensemble

KENSEMBLE = [sys.executable, "-m", "kensemble"]
# A child's peak memory starts at its parent's, so a small intermediate process launches each command.
_LAUNCHER_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
seconds = time.perf_counter() - start
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\\n{seconds} {usage.ru_utime + usage.ru_stime} {peak_bytes}")
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: str

    def __str__(self) -> str:
        return f"{self.seconds:8.2f} s {self.peak_megabytes:7.0f} MB"


def create_parser(description: str, repeats: int = 3) -> argparse.ArgumentParser:
    """Create an argument parser with the `--repeats` option."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def create_python_command(code: str, interpreter: str = sys.executable) -> list[str]:
    return [interpreter, "-c", code]


@cache
def compile_package() -> None:
    """Compile kensemble, as pip does the baselines' libraries, so that no timed run includes compilation."""
    compileall.compile_dir(Path(kensemble.__file__).parent, quiet=1)


def measure_process(command: Sequence[object], directory: Path) -> Measurement:
    """Run `command` in `directory`, whose subdirectories `cache` and `ledger` hold kensemble's state."""
    environment = os.environ | {
        "KENSEMBLE_CACHE": str(directory / "cache"),
        "KENSEMBLE_HOME": str(directory / "ledger"),
    }
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, command)]
    compile_package()
    os.sync()  # keeps the previous run's disk writes out of this run's time
    process = subprocess.run(launcher, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    stdout, _, usage_line = process.stdout.rstrip().rpartition("\n")
    seconds, cpu_seconds, peak_bytes = map(float, usage_line.split())
    return Measurement(seconds, cpu_seconds, peak_bytes / 1e6, stdout)


def measure_interleaved(cases: Mapping[str, Callable[[], Measurement]], repeats: int) -> dict[str, Measurement]:
    """Return each case's median time and maximum memory. Interleaving spreads changes in load over all cases."""
    samples: dict[str, list[Measurement]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, measure in cases.items():
            samples[name].append(measure())
    return {
        name: Measurement(
            seconds=median(run.seconds for run in runs),
            cpu_seconds=median(run.cpu_seconds for run in runs),
            peak_megabytes=max(run.peak_megabytes for run in runs),
            stdout=runs[-1].stdout,
        )
        for name, runs in samples.items()
    }


def print_comparison(title: str, measurements: Mapping[str, Measurement]) -> None:
    """Print the measurement named "kensemble", then each baseline with its time divided by kensemble's."""
    line = f"{title:24}{measurements['kensemble']}"
    for name, baseline in measurements.items():
        if name != "kensemble":
            line += f" | {name} {baseline} {baseline.seconds / measurements['kensemble'].seconds:5.2f}x"
    print(line, flush=True)
