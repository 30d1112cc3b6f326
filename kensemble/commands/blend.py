"""Create a registry from the arguments of `kensemble blend`."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from kensemble._utils.formatting import format_count
from kensemble.commands.resolve import load_registry
from kensemble.exceptions import KensembleError
from kensemble.registry.resolved import ResolvedRegistry


def create_blend_registry(
    files: Sequence[str], weights: Sequence[Any] | None = None, plugins: Sequence[Path] = (), **keys: Any
) -> ResolvedRegistry:
    """Return a registry that blends `files`. `keys` are its other top-level keys; those that are None are omitted."""
    if weights is not None and len(weights) != len(files):
        raise KensembleError(
            f"{format_count(len(weights), 'weight')} for {format_count(len(files), 'file')}; give one for each"
        )
    sources: dict[str, dict[str, Any]] = {}
    for file, weight in zip(files, weights or [1] * len(files)):
        if files.count(file) == 1:
            sources[file] = {"weight": weight}
            continue
        # A repeated file counts each time, under a unique name.
        candidates = (f"{file} ({number})" for number in count(1))
        name = next(name for name in candidates if name not in sources and name not in files)
        sources[name] = {"weight": weight, "test": file}
    config = {key: value for key, value in keys.items() if value is not None}
    return load_registry({"sources": sources} | config, plugins)
