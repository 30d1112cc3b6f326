"""Build a blend as a source of another: its test predictions, and its held-out predictions as the OOF."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import polars as pl

from kensemble._utils.notes import collect_notes, note
from kensemble.checks import Check, CheckPolicy
from kensemble.commands.build import build, create_oof_result
from kensemble.data.context import open_context
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError
from kensemble.io.atomic import open_atomic_output
from kensemble.io.temporary import ScratchDirectory
from kensemble.io.writer import write_frames
from kensemble.pipeline.blend import FittedBlend, OofFit, fit_blend
from kensemble.registry import schema
from kensemble.registry.resolved import ExternalSource, ResolvedRegistry, SideName, SourceFiles, SourceRequest

# The nested blend's file is an input of the outer blend, whose own output must suit the sample and the metric.
_OUTPUT_CHECKS = frozenset({Check.OUTPUT_RANGE, Check.OUTPUT_FORMAT, Check.FRACTIONAL_LABELS})
_MAX_FILE_STEM_LENGTH = 60


def build_nested_source(
    registry: ResolvedRegistry, request: SourceRequest, cache: bool, fit: FittedBlend | None = None
) -> ExternalSource:
    """Build `registry.blend` into temporary files, for the outer registry that makes `request`."""
    start_time = perf_counter()
    outer = request.registry
    registry = replace(registry, checks=CheckPolicy(registry.checks.skipped | _OUTPUT_CHECKS))
    if outer.labels:  # pass the OOF and test rows on unrounded
        registry = replace(registry, config=registry.config.model_copy(update={"output": schema.OutputConfig()}))
    scratch_directory = ScratchDirectory()
    stem = re.sub(r"[^\w-]", "_", request.name)[:_MAX_FILE_STEM_LENGTH]
    needs_test = "test" in request.sides and (registry.has_side("test") or not request.needs_oof)
    files: dict[SideName, SourceFiles] = {}
    oof_digests: Mapping[Path, str] = {}
    note_lines = []
    oof_fit = None
    result = None

    if request.needs_oof:
        if not registry.config.labels:
            raise KensembleError("that blend has no labels, so it has no held-out predictions to be its OOF")
        with collect_notes() as notes, open_context(registry, cache) as context:
            test = load_test_dataset(context, registry.blend.sources)[0] if needs_test else None
            oof_fit = fit_blend(context, registry.blend, test)
            files["oof"] = _write_oof(oof_fit, outer, scratch_directory.path, stem)
            fit = oof_fit.fit
            oof_digests = context.inputs.compute_digests()
        note_lines += notes.format_lines()

    if outer.labels:  # the test rows must be in the OOF's units, so drop the steps that run after scoring
        transform_start = fit.steps.transform_start if fit and fit.steps else 0
        if registry.transform[transform_start:] and "overrides" in registry.tables and needs_test:
            raise KensembleError(
                "that blend's overrides are in the units of its output.transform, which does not run under a blend "
                "with labels; move overrides to the outer registry"
            )
        registry = replace(registry, transform=registry.transform[:transform_start])
    if needs_test:
        result = build(registry, scratch_directory.path / f"{stem}_test.csv", cache=cache, fit=fit, temporary=True)
        result = replace(result, input_digests={**oof_digests, **result.input_digests})
        files["test"] = SourceFiles((result.path,))
        note_lines += result.record.notes
    elif oof_fit:
        result = create_oof_result(oof_fit, registry, None, oof_digests, note_lines, start_time)

    for line in note_lines:
        note(line, subject=request.name)
    pinned = request.config.model_dump(include={"registry", "run", "variant"}, exclude_none=True)
    return ExternalSource(files, pinned, result, scratch_directory)


def _write_oof(oof_fit: OofFit, outer: schema.RegistryConfig, directory: Path, stem: str) -> SourceFiles:
    """Write the held-out predictions, with the labels, folds and groups that `outer` may read from an OOF file."""
    oof = oof_fit.labelled.oof
    scored_rows = oof_fit.evaluation.scored_rows
    frame = oof_fit.create_oof_frame()
    prediction_names = {name: f"blend_{name}" for name in frame.columns if name not in oof.ids.names}
    frame = frame.rename(prediction_names)
    if oof.ids.names:
        label_frame = oof_fit.labelled.labels.frame
        columns = {} if label_frame is None else label_frame.to_dict()
        for name in _list_row_columns(outer):
            if name not in oof.ids.names:
                with suppress(KensembleError):  # the outer registry may have the column in a file of its own
                    columns[name] = oof.read_columns(oof.find_column_tables(name), [name])[:, 0]
        frame = frame.hstack(pl.DataFrame(columns)[scored_rows])
    # The file name appears in the error that is raised if other sources have the rows that this one lacks.
    suffix = "_without_the_earliest_time_fold" if len(scored_rows) < len(oof.ids) else ""
    path = directory / f"{stem}_oof{suffix}.csv"
    with open_atomic_output(path) as file:
        write_frames(file, path.name, [frame])
    return SourceFiles((path,), tuple(prediction_names.values()))


def _list_row_columns(config: schema.RegistryConfig) -> list[str]:
    """Return the fold, group, time, sample weight and segment columns that `config` names."""
    names = [*config.cv.column, config.cv.group, config.cv.time]
    if config.labels:
        names.append(config.labels.weight)
    if isinstance(config.metric, dict):
        names.append(config.metric.get("per"))
    for segment in config.segments.values():
        names.extend(segment.where or ())
    return [name for name in names if isinstance(name, str)]
