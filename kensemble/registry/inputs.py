"""List the local files that a registry names, whether or not a command reads them."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from kensemble.exceptions import KensembleError
from kensemble.plugin.manager import list_plugin_files
from kensemble.registry import schema
from kensemble.registry.library import read_registry_libraries
from kensemble.registry.paths import FileResolver
from kensemble.registry.resolved import BOTH_SIDES
from kensemble.registry.resolver import get_plugin_paths
from kensemble.registry.sources import find_source_paths, match_source_glob, merge_configs


def list_glob_matches(config: schema.RegistryConfig, directory: Path) -> list[Path]:
    """Return the test and OOF files that the globs in `config.sources` match."""
    files = FileResolver(directory / os.path.expanduser(config.root), config.id)
    paths: list[Path] = []
    for pattern, source in config.sources.items():
        if _names_only_models(config, pattern):
            continue
        for paths_by_name in match_source_glob(config, source, pattern, files, BOTH_SIDES).values():
            paths.extend(chain.from_iterable(paths_by_name.values()))
    return list(dict.fromkeys(paths))


def iter_named_paths(
    config: schema.RegistryConfig, directory: Path, earlier_outputs: Collection[Path] = ()
) -> Iterator[Path]:
    """Yield the tables, plugins and source files of `config`, without descending into nested registries.

    Source globs skip `earlier_outputs`.
    """
    files = FileResolver(directory / os.path.expanduser(config.root), config.id, frozenset(earlier_outputs))
    tables = {
        "sample": config.sample,
        "index": config.index,
        "overrides": config.overrides,
        "labels": config.labels and config.labels.path,
        "cv": config.cv.path,
    }
    for role, value in tables.items():
        yield from files.find_existing_paths(value, role)
    for plugin_path in get_plugin_paths(config, directory):
        with suppress(KensembleError):
            yield from list_plugin_files(plugin_path)
    with suppress(KensembleError):
        for model in read_registry_libraries(config, directory).values():
            yield from model.directory.iterdir()
    for name, source in _iter_sources(config, files):
        yield from find_source_paths(config, source, name, files)


def iter_nested_sources(config: schema.RegistryConfig) -> Iterator[schema.SourceConfig]:
    """Yield the sources that are another registry or a past run, including those of variants."""
    for blend in (config, *config.variants.values()):
        for source in (blend.sources or {}).values():
            if source.registry or source.run:
                yield source


def _names_only_models(config: schema.RegistryConfig, pattern: str) -> bool:
    """Return whether `pattern` is the glob for all models of a library, and so not for all files of the root."""
    return pattern == "*" and config.library is not None and config.test is None and config.oof is None


def _iter_sources(config: schema.RegistryConfig, files: FileResolver) -> Iterator[tuple[str, schema.SourceConfig]]:
    """Yield each source under every set of keys that a glob, its own entry or a variant gives it."""
    overrides = [entry for variant in config.variants.values() for entry in (variant.sources or {}).items()]
    for pattern, pattern_config in config.sources.items():
        if _names_only_models(config, pattern):
            continue
        matches = match_source_glob(config, pattern_config, pattern, files, BOTH_SIDES)
        names = {name for side_matches in matches.values() for name in side_matches} if matches else {pattern}
        for name in names:
            source = merge_configs(pattern_config, config.sources.get(name))
            yield name, pattern_config
            yield name, source
            for override_pattern, override in overrides:
                if name == override_pattern or fnmatchcase(name, override_pattern):
                    yield name, merge_configs(source, override)
