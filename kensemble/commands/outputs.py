"""Distinguish a registry's inputs from its outputs: no command overwrites an input, and no glob blends an output."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kensemble.commands.runs import show_run
from kensemble.exceptions import KensembleError
from kensemble.io.writer import check_output_suffix
from kensemble.ledger.backups import check_output_path, compute_digest, read_manifest
from kensemble.ledger.database import Ledger
from kensemble.ledger.runs import select_runs
from kensemble.ledger.snapshot import make_absolute_path
from kensemble.registry import schema
from kensemble.registry.inputs import iter_named_paths, iter_nested_sources, list_glob_matches
from kensemble.registry.resolved import ResolvedRegistry
from kensemble.registry.resolver import RegistryLike, read_valid_config


def find_earlier_outputs(config: schema.RegistryConfig, directory: Path, registry_paths: Sequence[Path]) -> list[Path]:
    """Return the glob matches of `config` that were written by a run of one of `registry_paths`.

    `registry_paths` are the registry's own path and those of the registries that it is nested in.
    """
    matches = list_glob_matches(config, directory) if registry_paths else []
    if not matches:
        return []
    outputs: list[Path] = []
    for registry_path in registry_paths:
        with suppress(KensembleError):  # a damaged ledger does not stop a build
            outputs += _select_run_outputs(matches, Ledger.from_path(registry_path))
    return outputs


def _select_run_outputs(paths: Sequence[Path], ledger: Ledger) -> list[Path]:
    """Return the `paths` that a run in `ledger` wrote. Digests are compared, since a download may reuse a name."""
    runs = select_runs(ledger)
    run_ids = {run.id for run in runs}
    resolved_paths = {
        output: make_absolute_path(output, ledger.directory).resolve() for output in {run.output for run in runs}
    }
    digests_by_path: dict[Path, set[str]] = {}
    for run in runs:
        digests_by_path.setdefault(resolved_paths[run.output], set()).add(run.digest)

    def is_run_output(path: Path) -> bool:
        manifest = read_manifest(path, ledger)
        digests = set(digests_by_path.get(path.resolve(), ()))
        # The manifest also covers --save-oof, which records no run if there are no test files.
        if manifest and (manifest.run_id in run_ids or manifest.registry == (ledger.registry or "")):
            digests.add(manifest.digest)
        return bool(digests) and compute_digest(path, manifest) in digests

    return list(filter(is_run_output, paths))


def check_output_table_path(registry: ResolvedRegistry, path: Path) -> None:
    """Raise `KensembleError` unless `path` has a table's suffix and is not an input of `registry`."""
    check_output_suffix(path)
    check_output_path(path, iter_resolved_inputs(registry))


def iter_resolved_inputs(registry: ResolvedRegistry) -> Iterator[Path]:
    """Yield every file that `registry` reads or names."""
    yield from registry.catalog.files
    for blend in registry.blends:
        for source in blend.sources:
            for files in source.files.values():
                yield from (table for table in files.inputs if isinstance(table, Path))
            if source.external and source.external.build_result:
                yield from source.external.build_result.input_digests
    registry_paths = [registry.path] if registry.path else []
    yield from registry_paths
    yield from _iter_config_inputs(registry.config, registry.directory, registry_paths)


def iter_registry_inputs(registry: RegistryLike, outer_paths: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a registry's own file and every file that it names; an unreadable registry names none."""
    registry_paths = list(outer_paths)
    if not isinstance(registry, Mapping):
        path = Path(os.path.abspath(registry))
        if os.path.realpath(path) in map(os.path.realpath, outer_paths):  # a cycle
            return
        registry_paths.append(path)
        yield path
    config = read_valid_config(registry)
    if config:
        yield from _iter_config_inputs(config, get_registry_directory(registry), registry_paths)


def iter_run_inputs(registry_path: Path, run_id: str) -> Iterator[Path]:
    """Yield the inputs and plugins of a recorded run; none if there is no such run."""
    with suppress(KensembleError):
        directory = get_registry_directory(registry_path)
        for name in show_run(registry_path, run_id).snapshot.collect_digests():
            yield make_absolute_path(name, directory)


def get_registry_directory(registry: RegistryLike) -> Path:
    """Return the directory whose ledger holds the runs of `registry`, which may itself be a directory."""
    return Path.cwd() if isinstance(registry, Mapping) else Ledger.from_path(Path(registry)).directory


def _iter_config_inputs(
    config: schema.RegistryConfig, directory: Path, registry_paths: Sequence[Path]
) -> Iterator[Path]:
    yield from iter_named_paths(config, directory, find_earlier_outputs(config, directory, registry_paths))
    for source in iter_nested_sources(config):
        nested_path = directory / os.path.expanduser(source.registry or ".")
        if source.registry:
            yield from iter_registry_inputs(nested_path, registry_paths)
        if source.run:
            yield from iter_run_inputs(nested_path, source.run)
