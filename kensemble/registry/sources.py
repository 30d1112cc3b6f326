"""Resolve a registry's sources, and the blend that the registry or one of its variants makes of them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from kensemble._utils.formatting import format_items, format_path, suggest_choice
from kensemble._utils.notes import note
from kensemble.checks import Check, CheckPolicy
from kensemble.exceptions import KensembleError
from kensemble.io.table import TableInput
from kensemble.plugin.step import Step, is_rowwise
from kensemble.registry import schema
from kensemble.registry.column_sources import fill_column_templates, find_column_template, match_column_sources
from kensemble.registry.library import LibraryModel, create_source_config
from kensemble.registry.paths import NAME_PLACEHOLDER, FileResolver, is_glob, sort_naturally
from kensemble.registry.resolved import (
    BOTH_SIDES,
    DEFAULT_SEGMENT,
    BlendSpec,
    ExpectedTestFiles,
    ResolvedSource,
    SideName,
    SourceFiles,
    SourceRequest,
)
from kensemble.registry.steps import StepResolver
from kensemble.registry.yaml_loader import KEY, KeyPath

ConfigT = TypeVar("ConfigT", bound=schema.ConfigModel)


def merge_configs(base: ConfigT, override: ConfigT | None) -> ConfigT:
    """Return `base`, updated with the keys that are explicitly set in `override`."""
    if override is None:
        return base
    return base.model_copy(update={key: getattr(override, key) for key in override.model_fields_set})


def get_file_template(
    registry: schema.RegistryConfig, source: schema.SourceConfig, side: SideName
) -> schema.FilesConfig | None:
    """Return the source's keys for `side` merged over the registry's, or None if it has no such files."""
    template: schema.FilesConfig | None = getattr(registry, side)
    source_template: schema.FilesConfig | None = getattr(source, side)
    if template is None and source_template is None and (side == "oof" or registry.oof or source.oof):
        return None
    return merge_configs(merge_configs(schema.FilesConfig(path=NAME_PLACEHOLDER), template), source_template)


def find_source_paths(
    registry: schema.RegistryConfig, source: schema.SourceConfig, name: str, files: FileResolver
) -> list[Path]:
    """Return the existing local test and OOF files of the source `name`."""
    templates = [] if source.links else [get_file_template(registry, source, side) for side in BOTH_SIDES]
    return [path for template in templates if template for path in files.find_existing_paths(template.path, name)]


def match_source_glob(
    registry: schema.RegistryConfig,
    source: schema.SourceConfig,
    pattern: str,
    files: FileResolver,
    sides: Collection[SideName],
) -> dict[SideName, dict[str, list[Path]]]:
    """Return the files by side and source name; empty if `pattern` is a literal name on `sides`."""
    if source.links or not is_glob(pattern):
        return {}
    templates: dict[SideName, str] = {}
    for side in BOTH_SIDES:
        template = get_file_template(registry, source, side)
        if template and isinstance(template.path, str | Path) and NAME_PLACEHOLDER in str(template.path):
            templates[side] = str(template.path)
    required_templates = [template for side, template in templates.items() if side in sides]
    if not required_templates or files.find_existing_paths(required_templates[0], pattern):
        return {}
    return {side: files.match_names(template, pattern) for side, template in templates.items()}


def _merge_model_config(model: LibraryModel, config: schema.SourceConfig) -> schema.SourceConfig:
    """Return `config` with the files and cost of `model`; its `test` and `oof` may add keys such as `columns`."""
    model_config = create_source_config(model)
    files: dict[str, Any] = {
        side: merge_configs(getattr(model_config, side), getattr(config, side))
        for side in BOTH_SIDES
        if getattr(model_config, side)
    }
    return merge_configs(model_config, config).model_copy(update=files)


def _is_used(source: schema.SourceConfig) -> bool:
    return bool(source.enabled and source.weight)


@dataclass(frozen=True)
class _SourceEntry:
    """A source's keys, and the location of the `sources` item that declares it."""

    config: schema.SourceConfig
    key_path: KeyPath


@dataclass(frozen=True)
class _SkippedMatch:
    """A name that a glob matched but cannot use as a source."""

    name: str
    paths: list[Path]
    key_path: KeyPath
    message: str
    is_error: bool = True  # otherwise `message` is a note


@dataclass(frozen=True)
class _Reducers:
    draws: Step
    models: Step


@dataclass(frozen=True)
class BlendResolver:
    """Resolves blends, and records their problems in `steps.document`."""

    registry: schema.RegistryConfig
    steps: StepResolver
    files: FileResolver | None  # None if another problem would make every file appear to be missing
    tables: Mapping[str, TableInput]  # by role; a glob match that has only these files is not a source
    sides: Collection[SideName]  # those whose files must exist
    checks: CheckPolicy
    library_models: Mapping[str, LibraryModel]  # by source name
    _requests: dict[str, SourceRequest] = field(default_factory=dict)  # shared, so that variants fetch a source once

    def resolve_blend(self, variant: str | None = None) -> BlendSpec:
        """Resolve the blend of `variant`, or the registry's own."""
        config = self.registry if variant is None else merge_configs(self.registry, self.registry.variants[variant])
        variant_keys = set() if variant is None else self.registry.variants[variant].model_fields_set
        key_paths: dict[str, KeyPath] = {
            key: ("variants", str(variant), key) if key in variant_keys else (key,)
            for key in schema.VariantConfig.model_fields
        }
        entries = self._collect_entries()
        if "sources" in variant_keys and config.sources is not None:
            entries = self._select_entries(entries, config.sources, key_paths["sources"])

        mean = self.steps.catalog.create_step("combiner", "mean")
        reducers = self._resolve_reducers(self.registry.reduce, ("reduce",), _Reducers(mean, mean))
        reducers = self._resolve_reducers(config.reduce, key_paths["reduce"], reducers)
        normalize = self.steps.resolve_steps(config.normalize, "normalizer", key_paths["normalize"])
        sources = [self._resolve_source(name, entry, normalize, reducers) for name, entry in entries.items()]
        combine = "weighted" if config.combine is None else config.combine
        blend = BlendSpec(
            sources=tuple(source for source in sources if source.weight),
            combine=self.steps.resolve_step(combine, "combiner", key_paths["combine"]) or mean,
            postprocess=self.steps.resolve_steps(config.postprocess, "postprocessor", key_paths["postprocess"]),
            disabled_sources=tuple(source for source in sources if not source.weight),
        )
        self._check_weights(blend, key_paths["sources"])
        self._check_steps(blend, key_paths["combine"], key_paths["postprocess"])
        return blend

    def _add_problem(self, key_path: KeyPath, message: str) -> None:
        self.steps.document.add_problem(key_path, message)

    def _record_rejection(self, check: Check, message: str, key_path: KeyPath) -> None:
        try:
            self.checks.reject(check, message)
        except KensembleError as error:
            self._add_problem((*key_path, KEY), str(error))

    def _check_weights(self, blend: BlendSpec, key_path: KeyPath) -> None:
        if not blend.sources:
            if blend.disabled_sources:
                self._add_problem(key_path, "every source has weight 0 or is not enabled")
            return
        for segment in self.registry.segments:
            if not blend.get_segment_sources(segment):
                self._add_problem(("segments", segment, KEY), f"segment '{segment}' has no source with a weight")

    def _check_steps(self, blend: BlendSpec, combine_path: KeyPath, postprocess_path: KeyPath) -> None:
        if "oof" in self.sides and "labels" not in self.steps.document.data:
            for step in (blend.combine, *blend.postprocess):
                if step.is_learned:
                    key_path = combine_path if step is blend.combine else postprocess_path
                    self._add_problem(key_path, f"{step.title} learns from labels; add oof, labels and metric")
        for index, step in enumerate(blend.postprocess):
            normalizers = [earlier for earlier in blend.postprocess[:index] if earlier.plugin.kind == "normalizer"]
            if step.is_learned and not all(map(is_rowwise, normalizers)):
                self._add_problem(postprocess_path, f"{step.title} must come before the steps that look across rows")
        if blend.is_text and any(source.normalize for source in blend.sources):
            self._add_problem(combine_path, f"{blend.combine.title} takes text, which cannot be normalized")

    def _collect_entries(self) -> dict[str, _SourceEntry]:
        """Return the registry's sources by name, with globs expanded."""
        entries: dict[str, _SourceEntry] = {}
        skipped_matches: list[_SkippedMatch] = []
        is_mapping = isinstance(self.steps.document.data.get("sources"), dict)
        for index, (pattern, pattern_config) in enumerate(self.registry.sources.items()):
            key_path: KeyPath = ("sources", pattern if is_mapping else index)
            model_names = self._match_library_models(pattern, pattern_config, key_path)
            names, skipped = self._expand_glob(pattern, pattern_config, key_path, matches_model=bool(model_names))
            skipped_matches += skipped
            for name in [*model_names, *names]:
                if name in entries and name == pattern:
                    continue
                # The keys of a source that is named literally override those of a glob that matches it.
                config = merge_configs(pattern_config, self.registry.sources.get(name))
                if name in model_names and name not in names:
                    config = _merge_model_config(self.library_models[name], config)
                entry = _SourceEntry(config, key_path)
                if name in model_names and name in names:
                    self._add_problem(key_path, f"'{name}' is both a model of the library and a file; rename one")
                if name in entries:
                    self._check_same_files(name, entries[name], entry)
                entries[name] = entry
        self._report_skipped_matches(skipped_matches, entries)
        return entries

    def _match_library_models(self, pattern: str, config: schema.SourceConfig, key_path: KeyPath) -> list[str]:
        """Return the names of the library's models that `pattern` stands for."""
        if config.links or any(files and files.path is not None for files in (config.test, config.oof)):
            return []
        needs_oof = self.registry.labels is not None and "oof" in self.sides and _is_used(config)
        is_literal = pattern in self.library_models
        names = []
        for name in [pattern] if is_literal else [name for name in self.library_models if fnmatchcase(name, pattern)]:
            if not needs_oof or "oof" in self.library_models[name].manifest.tables:
                names.append(name)
            elif is_literal:
                names.append(name)
                self._add_problem((*key_path, KEY), f"model '{name}' has no OOF predictions; log them, or remove it")
            else:
                note("skipped, since it was logged without OOF predictions", subject=name)
        return names

    def _expand_glob(
        self, pattern: str, config: schema.SourceConfig, key_path: KeyPath, matches_model: bool
    ) -> tuple[list[str], list[_SkippedMatch]]:
        """Return the source names that `pattern` stands for, and the matches that cannot be sources."""
        has_template = any(
            files and files.path is not None
            for files in (self.registry.test, self.registry.oof, config.test, config.oof)
        )
        if matches_model and not (has_template and is_glob(pattern)):
            return [], []
        is_file_name = self.files is not None and pattern != "*" and self.files.find_existing_paths(pattern, pattern)
        if self.registry.library is not None and not (has_template or config.links or is_file_name):
            hint = suggest_choice(pattern, self.library_models)
            self._add_problem((*key_path, KEY), f"'{pattern}' matches no usable model of the library. {hint}")
            return [], []
        matches = match_source_glob(self.registry, config, pattern, self.files, self.sides) if self.files else {}
        if not matches or not self.files:
            return ([] if matches_model else self._expand_column_glob(pattern, config, key_path)), []
        sides = [side for side in matches if side in self.sides]
        table_paths = {role: table for role, table in self.tables.items() if isinstance(table, Path)}
        fold_paths = set(table_paths.values()) - {path for role, path in table_paths.items() if role != "cv"}
        names = []
        skipped = []
        for name in sort_naturally({name for side in sides for name in matches[side]}):
            paths = [path for side_matches in matches.values() for path in side_matches.get(name, ())]
            missing_sides = [side for side in sides if name not in matches[side]]
            if set(paths) <= set(table_paths.values()):
                if not missing_sides and _is_used(config) and fold_paths.intersection(paths):
                    message = (
                        f"'{pattern}' matches {format_path(paths[0])}, which is cv.path and may hold predictions too. "
                        f"Add `{name}: {{weight: 1}}` to sources if it does, or `{name}: {{enabled: false}}`"
                    )
                    skipped.append(_SkippedMatch(name, paths, key_path, message))
            elif not missing_sides or not _is_used(config):
                names.append(name)
            elif missing_sides == ["oof"]:
                message = f"skipped, since its OOF file {self._format_template(config, 'oof', name)} does not exist"
                skipped.append(_SkippedMatch(name, paths, key_path, message, is_error=False))
            else:
                message = (
                    f"source '{name}' has {format_path(paths[0])}, but its test file "
                    f"{self._format_template(config, 'test', name)} does not exist. "
                    f"Add that file, or add `{name}: {{enabled: false}}` to sources"
                )
                skipped.append(_SkippedMatch(name, paths, key_path, message))
        if not names and config.enabled and not matches_model:
            patterns = " and ".join(self._format_template(config, side, pattern) for side in sides)
            self._add_problem((*key_path, KEY), f"{patterns} matches no file in {format_path(self.files.root)}")
            return [], []
        return names, skipped

    def _expand_column_glob(self, pattern: str, config: schema.SourceConfig, key_path: KeyPath) -> list[str]:
        """Return the sources that `pattern` matches among the columns of one file, or else `pattern` itself."""
        templates = [get_file_template(self.registry, config, side) for side in self.sides]
        column_templates = [template for template in templates if template and find_column_template(template)]
        if not (is_glob(pattern) and column_templates and self.files):
            return [pattern]
        try:
            return match_column_sources(self.registry, column_templates, pattern, self.files, self.steps.catalog)
        except KensembleError as error:
            self._add_problem((*key_path, KEY), str(error))
            return []

    def _format_template(self, config: schema.SourceConfig, side: SideName, name: str) -> str:
        template = get_file_template(self.registry, config, side)
        return f"'{str(template and template.path).replace(NAME_PLACEHOLDER, name)}'"

    def _find_paths(self, name: str, entry: _SourceEntry) -> set[Path]:
        return set(find_source_paths(self.registry, entry.config, name, self.files)) if self.files else set()

    def _check_same_files(self, name: str, earlier_entry: _SourceEntry, entry: _SourceEntry) -> None:
        """Reject a glob whose match `name` would replace an earlier source that has other files."""
        if not _is_used(earlier_entry.config):
            return
        dropped_paths = self._find_paths(name, earlier_entry) - self._find_paths(name, entry)
        if dropped_paths:
            message = (
                f"two globs give the source name '{name}', so {format_path(min(dropped_paths))} would be dropped. "
                "Put the directory in the names, as in `sources: [mine/*, team/*]` with `test: '{name}.csv'`"
            )
            self._record_rejection(Check.DUPLICATE_SOURCE_NAME, message, entry.key_path)

    def _report_skipped_matches(self, matches: list[_SkippedMatch], entries: Mapping[str, _SourceEntry]) -> None:
        """Reject or note each of `matches`, unless another entry has its name or its files."""
        if not matches:
            return
        claimed_paths = {path for name, entry in entries.items() for path in self._find_paths(name, entry)}
        for match in matches:
            if match.name in entries or claimed_paths.issuperset(match.paths):
                continue
            if match.is_error:
                self._record_rejection(Check.INCOMPLETE_SOURCE, match.message, match.key_path)
            else:
                note(match.message, subject=match.name)

    def _select_entries(
        self, entries: Mapping[str, _SourceEntry], overrides: Mapping[str, schema.SourceConfig], key_path: KeyPath
    ) -> dict[str, _SourceEntry]:
        """Return the `entries` that a variant lists in `overrides`, with the keys that it changes."""
        selected = {}
        for pattern, override in overrides.items():
            names = [pattern] if pattern in entries else [name for name in entries if fnmatchcase(name, pattern)]
            if not names:
                self._add_problem(
                    (*key_path, pattern, KEY), f"no source '{pattern}'. {suggest_choice(pattern, entries)}"
                )
            for name in names:
                config = entries[name].config
                if name == pattern:
                    config = config.model_copy(update={"enabled": True})
                selected[name] = _SourceEntry(merge_configs(config, override), entries[name].key_path)
        return selected

    def _resolve_source(
        self, name: str, entry: _SourceEntry, normalize: tuple[Step, ...], reducers: _Reducers
    ) -> ResolvedSource:
        """Resolve one source; `normalize` and `reducers` are the blend's, which its own keys override."""
        config = entry.config
        segments = tuple(self.registry.segments) or (DEFAULT_SEGMENT,)
        for segment in config.segment:
            if segment not in segments:
                advice = suggest_choice(segment, segments) if self.registry.segments else "Declare it under segments."
                self._add_problem((*entry.key_path, "segment"), f"unknown segment '{segment}'. {advice}")
        if "normalize" in config.model_fields_set:
            normalize = self.steps.resolve_steps(config.normalize, "normalizer", (*entry.key_path, "normalize"))
        reducers = self._resolve_reducers(config.reduce, (*entry.key_path, "reduce"), reducers)
        is_used = _is_used(config)
        return ResolvedSource(
            name=name,
            config=config,
            segments=config.segment or segments,
            files=self._resolve_local_files(name, entry) if is_used and not config.links else {},
            normalize=normalize,
            reduce_draws=reducers.draws,
            reduce_models=reducers.models,
            expected_test=self._locate_test_files(name, config) if is_used and "test" not in self.sides else None,
            request=self._create_request(name, entry) if is_used and (config.links or config.variant) else None,
        )

    def _resolve_local_files(self, name: str, entry: _SourceEntry) -> dict[SideName, SourceFiles]:
        source_files = {}
        for side in self.sides:
            template = get_file_template(self.registry, entry.config, side)
            if template is None or self.files is None:
                continue
            try:
                inputs = self.files.resolve_inputs(template.path, name)
                source_files[side] = SourceFiles.from_config(inputs, fill_column_templates(template, name))
            except KensembleError as error:
                key = side if getattr(entry.config, side) else KEY
                self._add_problem((*entry.key_path, key), f"source '{name}': {error}")
        return source_files

    def _locate_test_files(self, name: str, config: schema.SourceConfig) -> ExpectedTestFiles | None:
        """Return the declared test files of a local source, which need not exist."""
        template = None if config.links else get_file_template(self.registry, config, "test")
        if template is None or self.files is None:
            return None
        paths = []
        exist = True
        for value in template.path if isinstance(template.path, list | tuple) else [template.path]:
            if isinstance(value, str | os.PathLike):  # otherwise it is a table in memory
                paths.append(self.files.expand_template(os.fspath(value), name))
                exist = exist and bool(self.files.find_existing_paths(value, name))
        return ExpectedTestFiles(SourceFiles.from_config(tuple(paths), template), exist)

    def _create_request(self, name: str, entry: _SourceEntry) -> SourceRequest:
        config = entry.config
        key_path = (*entry.key_path, config.links[-1] if config.links else "variant")
        conflict = _find_link_conflict(config)
        if conflict:
            self._add_problem(key_path, f"source '{name}': {conflict}")
        identity = [getattr(config, key) for key in (*schema.EXTERNAL_SOURCE_KEYS, "variant", "test", "oof")]
        request = SourceRequest(name, config, self.registry, tuple(self.sides), key_path)
        return self._requests.setdefault(repr((name, identity)), request)

    def _resolve_reducers(self, config: schema.ReduceConfig | None, key_path: KeyPath, default: _Reducers) -> _Reducers:
        if config is None:
            return default
        return _Reducers(
            self._resolve_reducer(config.draws, (*key_path, "draws")) or default.draws,
            self._resolve_reducer(config.models, (*key_path, "models")) or default.models,
        )

    def _resolve_reducer(self, value: Any, key_path: KeyPath) -> Step | None:
        step = None if value is None else self.steps.resolve_step(value, "combiner", key_path)
        if step and (step.is_learned or step.traits.public_scores):
            self._add_problem(key_path, f"reduce needs a fixed combiner, and '{step.name}' learns")
        return step


def _find_link_conflict(config: schema.SourceConfig) -> str | None:
    """Describe the keys of an external source that cannot be combined, if there are any."""
    if len(config.links) > 1 and config.links != ["registry", "run"]:
        return f"give only one of {format_items(config.links, 5)}"
    if config.variant and config.links != ["registry"]:
        return "variant needs registry, and no run"
    if (config.registry or config.run) and (config.test or config.oof):
        return "a blend brings its own test and OOF predictions; remove test and oof"
    return None
