"""The figures of `inspect`."""

from collections.abc import Iterator

from kensemble._utils.arrays import Array
from kensemble.commands.inspect import InspectRecord, SegmentInspection
from kensemble.report.figures.plots import (
    describe_sample,
    plot_distributions,
    plot_embeddings,
    plot_heat_map,
    plot_intervals,
    plot_pairs,
)
from kensemble.report.figures.style import CaptionedFigure, describe_row_sample
from kensemble.report.terminal import format_segment_name


def draw_inspection_figures(record: InspectRecord) -> Iterator[CaptionedFigure]:
    for segment in record.parts:
        title = format_segment_name(segment.side, segment.segment)
        names = [source.name for source in segment.sources]
        gains = {source.name: source.loss_without for source in segment.sources if source.loss_without}
        if gains:
            ordered = sorted(gains.items(), key=lambda item: -item[1].value)
            estimates = {name: (gain.value, gain.low, gain.high) for name, gain in ordered}
            caption = f"What {segment.blend} loses on held-out rows without the source."
            yield plot_intervals(f"{title}: leaving out each source", estimates, f"loss in {record.metric}", caption)
        for quantity, matrices in (("predictions", segment.correlation), ("spreads (std)", segment.spread_correlation)):
            if matrices:
                caption = describe_row_sample(segment.sampled, segment.rows)
                yield from plot_heat_map(f"{title}: correlation of {quantity}", names, matrices, segment.order, caption)
        if segment.sample and segment.side == record.parts[0].side:
            sides = [other for other in record.parts if other.segment == segment.segment]
            yield _plot_side_distributions(title, sides)
            yield from plot_pairs(title, segment.sample)
            yield from plot_embeddings(title, segment.sample)


def _plot_side_distributions(title: str, sides: list[SegmentInspection]) -> CaptionedFigure:
    """Overlay each source's OOF and test distributions for one segment."""
    series_by_source: dict[str, dict[str, Array]] = {}
    captions = ["After normalizing."]
    for segment in sides:
        assert segment.sample
        side_name = format_segment_name(segment.side)
        captions.append(f"{side_name}: {describe_sample(segment.sample)}")
        for name, values in zip(segment.sample.source_names, segment.sample.preds):
            series_by_source.setdefault(name, {})[side_name] = values
    return plot_distributions(f"{title}: distributions of predictions", series_by_source, " ".join(captions))
