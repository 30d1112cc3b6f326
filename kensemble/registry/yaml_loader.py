"""Parse a registry's YAML into plain data, with the position of every value. All scalars stay strings."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kensemble._utils.formatting import format_path
from kensemble.exceptions import KensembleError

MAX_BYTES = 2 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
_CHARACTERS_PER_VALUE = 64  # long scalars count as several values, since aliases can repeat them

KeyPath = tuple[str | int, ...]  # mapping keys and list indices, from the root
KEY = "\0key"  # as the last item of a KeyPath, refers to the key instead of its value
Position = tuple[int, int]  # line and column, from 0

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BACKSLASH_HINT = "in double quotes a backslash starts an escape; use single quotes or / in a path"
_NO_BREAK_SPACE_HINT = "this line holds a no-break space, as text pasted from a web page does; retype its spaces"
_ESCAPED_CHARACTER = re.compile(r"[\0\a\b\t\n\v\f\r\x85\u2028\u2029]")
_PATH_LIKE = re.compile(r"^[A-Za-z]:|\.\w+$")
_HINTS_BY_LINE_PATTERN = {
    r"^ *\t": "a tab cannot indent YAML; use spaces",
    r'"[^"]*\\': _BACKSLASH_HINT,
    r"^\s*```": "this is a Markdown fence; remove the line",
    r"^[^#]*\xa0": _NO_BREAK_SPACE_HINT,
    r"^[^#]*?: [^'\"{\[#]*: ": "the value holds ': ', so quote it",
    r"(^\s*(- )?|: |[\[,] ?)[*{%@`!&]": "a value that starts with * { % @ ! or & needs quotes: quote it",
    r"[\[{].*\{name\}": "a value that holds {name} needs quotes here: quote it",
}


@dataclass
class YamlDocument:
    """A registry's data, and the problems found in it so far."""

    name: str
    data: Any = None
    lines: list[str] = field(default_factory=list)
    positions: dict[KeyPath, Position] = field(default_factory=dict)
    problems: list[tuple[Position, str]] = field(default_factory=list)

    def add_problem(self, key_path: KeyPath, message: str) -> None:
        """Record a problem at `key_path`, or at its nearest ancestor that is in the file."""
        for length in range(len(key_path), -1, -1):
            if key_path[:length] in self.positions:
                self.add_problem_at(self.positions[key_path[:length]], message)
                return
        dotted_path = ".".join(str(key) for key in key_path if key != KEY)
        self.problems.append(((0, 0), ": ".join(filter(None, (self.name, dotted_path, message)))))

    def add_problem_at(self, position: Position, message: str) -> None:
        """Record a problem with its line number and an excerpt of the line."""
        line = min(position[0], max(0, len(self.lines) - 1))
        column = position[1]
        start = max(0, column - 60)
        excerpt = self.get_line(line)[start : start + 120]
        if start:
            excerpt = f"...{excerpt}"
        self.problems.append((position, f"{self.name}:{line + 1}:{column + 1}: {message}\n  {line + 1} | {excerpt}"))

    def get_line(self, index: int) -> str:
        return self.lines[index] if 0 <= index < len(self.lines) else ""

    def raise_problems(self) -> None:
        """Raise one `KensembleError` with all recorded problems in file order, if there are any."""
        if self.problems:
            ordered = sorted(self.problems, key=lambda problem: problem[0])
            raise KensembleError(*dict.fromkeys(message for _, message in ordered))


def read_document(path: Path) -> YamlDocument:
    document = YamlDocument(format_path(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise KensembleError(f"{document.name}: is over {MAX_BYTES >> 20} MB, the limit for a registry")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise KensembleError(f"{document.name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise KensembleError(f"{document.name}: is not UTF-8 text; save it as UTF-8") from None
    document.lines = text.splitlines()
    try:
        _check_limits(document.name, text)
        root = yaml.compose(text, _Loader)
        if root is not None:
            document.data = _NodeConverter(document).convert_node(root, ())
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two from an escape such as \UFFFFFFFF
        _record_syntax_error(document, error)
        document.raise_problems()
    return document


def _check_limits(name: str, text: str) -> None:
    """Check depth and size on the event stream, before the recursive `yaml.compose`."""
    depth = 0
    for event_count, event in enumerate(yaml.parse(text, _Loader)):
        if event_count > 3 * MAX_VALUES:
            raise KensembleError(f"{name}: over {MAX_VALUES:,} values, the limit for a registry")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise KensembleError(f"{name}: nested more than {MAX_DEPTH} deep")


def _record_syntax_error(document: YamlDocument, error: Exception) -> None:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        document.add_problem((), f"not valid YAML: {str(error).splitlines()[0]}")
        return
    # A no-break space after a colon joins its line to the next, where the parser then fails.
    previous_line = document.get_line(mark.line - 1)
    if ":\xa0" in previous_line:
        document.add_problem_at((mark.line - 1, previous_line.index("\xa0")), _NO_BREAK_SPACE_HINT)
        return
    line = document.get_line(mark.line)[:300]
    hint = next((hint for pattern, hint in _HINTS_BY_LINE_PATTERN.items() if re.search(pattern, line)), None)
    parser_message = " ".join(filter(None, (getattr(error, "problem", None), getattr(error, "context", None))))
    document.add_problem_at((mark.line, mark.column), hint or f"not valid YAML: {parser_message}")


class _NodeConverter:
    """Converts YAML nodes to dicts, lists and strings, recording positions and bounding alias expansion."""

    def __init__(self, document: YamlDocument) -> None:
        self._document = document
        self._value_count = 0

    def convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self._value_count += 1
        if isinstance(node, yaml.ScalarNode):
            self._value_count += len(node.value) // _CHARACTERS_PER_VALUE
        if self._value_count > MAX_VALUES or len(key_path) > MAX_DEPTH:
            raise KensembleError(
                f"{self._document.name}: over {MAX_VALUES:,} values or {MAX_DEPTH} levels; do aliases multiply or loop?"
            )
        self._document.positions[key_path] = _get_position(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path)
        assert isinstance(node, yaml.ScalarNode)
        is_escaped_path = node.style == '"' and _ESCAPED_CHARACTER.search(node.value) and _PATH_LIKE.search(node.value)
        if is_escaped_path and key_path[-1:] != ("note",):
            self._document.add_problem(key_path, _BACKSLASH_HINT)
        return None if not node.style and node.value in ("", "~", "null") else node.value

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath) -> dict[str, Any]:
        items: dict[str, Any] = {}
        merged_items: dict[str, Any] = {}
        for key, value in node.value:
            position = _get_position(key)
            if not isinstance(key, yaml.ScalarNode):
                self._document.add_problem_at(
                    position, "a key must be plain text; if this is a path with {name}, quote it"
                )
            elif key.value == "<<" and not key.style:
                merge_value = self.convert_node(value, (*key_path, "<<"))
                for mapping in merge_value if isinstance(merge_value, list) else [merge_value]:
                    merged_items = (mapping if isinstance(mapping, dict) else {"<<": mapping}) | merged_items
            elif key.value in items:
                first_line = self._document.positions[*key_path, key.value, KEY][0]
                message = f"line {position[0] + 1}: '{key.value}' is already set on line {first_line + 1}"
                self._document.add_problem_at(position, message)
            else:
                self.convert_node(key, (*key_path, key.value, KEY))
                items[key.value] = self.convert_node(value, (*key_path, key.value))
        return merged_items | items


def _get_position(node: yaml.Node) -> Position:
    return node.start_mark.line, node.start_mark.column
