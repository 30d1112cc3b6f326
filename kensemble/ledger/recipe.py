"""A recipe is a blend written as a registry with no globs, templates, variants or plugins."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from kensemble.io.table import TableInput
from kensemble.ledger.snapshot import make_relative_path
from kensemble.plugin.step import BUILTIN_PROVIDER, Step
from kensemble.registry.resolved import BOTH_SIDES, BlendSpec, ResolvedRegistry, ResolvedSource, SourceFiles

IN_MEMORY_PATH = "(a table in memory)"
# The keys that are replaced by their resolved form, or dropped.
_RESOLVED_KEYS = (
    "root",
    "library",
    "test",
    "oof",
    "sources",
    "reduce",
    "normalize",
    "combine",
    "postprocess",
    "metric",
    "output",
    "variants",
    "plugins",
)
_PATH_TABLE_ROLES = ("sample", "index", "overrides")  # the key's value is a path
_MAPPING_TABLE_ROLES = ("labels", "cv")  # the key's value is a mapping with `path`


def serialize_blend(registry: ResolvedRegistry, blend: BlendSpec, output: Path, base: Path) -> dict[str, Any]:
    """Return the recipe of `blend`, with paths relative to `base`."""
    excluded: dict[str, Any] = dict.fromkeys([*_RESOLVED_KEYS, *_PATH_TABLE_ROLES], True)
    excluded |= {role: {"path"} for role in _MAPPING_TABLE_ROLES}
    recipe = registry.config.model_dump(
        mode="json", exclude=excluded, exclude_unset=True, exclude_none=True, warnings=False
    )
    for role, table in registry.tables.items():
        path = _serialize_path(table, base)
        recipe[role] = recipe.get(role, {}) | {"path": path} if role in _MAPPING_TABLE_ROLES else path
    for role in _PATH_TABLE_ROLES:
        declared_path = getattr(registry.config, role)
        if role not in recipe and isinstance(declared_path, str | Path):  # the blend was fitted without test files
            recipe[role] = make_relative_path(registry.root / os.path.expanduser(declared_path), base)
    recipe["skip_checks"] = list(registry.config.skip_checks)  # always present: its absence marks a run of release 0.1
    return recipe | _drop_empty_values(
        sources={source.name: _serialize_source(source, base) for source in blend.sources},
        combine=blend.combine.to_registry_value(),
        postprocess=_serialize_steps(blend.postprocess),
        metric=registry.metric and registry.metric.to_registry_value(),
        output=_drop_empty_values(
            path=output.name, transform=_serialize_steps(registry.transform), digits=registry.config.output.digits
        ),
    )


def map_recipe_paths(recipe: Mapping[str, Any], function: Callable[[str], Any]) -> dict[str, Any]:
    """Return `recipe` with `function` applied to the path of every local file."""

    def map_value(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"path": map_value(value["path"])} if "path" in value else value
        if isinstance(value, list):
            return [map_value(item) for item in value]
        return function(value) if isinstance(value, str) else value

    def map_keys(mapping: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        return {key: map_value(value) if key in keys else value for key, value in mapping.items()}

    sources = {
        name: source if source.keys() & {"notebook", "dataset"} else map_keys(source, BOTH_SIDES)
        for name, source in recipe["sources"].items()
    }
    return map_keys(recipe, (*_PATH_TABLE_ROLES, *_MAPPING_TABLE_ROLES)) | {"sources": sources}


def list_recipe_paths(recipe: Mapping[str, Any]) -> list[str]:
    """Return the path of every local file in `recipe`."""
    paths: list[str] = []
    map_recipe_paths(recipe, paths.append)
    return paths


def _serialize_source(source: ResolvedSource, base: Path) -> dict[str, Any]:
    if source.external:
        location = dict(source.external.pinned)
    else:
        location = {side: _serialize_files(files, base) for side, files in source.files.items()}
        if source.expected_test:
            location["test"] = _serialize_files(source.expected_test.files, base)
    reducers = {"draws": source.reduce_draws, "models": source.reduce_models}
    return location | _drop_empty_values(
        weight=source.config.weight,
        segment=list(source.config.segment),
        lb=source.config.lb,
        url=source.config.url,
        note=source.config.note,
        normalize=_serialize_steps(source.normalize),
        reduce={key: step.to_registry_value() for key, step in reducers.items() if not _is_default_reducer(step)},
    )


def _is_default_reducer(step: Step) -> bool:
    return step.name == "mean" and step.plugin.provider == BUILTIN_PROVIDER


def _serialize_files(files: SourceFiles, base: Path) -> dict[str, Any]:
    return _drop_empty_values(
        path=[_serialize_path(table, base) for table in files.inputs],
        columns=list(files.columns),
        draws=list(files.draws),
        models=files.models if files.models > 1 else None,
    )


def _serialize_path(table: TableInput, base: Path) -> str:
    return make_relative_path(table, base) if isinstance(table, Path) else IN_MEMORY_PATH


def _serialize_steps(steps: Iterable[Step]) -> list[Any]:
    return [step.to_registry_value() for step in steps]


def _drop_empty_values(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, [], {})}
