"""Express the sources' files as one template for each side, and each source's overrides of it."""

import glob
from collections import Counter
from collections.abc import Mapping
from os.path import abspath, splitext
from pathlib import Path
from typing import Any

from kensemble.io.table import ArrayTable
from kensemble.registry.paths import NAME_PLACEHOLDER, FileResolver
from kensemble.registry.resolved import SideName
from kensemble.scaffold.draft import Draft
from kensemble.scaffold.names import FOLD_MARKER
from kensemble.scaffold.predictions import Columns
from kensemble.scaffold.preview import TablePreview


def set_file_keys(root: Path, oof: Mapping[str, Columns], test: Mapping[str, Columns], draft: Draft) -> None:
    """Set the `oof`, `test` and `sources` keys. Both mappings are by source name."""
    sources: dict[str, dict[str, Any]] = {name: {} for name in oof or test}
    draft.set_key("sources", sources)
    sides: dict[SideName, Mapping[str, Columns]] = {"oof": oof, "test": test}
    for side, predictions in sides.items():
        keys = {name: get_column_keys(columns, side, oof.get(name)) for name, columns in predictions.items()}
        paths = {name: _list_path_values(root, name, columns.preview) for name, columns in predictions.items()}
        template = _create_template(paths, keys)
        if template and (oof or template != {"path": NAME_PLACEHOLDER}):
            draft.set_key(side, _simplify_keys(template))
        for name, values in paths.items():
            defaults = {key: _replace_text(value, NAME_PLACEHOLDER, name) for key, value in template.items()}
            overrides = {key: value for key, value in keys[name].items() if value != defaults.get(key)}
            if template.get("path") not in values:
                overrides = {"path": next(value for value in values if NAME_PLACEHOLDER not in value)} | overrides
            if overrides:
                sources[name][side] = _simplify_keys(overrides)


def get_column_keys(columns: Columns, side: SideName, oof: Columns | None = None) -> dict[str, Any]:
    """Return the `columns`, `draws` and `models` keys that select `columns` from their file."""
    table = columns.preview.table
    selector = columns.selector
    if columns.are_draws:
        model_count, remainder = divmod(len(columns.names), len(oof.names)) if oof and oof.are_draws else (1, 0)
        return {"draws": selector, "models": model_count} if model_count > 1 and not remainder else {"draws": selector}
    if columns.preview.array_name:
        return {"columns": selector}
    if isinstance(table, ArrayTable) and len(table.shape) == 3:
        return {}
    # An OOF file's columns are always named, so that a label is never read as a prediction.
    is_default = columns.names == [name for name in table.columns if name not in columns.preview.ids]
    return {} if is_default and (side == "test" or columns.preview.is_array) else {"columns": selector}


def _list_path_values(root: Path, name: str, preview: TablePreview) -> list[Any]:
    """Return the `path` values that match exactly the files of `preview`, the most general first."""
    is_group = len(preview.paths) > 1
    path = glob.escape(preview.pattern) if is_group else preview.paths[0]
    name_in_path = glob.escape(name) if is_group else name
    patterns = [
        path.replace(name_in_path, NAME_PLACEHOLDER),
        NAME_PLACEHOLDER.join(path.rsplit(name_in_path, 1)),
        path.replace(name_in_path, NAME_PLACEHOLDER, 1),
    ]
    directory, _, file_name = path.rpartition("/")
    if is_group and name_in_path in directory:
        patterns.append(f"{directory.replace(name_in_path, NAME_PLACEHOLDER)}/*{splitext(file_name)[1]}")
    patterns.append(path)
    values = dict.fromkeys(text.replace(FOLD_MARKER, wildcard) for text in patterns for wildcard in ("*", "[0-9]*"))
    expected = {Path(abspath(root / file_path)) for file_path in preview.paths}
    resolver = FileResolver(root)
    return [*(value for value in values if set(resolver.find_existing_paths(value, name)) == expected), preview.paths]


def _create_template(paths: Mapping[str, list[Any]], keys: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the keys that at least two sources share, or those of the only source."""
    template: dict[str, Any] = {}
    min_count = min(2, len(paths))
    path_counts = Counter(value for values in paths.values() for value in values if isinstance(value, str))
    if path_counts and max(path_counts.values()) >= min_count:
        template["path"] = path_counts.most_common(1)[0][0]
    for key in ("columns", "draws", "models"):
        values = [source_keys.get(key) for source_keys in keys.values()]
        if not values or None in values:
            continue
        if key == "columns" and values.count(values[0]) == 1 < len(values):
            values = [_replace_text(value, name, NAME_PLACEHOLDER) for name, value in zip(keys, values)]
        most_common = max(values, key=values.count)
        if values.count(most_common) >= min_count:
            template[key] = most_common
    return template


def _replace_text(value: Any, old: str, new: str) -> Any:
    return value.replace(old, new) if isinstance(value, str) else value


def _simplify_keys(keys: dict[str, Any]) -> Any:
    return keys["path"] if list(keys) == ["path"] else keys
