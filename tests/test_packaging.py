"""Test installed copies of the package. They use this environment's dependencies, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest


def run_process(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def install_package(requirement, target_directory):
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        *flags,
        "--disable-pip-version-check",
        "--target",
        target_directory,
        requirement,
    )
    return target_directory


def assert_installation_works(workspace, target_directory):
    # -S skips the .pth file through which an editable install finds the checkout.
    import_paths = [str(target_directory), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    python = (sys.executable, "-S")
    assert run_process(*python, "-c", "import kensemble; print(kensemble.__file__)", env=env).startswith(
        str(target_directory)
    )
    [script] = (target_directory / "bin").glob("kensemble*")
    command = (script,) if script.suffix else (*python, script)
    workspace.write_source("a.csv", [1, 2])
    workspace.write_source("b.csv", [6, 3], ids=[1, 0])
    workspace.write_file("registry.yaml", "sources: [a.csv, b.csv]")
    run_process(*command, "build", "registry.yaml", env=env)
    assert workspace.read_values() == [2, 4]


def test_wheel_contains_only_package_files_and_runs(workspace, project_directory, tmp_path):
    run_process(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", project_directory
    )
    [wheel] = (tmp_path / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archived_names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [
        path
        for path in (project_directory / "kensemble").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    assert archived_names == {
        path.relative_to(project_directory).as_posix() for path in files if not path.name.startswith(".")
    }
    assert {
        "kensemble/py.typed",
        "kensemble/report/page.html",
        "kensemble/commands/starters/metric.txt",
    } <= archived_names
    assert_installation_works(workspace, install_package(wheel, tmp_path / "site"))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_url_installs_and_runs(workspace, project_directory, tmp_path):
    # A new repository includes uncommitted edits, and can also be created from an unpacked source archive.
    clone = tmp_path / "clone"
    shutil.copytree(project_directory / "kensemble", clone / "kensemble", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(project_directory / name, clone)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run_process("git", *arguments, cwd=clone, env=env)
    assert_installation_works(workspace, install_package(f"git+{clone.as_uri()}", tmp_path / "site"))


def test_plugin_package_is_discovered_through_entry_point(workspace, tmp_path):
    workspace.write_file(
        "extra/pyproject.toml",
        """
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [project]
        name = "extra-steps"
        version = "1.0"
        [project.entry-points.kensemble]
        extra = "extra_steps"
        """,
    )
    plugin = "from kensemble import normalizer\n@normalizer\ndef tripled(x): return 3 * x"
    workspace.write_file("extra/extra_steps/__init__.py", plugin)
    workspace.write_source("a.csv", [1, 2])
    assert "unknown normalizer" in workspace.run_expecting_error("blend", "a.csv", "--normalize", "tripled")
    env = os.environ | {"PYTHONPATH": str(install_package(workspace.path / "extra", tmp_path / "site"))}
    assert "package extra-steps" in workspace.run_subprocess("plugins", "tripled", env=env).stdout
    assert workspace.run_subprocess("blend", "a.csv", "--normalize", "tripled", env=env).returncode == 0
    assert workspace.read_values() == [3, 6]
