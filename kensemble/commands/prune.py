"""Find how few sources a blend needs: the held-out score against their number, with selection inside the folds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_items, format_path
from kensemble._utils.notes import collect_notes
from kensemble._utils.progress import report_progress
from kensemble._utils.threads import limit_blas_threads
from kensemble.commands.outputs import iter_resolved_inputs
from kensemble.commands.resolve import choose_sides, load_registry
from kensemble.data.context import open_context
from kensemble.exceptions import KensembleError
from kensemble.ledger.backups import check_output_path, write_output
from kensemble.pipeline.blend import resolve_recipe
from kensemble.pipeline.bootstrap import GainEstimator
from kensemble.pipeline.checks.sequence import check_oof_blend, check_oof_sources
from kensemble.pipeline.cross_validation import predict_with_fold_sources
from kensemble.pipeline.fit import Recipe
from kensemble.pipeline.selection import SourceSelector, is_within_budget
from kensemble.pipeline.training import LabelledDataset, evaluate_blend, load_labelled_dataset
from kensemble.plugin.model import Training
from kensemble.registry.export import export_source_subset
from kensemble.registry.resolved import ResolvedRegistry
from kensemble.registry.resolver import RegistryLike

_SIZES = (*range(1, 11), 12, 15, 20, 30, 50)


@dataclass(frozen=True)
class PruneRow:
    """The best subset of one size."""

    size: int
    score: float  # held out; each fold selects its own subset
    gain: float  # over all sources; negative if the subset is worse
    interval: tuple[float, float] | None
    cost: float | None  # None if a source has none
    sources: list[str]  # selected on all rows, in the order of selection


@dataclass(frozen=True)
class PruneRecord:
    metric: str
    higher_is_better: bool
    combine: str
    scored_rows: int
    rows: list[PruneRow]  # by ascending size; the last has all sources
    sources: list[str]  # the chosen subset
    score: float  # its row's score
    reason: str
    output: str | None
    notes: list[str]


def prune_sources(
    registry_like: RegistryLike,
    max_sources: int | None = None,
    max_cost: float | None = None,
    output: Path | None = None,
    plugins: Sequence[Path] = (),
    cache: bool = True,
    skip_checks: Sequence[str] = (),
) -> PruneRecord:
    """Choose a subset of the registry's sources, and write it to `output` as a registry. No test file is read."""
    _check_limits(max_sources, max_cost)
    sides = choose_sides(registry_like, plugins, skip_checks, allow_partial=True)
    registry = load_registry(registry_like, plugins, sides, cache=cache, only=[None], skip_checks=skip_checks)
    _check_registry(registry, max_cost)
    if output is not None:
        if output.suffix.lower() not in (".yaml", ".yml"):
            raise KensembleError(f"{format_path(output)}: the pruned registry needs the suffix .yaml or .yml")
        check_output_path(output, iter_resolved_inputs(registry))
        export_source_subset(registry, [], output.parent)  # fails before the fits if it cannot be written as YAML

    budget = math.inf if max_cost is None else max_cost
    with collect_notes() as notes, open_context(registry, cache) as context:
        labelled = load_labelled_dataset(context, [registry.blend])
        rows, scored_row_count = _score_sizes(labelled, max_sources, budget)
        context.inputs.verify_unchanged()
    chosen, reason = _choose_row(rows, max_sources, max_cost)

    note_lines = notes.format_lines()
    if output is not None:
        text = export_source_subset(registry, chosen.sources, output.parent)
        note_lines += write_output(output, text.encode(), iter_resolved_inputs(registry), registry.directory)
    return PruneRecord(
        metric=str(registry.metric),
        higher_is_better=bool(registry.higher_is_better),
        combine=str(registry.blend.combine),
        scored_rows=scored_row_count,
        rows=rows,
        sources=chosen.sources,
        score=chosen.score,
        reason=reason,
        output=None if output is None else format_path(output),
        notes=note_lines,
    )


def _check_limits(max_sources: int | None, max_cost: float | None) -> None:
    if max_sources is not None and not (isinstance(max_sources, Integral) and max_sources >= 1):
        raise KensembleError(f"max_sources must be a whole number of 1 or more, not {max_sources!r}")
    if max_cost is not None and not (isinstance(max_cost, Real) and max_cost >= 0):
        raise KensembleError(f"max_cost must be a number of 0 or more, not {max_cost!r}")


def _check_registry(registry: ResolvedRegistry, max_cost: float | None) -> None:
    blend = registry.blend
    if registry.config.labels is None or not registry.has_side("oof"):
        raise KensembleError("prune scores subsets on OOF rows; add oof, labels and metric to the registry")
    if blend.combine.traits.public_scores:
        raise KensembleError(f"{blend.combine.title} learns from public scores, so prune cannot refit it on OOF rows")
    if max_cost is None:
        return
    costs = {source.name: source.config.cost for source in blend.sources if source.config.cost is not None}
    missing = [source.name for source in blend.sources if source.name not in costs]
    if missing:
        raise KensembleError(
            f"a cost limit needs every source's cost, and there is none for {format_items(missing)}. "
            "Pass cost= to log_predictions, or add `cost` to the source in the registry"
        )
    cheapest = min(costs, key=costs.__getitem__)
    if costs[cheapest] > max_cost:
        raise KensembleError(
            f"no source costs {max_cost:g} or less; the cheapest is '{cheapest}', at {costs[cheapest]:g}"
        )


def _score_sizes(labelled: LabelledDataset, max_sources: int | None, max_cost: float) -> tuple[list[PruneRow], int]:
    """Return a row for each size within the limits, then one for all sources; and the number of scored rows."""
    registry = labelled.oof.context.registry
    blend = registry.blend
    trainings = labelled.load_training_data(blend, allow_float32=blend.combine.traits.float32)
    check_oof_sources(labelled.oof, blend, trainings, None)
    recipe, _ = resolve_recipe(labelled, blend, trainings)
    complete = evaluate_blend(labelled, recipe, trainings)
    check_oof_blend(registry, complete)

    costs = {source.name: source.config.cost for source in blend.sources}
    max_count = min(max_sources or _SIZES[-1], len(costs))
    final_order, *fold_orders = _order_sources(registry, recipe, trainings, max_count, max_cost)

    truth = labelled.truth.take(complete.scored_rows)
    estimator = GainEstimator(truth, complete.held_out[complete.scored_rows])

    def create_row(names: list[str], held_out: Array) -> PruneRow:
        predictions = held_out[complete.scored_rows]
        gain = estimator.estimate_gain(predictions)
        interval = None if math.isnan(gain.low) else (gain.low, gain.high)
        known_costs = [cost for cost in map(costs.get, names) if cost is not None]
        cost = math.fsum(known_costs) if len(known_costs) == len(names) else None
        return PruneRow(len(names), truth.score(predictions), gain.value, interval, cost, names)

    sizes = sorted({*(size for size in _SIZES if size < len(final_order)), len(final_order)} - {len(costs)})
    rows = []
    for index, size in enumerate(sizes):
        report_progress("Scoring subsets", index, len(sizes))
        subsets = [order[:size] for order in (final_order, *fold_orders)]
        if any(set(subset).isdisjoint(training.names) for subset in subsets for training in trainings.values()):
            continue  # too few sources to cover the segments
        held_out = {
            segment: predict_with_fold_sources(recipe, training, subsets[1:], complete.segments[segment].in_sample)
            for segment, training in trainings.items()
        }
        rows.append(create_row(subsets[0], labelled.oof.assemble_segments(held_out)))
    rows.append(create_row(list(dict.fromkeys([*final_order, *costs])), complete.held_out))
    return rows, len(truth)


def _order_sources(
    registry: ResolvedRegistry, recipe: Recipe, trainings: Mapping[str, Training], max_count: int, max_cost: float
) -> list[list[str]]:
    """Return the order of selection on all rows, and then on the training rows of each fold."""
    splits = {segment: training.truth.splits() for segment, training in trainings.items()}
    trainings_by_fit = [dict(trainings)]
    for fold in range(max(map(len, splits.values()))):
        # A segment with fewer folds holds no rows out in this one.
        trainings_by_fit.append(
            {
                segment: training.take(splits[segment][fold][0]) if fold < len(splits[segment]) else training
                for segment, training in trainings.items()
            }
        )
    costs = {source.name: source.config.cost or 0.0 for source in registry.blend.sources}
    linear = registry.catalog.create_step("combiner", "linear")
    orders = []
    for index, fit_trainings in enumerate(trainings_by_fit):
        report_progress("Selecting sources", index, len(trainings_by_fit))
        with limit_blas_threads():
            selector = SourceSelector.from_trainings(recipe, linear, fit_trainings, costs)
            orders.append(selector.order_sources(max_count, max_cost))
    return orders


def _choose_row(rows: Sequence[PruneRow], max_sources: int | None, max_cost: float | None) -> tuple[PruneRow, str]:
    """Return the row to keep, and the rule that chose it."""
    if max_sources is None and max_cost is None:
        # The loss must be within one standard error, which is about a quarter of the 95% interval's width.
        def is_close(row: PruneRow) -> bool:
            low, high = row.interval or (0.0, 0.0)
            return row.gain >= -(high - low) / 4

        return next(filter(is_close, rows), rows[-1]), "the fewest that score within one standard error of all sources"
    allowed = [
        row
        for row in rows
        if row.size <= (max_sources or row.size) and (max_cost is None or is_within_budget([row.cost or 0.0], max_cost))
    ]
    if not allowed:
        raise KensembleError("found no subset within the limits that has a source for every segment; raise them")
    best = max(allowed, key=lambda row: -math.inf if math.isnan(row.gain) else row.gain)
    return best, "the best held-out score within the limits"
