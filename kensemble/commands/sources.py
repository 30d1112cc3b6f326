"""The `sources` command: a leaderboard of a registry's sources, with what their library recorded of them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import suggest_choice
from kensemble._utils.notes import collect_notes, suppress_notes
from kensemble._utils.serialization import to_json_data
from kensemble.checks import Check
from kensemble.commands.resolve import load_registry
from kensemble.data.context import ExecutionContext, open_context
from kensemble.diagnostics.source_scan import SideData, create_weighted_blend, scan_segment
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import FixedPostprocessor
from kensemble.pipeline.scale import resolve_scale
from kensemble.pipeline.training import load_labelled_dataset
from kensemble.plugin.model import Training
from kensemble.plugin.step import Step
from kensemble.plugin.truth import Truth
from kensemble.registry.paths import sort_naturally
from kensemble.registry.resolved import DEFAULT_SEGMENT, BlendSpec, ResolvedRegistry, ResolvedSource
from kensemble.registry.resolver import RegistryLike

SORT_KEYS = ("score", "name", "cost", "date")


@dataclass(frozen=True)
class SourceRow:
    name: str
    segment: str
    score: float | None  # on the OOF rows; None without labels or OOF predictions
    lb: float | None
    tags: list[str]
    params: dict[str, Any]
    cost: float | None
    date: str | None  # when it was logged, in UTC
    sides: list[str]  # "oof", "test" or both


@dataclass(frozen=True)
class SourcesRecord:
    metric: str | None
    higher_is_better: bool | None
    total: int  # the number of sources before filtering
    rows: list[SourceRow]
    notes: list[str]


@dataclass(frozen=True)
class SourceFilter:
    """Selects the sources that satisfy all of its conditions."""

    names: Sequence[str] = ()  # globs, of which one must match
    tags: Sequence[str] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    max_cost: float | None = None

    def matches(self, row: SourceRow) -> bool:
        if self.names and not any(row.name == name or fnmatchcase(row.name, name) for name in self.names):
            return False
        if self.max_cost is not None and (row.cost is None or row.cost > self.max_cost):
            return False
        has_params = all(
            key in row.params and _is_equal_param(row.params[key], value) for key, value in self.params.items()
        )
        return has_params and set(self.tags) <= set(row.tags)


def _is_equal_param(logged: Any, expected: Any) -> bool:
    """Compare a logged value with one that may be its command-line spelling, such as "0.10" or "true"."""
    if logged == expected or str(logged) == expected:
        return True
    try:
        return isinstance(expected, str) and json.loads(expected) == logged
    except ValueError:
        return False


def list_sources(
    registry: RegistryLike,
    source_filter: SourceFilter,
    sort: str = "score",
    limit: int | None = None,
    plugins: Sequence[Path] = (),
    cache: bool = True,
) -> SourcesRecord:
    """Score and sort the sources that match `source_filter`. No test file is read."""
    if sort not in SORT_KEYS:
        raise KensembleError(f"cannot sort by '{sort}'. {suggest_choice(sort, SORT_KEYS)}")
    resolved = load_registry(registry, plugins, cache=cache, only=[None], skip_checks=[Check.INCOMPLETE_SOURCE])
    all_rows = list(_describe_sources(resolved))
    rows = [row for row in all_rows if source_filter.matches(row)]
    names = {row.name for row in rows}
    sources = [source for source in resolved.blend.sources if source.name in names and "oof" in source.files]
    with collect_notes() as notes, open_context(resolved, cache) as context:
        scores = _score_sources(context, sources) if sources and resolved.config.labels else {}
        context.inputs.verify_unchanged()
    rows = [replace(row, score=scores.get((row.name, row.segment))) for row in rows]
    rows = _sort_rows(rows, sort, bool(resolved.higher_is_better))[:limit]
    total = len({row.name for row in all_rows})
    return SourcesRecord(resolved.metric_title, resolved.higher_is_better, total, rows, notes.format_lines())


def _describe_sources(registry: ResolvedRegistry) -> Iterator[SourceRow]:
    """Yield an unscored row for each source in each of its segments, and for each model that has no OOF."""
    sources = {source.name: source for source in registry.blend.sources}
    for name in dict.fromkeys([*sources, *registry.library_models]):
        source = sources.get(name)
        model = registry.library_models.get(name)
        manifest = model.manifest if model else None
        if source is None and manifest and "oof" in manifest.tables:
            continue  # not selected by the registry
        logged_cost = manifest.cost if manifest else None
        available = source.files.keys() if source else {"test"}
        for segment in source.segments if source else [DEFAULT_SEGMENT]:
            yield SourceRow(
                name=name,
                segment=segment,
                score=None,
                lb=source.config.lb if source else None,
                tags=list(manifest.tags) if manifest else [],
                params=manifest.params if manifest else {},
                cost=source.config.cost if source else logged_cost,
                date=manifest.created if manifest else None,
                sides=sorted(available),
            )


def _score_sources(context: ExecutionContext, sources: Sequence[ResolvedSource]) -> dict[tuple[str, str], float]:
    """Return the score by source name and segment, in the labels' units: ranks and z-scores are not applied."""
    registry = context.registry
    sources = [
        replace(source, normalize=tuple(step for step in source.normalize if not step.traits.rescales))
        for source in sources
    ]
    blend = (
        replace(registry.blend, sources=tuple(sources))
        if registry.blend.is_text
        else replace(create_weighted_blend(registry), sources=tuple(sources))
    )
    # Each source is scored alone, so sources on different scales or with outliers are no obstacle.
    labelled = load_labelled_dataset(context, [blend])
    scores = {}
    for segment in labelled.oof.segments:
        if blend.get_segment_sources(segment):
            training = scan_segment(SideData(labelled.oof, labelled), segment, blend).training
            assert training is not None
            score_source = partial(
                _score_source, training.truth, _find_inverse_steps(registry, blend, segment, training)
            )
            for name, score in zip(training.names, context.workers.map(score_source, training.preds)):
                scores[name, segment] = score
    return scores


def _find_inverse_steps(registry: ResolvedRegistry, blend: BlendSpec, segment: str, training: Training) -> list[Step]:
    """Return the steps that map normalized predictions back to the labels' units; none if there are no such steps."""
    if blend.is_text or not any(source.normalize for source in blend.sources):
        return []
    try:
        with suppress_notes():
            steps = resolve_scale(registry, blend, {segment: training}).steps.postprocess
    except KensembleError:
        return []
    return [step for step in steps if not step.is_learned]


def _score_source(truth: Truth, inverse_steps: Sequence[Step], pred: Array) -> float:
    for step in inverse_steps:
        pred = FixedPostprocessor(step, truth.columns).predict(pred, {})
    return truth.score(pred)


def _sort_rows(rows: list[SourceRow], key: str, higher_is_better: bool) -> list[SourceRow]:
    """Sort best, cheapest or newest first. Rows that lack the value come last."""
    if key == "name":
        order = {name: index for index, name in enumerate(sort_naturally({row.name for row in rows}))}
        return sorted(rows, key=lambda row: order[row.name])
    known = [row for row in rows if to_json_data(getattr(row, key)) is not None]
    unknown = [row for row in rows if to_json_data(getattr(row, key)) is None]
    is_descending = key == "date" or (key == "score" and higher_is_better)
    return sorted(known, key=lambda row: getattr(row, key), reverse=is_descending) + unknown
