"""Hold a registry's keys and open questions while it is drafted, and format them as commented YAML."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from os.path import commonprefix
from typing import Any, Protocol, TypeVar

import yaml

from kensemble._utils.formatting import format_items

_INPUT_KEYS = ("root", "plugins", "id", "sample", "oof", "test", "labels", "cv", "metric")
_STEP_KEYS = ("normalize", "combine", "postprocess", "output")
_MAX_LINE_LENGTH = 100


@dataclass(frozen=True)
class Question:
    text: str
    default: str
    choices: Sequence[str]


Prompt = Callable[[Question], str]


class _HasPath(Protocol):
    @property
    def display_path(self) -> str: ...


T = TypeVar("T", bound=_HasPath)


@dataclass
class Draft:
    """Without a `prompt`, each question gets its default answer and a CHECK line."""

    prompt: Prompt | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)  # by key
    checks: dict[str, list[str]] = field(default_factory=dict)  # the texts of the CHECK lines, by key
    excluded: dict[str, list[str]] = field(default_factory=dict)  # paths, by reason

    def set_key(self, key: str, value: Any, comment: str = "") -> None:
        self.keys[key] = value
        self.comments[key] = comment

    def add_check(self, key: str, text: str) -> None:
        if text not in self.checks.setdefault(key, []):
            self.checks[key].append(text)

    def resolve_question(self, key: str, question: Question) -> str:
        """Return the user's answer, or the default with a CHECK line above `key`."""
        if self.prompt:
            return self.prompt(question)
        self.add_check(key, question.text)
        return question.default

    def confirm(self, key: str, text: str) -> bool:
        return self.resolve_question(key, Question(text, "yes", ["yes", "no"])) == "yes"

    def exclude(self, path: str, reason: str) -> None:
        self.excluded.setdefault(reason, []).append(path)

    def filter_files(self, files: Sequence[T], predicate: Callable[[T], bool], reason: str) -> list[T]:
        """Return the `files` that satisfy `predicate`, and record the others as excluded for `reason`."""
        selected = []
        for file in files:
            if predicate(file):
                selected.append(file)
            else:
                self.exclude(file.display_path, reason)
        return selected

    def format_yaml(self, schema_path: str) -> str:
        """Return the text of the registry, whose first line points editors to `schema_path`."""
        paragraphs = [
            [f"# yaml-language-server: $schema={schema_path}", *self._format_keys(_INPUT_KEYS)],
            self._format_keys(["sources"]),
            self._format_keys(_STEP_KEYS),
            [_format_comment(f"Left out, {reason}: {format_items(paths)}") for reason, paths in self.excluded.items()],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"

    def _format_keys(self, keys: Sequence[str]) -> list[str]:
        lines = []
        for key in keys:
            lines += [_format_comment(f"CHECK: {text}") for text in self.checks.get(key, ())]
            if key == "sources":
                lines += _format_sources(self.keys[key])
            elif key in self.keys:
                comment = f"  {_format_comment(self.comments[key])}" if self.comments.get(key) else ""
                lines.append(f"{key}: {_format_value(self.keys[key])}{comment}")
        return lines


def _format_sources(sources: dict[str, Any]) -> list[str]:
    if any(sources.values()):
        return ["sources:", *(f"  {_format_value(name)}: {_format_value(keys)}" for name, keys in sources.items())]
    line = f"sources: {_format_value(list(sources))}"
    if len(line) <= _MAX_LINE_LENGTH:
        return [line]
    return ["sources:", *(f"  - {_format_value(name)}" for name in sources)]


def _format_value(value: Any) -> str:
    """Format `value` as one line of YAML, with quotes where they are needed."""
    if isinstance(value, str) and not value.isprintable():
        return yaml.safe_dump(value, default_style='"', width=sys.maxsize).strip()
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return text[1:-2]  # without the list's brackets and the newline


def _format_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def unwrap_single(values: Sequence[str]) -> str | list[str]:
    """Return the only item of `values`, or all as a list."""
    return values[0] if len(values) == 1 else list(values)


def abbreviate_columns(columns: list[str], all_columns: Sequence[str]) -> str | list[str]:
    """Return a range or a glob that selects exactly `columns` from `all_columns`, or else their names."""
    first = int(columns[0]) if columns[0].isdecimal() else 0
    if len(columns) > 1 and columns == [str(first + offset) for offset in range(len(columns))]:
        return f"{columns[0]}..{columns[-1]}"
    suffix = commonprefix([name[::-1] for name in columns])[::-1]
    for pattern in (f"{commonprefix(columns)}*", f"*{suffix}"):
        if len(columns) > 3 and [name for name in all_columns if fnmatchcase(name, pattern)] == columns:
            return pattern
    return unwrap_single(columns)
