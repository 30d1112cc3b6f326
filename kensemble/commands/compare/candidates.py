"""The blends that a comparison tries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from kensemble._utils.formatting import format_items, suggest_choice
from kensemble._utils.notes import suppress_notes
from kensemble.commands.compare.report import BASELINE_NAME, REGISTRY_ROW_NAME
from kensemble.commands.resolve import load_run_source
from kensemble.commands.runs import show_run
from kensemble.data.dataset import Dataset
from kensemble.data.oof import load_oof_dataset
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError
from kensemble.plugin.scoring import is_scale_invariant
from kensemble.plugin.step import Step
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry, ResolvedSource, collect_sources
from kensemble.registry.steps import parse_step

_RANK_MEAN_NAME = "rank mean"
# The combiner of each default row, simplest first.
_DEFAULT_COMBINERS: dict[str, Any] = {
    "mean": "mean",
    "gmean": "gmean",
    "median": "median",
    "weighted": "weighted",
    _RANK_MEAN_NAME: "mean",
    "greedy": "greedy",
    "linear": "linear",
    "stacked": "stacked",
    "linear + spread": {"use": "linear", "features": ["std"]},
    "stacked + spread": {"use": "stacked", "features": ["std"]},
    "confidence": "confidence",
    "auto": "auto",
}


@dataclass(frozen=True)
class Candidate:
    name: str
    blend: BlendSpec
    reason: str | None = None  # why it does not apply, if that is known before fitting


@dataclass(frozen=True)
class RowSelection:
    """The rows to compare, by name, or as `normalize` steps crossed with `combine` steps; and their baseline."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    normalize: tuple[Any, ...] = ()
    combine: tuple[Any, ...] = ()
    against: str | None = None

    def select_candidates(self, registry: ResolvedRegistry, has_draws: bool = False) -> tuple[list[Candidate], str]:
        """Return the selected candidates, simplest first, and the name of the baseline, which is always selected."""
        candidates = self.list_candidates(registry, has_draws)
        baseline_name = BASELINE_NAME if self.against is None else _find_row_name(self.against, candidates, registry)
        only = {_find_row_name(name, candidates, registry) for name in self.only}
        skipped = {_find_row_name(name, candidates, registry) for name in self.skip}
        names = (only or {candidate.name for candidate in candidates}) - skipped | {BASELINE_NAME, baseline_name}
        selected = [candidate for candidate in candidates if candidate.name in names]
        if not selected:
            raise KensembleError("every row is skipped")
        return selected, baseline_name

    def list_candidates(self, registry: ResolvedRegistry, has_draws: bool) -> list[Candidate]:
        """Return all candidates with unique names, whatever `only` and `skip` say."""
        candidates = []
        if registry.config.labels:
            best = registry.catalog.create_step("combiner", "best")
            if registry.blend.is_text:
                best = replace(best, options={"text": True})
            candidates.append(Candidate(BASELINE_NAME, replace(registry.blend, combine=best)))
        if self.normalize or self.combine:
            candidates += self._iter_crossed_candidates(registry)
            if self.against == REGISTRY_ROW_NAME:
                candidates.append(Candidate(REGISTRY_ROW_NAME, registry.blend))
        else:
            candidates += _iter_default_candidates(registry, has_draws)
        builtin_names = {candidate.name for candidate in candidates}
        for name, blend in registry.variants.items():
            candidates.append(Candidate(f"{name} (variant)" if name in builtin_names else name, blend))

        by_name: dict[str, Candidate] = {}
        for number, candidate in enumerate(candidates, 1):
            name = f"{candidate.name} ({number})" if candidate.name in by_name else candidate.name
            by_name[name] = replace(candidate, name=name)
        return list(by_name.values())

    def _iter_crossed_candidates(self, registry: ResolvedRegistry) -> Iterator[Candidate]:
        combiners = [parse_step(step, "combiner", registry.catalog) for step in self.combine]
        for normalizer, combiner in product(self.normalize or [None], combiners or [registry.blend.combine]):
            blend = replace(registry.blend, combine=combiner)
            name = str(combiner)
            if normalizer is not None:
                steps = () if normalizer == "none" else (parse_step(normalizer, "normalizer", registry.catalog),)
                blend = replace(blend, sources=tuple(replace(source, normalize=steps) for source in blend.sources))
                name = f"{steps[0] if steps else 'raw'} > {name}"
            yield _create_candidate(registry, name, blend)


def _find_row_name(name: str, candidates: Sequence[Candidate], registry: ResolvedRegistry) -> str:
    """Return the row that `name` means, allowing `best`, `registry` and `-` or `_` for a space."""
    names = [candidate.name for candidate in candidates]
    aliases = [name, name.replace("_", " ").replace("-", " ")]
    if name == "best":
        aliases.append(BASELINE_NAME)
    if name == REGISTRY_ROW_NAME:
        aliases += [candidate.name for candidate in candidates if _is_same_blend(candidate.blend, registry.blend)]
    for alias in aliases:
        if alias in names:
            return alias
    raise KensembleError(f"no row '{name}'. {suggest_choice(name, names)}")


def _is_same_blend(first: BlendSpec, second: BlendSpec) -> bool:
    """Return whether two blends that were derived from the registry's have its sources and equal combiners."""
    has_same_combiner = first.combine.plugin is second.combine.plugin and _fill_defaults(
        first.combine
    ) == _fill_defaults(second.combine)
    return has_same_combiner and first.sources is second.sources and first.postprocess is second.postprocess


def _fill_defaults(step: Step) -> dict[str, str]:
    """Return the value of every option, as text, so that values of any type can be compared."""
    return {name: repr(step.options.get(name, option.default)) for name, option in step.plugin.options.items()}


def _create_candidate(registry: ResolvedRegistry, name: str, blend: BlendSpec) -> Candidate:
    lacks_labels = blend.combine.is_learned and not registry.config.labels
    return Candidate(name, blend, "needs OOF predictions and labels" if lacks_labels else None)


def _iter_default_candidates(registry: ResolvedRegistry, has_draws: bool) -> Iterator[Candidate]:
    registry_blend = registry.blend
    combiners = _DEFAULT_COMBINERS
    if registry_blend.is_text:
        name = registry_blend.combine.name
        combiners = {} if registry_blend.combine.is_learned else {name: name}
    listed_blends = []
    for name, step in combiners.items():
        blend = replace(registry_blend, combine=parse_step(step, "combiner", registry.catalog))
        if name == _RANK_MEAN_NAME:
            yield _create_rank_candidate(registry, blend)
        elif has_draws or not blend.needs_spread:
            listed_blends.append(blend)
            yield _create_candidate(registry, name, blend)

    registry_blends = {REGISTRY_ROW_NAME: registry_blend}
    without_metadata = _remove_metadata_options(registry_blend.combine)
    if without_metadata is not None:
        registry_blends[f"{REGISTRY_ROW_NAME} without metadata"] = replace(registry_blend, combine=without_metadata)
    for name, blend in registry_blends.items():
        if not any(_is_same_blend(blend, listed) for listed in listed_blends):
            yield Candidate(name, blend)


def _remove_metadata_options(step: Step) -> Step | None:
    """Return `step` without the option values that name metadata columns; None if that changes nothing or fails."""
    columns = list(step.metadata_columns)
    options = {}
    for name, value in step.options.items():
        if isinstance(value, list | tuple) and value:
            remaining = [item for item in value if item not in columns]
            if remaining:
                options[name] = remaining
        elif not (isinstance(value, str) and value in columns):
            options[name] = value
    removed = [step.plugin.options[name] for name in step.options if name not in options]
    if not columns or any(option.default is option.empty for option in removed):
        return None
    reduced = replace(step, options=options)
    return None if reduced.metadata_columns else reduced


def _create_rank_candidate(registry: ResolvedRegistry, blend: BlendSpec) -> Candidate:
    metric = registry.metric
    rank = registry.catalog.create_step("normalizer", "rank", metric.per if metric else None)
    sources = tuple(replace(source, normalize=(*source.normalize, rank)) for source in blend.sources)
    reason = None
    if metric and not is_scale_invariant(metric) and not any(step.is_learned for step in blend.postprocess):
        reason = f"{metric.name} needs the values themselves, not only their order"
    return Candidate(_RANK_MEAN_NAME, replace(blend, sources=sources), reason)


def add_baseline_run(
    registry: ResolvedRegistry, selection: RowSelection, cache: bool
) -> tuple[ResolvedRegistry, RowSelection]:
    """If `selection.against` names a run and no row, add a variant whose only source is that run's held-out blend."""
    if selection.against is None:
        return registry, selection
    try:
        _find_row_name(selection.against, selection.list_candidates(registry, has_draws=True), registry)
    except KensembleError as row_error:
        try:
            run_id = show_run(registry.path or registry.directory, selection.against).id
        except KensembleError as run_error:
            raise KensembleError(f"against names neither a row nor a run: {row_error} ({run_error})") from None
    else:
        return registry, selection
    source = load_run_source(registry, run_id, cache)
    blend = BlendSpec((source,), registry.catalog.create_step("combiner", "mean"))
    return replace(registry, variants={**registry.variants, source.name: blend}), replace(
        selection, against=source.name
    )


def select_source_files(dataset: Dataset, sources: Sequence[ResolvedSource]) -> Dataset:
    """Return the rows of `dataset`, which was opened for all blends, with the files and columns of `sources`."""
    context = dataset.context
    side = dataset.side
    opened_files = {source.name: source.files.get(side) for source in collect_sources(context.registry.blends)}
    if all(source.files.get(side) == opened_files[source.name] for source in sources):
        return dataset
    with suppress_notes():  # the notes on these rows have been made
        if side == "oof":
            reopened = load_oof_dataset(context, sources, dataset)
        else:
            reopened, _ = load_test_dataset(context, sources)
    if reopened.columns != dataset.columns and max(len(reopened.columns), len(dataset.columns)) > 1:
        raise KensembleError(
            f"its columns are {format_items(reopened.columns)}, and the registry's {format_items(dataset.columns)}"
        )
    return replace(dataset, files=reopened.files)
