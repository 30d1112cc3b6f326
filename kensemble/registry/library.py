"""The format of a model library, and reading its index. `data.library` writes it.

A library is a directory with one subdirectory for each model, which holds `model.json` and any of `oof.parquet`,
`test.parquet` and `folds.parquet`.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from kensemble._utils.formatting import format_path
from kensemble.exceptions import KensembleError
from kensemble.registry.paths import sort_naturally
from kensemble.registry.schema import RegistryConfig, SourceConfig

LIBRARY_FORMAT = 1
MANIFEST_FILE_NAME = "model.json"
FOLD_COLUMN = "fold"
# A model that is being replaced has this prefix until its successor is in place.
REPLACED_PREFIX = ".replaced-"

TableName = Literal["oof", "test", "folds"]


class StoredTable(BaseModel):
    """A summary of one Parquet file of a model."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rows: int
    ids: tuple[str, ...]  # the id columns; empty if rows are matched by position
    width: int  # the number of prediction columns
    ids_digest: str | None  # independent of the row order
    partition_digest: str | None  # of folds only; independent of the row order and the folds' names


class ModelManifest(BaseModel):
    """The content of `model.json`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int
    written_by: str
    created: str  # UTC, ISO 8601
    params: dict[str, Any]
    tags: tuple[str, ...]
    cost: float | None
    tables: dict[TableName, StoredTable]


@dataclass(frozen=True)
class LibraryModel:
    directory: Path
    manifest: ModelManifest

    def get_path(self, table: TableName) -> Path:
        return self.directory / f"{table}.parquet"


def read_model(library: Path, name: str) -> LibraryModel | None:
    """Return the model `name`, or None if `library` has none of that name."""
    for directory in (library / name, library / f"{REPLACED_PREFIX}{name}"):
        path = directory / MANIFEST_FILE_NAME
        try:
            return LibraryModel(directory, _parse_manifest(path, path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise KensembleError(f"{format_path(path)}: {error.strerror}") from None
    return None


def list_model_names(library: Path) -> list[str]:
    """Return the names of the subdirectories that may hold a model, in natural order."""
    try:
        names = {entry.name.removeprefix(REPLACED_PREFIX) for entry in os.scandir(library) if entry.is_dir()}
    except OSError as error:
        raise KensembleError(f"cannot read the library {format_path(library)}: {error.strerror}") from None
    return sort_naturally(name for name in names if not name.startswith("."))


def read_library(library: Path) -> dict[str, LibraryModel]:
    """Return the models of `library` by name."""
    models = {}
    for name in list_model_names(library):
        model = read_model(library, name)
        if model is not None:
            models[name] = model
        elif any((library / name / f"{side}.parquet").exists() for side in ("oof", "test")):
            raise KensembleError(
                f"{format_path(library / name)}: {MANIFEST_FILE_NAME} is missing; copy the model's directory again"
            )
    return models


def _parse_manifest(path: Path, content: bytes) -> ModelManifest:
    try:
        data = json.loads(content)
        if data["format"] > LIBRARY_FORMAT:
            raise KensembleError(
                f"{format_path(path)} has format {data['format']}, and this release reads {LIBRARY_FORMAT}; "
                "upgrade kensemble"
            )
        return ModelManifest.model_validate(data)
    except (ValidationError, ValueError, TypeError, KeyError, RecursionError):
        raise KensembleError(f"{format_path(path)} is damaged; copy or log the model again") from None


def read_registry_libraries(config: RegistryConfig, directory: Path) -> dict[str, LibraryModel]:
    """Return the models of all libraries of `config` by source name, which is PREFIX/NAME if there is a prefix."""
    paths_by_prefix = config.library if isinstance(config.library, dict) else {"": config.library}
    models = {}
    for prefix, path in paths_by_prefix.items():
        if path is not None:
            library = Path(os.path.abspath(directory / os.path.expanduser(config.root) / os.path.expanduser(path)))
            for name, model in read_library(library).items():
                models[f"{prefix}/{name}" if prefix else name] = model
    return models


def create_source_config(model: LibraryModel) -> SourceConfig:
    """Return the keys that name the files and the cost of `model`."""
    keys: dict[str, Any] = {side: str(model.get_path(side)) for side in model.manifest.tables if side != "folds"}
    if model.manifest.cost is not None:
        keys["cost"] = model.manifest.cost
    return SourceConfig.model_validate(keys)
