"""The single-cell recipe matches pandas, with the same bytes for any block size, thread count or cache state."""

import re
import time

import numpy as np
import pandas as pd
import pytest
import yaml

from kensemble.io.csv_table import CsvTable


def write_single_cell_files(seed, shuffled=()):
    """Write a small single-cell competition; return the expected blend and the registry."""
    rng = np.random.default_rng(seed)
    sizes = np.r_[np.full(30, 14), rng.integers(2, 90, 25)]
    cells = pd.Series(np.repeat([f"c{number}" for number in rng.permutation(len(sizes))], sizes))
    ids = pd.DataFrame({"row_id": np.arange(len(cells))})
    ids.assign(cell_id=cells.astype("category")).to_parquet("evaluation.parquet", row_group_size=300)
    ids.assign(target=0.0).to_parquet("sample.parquet")
    spans = {"cite": (0, 420), "multi": (420, len(cells))}
    sources = {"a": ("cite", 1.0), "b": ("cite", 0.7), "c": ("multi", 1.0), "d": ("multi", 0.3), "e": ("multi", 0.2)}
    expected = np.zeros(len(cells))
    for name, (segment, weight) in sources.items():
        frame = ids.assign(target=rng.normal(rng.random(), rng.uniform(0.3, 4), len(cells)))
        saved = frame.sample(frac=1, random_state=seed) if name in shuffled else frame
        saved.to_csv(f"{name}.csv", index=False)
        scores = frame["target"].groupby(cells).transform(lambda x: (x - x.mean()) / x.std(ddof=0)).to_numpy()
        share = weight / sum(w for s, w in sources.values() if s == segment)
        expected[slice(*spans[segment])] += share * scores[slice(*spans[segment])]
    time.sleep(0.03)  # a file is not cached until the clock has advanced
    return expected, {
        "id": "row_id",
        "sample": "sample.parquet",
        "index": "evaluation.parquet",
        "test": "{name}.csv",
        "segments": {name: {"rows": span} for name, span in spans.items()},
        "sources": {name: {"segment": segment, "weight": weight} for name, (segment, weight) in sources.items()},
        "normalize": {"use": "zscore", "per": "cell_id"},
    }


@pytest.fixture(autouse=True)
def cache_small_files(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")


@pytest.mark.parametrize("seed", range(4))
def test_bytes_do_not_depend_on_blocks_threads_or_cache(workspace, monkeypatch, seed):
    expected, registry = write_single_cell_files(seed, shuffled="bd" if seed % 2 else "")
    rng = np.random.default_rng(seed)
    outputs = set()
    for attempt in range(6):
        monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", str([1, 10**6, *rng.integers(2, 500, 4)][attempt]))
        monkeypatch.setenv("KENSEMBLE_THREADS", str(rng.integers(1, 5)))
        options = ["--no-cache"] if attempt % 3 == 0 else []
        workspace.build(registry, *options)
        outputs.add((workspace.path / "submission.csv").read_bytes())
    assert len(outputs) == 1
    np.testing.assert_allclose(workspace.read_values("target"), expected, atol=1e-12)


@pytest.mark.parametrize("name", ["o.csv.gz", "o.zip", "o.parquet"])
@pytest.mark.parametrize(("normalize", "combine"), [("rank", "median"), ("minmax", "gmean"), ("zscore", "trimmed")])
def test_output_formats_do_not_depend_on_block_size(workspace, monkeypatch, name, normalize, combine):
    write_single_cell_files(0, shuffled="b")
    outputs = set()
    for rows in ("7", "333", "100000"):
        monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", rows)
        workspace.run_successfully(
            "blend", "a.csv", "b.csv", "c.csv", "--normalize", normalize, "--combine", combine, "-o", name
        )
        outputs.add((workspace.path / name).read_bytes())
    assert len(outputs) == 1


def test_rows_swapped_late_in_file_are_joined_by_id(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "40")
    expected, registry = write_single_cell_files(0)
    lines = (workspace.path / "d.csv").read_text().splitlines()
    lines[-3], lines[-50] = lines[-50], lines[-3]
    workspace.write_file("d.csv", "\n".join(lines))
    workspace.build(registry)
    np.testing.assert_allclose(workspace.read_values("target"), expected, atol=1e-12)


def test_example_registry_builds(workspace, project_directory):
    write_single_cell_files(0)
    registry = yaml.safe_load((project_directory / "registries/single-cell.yaml").read_text())
    assert [segment["rows"] for segment in registry["segments"].values()] == [[0, 6812820], [6812820, 65744180]]
    rows = len(pd.read_csv("a.csv"))
    for name in registry["sources"]:
        workspace.write_file(f"{name}/submission.csv", (workspace.path / "a.csv").read_bytes())
    (workspace.path / "sample.parquet").rename("sample_submission.parquet")
    segments = {"citeseq": {"rows": [0, 420]}, "multiome": {"rows": [420, rows]}}
    workspace.build(registry | {"root": ".", "segments": segments})
    by_cell = pd.Series(workspace.read_values("target")).groupby(
        pd.read_parquet("evaluation.parquet")["cell_id"].astype(str)
    )
    np.testing.assert_allclose(by_cell.std(ddof=0), 1)


@pytest.mark.parametrize("edit", [{"combine": "median"}, {"normalize": "rank"}, {"normalize": "f", "plugins": "p.py"}])
def test_rebuild_after_edit_parses_no_source(workspace, monkeypatch, edit):
    _, registry = write_single_cell_files(0)
    workspace.write_file("p.py", "import kensemble\n@kensemble.normalizer\ndef f(x): return x - x.min()\n")
    workspace.build(registry)
    registry["sources"]["a"]["weight"] = 5
    registry |= edit
    workspace.build(registry, "--no-cache", "-o", "uncached.csv")
    monkeypatch.setattr(CsvTable, "iter_batches", lambda *_: pytest.fail("a source was parsed"))
    workspace.build(registry)
    assert workspace.read_values("target") == workspace.read_values("target", "uncached.csv")


def test_cached_build_has_same_report_and_digests(workspace, monkeypatch):
    monkeypatch.setattr("kensemble.data.inputs._MAX_FULLY_HASHED_BYTES", 0)
    _, registry = write_single_cell_files(0)
    frame = pd.read_csv("a.csv")
    frame.assign(target=frame["target"].where(frame.index >= 28, 7)).to_csv("a.csv", index=False)
    time.sleep(0.03)
    first = workspace.build(registry)
    monkeypatch.setattr(CsvTable, "iter_batches", lambda *_: pytest.fail("a source was parsed"))
    second = workspace.build(registry)
    assert second["notes"] == first["notes"] == ["a: constant groups that zscore set to 0: 2"]
    assert (second["segments"], second["summary"]) == (first["segments"], first["summary"])
    runs = [workspace.run_json("runs", "show", "registry.yaml", record["id"]) for record in (first, second)]
    digests = [re.findall(r"values:\w+", str(run)) for run in runs]
    assert digests[0] == digests[1] != []
