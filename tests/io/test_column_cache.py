"""The cache is used when it is valid, and never changes a result."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from kensemble.io.csv_table import CsvTable


@pytest.fixture(autouse=True)
def cache_small_files(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")


def wait_for_clock_tick():
    """Wait for the file system's clock to advance; until then, files are not cached."""
    time.sleep(2.1 if os.stat("a.csv").st_ctime_ns % 10**7 == 0 else 0.05)


def list_entries():
    return sorted(Path(os.environ["KENSEMBLE_CACHE"]).glob("*.columns"), key=lambda path: path.stat().st_size)


def forbid_parsing(monkeypatch):
    """Fail on any read of a CSV file other than a preview of its first rows."""
    iter_batches = CsvTable.iter_batches

    def iter_preview_batches(table, request):
        assert request.lossy, f"{table.name} was parsed"
        return iter_batches(table, request)

    monkeypatch.setattr(CsvTable, "iter_batches", iter_preview_batches)


def test_edited_normalizer_is_applied_to_cached_columns(workspace, monkeypatch):
    workspace.write_source("a.csv", [1.5, 2.5])
    wait_for_clock_tick()
    for factor in (2, 3):
        workspace.write_file("p.py", f"import kensemble\n@kensemble.normalizer\ndef f(x): return x * {factor}\n")
        workspace.run_successfully("blend", "a.csv", "--normalize", "f", "--plugins", "p.py")
        assert workspace.read_values() == [1.5 * factor, 2.5 * factor]
        assert len(list_entries()) == 2  # the ids and the source
        forbid_parsing(monkeypatch)


def test_same_draws_split_into_other_columns_miss_cache(workspace):
    workspace.write_table("a.csv", id=[0, 1], cat_tta0=[1, 3], dog_tta0=[10, 20], cat_tta1=[3, 5], dog_tta1=[30, 60])
    wait_for_clock_tick()
    test = {"path": "a.csv", "draws": "*_tta*"}
    workspace.build({"sources": "a", "test": test})
    assert workspace.read_values("target") == [11, 22]
    assert len(list_entries()) == 2
    workspace.build({"sources": "a", "test": test | {"columns": ["cat", "dog"]}})
    assert (workspace.read_values("cat"), workspace.read_values("dog")) == ([2, 4], [20, 40])
    assert len(list_entries()) == 3


def test_changed_groups_miss_cache(workspace):
    workspace.write_source("a.csv", [1, 2, 4, 8])
    for groups, expected, entry_count in [("aabb", [0.5, 1, 0.5, 1], 3), ("abab", [0.25, 0.25, 1, 1], 4)]:
        workspace.write_table("index.csv", id=range(4), g=groups)
        wait_for_clock_tick()
        workspace.build({"sources": "a.csv", "index": "index.csv", "normalize": {"use": "max", "per": "g"}})
        assert workspace.read_values() == expected
        assert len(list_entries()) == entry_count  # the ids, the source, and each version of the groups


@pytest.mark.parametrize("damage", ["bit flip", "truncation", "swap"])
def test_damaged_entry_is_parsed_again(workspace, monkeypatch, damage):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "200")
    values = np.arange(600) + 0.5
    workspace.write_source("a.csv", values)
    workspace.write_source("b.csv", 3 * values)
    wait_for_clock_tick()
    workspace.run_successfully("blend", "a.csv", "b.csv")
    entries = list_entries()
    contents = [path.read_bytes() for path in entries]
    assert len(entries) == 3
    for position in [1, 2] if damage == "swap" else [*range(0, 420, 41), 3000, -100, -9]:
        for index, (path, data) in enumerate(zip(entries, contents)):
            offset = position % len(data)
            damaged_contents = {
                "bit flip": data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :],
                "truncation": data[:offset],
                "swap": contents[(index + position) % 3],
            }
            path.write_bytes(damaged_contents[damage])
        workspace.run_successfully("blend", "a.csv", "b.csv")
        assert workspace.read_values() == (2 * values).tolist()
    forbid_parsing(monkeypatch)  # the entries were repaired
    workspace.run_successfully("blend", "a.csv", "b.csv")


def test_cache_stays_within_size_limit(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_CACHE_GB", "0.0001")
    workspace.write_source("a.csv", np.arange(6000) + 0.5)
    names = [shutil.copy("a.csv", f"copy{index}.csv") for index in range(6)]
    wait_for_clock_tick()
    workspace.run_successfully("blend", *names)
    assert 8 * 6000 < sum(path.stat().st_size for path in list_entries()) <= 0.0001 * 2**30


def test_note_from_parsing_is_repeated_by_rebuild(workspace):
    workspace.write_source("a.csv", [0.1, 0.2])
    workspace.write_source("b.csv", [0.3, 0.4], ids=["0.0", "1.0"])
    wait_for_clock_tick()
    for _ in range(2):
        assert "matched by value" in workspace.run_successfully("blend", "a.csv", "b.csv")
        assert len(list_entries()) == 2  # the ids and a.csv
