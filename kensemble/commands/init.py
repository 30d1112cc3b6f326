"""Draft a registry from the files in a directory, and write it without overwriting anything."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kensemble._utils.formatting import format_path
from kensemble.commands.schema import create_registry_schema
from kensemble.exceptions import KensembleError
from kensemble.registry.catalog import load_catalog
from kensemble.scaffold.draft import Draft, Prompt, unwrap_single
from kensemble.scaffold.drafting import draft_registry

_SCHEMA_FILE_NAME = "kensemble.schema.json"
_MAX_PARENT_COUNT = 2  # of `..` components in a relative path


@dataclass(frozen=True)
class InitRecord:
    """The result of `init`. The field names are the `--json` keys."""

    output: str
    text: str
    sources: list[str]
    doubts: list[str]  # the texts of the CHECK lines
    left_out: dict[str, list[str]]  # paths, by reason
    commands: list[str]  # those that the registry has the files for


def init(
    directory: Path, output: Path | None = None, plugins: Sequence[Path] = (), prompt: Prompt | None = None
) -> InitRecord:
    """Write a registry for `directory`. Without a `prompt`, each open question becomes a CHECK line."""
    output = output or Path("registry.yaml")
    if not os.path.isdir(directory):
        raise KensembleError(f"{directory}: no such directory")
    if os.path.lexists(output):
        raise KensembleError(f"{output} already exists, and init never overwrites; choose another name with -o")
    catalog = load_catalog(plugins)
    draft = Draft(prompt)
    draft_registry(directory, catalog, draft)
    root = _format_registry_path(directory, output)
    if root != ".":
        draft.set_key("root", root)
    if plugins:
        draft.set_key("plugins", unwrap_single([_format_registry_path(path, output) for path in plugins]))
    text = draft.format_yaml(f"./{_SCHEMA_FILE_NAME}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        _create_file(output, text)
    except OSError as error:
        raise KensembleError(f"cannot write {output}: {error.strerror}") from None
    with suppress(OSError):  # an existing schema file is kept, and the registry does not need one
        _create_file(output.parent / _SCHEMA_FILE_NAME, json.dumps(create_registry_schema(catalog), indent=1) + "\n")
    checks = [check for key_checks in draft.checks.values() for check in key_checks]
    used_keys = set(draft.keys).union(*draft.keys["sources"].values())
    commands = ["compare", "build"] if "test" in used_keys or "oof" not in used_keys else ["compare"]
    return InitRecord(format_path(output), text, list(draft.keys["sources"]), checks, draft.excluded, commands)


def _format_registry_path(path: Path, registry_path: Path) -> str:
    """Return `path` relative to the registry; absolute if they are far apart or `..` would cross a symlink."""
    registry_directory = os.path.dirname(os.path.abspath(registry_path))
    absolute_path = os.path.abspath(path)
    try:
        relative_path = os.path.relpath(absolute_path, registry_directory)
    except ValueError:  # on another drive
        return Path(absolute_path).as_posix()
    crosses_symlink = relative_path.startswith("..") and os.path.realpath(registry_directory) != registry_directory
    is_distant = Path(relative_path).parts.count("..") > _MAX_PARENT_COUNT
    if crosses_symlink or is_distant or relative_path.startswith("~"):
        return Path(absolute_path).as_posix()
    return Path(relative_path).as_posix()


def _create_file(path: Path, text: str) -> None:
    """Create `path` exclusively, and remove it if the write fails."""
    data = text.encode()
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise
