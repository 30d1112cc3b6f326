"""Find the files that a registry's paths, templates and globs name."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kensemble._utils.formatting import format_items, format_path, suggest_choice
from kensemble.exceptions import KensembleError
from kensemble.io.dataframe import convert_to_table
from kensemble.io.table import TableInput

NAME_PLACEHOLDER = "{name}"
_MAX_SUGGESTION_COUNT = 20  # each suggestion lists a whole directory
_MAX_SUGGESTED_PATH_LENGTH = 1000
_WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}  # any other wildcard matches one character


def is_glob(text: str) -> bool:
    return bool(re.search(r"[*?[]", text))


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names` with runs of digits compared as numbers, so that fold2 precedes fold10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


@dataclass(frozen=True)
class FileResolver:
    root: Path
    id_columns: tuple[str, ...] = ()  # name the levels of an unnamed pandas index
    excluded_paths: frozenset[Path] = frozenset()  # never matched by `match_names`
    _missing_paths: list[Path] = field(default_factory=list)

    def resolve_inputs(self, value: Any, name: str) -> tuple[TableInput, ...]:
        """Return the tables of `value`: a path, a glob, an in-memory table or a list of those.

        `name` replaces `{name}`. Raise `KensembleError` if a path or glob names no file.
        """
        if isinstance(value, list | tuple) and value:
            return tuple(dict.fromkeys(table for item in value for table in self.resolve_inputs(item, name)))
        if isinstance(value, dict | list | tuple | None):
            raise KensembleError("needs a path; quote it if it starts with {name}")
        if not isinstance(value, str | os.PathLike):
            return (convert_to_table(name, lambda: value, ids=self.id_columns),)
        template = os.fspath(value)
        if "\0" in template:
            raise KensembleError("needs a path; use single quotes or / in it")
        paths = self.find_existing_paths(template, name)
        if paths:
            return tuple(paths)
        pattern = template.replace(NAME_PLACEHOLDER, name)
        if is_glob(template):
            raise KensembleError(f"'{pattern}' matches no file in {format_path(self.root)}")
        path = self.expand_template(template, name)
        self._missing_paths.append(path)
        raise KensembleError(_describe_missing_file(path, suggest=len(self._missing_paths) <= _MAX_SUGGESTION_COUNT))

    def expand_template(self, template: str, name: str) -> Path:
        """Return the path or glob of `template` for the source `name`."""
        return self.root / os.path.expanduser(template.replace(NAME_PLACEHOLDER, name))

    def find_existing_paths(self, value: Any, name: str) -> list[Path]:
        """Return the files of a path, a glob or a list of them, ignoring missing files and in-memory tables."""
        if isinstance(value, list | tuple):
            return [path for item in value for path in self.find_existing_paths(item, name)]
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            return []
        template = os.fspath(value)
        literal_path = self.expand_template(template, name)
        if os.path.isfile(literal_path):
            return [Path(os.path.abspath(literal_path))]
        if not is_glob(template):
            return []
        matches = self._match_files(template.replace(NAME_PLACEHOLDER, glob.escape(name)))
        return [Path(os.path.abspath(self.root / match)) for match in matches]

    def match_names(self, template: str, pattern: str) -> dict[str, list[Path]]:
        """Return the files of `template` for each source name that matches the glob `pattern`."""
        template = Path(os.path.expanduser(template)).as_posix()
        pattern = Path(os.path.expanduser(pattern)).as_posix()
        prefix, *suffixes = map(_convert_glob_to_regex, template.split(NAME_PLACEHOLDER))
        regex = f"{prefix}(?P<name>{_convert_glob_to_regex(pattern)}){'(?P=name)'.join(suffixes)}"
        paths_by_name: dict[str, list[Path]] = {}
        for file_name in self._match_files(template.replace(NAME_PLACEHOLDER, pattern)):
            path = Path(os.path.abspath(self.root / file_name))
            match = re.fullmatch(regex, Path(file_name).as_posix())
            if match and path not in self.excluded_paths:
                paths_by_name.setdefault(match["name"], []).append(path)
        return paths_by_name

    def _match_files(self, pattern: str) -> list[str]:
        if "\0" in pattern:
            return []
        matches = glob.glob(os.path.expanduser(pattern), root_dir=self.root, recursive=True)
        return sort_naturally(match for match in matches if os.path.isfile(self.root / match))


def _convert_glob_to_regex(pattern: str) -> str:
    """Return a regex that locates the source name in a path. `glob` has already checked character classes."""
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[!?.[^\]]*\])", pattern)  # wildcards are at the odd indices
    return "".join(
        _WILDCARD_REGEXES.get(part, "[^/]") if index % 2 else re.escape(part) for index, part in enumerate(parts)
    )


def _describe_missing_file(path: Path, suggest: bool) -> str:
    if os.path.isdir(path):
        return f"'{format_path(path)}' is a directory; name a file in it, or a glob such as '{path.name}/*.csv'"
    if not suggest or len(str(path)) > _MAX_SUGGESTED_PATH_LENGTH:
        return f"no file {format_items([format_path(path)])}."
    message = f"no file '{format_path(path)}'."
    if "\\" in str(path) and os.sep == "/":
        return f"{message} Did you mean / in place of \\?"
    first_missing = next((parent for parent in reversed(path.parents) if not os.path.isdir(parent)), path)
    with suppress(OSError):
        advice = suggest_choice(first_missing.name, sorted(os.listdir(first_missing.parent)))
        if advice.startswith("Did"):
            return f"{message} {advice}"
    return message
