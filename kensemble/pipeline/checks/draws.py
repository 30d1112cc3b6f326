"""Check that the sources have the draws that a blend which uses their spread needs."""

from collections.abc import Collection, Sequence

from kensemble._utils.formatting import format_items
from kensemble._utils.notes import suppress_notes
from kensemble.checks import Check
from kensemble.data.dataset import Dataset
from kensemble.exceptions import KensembleError
from kensemble.pipeline.transform import SegmentStream
from kensemble.registry.resolved import BlendSpec, ResolvedSource


def has_draws(dataset: Dataset, source: ResolvedSource) -> bool:
    """Return whether `source` has several predictions of a row, as columns or as files."""
    files = dataset.files[source.name]
    if files[0].draw_count > 1:
        return True
    if len(files) == 1:
        return False
    declared = source.files[dataset.side]
    return bool(declared.draws) or declared.models > 1 or _read_draw_count(dataset, source) > 1


def _read_draw_count(dataset: Dataset, source: ResolvedSource) -> int:
    reader = SegmentStream(dataset, source.segments[0], [source]).create_reader(source)
    return next(reader.iter_draws()).shape[1]


def require_draws(dataset: Dataset, sources: Sequence[ResolvedSource]) -> None:
    """Raise `KensembleError` unless one of `sources` has draws."""
    if not any(has_draws(dataset, source) for source in sources):
        names = format_items([source.name for source in sources])
        raise KensembleError(
            f"the blend uses the spread of draws, but no source has {dataset.side} draws among {names}; set draws"
        )


def check_draw_counts(oof: Dataset, test: Dataset, blend: BlendSpec) -> None:
    """Reject test files whose spread is not comparable with the OOF spread that the blend learns from."""
    counts = {
        source.name: (_count_draws_per_model(oof, source), _count_draws_per_model(test, source))
        for source in blend.sources
    }
    without_spread = [name for name, (oof_count, test_count) in counts.items() if oof_count > 1 and test_count == 1]
    if without_spread:
        raise KensembleError(
            f"the blend learns from the spread of the OOF draws of {format_items(without_spread)}, but on the test "
            "rows each model has one draw, and so no spread; set draws and models under test"
        )
    spread_usage = blend.combine.spread_usage
    if not isinstance(spread_usage, Collection) or "range" not in spread_usage:
        return
    for name, (oof_count, test_count) in counts.items():
        if oof_count > 1 and oof_count != test_count:
            test.context.registry.checks.reject(
                Check.DRAW_COUNT,
                f"source '{name}' ({test.files[name][0].table.name}): range grows with draws, and a model has "
                f"{oof_count} on OOF rows and {test_count} on test. Use equal draw counts, or the feature std",
            )


def _count_draws_per_model(dataset: Dataset, source: ResolvedSource) -> int:
    files = dataset.files[source.name]
    draw_count = files[0].draw_count
    if len(files) > 1 and has_draws(dataset, source):
        with suppress_notes():
            draw_count = _read_draw_count(dataset, source)
    return max(draw_count // source.files[dataset.side].models, 1)
