"""Read the scale that a step declares, and run steps on values to observe what they do."""

from collections.abc import Sequence

from kensemble._utils.arrays import Array
from kensemble._utils.notes import suppress_notes
from kensemble.exceptions import KensembleError
from kensemble.pipeline.steps import apply_postprocessor
from kensemble.plugin.metadata import NO_METADATA, Metadata
from kensemble.plugin.step import Step
from kensemble.plugin.traits import Scale

Steps = tuple[Step, ...]

LABEL_SCALES = (Scale.LABEL, Scale.PROBABILITY)


def get_scale(step: Step) -> Scale | None:
    """Return the scale of the output of `step`, or None if it declares none."""
    if step.traits.scale is None and step.traits.rescales:
        return Scale.STANDARDIZED
    return step.traits.scale


def has_relative_scale(step: Step) -> bool:
    """Return whether `step` gives ranks or z-scores, which depend on the other rows and so have no inverse."""
    return get_scale(step) in (Scale.RANK, Scale.STANDARDIZED)


def predicts_labels(step: Step) -> bool:
    """Return whether the post-processor `step` learns to map any scale to the labels."""
    return step.is_learned and get_scale(step) != Scale.UNCHANGED


def format_steps(steps: Sequence[Step]) -> str:
    return " > ".join(map(str, steps))


def apply_steps(steps: Sequence[Step], values: Array, columns: Sequence[str], metadata: Metadata) -> Array:
    """Return `values`, shaped (rows[, columns]), after the fixed `steps`."""
    for step in steps:
        values = apply_postprocessor(step, values, columns, metadata=metadata)
    return values


def try_steps(
    steps: Sequence[Step], values: Array, columns: Sequence[str] = ("target",), metadata: Metadata = NO_METADATA
) -> Array | None:
    """Return `values` after `steps`, or None if a step rejects them or returns another shape or text."""
    try:
        with suppress_notes():
            result = apply_steps(steps, values, columns, metadata)
    except KensembleError:
        return None
    return result if result.shape == values.shape and result.dtype.kind in "fiu" else None
