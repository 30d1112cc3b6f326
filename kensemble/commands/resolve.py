"""Load a registry completely: resolve its local files, fetch its external sources, then fit leaderboard weights."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kensemble._utils.formatting import format_path
from kensemble._utils.notes import collect_notes
from kensemble.commands.leaderboard import fit_leaderboard_weights
from kensemble.commands.nested_blends import build_nested_source
from kensemble.commands.outputs import find_earlier_outputs, get_registry_directory
from kensemble.commands.remote import RemoteSourceResolver
from kensemble.commands.runs import show_run
from kensemble.commands.snapshots import SnapshotLoader, check_run_inputs, list_later_checks, take_snapshot
from kensemble.exceptions import KensembleError
from kensemble.registry.paths import FileResolver
from kensemble.registry.resolved import (
    BOTH_SIDES,
    OOF_SIDE,
    BlendSpec,
    ExternalSource,
    ResolvedRegistry,
    ResolvedSource,
    SideName,
    SourceRequest,
    collect_sources,
)
from kensemble.registry.resolver import RegistryLike, read_plugin_paths, read_valid_config, resolve_registry
from kensemble.registry.schema import SourceConfig


def load_registry(
    registry: RegistryLike,
    plugins: Sequence[Path] = (),
    sides: Collection[SideName] = BOTH_SIDES,
    directory: Path | None = None,
    cache: bool = True,
    only: Collection[str | None] | None = None,
    skip_checks: Sequence[str] = (),
) -> ResolvedRegistry:
    """Return `registry` with local files for every source. Only caches and temporary directories are written.

    `only` lists the variants that will be used, with None for the registry's own blend; by default all of them.
    See `resolve_registry` for the other parameters.
    """
    return _RegistryLoader(plugins, cache, skip_checks).load_registry(registry, sides, directory, only)


def load_registry_for_build(
    registry: RegistryLike,
    plugins: Sequence[Path],
    variant: str | None,
    cache: bool,
    skip_checks: Sequence[str],
    allow_oof_only: bool,
) -> ResolvedRegistry:
    """Load one blend. With `allow_oof_only`, a registry that has no test files is loaded without that side."""
    sides = choose_sides(registry, plugins, skip_checks, allow_partial=False) if allow_oof_only else BOTH_SIDES
    return load_registry(registry, plugins, sides, cache=cache, only=[variant], skip_checks=skip_checks)


def choose_sides(
    registry: RegistryLike, plugins: Sequence[Path], skip_checks: Sequence[str], allow_partial: bool
) -> tuple[SideName, ...]:
    """Return both sides, or only "oof" for a registry that has labels and no test files.

    With `allow_partial`, one missing test file, sample or index is enough to return only "oof".
    """
    return _RegistryLoader(plugins, True, skip_checks).choose_sides(registry, allow_partial)


def load_registry_for_side(
    registry: RegistryLike, plugins: Sequence[Path], side: SideName | None, cache: bool
) -> ResolvedRegistry:
    """Load the registry's own blend with the files of `side`, or of both sides if it is None."""
    if side not in (None, *BOTH_SIDES):
        raise KensembleError(f"side is 'oof' or 'test', not '{side}'")
    return load_registry(registry, plugins, (side,) if side else BOTH_SIDES, cache=cache, only=[None])


def load_run_source(registry: ResolvedRegistry, run_id: str, cache: bool) -> ResolvedSource:
    """Refit the run `run_id`, and return a source for `registry` whose OOF rows are its held-out predictions."""
    name = f"run {run_id}"
    request = SourceRequest(name, SourceConfig(run=run_id), registry.config, OOF_SIDE, ())
    external = _RegistryLoader((), cache, sorted(registry.checks.skipped)).fetch_source(request, registry)
    mean = registry.catalog.create_step("combiner", "mean")
    segments = tuple(registry.segments)
    return ResolvedSource(name, request.config, segments, external.files, (), mean, mean, request, external)


@dataclass(frozen=True)
class _RegistryLoader:
    plugins: Sequence[Path]
    cache: bool
    skip_checks: Sequence[str]
    remote: RemoteSourceResolver = field(default_factory=RemoteSourceResolver)
    registry_paths: tuple[Path, ...] = ()  # the registries that are being loaded, outermost first

    def load_registry(
        self,
        registry: RegistryLike,
        sides: Collection[SideName],
        directory: Path | None,
        only: Collection[str | None] | None,
    ) -> ResolvedRegistry:
        loader = self._enter_registry(registry)
        resolved = loader._fetch_external_sources(loader._resolve_local_files(registry, sides, directory))

        def fit_weights(variant: str | None) -> BlendSpec:
            blend = resolved.get_blend(variant)
            if blend.combine.traits.public_scores and "test" in sides and (not only or variant in only):
                return fit_leaderboard_weights(resolved, blend, self.cache)
            return blend

        variants = {name: fit_weights(name) for name in resolved.variants}
        return replace(resolved, blend=fit_weights(None), variants=variants)

    def choose_sides(self, registry: RegistryLike, allow_partial: bool) -> tuple[SideName, ...]:
        config = read_valid_config(registry)
        if config is None or config.labels is None:
            return BOTH_SIDES
        try:
            sources_exist, tables_exist = self._find_test_files(registry)
        except KensembleError:  # loading the registry reports this error, with its location and any others
            return BOTH_SIDES
        has_test = all([*sources_exist, *tables_exist]) if allow_partial else any(sources_exist)
        return BOTH_SIDES if has_test else OOF_SIDE

    def _find_test_files(self, registry: RegistryLike) -> tuple[list[bool], list[bool]]:
        """Return whether each source has its test files, and whether each sample and index exists, at every level."""
        loader = self._enter_registry(registry)
        resolved = loader._resolve_local_files(registry, OOF_SIDE, None)
        files = FileResolver(resolved.root)
        tables = {"sample": resolved.config.sample, "index": resolved.config.index}
        tables_exist = [
            bool(files.find_existing_paths(path, role)) for role, path in tables.items() if isinstance(path, str | Path)
        ]
        sources_exist = []
        for source in collect_sources(resolved.blends):
            if source.config.registry and not source.config.run:
                nested = loader._find_test_files(resolved.directory / os.path.expanduser(source.config.registry))
                sources_exist += nested[0]
                tables_exist += nested[1]
            else:
                sources_exist.append(bool(source.request or (source.expected_test and source.expected_test.exist)))
        return sources_exist, tables_exist

    def _enter_registry(self, registry: RegistryLike) -> "_RegistryLoader":
        """Return a loader whose `registry_paths` end with `registry`; raise if it is already among them."""
        if isinstance(registry, Mapping):
            return self
        paths = (*self.registry_paths, Path(registry))
        real_paths = [Path(os.path.realpath(path)) for path in paths]
        if real_paths[-1] in real_paths[:-1]:
            raise KensembleError(f"these blends form a cycle: {' -> '.join(map(format_path, real_paths))}")
        return replace(self, registry_paths=paths)

    def _resolve_local_files(
        self, registry: RegistryLike, sides: Collection[SideName], directory: Path | None
    ) -> ResolvedRegistry:
        config = read_valid_config(registry) if self.registry_paths else None
        base = directory or get_registry_directory(registry)
        earlier_outputs = find_earlier_outputs(config, base, self.registry_paths) if config else []
        return resolve_registry(registry, self.plugins, sides, directory, self.skip_checks, earlier_outputs)

    def _fetch_external_sources(self, registry: ResolvedRegistry) -> ResolvedRegistry:
        externals = {}
        with collect_notes() as notes:
            for request in registry.source_requests:
                with registry.record_fetch_error(request):
                    externals[request] = self.fetch_source(request, registry)
        return registry.attach_external_sources(externals, notes.format_lines())

    def fetch_source(self, request: SourceRequest, outer: ResolvedRegistry) -> ExternalSource:
        if not request.is_blend:
            return self.remote.resolve_source(request)
        config = request.config
        path = outer.directory / os.path.expanduser(config.registry or ".")
        if config.run:
            plugins = read_plugin_paths(path) if config.registry else outer.catalog.files
            return self._rebuild_run(request, path, config.run, plugins)
        sides = BOTH_SIDES if "test" in request.sides else self.choose_sides(path, allow_partial=True)
        registry = self.load_registry(path, sides, None, [config.variant])
        return build_nested_source(replace(registry, blend=registry.get_blend(config.variant)), request, self.cache)

    def _rebuild_run(self, request: SourceRequest, path: Path, run_id: str, plugins: Sequence[Path]) -> ExternalSource:
        """Build the run `run_id` of the registry or directory `path` from its snapshot."""
        if run_id == "last":
            raise KensembleError("run needs an id: `last` would be another run after every build")
        run = show_run(path, run_id)
        base = get_registry_directory(path)
        check_run_inputs(run, base)
        skip_checks = [*self.skip_checks, *list_later_checks(run.snapshot)]
        loader = SnapshotLoader(base, [*self.plugins, *plugins], self.cache, skip_checks, self.remote)
        external = loader.build_source(run.snapshot, request)
        if external.build_result:
            check_run_inputs(run, base, take_snapshot(external.build_result, base))
        return replace(external, pinned={**external.pinned, "run": run.id})
