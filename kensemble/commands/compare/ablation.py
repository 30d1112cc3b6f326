"""`compare --ablate`: what each named source adds to the registry's blend."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from kensemble._utils.arrays import to_index_array
from kensemble._utils.formatting import suggest_choice
from kensemble._utils.progress import report_progress
from kensemble.commands.compare.candidates import Candidate
from kensemble.commands.compare.report import REGISTRY_ROW_NAME, Ablation, CompareRecord
from kensemble.commands.compare.scores import create_scored_row
from kensemble.commands.compare.verdict import describe_ablation, describe_ablations
from kensemble.data.context import ExecutionContext
from kensemble.diagnostics.ablation import estimate_source_gains
from kensemble.exceptions import KensembleError
from kensemble.pipeline.blend import resolve_recipe
from kensemble.pipeline.bootstrap import GainEstimate
from kensemble.pipeline.checks.sequence import check_oof_sources
from kensemble.pipeline.training import evaluate_blend, load_labelled_dataset
from kensemble.registry.resolved import BlendSpec


def ablate_sources(context: ExecutionContext, patterns: Sequence[str]) -> CompareRecord:
    """Fit the registry's blend with all sources, and without each that one of `patterns` names or matches."""
    registry = context.registry
    blend = registry.blend
    names = _match_source_names(blend, patterns)
    report_progress("Reading OOF", 0, 1)
    labelled = load_labelled_dataset(context, [blend])
    trainings = labelled.load_training_data(blend, allow_float32=blend.combine.traits.float32)
    check_oof_sources(labelled.oof, blend, trainings)

    report_progress("Fitting", 0, 1)
    recipe, _ = resolve_recipe(labelled, blend, trainings)
    evaluation = evaluate_blend(labelled, recipe, trainings)
    row = create_scored_row(registry, Candidate(REGISTRY_ROW_NAME, blend), evaluation)
    results = evaluation.segments
    rows = [to_index_array(labelled.oof.segments[segment])[results[segment].scored_rows] for segment in trainings]
    segments = [(training, results[segment]) for segment, training in trainings.items()]
    gains = estimate_source_gains(recipe, segments, labelled.truth.take(np.concatenate(rows)), names)

    ablations = [_create_ablation(name, gain) for name, gain in gains.items()]
    ablations.sort(key=lambda ablation: math.inf if ablation.gain is None else -ablation.gain)
    return CompareRecord(
        metric=registry.metric_title,
        higher_is_better=registry.higher_is_better,
        scored_rows=len(evaluation.scored_rows),
        folds=len(labelled.get_fold_rows()),
        sources=len(blend.sources),
        rows=[row],
        verdict=describe_ablations(ablations),
        ablations=ablations,
    )


def _match_source_names(blend: BlendSpec, patterns: Sequence[str]) -> list[str]:
    names = [source.name for source in blend.sources]
    if len(names) < 2:
        raise KensembleError("ablate needs a blend of two or more sources")
    matched = []
    for pattern in patterns:
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise KensembleError(f"ablate: the blend has no source '{pattern}'. {suggest_choice(pattern, names)}")
        matched += matches
    return list(dict.fromkeys(matched))


def _create_ablation(name: str, gain: GainEstimate | KensembleError) -> Ablation:
    if isinstance(gain, KensembleError):
        return Ablation(name, None, None, f"cannot be left out: {gain.problems[0]}")
    if math.isnan(gain.value):
        return Ablation(name, None, None, "cannot be left out: the score is undefined without it")
    return Ablation(name, gain.value, (gain.low, gain.high), describe_ablation(gain))
