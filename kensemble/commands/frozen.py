"""`freeze` writes a fitted blend to a file; `apply` runs that file on test predictions, without labels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from kensemble._utils.formatting import format_path, suggest_choice
from kensemble.commands.build import BuildResult, build, build_oof
from kensemble.commands.build_report import Score
from kensemble.commands.diff import compare_prediction_files
from kensemble.commands.outputs import iter_resolved_inputs
from kensemble.commands.resolve import choose_sides, load_registry
from kensemble.commands.snapshots import (
    READS_ALL_SOURCES_KEY,
    SnapshotLoader,
    collect_plugin_digests,
    drop_training_keys,
    find_changed_plugins,
    take_snapshot,
)
from kensemble.exceptions import KensembleError
from kensemble.io.temporary import ScratchDirectory
from kensemble.ledger.backups import check_output_path, write_output
from kensemble.ledger.recipe import IN_MEMORY_PATH, list_recipe_paths
from kensemble.ledger.snapshot import (
    FrozenBlend,
    Snapshot,
    make_absolute_path,
    make_relative_path,
    read_frozen,
    serialize_frozen,
)
from kensemble.pipeline.source_subset import find_used_sources
from kensemble.registry.paths import NAME_PLACEHOLDER
from kensemble.registry.resolved import ResolvedRegistry, collect_sources
from kensemble.registry.resolver import RegistryLike
from kensemble.registry.schema import EXTERNAL_SOURCE_KEYS

_PATH_OPTIONS_HINT = "--root, --test, --source, --sample and --index say where the files are now"


@dataclass(frozen=True)
class FreezeRecord:
    output: str
    bytes: int
    combine: str
    sources: list[str]  # those that `apply` reads, as its --source option names them
    unused_sources: list[str]
    plugins: list[str]
    score: Score | None
    notes: list[str]


@dataclass(frozen=True)
class SourceListRecord:
    sources: list[str]  # those that `apply` reads
    unused_sources: list[str]


@dataclass(frozen=True)
class NewFiles:
    """The files that `apply` reads. `test` and `sources` are relative to `root`, or to the working directory.

    A source, the sample and the index are each a path, or a table in memory.
    """

    root: Path | None = None
    test: str | None = None  # a template for every source
    sources: Mapping[str, Any] = field(default_factory=dict)
    sample: Any = None
    index: Any = None


def freeze(
    registry: RegistryLike,
    output: Path,
    variant: str | None = None,
    cache: bool = True,
    plugins: Sequence[Path] = (),
    skip_checks: Sequence[str] = (),
) -> FreezeRecord:
    """Fit the blend and write it to `output`. If the test files exist they are blended too, which verifies it."""
    if output.suffix.lower() != ".json":
        raise KensembleError(f"cannot write {output}: a frozen blend's name must end in .json")
    sides = choose_sides(registry, plugins, skip_checks, allow_partial=True)
    resolved = load_registry(registry, plugins, sides, cache=cache, only=[variant], skip_checks=skip_checks)
    check_output_path(output, iter_resolved_inputs(resolved))
    scratch_directory = ScratchDirectory()
    if "test" in sides:
        result = build(
            resolved, scratch_directory.path / resolved.output_path.name, variant, cache=cache, temporary=True
        )
    else:
        result = build_oof(resolved, variant, cache=cache)
    snapshot = _drop_input_digests(drop_training_keys(take_snapshot(result, resolved.root, for_freezing=True)))

    notes = list(result.record.notes)
    loader = SnapshotLoader(resolved.root, _list_plugin_files(resolved), cache, used_sources_only=True)
    sources = snapshot.list_file_sources()
    used_sources = _list_fitted_sources(result)
    if "test" not in sides:
        notes.append("some test files do not exist, so the blend was fitted and checked on the OOF rows only")
    elif used_sources != sources:
        difference = _compare_restricted_output(snapshot, loader, result)
        if difference is _OutputDifference.ROW_ORDER:
            notes.append("`apply` orders the rows as the first source that it reads; a `sample` would fix the order")
        elif difference is _OutputDifference.CONTENT:
            snapshot = _require_all_sources(snapshot)
            used_sources = sources
            notes.append(
                "`apply` reads every source, since omitting those with weight 0 changes the output. If one of them "
                "gives the header or the ids, add a `sample`"
            )
    if any(segment.rows for segment in resolved.segments.values()):
        notes.append("segments given by rows suit only test files of this length; `where` suits any")

    content = serialize_frozen(FrozenBlend(snapshot, make_relative_path(resolved.root, output.parent)))
    notes += write_output(output, content, iter_resolved_inputs(resolved), resolved.directory)
    return FreezeRecord(
        output=format_path(output),
        bytes=len(content),
        combine=result.record.combine,
        sources=used_sources,
        unused_sources=[name for name in sources if name not in used_sources],
        plugins=list(snapshot.collect_plugin_digests()),
        score=result.record.score,
        notes=notes,
    )


def _list_plugin_files(registry: ResolvedRegistry) -> list[Path]:
    """Return the plugin files of `registry` and of its nested blends."""
    files = list(registry.catalog.files)
    for source in collect_sources(registry.blends):
        if source.external and source.external.build_result:
            files += _list_plugin_files(source.external.build_result.registry)
    return list(dict.fromkeys(files))


def _list_fitted_sources(result: BuildResult) -> list[str]:
    """Return the file sources that affect the predictions of `result`, named as in `Snapshot.list_file_sources`."""
    used_names = find_used_sources(result.blend, result.fit, result.registry.segments)
    names = []
    for source in result.blend.sources:
        if source.name not in used_names:
            continue
        if source.external and source.external.build_result:
            names += [f"{source.name}/{name}" for name in _list_fitted_sources(source.external.build_result)]
        else:
            names.append(source.name)
    return names


class _OutputDifference(Enum):
    NONE = auto()
    ROW_ORDER = auto()
    CONTENT = auto()


def _compare_restricted_output(snapshot: Snapshot, loader: SnapshotLoader, expected: BuildResult) -> _OutputDifference:
    """Apply `snapshot` to its used sources alone, and compare the output with `expected`, which read all of them."""
    if IN_MEMORY_PATH in _list_paths(snapshot):
        return _OutputDifference.NONE
    scratch_directory = ScratchDirectory()
    try:
        registry, fit = loader.load_snapshot(snapshot)
        actual = build(
            registry, scratch_directory.path / expected.path.name, cache=loader.cache, fit=fit, temporary=True
        )
        if actual.record.summary.digest == expected.record.summary.digest:
            return _OutputDifference.NONE
        has_same_header = actual.record.summary.header == expected.record.summary.header
        if has_same_header and not compare_prediction_files(expected.path, actual.path, expected.ids).changed:
            return _OutputDifference.ROW_ORDER
    except KensembleError:
        return _OutputDifference.CONTENT
    return _OutputDifference.CONTENT


def _require_all_sources(snapshot: Snapshot) -> Snapshot:
    parts = {name: _require_all_sources(part) for name, part in snapshot.parts.items()}
    return replace(snapshot, fit={**(snapshot.fit or {}), READS_ALL_SOURCES_KEY: True}, parts=parts)


def _list_paths(snapshot: Snapshot) -> list[str]:
    return [path for nested in snapshot.flatten_snapshots() for path in list_recipe_paths(nested.recipe)]


def _drop_input_digests(snapshot: Snapshot) -> Snapshot:
    parts = {name: _drop_input_digests(part) for name, part in snapshot.parts.items()}
    return replace(snapshot, inputs={}, parts=parts)


def apply(
    path: Path,
    output: Path | None,
    files: NewFiles,
    plugins: Sequence[Path] = (),
    skip_checks: Sequence[str] = (),
    *,
    write: bool = True,
    keep_frames: bool = False,
) -> BuildResult:
    """Run the frozen blend at `path` on `files`, and write the submission to `output`.

    See `stage_build` for `write` and `keep_frames`.
    """
    frozen = read_frozen(path)
    known_names = [*frozen.snapshot.list_file_sources(), *frozen.snapshot.parts]
    for name in files.sources:
        if name not in known_names:
            raise KensembleError(f"{path} has no source '{name}'. {suggest_choice(name, known_names)}")
    snapshot = _replace_paths(frozen.snapshot, files)
    base = files.root or _choose_root(frozen, path)
    loader = SnapshotLoader(base, plugins, cache=False, skip_checks=skip_checks, used_sources_only=True)
    with _add_error_hints(snapshot, _PATH_OPTIONS_HINT):
        is_single_file = files.test and NAME_PLACEHOLDER not in files.test
        if is_single_file and len(set(loader.list_used_sources(snapshot)) - files.sources.keys()) > 1:
            raise KensembleError(f"--test needs {NAME_PLACEHOLDER}, or every source would be the same file")
        registry, fit = loader.load_snapshot(snapshot)
    output = output or Path(registry.output_path.name)
    if write:
        # The files of unused sources are not read, but are protected too.
        check_output_path(output, [path, *(make_absolute_path(name, base) for name in _list_paths(snapshot))])
    result = build(registry, output, cache=False, fit=fit, write=write, keep_frames=keep_frames)
    plugin_notes = find_changed_plugins(snapshot, collect_plugin_digests(registry.catalog, base))
    return replace(result, record=replace(result.record, notes=[*result.record.notes, *plugin_notes]))


def list_frozen_sources(path: Path, plugins: Sequence[Path] = (), skip_checks: Sequence[str] = ()) -> SourceListRecord:
    """List the sources that `apply` reads for the frozen blend at `path`. None of their files need exist."""
    snapshot = read_frozen(path).snapshot
    with _add_error_hints(snapshot):
        sources = SnapshotLoader(path.parent, plugins, skip_checks=skip_checks).list_used_sources(snapshot)
    return SourceListRecord(sources, [name for name in snapshot.list_file_sources() if name not in sources])


@contextmanager
def _add_error_hints(snapshot: Snapshot, *hints: str) -> Iterator[None]:
    """Append the plugins of `snapshot`, and `hints`, to an error from loading it."""
    try:
        yield
    except KensembleError as error:
        raise KensembleError(*error.problems, *find_changed_plugins(snapshot, None), *hints) from None


def _choose_root(frozen: FrozenBlend, path: Path) -> Path:
    """Return the working directory if it has any of the blend's files, or else the root at freeze time.

    One directory is used for all files, so that old and new ones are never mixed.
    """
    original_root = make_absolute_path(frozen.root, path.parent)
    return (
        Path.cwd()
        if any(map(os.path.isfile, _list_paths(frozen.snapshot))) or not original_root.is_dir()
        else original_root
    )


def _replace_paths(snapshot: Snapshot, files: NewFiles, prefix: str = "") -> Snapshot:
    """Return `snapshot` with the paths given in `files`. `prefix` qualifies the source names of a nested blend."""
    sources = {}
    parts = {}
    for name, source in snapshot.recipe["sources"].items():
        new_input = files.sources.get(prefix + name)
        if name in snapshot.parts and new_input is None:
            parts[name] = _replace_paths(snapshot.parts[name], files, f"{prefix}{name}/")
        elif new_input is None and files.test:
            new_input = files.test.replace(NAME_PLACEHOLDER, name)
        if new_input is not None:
            source = {key: value for key, value in source.items() if key not in (*EXTERNAL_SOURCE_KEYS, "variant")}
            source["test"] = {
                **source.get("test", {}),
                "path": _make_input_absolute(new_input, files.root or Path.cwd()),
            }
        sources[name] = source
    tables = {
        role: _make_input_absolute(table, Path.cwd())
        for role, table in (("sample", files.sample), ("index", files.index))
        if table is not None and (not prefix or role in snapshot.recipe)
    }
    return replace(snapshot, recipe=snapshot.recipe | tables | {"sources": sources}, parts=parts)


def _make_input_absolute(value: Any, base: Path) -> Any:
    """Return a path, or each of a list, as absolute text. A table in memory is returned unchanged."""
    if isinstance(value, list | tuple):
        return [_make_input_absolute(item, base) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(make_absolute_path(os.path.expanduser(value), base))
    return value
