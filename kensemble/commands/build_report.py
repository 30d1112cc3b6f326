"""The record of a build. Its field names are the keys of `--json` and of the report that the ledger stores."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kensemble._utils.serialization import EXCLUDED_FROM_JSON

if TYPE_CHECKING:  # `runs` prints these records too, and starts faster without NumPy
    from kensemble._utils.arrays import Array


@dataclass(frozen=True)
class SourceRecord:
    """One source in one segment."""

    name: str
    weight: float | None  # in effect; None if the combiner has no weights
    lb: float | None
    low: float | None  # the range before normalizing; None for text
    high: float | None
    correlation: float | None  # with the blend; for text, the share of rows that agree with it
    normalize: list[str]
    url: str | None
    note: str | None
    column_weights: dict[str, float] | None = None  # in effect, if they differ by column; `weight` is their mean


@dataclass(frozen=True)
class SegmentRecord:
    """One segment of the test rows."""

    name: str
    rows: int
    weights: dict[str, float]
    sources: list[SourceRecord]
    learned: str  # a summary of the fitted parameters
    sampled: int  # the number of rows that the correlations were computed on
    # The sampled rows of the normalized sources, (sources, rows[, columns]), and of the blend.
    preds: "Array" = field(repr=False, metadata=EXCLUDED_FROM_JSON)
    blend: "Array" = field(repr=False, metadata=EXCLUDED_FROM_JSON)


@dataclass(frozen=True)
class Score:
    """The blend's score on the OOF rows."""

    metric: str
    held_out: float
    in_sample: float
    rows: int  # the number of held-out rows
    higher_is_better: bool


@dataclass(frozen=True)
class Summary:
    """The output file. `low`, `mean` and `high` are None for text."""

    rows: int
    header: list[str]
    preview: list[list[str]]
    low: float | None
    mean: float | None
    high: float | None
    bytes: int
    digest: str


@dataclass(frozen=True)
class BuildRecord:
    """The result of `build`, `blend` and `apply`."""

    id: str
    output: str | None  # None if nothing was written
    variant: str | None
    combine: str
    postprocess: list[str]
    segments: list[SegmentRecord]
    left_out: list[str]  # the disabled sources
    score: Score | None
    summary: Summary
    seconds: dict[str, float]
    notes: list[str]
    oof_output: str | None = None
    forecast: float | None = None  # of the public score, by `combine: leaderboard`
