"""A snapshot holds everything needed to rebuild a blend, as JSON data. The ledger and frozen files both store one."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kensemble import __version__
from kensemble.exceptions import KensembleError

_FROZEN_FORMAT = 1
_FROZEN_KIND = "kensemble frozen blend"


@dataclass(frozen=True)
class Snapshot:
    """Paths are relative to a base directory that is not stored. The field names are `--json` keys."""

    recipe: dict[str, Any]  # a registry with no globs, templates, variants or plugins
    weights: dict[str, float]  # those derived from leaderboard scores
    fit: dict[str, Any] | None  # "models", "spelling" and optional keys; None if a model cannot be stored
    inputs: dict[str, str]  # digests, by path
    plugins: dict[str, str]  # a digest for each file, a version for each package
    parts: dict[str, "Snapshot"] = field(default_factory=dict)  # the sources that are nested blends

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. `order` lists the sources, since a JSON tool may sort the keys of an object."""
        return {
            "recipe": self.recipe,
            "weights": self.weights,
            "fit": self.fit,
            "inputs": self.inputs,
            "plugins": self.plugins,
            "parts": {name: part.to_dict() for name, part in self.parts.items()},
            "order": list(self.recipe["sources"]),
        }

    @classmethod
    def from_dict(cls, data: Any, origin: str) -> "Snapshot":
        """Invert `to_dict`; `origin` names the data in the error if it is invalid."""
        match data:
            case {
                "recipe": {"sources": dict(sources), "output": {"path": str()}} as recipe,
                "weights": dict(weights),
                "fit": None | {"models": _, "spelling": dict()} as fit,
                "inputs": dict(inputs),
                "plugins": dict(plugins),
                "parts": dict(stored_parts),
            }:
                order = data.get("order", list(sources))
                if (
                    all(isinstance(source, dict) for source in sources.values())
                    and all(isinstance(weight, int | float) for weight in weights.values())
                    and isinstance(order, list)
                    and sorted(order, key=str) == sorted(sources)
                ):
                    recipe = recipe | {"sources": {name: sources[name] for name in order}}
                    parts = {name: cls.from_dict(part, origin) for name, part in stored_parts.items()}
                    return cls(recipe, weights, fit, inputs, plugins, parts)
        raise KensembleError(f"{origin} is damaged")

    def flatten_snapshots(self) -> list["Snapshot"]:
        """Return this snapshot and all nested ones, depth first."""
        return [self, *(nested for part in self.parts.values() for nested in part.flatten_snapshots())]

    def list_file_sources(self) -> list[str]:
        """Return the names of the sources that are files. One inside a nested blend is named `blend/source`."""
        names = []
        for name in self.recipe["sources"]:
            if name in self.parts:
                names += [f"{name}/{inner_name}" for inner_name in self.parts[name].list_file_sources()]
            else:
                names.append(name)
        return names

    def collect_input_digests(self) -> dict[str, str]:
        return {name: digest for snapshot in self.flatten_snapshots() for name, digest in snapshot.inputs.items()}

    def collect_plugin_digests(self) -> dict[str, str]:
        return {name: digest for snapshot in self.flatten_snapshots() for name, digest in snapshot.plugins.items()}

    def collect_digests(self) -> dict[str, str]:
        """Return the digests of all inputs and plugins, including those of nested blends."""
        return self.collect_input_digests() | self.collect_plugin_digests()


@dataclass(frozen=True)
class FrozenBlend:
    """The content of a frozen file."""

    snapshot: Snapshot
    root: str  # the base of the snapshot's paths at freeze time, relative to the file


def serialize_frozen(frozen: FrozenBlend) -> bytes:
    data = {
        "kind": _FROZEN_KIND,
        "format": _FROZEN_FORMAT,
        "written_by": __version__,
        "root": frozen.root,
        "blend": frozen.snapshot.to_dict(),
    }
    return json.dumps(data, indent=1).encode() + b"\n"


def read_frozen(path: Path) -> FrozenBlend:
    """Read the frozen file at `path`; raise `KensembleError` if it is missing, invalid or of a newer format."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise KensembleError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        data = None
    match data:
        case {"kind": kind, "format": int(version)} if kind == _FROZEN_KIND and version > _FROZEN_FORMAT:
            raise KensembleError(
                f"{path} has format {version}, and this release reads {_FROZEN_FORMAT}; upgrade kensemble"
            )
        case {"kind": kind, "root": str(root), "blend": blend} if kind == _FROZEN_KIND:
            snapshot = Snapshot.from_dict(blend, str(path))
            if all(nested.fit is not None for nested in snapshot.flatten_snapshots()):
                return FrozenBlend(snapshot, root)
    raise KensembleError(f"{path} is not a frozen blend, or is damaged; `kensemble freeze` makes one")


def make_relative_path(path: Path, base: Path) -> str:
    try:
        return Path(os.path.relpath(path, base)).as_posix()
    except ValueError:  # `path` is on another drive
        return path.as_posix()


def make_absolute_path(path: str, base: Path) -> Path:
    return Path(os.path.abspath(base / path))
