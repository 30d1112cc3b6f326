"""Resolve a registry's steps and local files, and report all of its problems in one error."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from kensemble._utils.formatting import format_path
from kensemble._utils.notes import collect_notes, note
from kensemble.checks import CheckPolicy
from kensemble.exceptions import KensembleError
from kensemble.io.table import TableInput
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import Step
from kensemble.registry import schema
from kensemble.registry.catalog import load_catalog
from kensemble.registry.library import FOLD_COLUMN, LibraryModel, read_registry_libraries
from kensemble.registry.paths import FileResolver
from kensemble.registry.resolved import BOTH_SIDES, DEFAULT_SEGMENT, ResolvedRegistry, SideName
from kensemble.registry.sources import BlendResolver
from kensemble.registry.steps import StepResolver
from kensemble.registry.validation import validate_document
from kensemble.registry.yaml_loader import KEY, KeyPath, YamlDocument, read_document

RegistryLike = str | os.PathLike[str] | Mapping[str, Any]


def resolve_registry(
    registry: RegistryLike,
    plugins: Sequence[Path] = (),
    sides: Collection[SideName] = BOTH_SIDES,
    directory: Path | None = None,
    skip_checks: Sequence[str] = (),
    earlier_outputs: Collection[Path] = (),
) -> ResolvedRegistry:
    """Resolve `registry`, which is a file or a mapping whose paths are relative to `directory`.

    Only the files of `sides` are looked up, and source globs skip `earlier_outputs`. `skip_checks` extends the
    registry's list. Sources on Kaggle and nested blends are returned without files, as `source_requests`;
    `commands.resolve.load_registry` fetches them.
    """
    path = None if isinstance(registry, Mapping) else Path(os.path.abspath(registry))
    document = YamlDocument("", registry) if path is None else read_document(path)
    directory = directory or (Path.cwd() if path is None else path.parent)
    config, invalid_keys = validate_document(document)
    steps = StepResolver(document, _load_catalog(document, config, directory, plugins))

    CheckPolicy.from_names(skip_checks)  # raises here, since an unknown name in `skip_checks` has no YAML location
    config = config.model_copy(update={"skip_checks": tuple(dict.fromkeys([*config.skip_checks, *skip_checks]))})
    checks = _read_check_policy(document, config)

    files = _create_file_resolver(document, config, invalid_keys, directory, earlier_outputs)
    tables = _resolve_tables(document, config, files, sides) if files else {}
    library_models = _read_library_models(document, config, directory) if files else {}
    blends = BlendResolver(config, steps, files, tables, sides, checks, library_models)
    with collect_notes() as notes:
        for output in earlier_outputs:
            note("an earlier output of this registry, so not taken for a source", subject=format_path(output))
        blend = blends.resolve_blend()
        variants = {name: blends.resolve_blend(name) for name in config.variants}
        used_models = {
            source.name: library_models[source.name] for source in blend.sources if source.name in library_models
        }
        config = _default_to_logged_ids(config, used_models)
        folds_path = _choose_logged_folds(config, used_models) if "oof" in sides else None
        if folds_path is not None:
            config = config.model_copy(update={"cv": schema.CvConfig(column=(FOLD_COLUMN,))})
            tables["cv"] = folds_path
    resolved = ResolvedRegistry(
        config=config,
        document=document,
        path=path,
        directory=directory,
        catalog=steps.catalog,
        blend=blend,
        segments=config.segments or {DEFAULT_SEGMENT: schema.SegmentConfig()},
        tables=tables,
        metric=None if config.metric is None else steps.resolve_step(config.metric, "metric", ("metric",)),
        transform=steps.resolve_steps(config.output.transform, "postprocessor", ("output", "transform")),
        variants=variants,
        notes=(*steps.catalog.describe_overrides(), *notes.format_lines()),
        library_models=library_models,
        checks=checks,
    )
    if not config.sources:
        document.add_problem(("sources",), "sources is empty; list at least one")
    _check_segments(document, config, invalid_keys)
    _check_labels(document, config, invalid_keys)
    _check_transform(document, resolved.transform)
    document.raise_problems()
    return resolved


def read_registry_config(path: Path) -> schema.RegistryConfig:
    """Return the validated keys of the registry at `path`, without looking up files or loading plugins."""
    document = read_document(path)
    config, _ = validate_document(document)
    document.raise_problems()
    return config


def read_valid_config(registry: RegistryLike) -> schema.RegistryConfig | None:
    """Return the keys of `registry` that are valid, or None if it is missing or unreadable."""
    try:
        document = YamlDocument("", registry) if isinstance(registry, Mapping) else read_document(Path(registry))
        config, _ = validate_document(document)
    except KensembleError:
        return None
    return config


def read_plugin_paths(path: Path) -> list[Path]:
    """Return the plugin paths that the registry at `path` names; none if it is missing or unreadable."""
    config = read_valid_config(path)
    return get_plugin_paths(config, path.parent) if config else []


def get_plugin_paths(config: schema.RegistryConfig, directory: Path) -> list[Path]:
    return [directory / os.path.expanduser(entry) for entry in config.plugins]


def _load_catalog(
    document: YamlDocument, config: schema.RegistryConfig, directory: Path, plugins: Sequence[Path]
) -> PluginCatalog:
    try:
        return load_catalog([*get_plugin_paths(config, directory), *plugins])
    except KensembleError as error:
        if config.plugins:
            document.add_problem(("plugins",), str(error))
            document.raise_problems()
        raise


def _read_library_models(
    document: YamlDocument, config: schema.RegistryConfig, directory: Path
) -> dict[str, LibraryModel]:
    try:
        return read_registry_libraries(config, directory)
    except KensembleError as error:
        document.add_problem(("library",), str(error))
        document.raise_problems()
        raise


def _default_to_logged_ids(config: schema.RegistryConfig, models: Mapping[str, LibraryModel]) -> schema.RegistryConfig:
    """Set `id` if `models` were logged with one composite id, which cannot be inferred from their files."""
    logged_ids = {table.ids for model in models.values() for table in model.manifest.tables.values() if table.ids}
    if config.id or len(logged_ids) != 1 or len(min(logged_ids)) < 2:
        return config
    return config.model_copy(update={"id": min(logged_ids)})


def _choose_logged_folds(config: schema.RegistryConfig, models: Mapping[str, LibraryModel]) -> Path | None:
    """Return the file of the folds that most of `models` were logged with, unless the registry sets `cv`."""
    digests = {
        name: model.manifest.tables["folds"].partition_digest
        for name, model in models.items()
        if "folds" in model.manifest.tables
    }
    if not digests or config.labels is None or "cv" in config.model_fields_set:
        return None
    common_digest, _ = Counter(digests.values()).most_common(1)[0]
    reference = next(name for name, digest in digests.items() if digest == common_digest)
    for name, digest in digests.items():
        if digest != common_digest:
            note(f"folds differ from those of '{reference}', which are the ones used", subject=name)
    return models[reference].get_path("folds")


def _read_check_policy(document: YamlDocument, config: schema.RegistryConfig) -> CheckPolicy:
    try:
        return CheckPolicy.from_names(config.skip_checks)
    except KensembleError as error:
        document.add_problem(("skip_checks",), str(error))
        return CheckPolicy()


def _create_file_resolver(
    document: YamlDocument,
    config: schema.RegistryConfig,
    invalid_keys: set[str],
    directory: Path,
    earlier_outputs: Collection[Path],
) -> FileResolver | None:
    """Return None if a problem that is already recorded would make every file appear to be missing."""
    root = directory / os.path.expanduser(config.root)
    if not os.path.isdir(root):
        document.add_problem(("root",), f"no directory '{format_path(root)}'; root is relative to the registry")
        return None
    unknown_keys = {key for key in invalid_keys if key in document.data and key not in type(config).model_fields}
    if unknown_keys or invalid_keys & {"root", "test", "oof"}:
        return None
    return FileResolver(root, config.id, frozenset(earlier_outputs))


def _resolve_tables(
    document: YamlDocument, config: schema.RegistryConfig, files: FileResolver, sides: Collection[SideName]
) -> dict[str, TableInput]:
    """Return the sample, index, labels and cv tables that `sides` need, by role."""
    values: dict[KeyPath, Any] = {}
    if "test" in sides:
        values[("sample",)] = config.sample
        values[("index",)] = config.index
        values[("overrides",)] = config.overrides
    elif files.find_existing_paths(config.sample, "sample"):  # it gives the column order of OOF arrays
        values[("sample",)] = config.sample
    if "oof" in sides:
        values["labels", "path"] = config.labels and config.labels.path
        values["cv", "path"] = config.cv.path
    tables = {}
    for key_path, value in values.items():
        if value is None:
            continue
        role = str(key_path[0])
        try:
            inputs = files.resolve_inputs(value, role)
            if len(inputs) > 1:
                raise KensembleError(f"needs one file, not {len(inputs)}")
            tables[role] = inputs[0]
        except KensembleError as error:
            document.add_problem(key_path, f"{role}: {error}")
    return tables


def _check_segments(document: YamlDocument, config: schema.RegistryConfig, invalid_keys: set[str]) -> None:
    for name, segment in config.segments.items():
        if (segment.rows is None) == (segment.where is None) and "segments" not in invalid_keys:
            document.add_problem(("segments", name), f"segment '{name}' needs either rows or where")
        for key, span in (("rows", segment.rows), ("oof_rows", segment.oof_rows)):
            if span and span[0] >= span[1]:
                message = f"segment '{name}' has no rows: {span[1]} must be past {span[0]}"
                document.add_problem(("segments", name, key), message)
        if config.labels and segment.rows and not segment.oof_rows:
            message = f"segment '{name}' gives only test rows; add oof_rows, or use where"
            document.add_problem(("segments", name), message)


def _check_labels(document: YamlDocument, config: schema.RegistryConfig, invalid_keys: set[str]) -> None:
    if not config.labels:
        return
    if config.metric is None:
        document.add_problem(("labels", KEY), "labels need a metric, such as `metric: auc`")
    if config.oof or config.library is not None or "oof" in invalid_keys:
        return
    if any(source.enabled and not (source.oof or source.registry or source.run) for source in config.sources.values()):
        message = 'labels need every source\'s OOF predictions, such as `oof: "{name}/oof.csv"`'
        document.add_problem(("labels", KEY), message)


def _check_transform(document: YamlDocument, transform: Sequence[Step]) -> None:
    for step in transform:
        if step.is_learned:
            message = f"transform needs fixed steps, and '{step.name}' learns; use postprocess"
            document.add_problem(("output", "transform"), message)
