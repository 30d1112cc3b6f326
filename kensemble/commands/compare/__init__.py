"""The `compare` command: blends scored on the same held-out rows, or what single sources add to the registry's."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from kensemble._utils.notes import collect_notes
from kensemble.commands.compare.ablation import ablate_sources
from kensemble.commands.compare.candidates import RowSelection, add_baseline_run
from kensemble.commands.compare.report import CompareRecord, ComparisonRow
from kensemble.commands.compare.scores import iter_scored_rows
from kensemble.commands.compare.similarity import compare_unlabelled
from kensemble.data.context import open_context
from kensemble.exceptions import KensembleError
from kensemble.registry.resolved import ResolvedRegistry


def compare(
    registry: ResolvedRegistry, selection: RowSelection, ablate: Sequence[str] = (), cache: bool = True
) -> CompareRecord:
    """Return the final record of `iter_comparison`."""
    (record,) = deque(iter_comparison(registry, selection, ablate, cache), maxlen=1)
    assert isinstance(record, CompareRecord)
    return record


def iter_comparison(
    registry: ResolvedRegistry, selection: RowSelection, ablate: Sequence[str] = (), cache: bool = True
) -> Iterator[ComparisonRow | CompareRecord]:
    """Yield each scored row as soon as it is fitted, without its gain, and last the complete record.

    With `ablate`, the names or globs of sources, only the registry's own blend is fitted: with and without each.
    """
    start_time = perf_counter()
    has_labels = registry.config.labels is not None and registry.metric is not None
    if not has_labels and (ablate or selection.against):
        raise KensembleError(f"{'ablate' if ablate else 'against'} needs scores; add oof, labels and metric")
    if ablate and selection != RowSelection():
        raise KensembleError("ablate fits only the registry's blend; omit only, skip, normalize, combine and against")
    registry, selection = add_baseline_run(registry, selection, cache)
    with collect_notes() as notes, open_context(registry, cache) as context:
        if ablate:
            record = ablate_sources(context, ablate)
        elif has_labels:
            record = yield from iter_scored_rows(context, selection)
        else:
            record = compare_unlabelled(context, selection)
        context.inputs.verify_unchanged()
    yield replace(record, notes=notes.format_lines(), seconds=perf_counter() - start_time)
