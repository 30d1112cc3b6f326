"""Summarize a comparison in a sentence or two."""

import math
from collections.abc import Sequence

import numpy as np

from kensemble.commands.compare.report import BASELINE_NAME, Ablation, ComparisonRow, describe_baseline
from kensemble.pipeline.bootstrap import GainEstimate
from kensemble.plugin.step import Step


def describe_scores(rows: Sequence[ComparisonRow], baseline_name: str, metric: Step, fold_count: int) -> str:
    """Name the first of `rows`, which are sorted best first, and say whether its gain could be chance."""
    winner = rows[0]
    baseline = describe_baseline(baseline_name)
    if winner.name == baseline_name or winner.gain == 0:
        is_alone = sum(row.held_out is not None for row in rows) == 1
        return f"Only {baseline} was scored." if is_alone else f"No blend beats {baseline}."
    summary = f"{winner.name} scores best on held-out rows: {metric.name} {winner.held_out:.6g}"
    if winner.interval is None or not math.isfinite(winner.interval[0]):
        return f"{summary}."
    summary += f", {winner.gain:.3g} better than {baseline}, and ahead in {winner.folds_won} of {fold_count} folds."
    if winner.interval[0] <= 0:
        return f"{summary} That could be chance: its 95% interval includes 0."
    if baseline_name == BASELINE_NAME:
        # On held-out rows the choice of one source can do worse than any source, so its in-sample score counts too.
        in_sample = next(row.in_sample for row in rows if row.name == BASELINE_NAME)
        if in_sample is not None and (in_sample > (winner.held_out or 0)) == metric.traits.higher_is_better:
            return f"{summary} That could be chance: in sample, one source alone scores {in_sample:.6g}."
    return f"{summary} Its 95% interval is clear of 0."


def describe_similarities(rows: Sequence[ComparisonRow]) -> str:
    advice = "With no labels, no blend can be called better; add oof, labels and metric to score them."
    pairs = [
        (similarity, row.name, other_name)
        for row in rows
        for other_name, similarity in (row.likeness or {}).items()
        if other_name != row.name and math.isfinite(similarity)
    ]
    if not pairs:
        return advice
    similarity, first_name, second_name = min(pairs)
    return f"{first_name} and {second_name} differ most ({similarity:.4f}). {advice}"


def describe_ablation(gain: GainEstimate) -> str:
    """Return a phrase such as "adds 0.0004, 95% interval 0.0001 to 0.0007"."""
    if gain.value == gain.low == gain.high == 0:
        return "adds nothing: the score is the same without it"
    if math.isnan(gain.low):
        return f"adds {_format_gain(gain.value)}; too few rows or groups for an interval"
    phrase = f"adds {_format_gain(gain.value)}, 95% interval {_format_gain(gain.low)} to {_format_gain(gain.high)}"
    if gain.low > 0:
        return phrase
    return f"{phrase}: the blend is better without it" if gain.high < 0 else f"{phrase}: that could be chance"


def _format_gain(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def describe_ablations(ablations: Sequence[Ablation]) -> str:
    if len(ablations) == 1:
        return f"{ablations[0].name} {ablations[0].verdict}."
    intervals = [ablation.interval for ablation in ablations if ablation.interval]
    helpful_count = sum(low > 0 for low, _ in intervals)
    harmful_count = sum(high < 0 for _, high in intervals)
    return (
        f"Of {len(ablations):,} sources, left out one at a time, the 95% interval is above 0 for {helpful_count:,} and "
        f"below 0 for {harmful_count:,}. Similar sources replace each other, so do not drop all the others at once."
    )
