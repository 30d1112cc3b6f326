"""Expand a source glob over the header of a file that holds each source as a column: `columns: "pred_{name}"`."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from kensemble._utils.formatting import format_items, format_path
from kensemble.exceptions import KensembleError
from kensemble.io.column_names import is_key_name, is_repeat_name
from kensemble.io.dataframe import convert_to_table
from kensemble.io.table import Table, TableInput
from kensemble.plugin.manager import PluginCatalog
from kensemble.registry import schema
from kensemble.registry.paths import NAME_PLACEHOLDER, FileResolver, sort_naturally


def find_column_template(files: schema.FilesConfig | None) -> str | None:
    """Return the first of `columns` and `draws` that has the name placeholder, if the path does not have it."""
    if files is None or (isinstance(files.path, str | Path | list) and NAME_PLACEHOLDER in str(files.path)):
        return None
    return next((pattern for pattern in (*files.columns, *files.draws) if NAME_PLACEHOLDER in pattern), None)


def fill_column_templates(files: schema.FilesConfig, name: str) -> schema.FilesConfig:
    """Return `files` with the source `name` in place of the placeholder in `columns` and `draws`."""
    patterns = {
        key: tuple(pattern.replace(NAME_PLACEHOLDER, name) for pattern in getattr(files, key))
        for key in ("columns", "draws")
    }
    return files.model_copy(update=patterns)


def match_column_sources(
    registry: schema.RegistryConfig,
    templates: Collection[schema.FilesConfig],
    pattern: str,
    files: FileResolver,
    catalog: PluginCatalog,
) -> list[str]:
    """Return the source names that match the glob `pattern` and have a column in a file of any of `templates`.

    A source that lacks its column in one of the files is reported when that file is read.
    """
    names: set[str] = set()
    for template in templates:
        table = _open_table(files.resolve_inputs(template.path, pattern)[0], catalog)
        expression = _convert_template_to_regex(str(find_column_template(template)))
        matches = (expression.fullmatch(column) for column in _iter_prediction_candidates(registry, table))
        table_names = {match["name"] for match in matches if match and fnmatchcase(match["name"], pattern)}
        if not table_names:
            column_pattern = str(find_column_template(template)).replace(NAME_PLACEHOLDER, pattern)
            raise KensembleError(
                f"'{column_pattern}' matches no column of {table.name}, which has {format_items(table.columns, 8)}"
            )
        names |= table_names
    return sort_naturally(names)


def _open_table(origin: TableInput, catalog: PluginCatalog) -> Table:
    if isinstance(origin, Table):
        return origin
    return convert_to_table(format_path(origin), partial(catalog.find_loader(origin), origin), origin)


def _convert_template_to_regex(template: str) -> re.Pattern[str]:
    parts = [re.escape(part).replace(r"\*", ".*").replace(r"\?", ".") for part in template.split(NAME_PLACEHOLDER)]
    return re.compile(f"{parts[0]}(?P<name>.+){'(?P=name)'.join(parts[1:])}", re.IGNORECASE)


def _iter_prediction_candidates(registry: schema.RegistryConfig, table: Table) -> Iterable[str]:
    """Yield the columns of `table` that the registry gives no other role, and that are not named like keys."""
    cv = registry.cv
    reserved = [*registry.id, *cv.column, cv.group, cv.time]
    if registry.labels:
        reserved += [*registry.labels.columns, *registry.labels.id, registry.labels.weight]
    for column in table.columns:
        is_reserved = any(name and fnmatchcase(column.casefold(), name.casefold()) for name in reserved)
        if not (is_reserved or is_key_name(column) or is_repeat_name(column)):
            yield column
