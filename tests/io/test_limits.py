"""Input beyond a documented limit is rejected in bounded time and memory; input just within it is read."""

import gzip
import os
import struct
import subprocess
import sys
import time
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")
MB = 1 << 20


def run_with_limits(*arguments, max_open_files=256):
    """Return the exit status and stderr of a command limited to 20 s of CPU and 1.5 GB of memory."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_DATA, (1500 * MB, 1500 * MB))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))

    # Each thread reserves memory that counts against the limit.
    threads = dict.fromkeys(["POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "2")
    command = [sys.executable, "-m", "kensemble", *arguments, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_limits, env=os.environ | threads)
    assert len(result.stderr) < 20_000
    return result.returncode, result.stderr


def run_expecting_rejection(*arguments):
    status, message = run_with_limits(*arguments)
    assert status == 2, message
    return message


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
REGISTRIES = {
    "size": ("# " + "x" * 3 * MB, "over 2 MB"),
    "depth": ("sources:\n" + "- " * 500_000, "32 deep"),
    "values": ("sources: [" + "a," * 900_000 + "]", "200,000 values"),
    "aliases": (ALIASES, "aliases"),
    "long aliases": (f'a: &a "{"x" * MB}"\nsources: [{"*a," * 100_000}]', "aliases"),
    "a long faulty line": ("sources: " + "[a: " * 9 + '"{' * (MB // 2) + "\n]]", "registry.yaml:"),
    "many mistakes": ("sources:\n" + "".join(f"  s{n}: {{weight: x}}\n" for n in range(10_000)), "more problems"),
}


@pytest.mark.parametrize("case", REGISTRIES)
def test_registry_beyond_limits_is_rejected(workspace, case):
    content, cause = REGISTRIES[case]
    assert cause in run_expecting_rejection("check", workspace.write_file("registry.yaml", content.encode()))


VALID_CSV = b"id,t\n" + b"".join(b"%d,1\n" % number for number in range(100))


@pytest.mark.parametrize(
    ("start", "filler", "cause"),
    [
        (b"", b"x", "limit of 16 MB"),
        (VALID_CSV, b"1", "limit of 16 MB"),
        (VALID_CSV + b'"', b"1,1\n", "is a quote left open?"),
        (b"", b"\n", "empty"),
    ],
    ids=["header", "row", "open quote", "blank lines"],
)
def test_line_beyond_limit_is_rejected(workspace, start, filler, cause):
    workspace.write_file("a.csv.gz", gzip.compress(start) + gzip.compress(filler * MB) * 200)
    assert cause in run_expecting_rejection("blend", "a.csv.gz")


def test_line_within_limit_is_read(workspace):
    workspace.write_file("a.csv", b"id,t\n" + b"7" * 15 * MB + b",1\nb,2\n")
    assert run_with_limits("blend", "a.csv") == (0, "")


def test_too_many_columns_are_rejected(workspace):
    workspace.write_file("a.csv", b"id" + b",c" * 4 * MB + b"\n1,1\n")
    assert "the limit is 100,000" in run_expecting_rejection("blend", "a.csv")
    np.save("a.npy", np.zeros((1, 100_001), bool))
    assert "100,001 columns" in workspace.run_expecting_error("blend", "a.npy")


def test_blank_lines_in_wide_file_use_bounded_memory(workspace):
    header = ",".join(f"c{n}" for n in range(2000))
    cells = ",1" * 2000
    workspace.write_file("a.csv", f"id,{header}\n1{cells}\n".encode() + b"\n" * MB + f"2{cells}\n".encode())
    assert run_with_limits("blend", "a.csv") == (0, "")
    assert workspace.read_cells("id") == ["1", "2"]


def test_gzip_beyond_expansion_limit_is_rejected(workspace):
    workspace.write_file("a.csv.gz", gzip.compress(VALID_CSV) + gzip.compress(b"1,0\n" * 4 * MB) * 1000)
    assert "expands past the limit of 1 GB plus 250 times" in run_expecting_rejection("blend", "a.csv.gz")


def test_zip_beyond_expansion_limit_is_rejected(workspace):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", VALID_CSV)
    data = bytearray((workspace.path / "a.zip").read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 3000 * MB)  # the declared size
    workspace.write_file("a.zip", bytes(data))
    assert "expands past the limit" in run_expecting_rejection("blend", "a.zip")


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_arrow_file_beyond_expansion_limit_is_rejected(workspace, monkeypatch, suffix):
    monkeypatch.setattr("kensemble.io.compression.BASE_EXPANSION_BYTES", 1000)
    zeros = pa.table({"id": np.zeros(4 * MB, np.int8), "t": np.zeros(4 * MB, np.int8)})
    if suffix == "parquet":
        pq.write_table(zeros, "a.parquet", compression="zstd")
    else:
        with pa.ipc.new_file("a.feather", zeros.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(zeros)
    assert "expands past the limit" in workspace.run_expecting_error("blend", f"a.{suffix}")


def test_sources_may_outnumber_file_descriptors(workspace, monkeypatch):
    for name, value in {"BLOCK_ROWS": "1000", "CACHE_MIN_MB": "0"}.items():
        monkeypatch.setenv(f"KENSEMBLE_{name}", value)
    ids = np.arange(4100)
    for number in range(160):
        order = ids[::-1] if number % 4 == 3 else ids  # reversed files are spilled to disk
        if number % 4 == 2:
            pq.write_table(pa.table({"id": order, "t": order + number}), f"s{number}.parquet")
        else:
            data = workspace.write_source("last.csv", order + number, order).read_bytes()
            if number % 4 == 1:
                workspace.write_file(f"s{number}.csv.gz", gzip.compress(data))
            else:
                workspace.write_file(f"s{number}.csv", data)
    time.sleep(0.05)
    for _ in ("cold", "cached"):
        assert run_with_limits("blend", "s[0-9]*", max_open_files=36) == (0, "")
        assert workspace.read_values() == pytest.approx(ids + 79.5)
