"""Validate a document against the schema, and translate pydantic's errors into messages for users."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ValidationError

from kensemble._utils.formatting import suggest_choice
from kensemble.registry.schema import ConfigModel, RegistryConfig
from kensemble.registry.yaml_loader import KEY, KeyPath, YamlDocument

_MAX_VALIDATION_ATTEMPTS = 3
_EXPECTED_BY_ERROR_TYPE = {
    "float": "a number such as 0.5",
    "finite": "a finite number",
    "int": "a whole number",
    "bool": "true or false",
    "string": "text; quote it if it holds { [ or :",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}
_KEYS_WITH_NAMED_ENTRIES = ("sources", "segments", "variants")


def validate_document(document: YamlDocument) -> tuple[RegistryConfig, set[str]]:
    """Record the schema violations in `document`; return the configuration without them, and the keys involved.

    Dropping invalid values lets the caller check the rest, so that one error can list every problem.
    """
    data = document.data
    invalid_keys: set[str] = set()
    if not isinstance(data, Mapping):
        document.add_problem((), "a registry is a mapping of keys; the smallest is `sources: [a.csv, b.csv]`")
        document.raise_problems()
    for attempt in range(_MAX_VALIDATION_ATTEMPTS):
        try:
            return RegistryConfig.model_validate(data), invalid_keys
        except ValidationError as exception:
            invalid_paths: list[KeyPath] = []
            for error in exception.errors():
                key_path = tuple(error["loc"])
                if attempt == 0:
                    _record_error(document, key_path, error)
                invalid_keys.update(map(str, key_path))
                invalid_paths.append(key_path[:-1] if error["type"] == "missing" else key_path)
            data = _drop_paths(data, invalid_paths)
    document.raise_problems()
    raise AssertionError("validation failed, but no problem was recorded")


def describe_validation_error(error: Mapping[str, Any]) -> str:
    """Return a predicate that states the expected and the actual value, such as "needs a number, not 'x'"."""
    actual = error["input"]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if actual is None or (isinstance(actual, str) and not actual):
        return "has no value; give it one, or remove it"
    expected = _EXPECTED_BY_ERROR_TYPE.get(error["type"].partition("_")[0])
    requirement = f"needs {expected}" if expected else error["msg"].replace("Input should", "must")
    if isinstance(actual, str) and "," in actual and actual.replace(",", "", 1).isdigit():
        return f"{requirement}, not '{actual}'. Did you mean {actual.replace(',', '.')}?"
    return f"{requirement}, not '{str(actual)[:60]}'"


def _record_error(document: YamlDocument, key_path: KeyPath, error: Mapping[str, Any]) -> None:
    key = next((item for item in reversed(key_path) if isinstance(item, str) and item != "[key]"), "")
    if error["type"] == "extra_forbidden":
        if error["input"] is None and key.isdigit():
            hint = "A comma ends a value here, so write decimals with a point."
        elif error["input"] is None and ":" in key:
            hint = "Put a space after the colon."
        else:
            hint = suggest_choice(key, _get_model_at(key_path[:-1]).model_fields)
        document.add_problem((*key_path, KEY), f"unknown key '{key}'. {hint}")
    elif key in ("rows", "oof_rows"):
        document.add_problem(key_path, f"'{key}' needs the first row and one past the last, such as [10, 20]")
    elif error["type"] == "missing":
        description = _get_model_at(key_path[:-1]).model_fields[key].description
        document.add_problem(key_path, f"'{key}' is missing. {description}")
    else:
        document.add_problem(key_path, f"'{key}' {describe_validation_error(error)}")


def _get_model_at(key_path: KeyPath) -> type[ConfigModel]:
    model: type[ConfigModel] = RegistryConfig
    keys = iter(key_path)
    for key in keys:
        model = _find_model(model.model_fields[str(key)].annotation) or model
        if key in _KEYS_WITH_NAMED_ENTRIES:
            next(keys, None)  # skip the entry's name
    return model


def _find_model(annotation: Any) -> type[ConfigModel] | None:
    """Return the first `ConfigModel` subclass inside a type annotation."""
    if isinstance(annotation, type) and issubclass(annotation, ConfigModel):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)


def _drop_paths(data: Mapping[Any, Any], key_paths: list[KeyPath]) -> dict[Any, Any]:
    """Return a copy of `data` without the values at `key_paths`."""
    subpaths_by_key: dict[Any, list[KeyPath]] = {}
    for key_path in filter(None, key_paths):
        subpaths_by_key.setdefault(key_path[0], []).append(key_path[1:])
    result = {}
    for key, value in data.items():
        if key not in subpaths_by_key:
            result[key] = value
        elif isinstance(value, Mapping) and all(subpath and subpath[0] in value for subpath in subpaths_by_key[key]):
            result[key] = _drop_paths(value, subpaths_by_key[key])
    return result
