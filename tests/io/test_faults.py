"""After any failure the previous output is intact, no stale value is used and no temporary file remains."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

resource = pytest.importorskip("resource")
ROW_COUNT = 6000
PREVIOUS_OUTPUT = b"id,t\n0,9\n"
# Blocks the build partway through the stage named by STAGE, until a file `go` exists.
BLOCKING_PLUGINS = """
    import collections, os, pathlib, time
    from kensemble import normalizer, postprocessor

    calls = collections.Counter()

    def block_at(stage, after=0):
        calls[stage] += 1
        if stage == os.environ.get("STAGE") and calls[stage] > after:
            pathlib.Path(f"waiting{os.getpid()}").touch()
            deadline = time.monotonic() + 100
            while not os.path.exists("go") and time.monotonic() < deadline:
                time.sleep(0.01)

    @normalizer
    def reading(x):
        block_at("reading", after=4)
        return x

    @postprocessor(elementwise=True)
    def writing(pred):
        block_at("writing", after=6)
        return pred

    def replace(part, path, real=os.replace):
        block_at("renaming" if path.suffix == ".csv" else "caching")
        real(part, path)

    os.replace = replace
    block_at("starting")
"""


class BuildJob:
    def __init__(self, workspace):
        self.workspace = workspace
        self.cache_directory = Path(os.environ["KENSEMBLE_CACHE"])
        self.processes = []
        self.a = np.arange(ROW_COUNT) + 10_000
        self.b = np.arange(ROW_COUNT) * 3 + 10_000
        workspace.write_table("index.csv", id=range(ROW_COUNT), g=np.arange(ROW_COUNT) // 10)
        workspace.write_source("a.csv", self.a)
        workspace.write_source("b.csv", self.b)
        workspace.write_file("submission.csv", PREVIOUS_OUTPUT)
        workspace.write_file("gates.py", BLOCKING_PLUGINS)
        keys = {"sources": ["a.csv", "b.csv"], "index": "index.csv"}
        workspace.write_file("registry.yaml", keys)
        steps = {"normalize": {"use": "reading", "per": "g"}, "postprocess": "writing"}
        workspace.write_file("gated.yaml", {**keys, "plugins": "gates.py", **steps})
        self.wait_for_clock_tick()

    def wait_for_clock_tick(self):
        """Wait for the file system's clock to advance; until then, files are not cached."""
        time.sleep(2.1 if os.stat("a.csv").st_ctime_ns % 10**7 == 0 else 0.05)

    def start_blocked_at(self, stage):
        process = subprocess.Popen(
            [sys.executable, "-m", "kensemble", "build", "gated.yaml"],
            env={**os.environ, "STAGE": stage},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes.append(process)
        while not os.path.exists(f"waiting{process.pid}"):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        return process

    def list_partial_files(self):
        return list(self.workspace.path.parent.rglob(".*part"))

    def list_cache_entries(self):
        return sorted(self.cache_directory.glob("*.columns"), key=lambda path: path.stat().st_size)

    def assert_output_unchanged(self):
        assert Path("submission.csv").read_bytes() == PREVIOUS_OUTPUT
        assert not self.list_partial_files()

    def assert_output_correct(self):
        assert self.workspace.read_values() == ((self.a + self.b) / 2).tolist()
        assert not self.list_partial_files()

    def assert_builds(self):
        self.workspace.run_successfully("build", "registry.yaml")
        self.assert_output_correct()

    def change_source(self, in_place):
        """Change one value in the middle of b.csv, keeping the file's size and mtime."""
        before = os.stat("b.csv")
        self.b[ROW_COUNT // 2] += 2
        path = self.workspace.write_source("b.csv" if in_place else "new.csv", self.b)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        os.replace(path, "b.csv")
        assert os.stat("b.csv").st_size == before.st_size


@pytest.fixture
def job(workspace, monkeypatch):
    monkeypatch.setenv("KENSEMBLE_BLOCK_ROWS", "200")
    monkeypatch.setenv("KENSEMBLE_THREADS", "2")
    monkeypatch.setenv("KENSEMBLE_CACHE_MIN_MB", "0")
    job = BuildJob(workspace)
    yield job
    for process in job.processes:
        process.kill()
        process.wait()
        process.stderr.close()


@pytest.mark.parametrize("stage", ["starting", "reading", "writing"])
def test_sigint_exits_immediately(job, stage):
    process = job.start_blocked_at(stage)
    process.send_signal(signal.SIGINT)
    _, message = process.communicate(timeout=10)
    assert process.returncode == 130 and "Interrupted" in message and "Traceback" not in message
    job.assert_output_unchanged()


@pytest.mark.parametrize("stage", ["reading", "caching", "writing", "renaming"])
def test_next_build_removes_partial_files_after_sigkill(job, stage):
    process = job.start_blocked_at(stage)
    process.kill()
    process.wait()
    assert Path("submission.csv").read_bytes() == PREVIOUS_OUTPUT
    assert job.list_partial_files()
    job.assert_builds()


def test_concurrent_builds_both_succeed(job):
    processes = [job.start_blocked_at("reading"), job.start_blocked_at("reading")]
    Path("go").touch()
    assert [process.wait(60) for process in processes] == [0, 0]
    job.assert_output_correct()
    job.assert_builds()


@pytest.mark.parametrize("change", ["in place", "replaced", "truncated", "removed"])
def test_input_changed_during_build_is_an_error(job, change):
    process = job.start_blocked_at("reading")
    if change == "truncated":
        os.truncate("b.csv", 100)
    elif change == "removed":
        os.remove("b.csv")
    else:
        job.change_source(change == "in place")
    Path("go").touch()
    _, message = process.communicate(timeout=60)
    assert (process.returncode, message.strip()) == (2, "b.csv changed while it was being read; run again")
    job.assert_output_unchanged()


@pytest.mark.parametrize("in_place", [True, False])
def test_changed_file_with_same_size_and_mtime_misses_cache(job, in_place):
    job.assert_builds()
    assert job.list_cache_entries()
    job.change_source(in_place)
    job.wait_for_clock_tick()
    job.assert_builds()


def limit_file_size(size):
    """Return subprocess options under which writes fail after `size` bytes, as on a full disk."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would leave truncated .pyc files
    }


@pytest.mark.parametrize("name", ["submission.csv", "out.csv.gz", "out.zip", "out.parquet"])
def test_full_disk_keeps_previous_output(job, name):
    previous_output = job.workspace.write_file(name, PREVIOUS_OUTPUT)
    result = job.workspace.run_subprocess("build", "registry.yaml", "-o", name, **limit_file_size(10_000))
    assert (result.returncode, result.stderr.strip()) == (2, f"cannot write {name}: File too large")
    assert previous_output.read_bytes() == PREVIOUS_OUTPUT and not job.list_partial_files()


def test_full_disk_skips_cache(job):
    result = job.workspace.run_subprocess("build", "registry.yaml", "-o", "out.csv.gz", **limit_file_size(40_000))
    assert result.returncode == 0, result.stderr
    assert len(job.list_cache_entries()) == 1 and not job.list_partial_files()  # only the ids fit
    job.assert_builds()


def test_full_scratch_space_is_an_error(job):
    result = job.workspace.run_subprocess("blend", "a.csv", "--normalize", "rank", **limit_file_size(10_000))
    assert result.returncode == 2 and "for scratch space: File too large" in result.stderr
    job.assert_output_unchanged()


def test_read_only_directories(job, tmp_path):
    command = [sys.executable, "-m", "kensemble", "build", "registry.yaml"]
    if os.geteuid() == 0:  # root ignores permissions unless it drops that capability
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]
        if not shutil.which("setpriv") or subprocess.run([*command[:3], "true"]).returncode:
            pytest.skip("cannot drop CAP_DAC_OVERRIDE")
    job.cache_directory.mkdir(mode=0o555)
    job.workspace.path.chmod(0o555)
    read_only_result = subprocess.run(command, capture_output=True, text=True)
    writable_result = subprocess.run([*command, "-o", tmp_path / "out.csv"], capture_output=True, text=True)
    job.workspace.path.chmod(0o755)
    assert (read_only_result.returncode, read_only_result.stderr.strip()) == (
        2,
        "cannot write submission.csv: Permission denied",
    )
    assert writable_result.returncode == 0 and not job.list_cache_entries(), writable_result.stderr
    job.assert_output_unchanged()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_closed_stdout_prints_no_error(job, flags):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "kensemble", "build", "registry.yaml", *flags]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert result.stderr == ""
    job.assert_output_correct()


def test_unwritable_stdout_keeps_new_output(job):
    command = [sys.executable, "-m", "kensemble", "build", "registry.yaml"]
    with job.workspace.write_file("log", b"x" * 10**6).open("a") as log:
        result = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True, **limit_file_size(10**6))
    assert result.returncode == 2 and result.stderr.endswith("report cannot be printed: File too large\n")
    job.assert_output_correct()


LABEL_KEYS = {"labels": "g", "oof": "oof.csv", "test": "{name}"}
PLUGINS = {
    "loader": ('loader(suffixes=[".custom"])', "path", "np.ones(6000)", {"sources": ["a.csv", "c.custom"]}),
    "normalizer": ("normalizer", "x", "x", {"normalize": "custom"}),
    "combiner": ("combiner", "x, weights", "x[0]", {"combine": "custom"}),
    "postprocessor": ("postprocessor", "x", "x", {"postprocess": "custom"}),
    "metric": ("metric(higher_is_better=True)", "y, x", "x[0]", {"metric": "custom", **LABEL_KEYS}),
}
FAULTS = {
    "raises": ("1 / 0", "ZeroDivisionError"),
    "exits": ("sys.exit(0)", "SystemExit"),
    "NaN": ("{} * np.nan", "nan"),
    "shape": ("np.ones(3)", {"loader": "3 rows", "metric": "not one number"}),
    "None": ("None", "None"),
    "writes": ("x.fill(0)", "read-only"),
}


@pytest.mark.parametrize(("kind", "fault"), [(k, m) for k in PLUGINS for m in FAULTS if (k, m) != ("loader", "writes")])
def test_error_names_faulty_plugin(job, kind, fault):
    decorator, parameters, valid_result, keys = PLUGINS[kind]
    result, cause = FAULTS[fault]
    code = f"import sys, kensemble, numpy as np\n@kensemble.{decorator}\ndef custom({parameters}):\n"
    cause = cause.get(kind, "shape") if isinstance(cause, dict) else cause
    job.workspace.write_file("custom.py", f"{code}    return {result.format(valid_result)}\n")
    job.workspace.write_file("c.custom", "")
    job.workspace.write_table("oof.csv", id=range(20), g=range(20), t=np.arange(20) % 7 / 3)
    message = job.workspace.build_expecting_error({"sources": ["a.csv", "b.csv"], "plugins": "custom.py", **keys})
    assert "custom" in message and cause.lower() in message.lower()
    job.assert_output_unchanged()
