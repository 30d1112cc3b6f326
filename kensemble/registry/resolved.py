"""A registry whose steps, globs and paths are resolved: the input of every command."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from kensemble._utils.formatting import suggest_choice
from kensemble.checks import CheckPolicy
from kensemble.exceptions import KensembleError
from kensemble.io.table import TableInput
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import Step
from kensemble.registry import schema
from kensemble.registry.library import LibraryModel
from kensemble.registry.yaml_loader import KeyPath, YamlDocument

SideName = Literal["test", "oof"]
BOTH_SIDES: tuple[SideName, ...] = ("test", "oof")
TEST_SIDE: tuple[SideName, ...] = ("test",)
OOF_SIDE: tuple[SideName, ...] = ("oof",)
DEFAULT_SEGMENT = "all"  # the only segment of a registry that declares none


@dataclass(frozen=True)
class SourceFiles:
    """One source's test or OOF tables, and the columns to read from them."""

    inputs: tuple[TableInput, ...]
    columns: tuple[str, ...] = ()
    draws: tuple[str, ...] = ()
    models: int = 1  # the number of fold models that share the draws

    @classmethod
    def from_config(cls, inputs: tuple[TableInput, ...], config: schema.FilesConfig) -> "SourceFiles":
        return cls(inputs, config.columns, config.draws, config.models or 1)


@dataclass(frozen=True)
class ExpectedTestFiles:
    """Where a source's test files are declared to be, for a frozen blend that is fitted without them."""

    files: SourceFiles  # its inputs may be globs
    exist: bool


@dataclass(frozen=True, eq=False)
class SourceRequest:
    """A source that is on Kaggle or is another blend. A command must fetch it, which gives an `ExternalSource`."""

    name: str
    config: schema.SourceConfig
    registry: schema.RegistryConfig  # the registry that names the source
    sides: tuple[SideName, ...]
    key_path: KeyPath  # where errors are reported

    @property
    def is_blend(self) -> bool:
        return bool(self.config.registry or self.config.run)

    @property
    def needs_oof(self) -> bool:
        return "oof" in self.sides and self.registry.labels is not None


@dataclass(frozen=True)
class ExternalSource:
    """The local files of a fetched source."""

    files: Mapping[SideName, SourceFiles]
    pinned: Mapping[str, Any]  # the registry keys that name this exact version
    build_result: Any = None  # for a nested blend, the `BuildResult` of its build
    keepalive: object = None  # owns the temporary files, which are deleted with it


@dataclass(frozen=True)
class ResolvedSource:
    name: str
    config: schema.SourceConfig
    segments: tuple[str, ...]
    files: Mapping[SideName, SourceFiles]
    normalize: tuple[Step, ...]
    reduce_draws: Step
    reduce_models: Step
    request: SourceRequest | None = None  # None for local files
    external: ExternalSource | None = None  # the result of fetching `request`
    expected_test: ExpectedTestFiles | None = None  # set if the test side was not resolved
    learned_weight: float | None = None  # from leaderboard scores

    @property
    def weight(self) -> float:
        if self.learned_weight is not None:
            return self.learned_weight
        if not self.config.enabled:
            return 0.0
        return 1.0 if isinstance(self.config.weight, dict) else self.config.weight

    @property
    def column_weights(self) -> Mapping[str, float]:
        """The weights of the prediction columns that do not have `weight`."""
        return self.config.weight if isinstance(self.config.weight, dict) and self.learned_weight is None else {}


@dataclass(frozen=True)
class BlendSpec:
    """The sources and steps of a registry or of one of its variants."""

    sources: tuple[ResolvedSource, ...]  # those that are enabled and have a weight
    combine: Step
    postprocess: tuple[Step, ...] = ()
    disabled_sources: tuple[ResolvedSource, ...] = ()
    notes: tuple[str, ...] = ()  # on how leaderboard weights were derived
    forecast: float | None = None  # of the public score

    def get_segment_sources(self, segment: str) -> tuple[ResolvedSource, ...]:
        return tuple(source for source in self.sources if segment in source.segments)

    @property
    def is_text(self) -> bool:
        return self.combine.takes_text

    @property
    def needs_spread(self) -> bool:
        return bool(self.combine.spread_usage)


def collect_sources(blends: Sequence[BlendSpec]) -> list[ResolvedSource]:
    """Return one source for each name, from the first of `blends` that uses it."""
    sources: dict[str, ResolvedSource] = {}
    for blend in blends:
        for source in blend.sources:
            sources.setdefault(source.name, source)
    return list(sources.values())


@dataclass(frozen=True)
class ResolvedRegistry:
    config: schema.RegistryConfig
    document: YamlDocument  # locates problems in the YAML text
    path: Path | None  # None for a registry given as a mapping
    directory: Path  # the base of relative paths
    catalog: PluginCatalog
    blend: BlendSpec
    segments: Mapping[str, schema.SegmentConfig]
    tables: Mapping[str, TableInput]  # "sample", "index", "overrides", "labels" and "cv", where they are given
    metric: Step | None = None
    transform: tuple[Step, ...] = ()
    variants: Mapping[str, BlendSpec] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # made while loading
    library_models: Mapping[str, LibraryModel] = field(default_factory=dict)  # by source name
    checks: CheckPolicy = field(default_factory=CheckPolicy)

    @property
    def blends(self) -> list[BlendSpec]:
        """The registry's own blend, then its variants."""
        return [self.blend, *self.variants.values()]

    @property
    def metadata_columns(self) -> list[str]:
        """The metadata columns that the steps of any blend, or the metric, declare; never a label."""
        steps = [self.metric] if self.metric else []
        for blend in self.blends:
            steps += [
                *(step for source in blend.sources for step in source.normalize),
                blend.combine,
                *blend.postprocess,
            ]
        label_columns = self.config.labels.columns if self.config.labels else ()
        columns = dict.fromkeys(column for step in steps for column in step.metadata_columns)
        return [column for column in columns if column not in label_columns]

    @property
    def root(self) -> Path:
        """The absolute base of the paths of sources and tables."""
        return Path(os.path.abspath(self.directory / os.path.expanduser(self.config.root)))

    @property
    def output_path(self) -> Path:
        return Path(os.path.expanduser(self.config.output.path))

    @property
    def metric_title(self) -> str | None:
        """The metric with its options, as records name it."""
        return str(self.metric) if self.metric else None

    @property
    def higher_is_better(self) -> bool | None:
        return bool(self.metric.traits.higher_is_better) if self.metric else None

    @property
    def source_requests(self) -> list[SourceRequest]:
        """The distinct external sources of all blends, in order."""
        return list(
            dict.fromkeys(source.request for blend in self.blends for source in blend.sources if source.request)
        )

    def has_side(self, side: SideName) -> bool:
        return all(side in source.files for source in self.blend.sources)

    def get_blend(self, variant: str | None) -> BlendSpec:
        """Return the blend of `variant`, or the registry's own for None."""
        if variant is None:
            return self.blend
        if variant not in self.variants:
            raise KensembleError(f"no variant '{variant}'. {suggest_choice(variant, self.variants)}")
        return self.variants[variant]

    @contextmanager
    def record_fetch_error(self, request: SourceRequest) -> Iterator[None]:
        """Record an error from fetching `request` at its YAML location, for `attach_external_sources` to raise."""
        try:
            yield
        except KensembleError as error:
            self.document.add_problem(request.key_path, f"source '{request.name}': {error}")

    def attach_external_sources(
        self, externals: Mapping[SourceRequest, ExternalSource], notes: Sequence[str]
    ) -> "ResolvedRegistry":
        """Return a copy in which each requested source has its files, or raise the recorded fetch errors."""
        self.document.raise_problems()

        def attach_source(source: ResolvedSource) -> ResolvedSource:
            if source.request is None:
                return source
            external = externals[source.request]
            return replace(source, files=external.files, external=external)

        def attach_blend(blend: BlendSpec) -> BlendSpec:
            return replace(blend, sources=tuple(map(attach_source, blend.sources)))

        variants = {name: attach_blend(blend) for name, blend in self.variants.items()}
        return replace(self, blend=attach_blend(self.blend), variants=variants, notes=(*self.notes, *notes))
