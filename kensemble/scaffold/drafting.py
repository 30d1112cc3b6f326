"""Draft a registry: classify the files, verify the sources against the labels, pair them, and propose the steps."""

from pathlib import Path

from kensemble._utils.formatting import format_items
from kensemble.exceptions import KensembleError
from kensemble.plugin.manager import PluginCatalog
from kensemble.scaffold.draft import Draft, unwrap_single
from kensemble.scaffold.files import ClassifiedFiles, classify_files
from kensemble.scaffold.labels import filter_input_tables, find_folds
from kensemble.scaffold.predictions import Columns
from kensemble.scaffold.preview import scan_directory
from kensemble.scaffold.sources import UNKNOWN_COLUMN, create_source_names, find_sources
from kensemble.scaffold.steps import propose_steps
from kensemble.scaffold.templates import get_column_keys, set_file_keys


def draft_registry(directory: Path, catalog: PluginCatalog, draft: Draft) -> None:
    """Fill `draft` with the keys for the files under `directory`."""
    files = classify_files(scan_directory(directory, catalog, draft), draft)
    if not files.oof and not files.test:
        reasons = [f"{format_items(paths)}: {reason}" for reason, paths in draft.excluded.items()]
        raise KensembleError(f"{directory}: found no predictions; does it hold the OOF or test files?", *reasons)
    oof, test, labels = find_sources(files, draft)
    source_names = create_source_names(oof or test)
    if not oof and not any(len(source.preview.paths) > 1 or get_column_keys(source, "test") for source in test):
        source_names = [source.preview.paths[0] for source in test]
    set_file_keys(directory, dict(zip(source_names, oof)), dict(zip(source_names, test)), draft)
    sample = _find_sample(files, test, labels, draft) if test else None
    _set_id_key(test + oof, sample, draft)
    if "submission.csv" in (draft.keys.get("sample"), *(source.preview.pattern for source in test)):
        draft.set_key("output", {"path": "blend.csv"}, "submission.csv is an input")
    if labels:
        first = max(oof, key=lambda source: bool(source.preview.ids)).preview
        find_folds(first, filter_input_tables(files.inputs, first), labels, draft)
    sources = {name: source for name, source in zip(source_names, oof or test) if source.names != [UNKNOWN_COLUMN]}
    if sources:
        propose_steps(sources, sample, labels, sorted(catalog.plugins["metric"]), draft)


def _find_sample(files: ClassifiedFiles, test: list[Columns], labels: Columns | None, draft: Draft) -> Columns | None:
    """Return the prediction columns of the sample, or of an earlier submission, and set the `sample` key."""
    if files.sample and files.sample.has_same_rows(test[0].preview):
        draft.set_key("sample", files.sample.pattern)
        return Columns(files.sample, files.submission_columns) if files.submission_columns else None
    if files.sample:
        draft.exclude(files.sample.pattern, "other rows than the test files")
    if labels and not all(source.preview.has_columns(labels.names) for source in test):
        for preview in files.test:
            if preview.ids and preview.value_columns == labels.names:
                draft.set_key("sample", preview.paths[0], "stands in for the sample")
                return Columns(preview, labels.names)
        draft.add_check("sample", "No sample found, so the header follows the test files. Add sample: ... to set it")
    if not any(source.preview.ids for source in test):
        draft.add_check("sources", "The files have no ids, so the submission needs sample: ...")
    return None


def _set_id_key(sources: list[Columns], sample: Columns | None, draft: Draft) -> None:
    """Set the `id` key if all files that have ids share them; otherwise the loader infers them for each side."""
    keyed = [source.preview for source in sources if source.preview.ids]
    ids = max((preview.ids for preview in keyed), key=len, default=())
    if sample and len(sample.preview.ids) == len(ids):
        ids = sample.preview.ids
    if ids and all(preview.has_columns(ids) for preview in keyed):
        draft.set_key("id", unwrap_single(ids))
