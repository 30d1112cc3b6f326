"""The `label_units` check: reject a blend whose output no inverse can bring to the scale that the metric scores."""

from collections.abc import Sequence

from kensemble._utils.notes import note
from kensemble.checks import Check
from kensemble.pipeline.scale.evidence import LabelEvidence
from kensemble.pipeline.scale.steps import LABEL_SCALES, Steps, get_scale, has_relative_scale, predicts_labels
from kensemble.plugin.step import Step
from kensemble.registry.resolved import ResolvedRegistry


def reject_label_units(registry: ResolvedRegistry, message: str) -> None:
    """Raise `KensembleError`, unless the registry skips the check."""
    prefix = f"{registry.path.name}: " if registry.path else ""
    registry.checks.reject(Check.LABEL_UNITS, prefix + message)


def check_label_units(
    registry: ResolvedRegistry,
    evidence: LabelEvidence,
    normalizers: Sequence[Step],
    postprocess: Steps,
    has_inverse: bool,
) -> None:
    """Reject a step whose output has no inverse and reaches the metric."""
    # A step that outputs labels makes the scale of all earlier steps irrelevant.
    final_steps = postprocess
    for index, step in enumerate(postprocess):
        if predicts_labels(step) or step.traits.decides:
            final_steps = postprocess[index + 1 :]
            normalizers = ()
    if any(map(evidence.is_decision_step, final_steps)) or (normalizers and evidence.combiner_predicts_labels):
        normalizers = ()

    metric_name = evidence.metric.name
    for step in (*normalizers, *final_steps):
        if has_relative_scale(step) and not evidence.keeps_labels_unchanged(step):
            reject_label_units(
                registry,
                f"{step} has no inverse, so the blend is not in the labels' units, which {metric_name} "
                f"needs. Remove {step.name}, or fit the scale on OOF predictions with normalize and "
                "combine: linear or postprocess: isotonic",
            )
            return
    undeclared = [step for step in normalizers if get_scale(step) is None and step.traits.inverse is None]
    if undeclared and not has_inverse and evidence.differs_from_label_mean(postprocess):
        reject_label_units(
            registry,
            f"after normalize {undeclared[0]} the OOF predictions are not in the labels' units, which "
            f"{metric_name} needs. Add its inverse under postprocess, or use combine: linear",
        )


def note_steps_leaving_units(evidence: LabelEvidence, postprocess: Steps) -> None:
    """Note each post-processor that converts predictions which are already in label units."""
    for step in postprocess:
        is_conversion = not step.is_learned and get_scale(step) in LABEL_SCALES
        if is_conversion and evidence.is_closer_to_labels((), baseline=[step]):
            note(f"{step} leaves the labels' units; under output.transform it would run after scoring")
