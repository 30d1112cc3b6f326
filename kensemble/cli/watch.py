"""Rerun a command whenever its registry or plugins change. Polling works on every platform and file system."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from kensemble.exceptions import KensembleError

_POLL_INTERVAL_SECONDS = 0.2
FileContents = dict[Path, bytes | None]


def watch_and_rerun(command: Callable[[], object], registry: Path, plugins: Sequence[Path]) -> None:
    """Run `command` now and after every edit, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        while True:
            contents = _read_watched_files(registry, plugins)  # before the run, so that an edit during it is detected
            try:
                command()
            except SystemExit as exit_request:
                if exit_request.code != 2:  # status 2 is invalid input, which the next edit may fix
                    raise
            click.echo(f"Watching {click.format_filename(registry)} and its plugins; Ctrl-C stops.", err=True)
            _wait_for_change(registry, plugins, contents)
            _unload_modules({file.resolve().parent for file in contents if file != registry})


def _wait_for_change(registry: Path, plugins: Sequence[Path], initial: FileContents) -> None:
    """Return when the files differ from `initial` and two polls agree, since an editor may save in several steps."""
    previous = initial
    while True:
        current = _read_watched_files(registry, plugins)
        if current != initial and current == previous:
            return
        previous = current
        time.sleep(_POLL_INTERVAL_SECONDS)


def _unload_modules(directories: set[Path]) -> None:
    """Remove the modules in `directories` from `sys.modules`, so that a plugin's helpers are imported again."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and Path(file).parent.resolve() in directories:
            del sys.modules[name]


def _read_watched_files(registry: Path, plugins: Sequence[Path]) -> FileContents:
    from kensemble.plugin.manager import list_plugin_files
    from kensemble.registry.resolver import read_plugin_paths

    contents = {registry: _read_file(registry)}
    registry_plugins = read_plugin_paths(registry) if contents[registry] else []
    for path in [*plugins, *registry_plugins]:
        with suppress(KensembleError):
            contents |= {file: _read_file(file) for file in list_plugin_files(path)}
    return contents


def _read_file(path: Path) -> bytes | None:
    from kensemble.registry.yaml_loader import MAX_BYTES

    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_BYTES)
    return None
