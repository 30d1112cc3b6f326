"""Post-processors that convert a blend to the decisions that the metric scores."""

from kensemble.builtin.decisions.classes import multipliers
from kensemble.builtin.decisions.grades import cuts
from kensemble.builtin.decisions.thresholds import threshold

__all__ = ["cuts", "multipliers", "threshold"]
