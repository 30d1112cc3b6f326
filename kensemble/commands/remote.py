"""Resolve the registry's `notebook`, `dataset` and `submission` sources to local files."""

from pathlib import Path
from typing import Any

from kensemble._utils.notes import note
from kensemble._utils.progress import report_progress
from kensemble.exceptions import KensembleError
from kensemble.kaggle.downloads import Handle, ResourceKind, download_file, download_submission, pin_version
from kensemble.kaggle.session import KaggleSession
from kensemble.registry import schema
from kensemble.registry.resolved import ExternalSource, SideName, SourceFiles, SourceRequest


class RemoteSourceResolver:
    """Download a registry's Kaggle sources through one shared session."""

    def __init__(self) -> None:
        self._session = KaggleSession(allow_anonymous=True)

    def resolve_source(self, request: SourceRequest) -> ExternalSource:
        """Return the source's local files, and the registry keys that pin the downloaded version."""
        report_progress(f"Fetching {request.name}", 0, 1)
        source = request.config
        file_specs: dict[SideName, schema.FilesConfig] = {"test": source.test or schema.FilesConfig()}
        if source.oof:
            file_specs["oof"] = source.oof
        pinned_keys: dict[str, Any] = {
            side: spec.model_dump(mode="json", exclude_unset=True) for side, spec in file_specs.items()
        }
        file_specs = {side: spec for side, spec in file_specs.items() if side in request.sides}

        paths: dict[SideName, tuple[Path, ...]] = {}
        if source.submission:
            if source.oof or (source.test and source.test.path):
                raise KensembleError("a `submission` source is a single test file; remove its `path` and `oof`")
            for side in file_specs:
                paths[side] = (download_submission(self._session, source.submission),)
            pinned_keys["submission"] = source.submission
        else:
            kind: ResourceKind = "notebook" if source.notebook else "dataset"
            requested_handle = Handle.parse(source.notebook or source.dataset or "")
            file_names = {side: _get_file_names(kind, side, spec) for side, spec in file_specs.items()}
            handle = pin_version(self._session, kind, requested_handle)
            for side, names in file_names.items():
                paths[side] = tuple(download_file(self._session, kind, handle, name) for name in names)
            pinned_keys[kind] = str(handle)
            if handle != requested_handle:
                note(f"using the latest version; `{kind}: {handle}` pins it and works offline", subject=request.name)
        return ExternalSource(
            {side: SourceFiles.from_config(paths[side], spec) for side, spec in file_specs.items()}, pinned_keys
        )


def _get_file_names(kind: ResourceKind, side: SideName, spec: schema.FilesConfig) -> list[str]:
    if spec.path is None and kind == "notebook" and side == "test":
        return ["submission.csv"]
    names = spec.path if isinstance(spec.path, list) else [spec.path]
    if not names or not all(name and isinstance(name, str) for name in names):
        raise KensembleError(f"name its file within the {kind}, such as `{side}: preds.csv`")
    return names
