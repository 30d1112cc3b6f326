"""The built-in loaders. Each returns a table that is read lazily, in batches."""

from pathlib import Path

from kensemble._utils.formatting import format_path
from kensemble.io.csv_table import CsvTable
from kensemble.io.numpy_files import open_npy, open_npz
from kensemble.io.table import Table
from kensemble.plugin.decorators import loader


@loader(suffixes=[".csv", ".tsv", ".txt", ".gz", ".zip"])
def csv(path: Path) -> Table:
    """Text with commas, tabs, semicolons or bars: plain, gzipped, or alone in a zip."""
    return CsvTable(format_path(path), path)


@loader(suffixes=[".parquet", ".pq", ".pqt"])
def parquet(path: Path) -> Table:
    """Parquet; a named pandas index counts as columns, and so does each element of a list of floats."""
    from kensemble.io.arrow import open_parquet

    return open_parquet(format_path(path), path)


@loader(suffixes=[".feather", ".ftr", ".arrow"])
def feather(path: Path) -> Table:
    """Feather (Arrow IPC)."""
    from kensemble.io.arrow import open_feather

    return open_feather(format_path(path), path)


@loader(suffixes=[".npy"])
def npy(path: Path) -> Table:
    """A numeric numpy array, matched to the rows by position. Nothing is unpickled."""
    return open_npy(format_path(path), path)


@loader(suffixes=[".npz"])
def npz(path: Path) -> Table:
    """One numpy array, or several that columns chooses from, with or without ids. Nothing is unpickled."""
    return open_npz(format_path(path), path)
