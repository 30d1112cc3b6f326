"""Write a registry that keeps some sources of another, and reads the same files from any directory."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from kensemble.exceptions import KensembleError
from kensemble.registry import schema
from kensemble.registry.resolved import ResolvedRegistry
from kensemble.registry.sources import merge_configs


class _TextDumper(yaml.SafeDumper):
    """Writes scalars unquoted where it can, since a registry's scalars are all read as text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and value not in ("", "~", "null"):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, bool):
            data = str(data).lower()
        elif isinstance(data, int | float | os.PathLike):
            data = str(data)
        return super().represent_data(data)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def export_source_subset(registry: ResolvedRegistry, names: Sequence[str], directory: Path) -> str:
    """Return the YAML of `registry` with only the sources `names`, for a file in `directory`.

    Variants that list sources are left out, since they may name others.
    """
    config = registry.config

    def rebase_path(path: str) -> str:
        if os.path.isabs(os.path.expanduser(path)):
            return path
        # Links are resolved, since ".." leads out of a link's target.
        relative_base = os.path.relpath(registry.directory.resolve(), directory.resolve())
        return Path(relative_base, path).as_posix()

    sources = {}
    for source in registry.blend.sources:
        if source.name in names:
            keys = _get_declared_config(config, source.name).model_dump(exclude_unset=True)
            if keys.get("registry") or (keys.get("run") and rebase_path(".") != "."):
                keys["registry"] = rebase_path(keys.get("registry") or ".")
            sources[source.name] = keys

    data = dict(registry.document.data)
    data["sources"] = sources if any(sources.values()) else list(sources)
    if rebase_path(config.root) != config.root:
        data["root"] = rebase_path(config.root)
    if config.plugins:
        data["plugins"] = [rebase_path(path) for path in config.plugins]
    if config.variants:
        variants = data["variants"]
        data["variants"] = {name: variants[name] for name, keys in config.variants.items() if keys.sources is None}
    try:
        return yaml.dump(data, Dumper=_TextDumper, sort_keys=False, allow_unicode=True, width=120)
    except (yaml.representer.RepresenterError, ValueError, TypeError):
        raise KensembleError(
            "a registry that holds tables or functions cannot be written as YAML; use the result's `sources` instead"
        ) from None


def _get_declared_config(config: schema.RegistryConfig, name: str) -> schema.SourceConfig:
    """Return the keys that `config` gives the source `name`, without those that a library adds."""
    matches = [keys for pattern, keys in config.sources.items() if pattern != name and fnmatchcase(name, pattern)]
    return merge_configs(matches[-1] if matches else schema.SourceConfig(), config.sources.get(name))
