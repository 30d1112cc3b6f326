"""Format paths, counts and lists of values for messages."""

import os
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

_MAX_ITEM_LENGTH = 80
_MAX_LISTED_CHOICES = 30


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice most similar to `name`, or with the list of choices if none is similar."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if not choices_by_lowercase:
        return "There are none."
    matches = get_close_matches(name.lower(), choices_by_lowercase, n=1)
    if matches:
        return f"Did you mean '{choices_by_lowercase[matches[0]]}'?"
    return f"Choose from {format_items(list(choices_by_lowercase.values()), _MAX_LISTED_CHOICES)}."


def format_items(items: Sequence[object], limit: int = 3, total: int | None = None) -> str:
    """Quote the first `limit` items and count the rest. `total` is the full count if `items` is only a sample."""
    listed_items = items[:limit]
    text = ", ".join(f"'{str(item)[:_MAX_ITEM_LENGTH]}'" for item in listed_items)
    omitted_count = (len(items) if total is None else total) - len(listed_items)
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_path(path: Path) -> str:
    """Return the shorter of the absolute path and the path relative to the working directory."""
    try:
        return min(os.path.relpath(path), os.path.abspath(path), key=len)
    except ValueError:  # on another Windows drive
        return str(path)
