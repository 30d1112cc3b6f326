"""The `schema` command: the registry's JSON Schema, with its shorthands and the installed plugins.

The schema describes YAML as an editor parses it, where `007` is a number; the loader reads every scalar as text.
"""

import inspect
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, ValidationError

from kensemble._utils.serialization import to_json_data
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import Plugin
from kensemble.plugin.traits import Aggregate, PluginKind
from kensemble.registry.schema import ConfigModel, RegistryConfig, SourceConfig
from kensemble.registry.steps import get_option_adapter

Schema = dict[str, Any]
_SCALAR: Schema = {"type": ["string", "number", "boolean"], "minLength": 1}


def _create_reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _allow_list(item: Schema) -> Schema:
    """Accept `item` or a list of such items."""
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _create_step_list_schema(kind: PluginKind) -> Schema:
    return {"anyOf": [*_allow_list(_create_reference(kind))["anyOf"], {"enum": ["none", None]}]}


# Keys that `registry.schema` types as Any, because plugins or the file system determine their valid values.
_UNTYPED_KEY_SCHEMAS: dict[str, Schema] = {
    **dict.fromkeys(("path", "sample", "index", "overrides"), _allow_list(_SCALAR)),
    **dict.fromkeys(("combine", "draws", "models"), _create_reference("combiner")),
    **dict.fromkeys(("postprocess", "transform"), _create_step_list_schema("postprocessor")),
    "normalize": _create_step_list_schema("normalizer"),
    "metric": _create_reference("metric"),
}


def create_registry_schema(catalog: PluginCatalog) -> Schema:
    generated = RegistryConfig.model_json_schema()
    generated["anyOf"] = [{"required": [key]} for key in (*generated.pop("required"), "library")]
    shorthand_keys = _detect_shorthand_keys()
    definitions = {}
    for name, model_schema in generated.pop("$defs").items():
        definition = _widen_schema(model_schema)
        if name in shorthand_keys:
            shorthand = {"allOf": [definition["properties"][shorthand_keys[name]], {"not": {"type": "object"}}]}
            definition = {"anyOf": [definition, shorthand]}
        definitions[name] = definition
    for kind in ("normalizer", "combiner", "metric"):
        definitions[kind] = _create_step_schema(catalog.plugins[kind])
    definitions["postprocessor"] = _create_step_schema(catalog.list_postprocessors())
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_widen_schema(generated),
        "title": "kensemble registry",
        "$defs": definitions,
    }


def _widen_schema(schema: Schema) -> Schema:
    """Convert pydantic's schema of validated values to a schema of everything that a user may write for them."""
    schema = {key: value for key, value in schema.items() if key not in ("title", "pattern", "propertyNames")}
    if "properties" in schema:
        schema["properties"] = {key: _widen_property(key, value) for key, value in schema["properties"].items()}
    if "anyOf" in schema:
        schema["anyOf"] = list(map(_widen_schema, schema["anyOf"]))
    if "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")
    elif schema.get("type") == "array":
        description = {"description": schema["description"]} if "description" in schema else {}
        return description | _allow_list(_widen_schema(schema.get("items", {})))
    if isinstance(schema.get("additionalProperties"), dict):
        schema["additionalProperties"] = _widen_schema(schema["additionalProperties"])
    return schema | _SCALAR if schema.get("type") == "string" else schema


def _widen_property(key: str, schema: Schema) -> Schema:
    description = {"description": schema.get("description", "")}
    if key == "sources":
        entry = {"anyOf": [_create_reference(SourceConfig.__name__), {"type": "null"}]}
        mapping = {"type": "object", "additionalProperties": entry, "minProperties": 1}
        names = {"type": "array", "items": _SCALAR, "minItems": 1, "uniqueItems": True}
        return description | {"anyOf": [mapping, names, _SCALAR]}
    if not schema.keys() & {"type", "anyOf", "$ref"}:
        return description | _UNTYPED_KEY_SCHEMAS.get(key, {})
    return _widen_schema(schema)


def _detect_shorthand_keys() -> dict[str, str]:
    """Return, by model name, the key that a bare scalar sets; found by validating a scalar for every key."""
    shorthand_keys: dict[str, str] = {}
    for key in RegistryConfig.model_fields:
        with suppress(ValidationError):
            config = RegistryConfig.model_validate({key: "2"} | {"sources": {"a": "2"}})
            for value in (getattr(config, key), config.sources["a"]):
                if isinstance(value, ConfigModel):
                    shorthand_keys[type(value).__name__] = next(iter(value.model_fields_set))
    return shorthand_keys


def _create_step_schema(plugins: dict[str, Plugin]) -> Schema:
    option_schemas = {name: _create_options_schema(plugin) for name, plugin in sorted(plugins.items())}
    bare_names = [
        {"const": name, "description": schema["description"]}
        for name, schema in option_schemas.items()
        if not schema["required"]
    ]
    # With if/then, an editor reports the invalid option instead of every plugin that does not match.
    conditions = [
        {"if": {"properties": {"use": {"const": name}}}, "then": schema} for name, schema in option_schemas.items()
    ]
    mapping = {"properties": {"use": {"enum": list(option_schemas)}}, "required": ["use"], "allOf": conditions}
    return {"if": {"type": "object"}, "then": mapping, "else": {"anyOf": bare_names}}


def _create_options_schema(plugin: Plugin) -> Schema:
    properties: Schema = {"use": {}} | {name: _create_option_schema(plugin, name) for name in plugin.options}
    if plugin.kind in ("normalizer", "metric"):
        properties["per"] = _SCALAR | {"description": "A group column, or row for across a row's columns"}
    if plugin.kind == "metric":
        properties.setdefault("aggregate", {"enum": [aggregate.value for aggregate in Aggregate]})
        properties.setdefault("column_weights", {"type": "object", "description": "The weight of each column"})
    return {
        "description": plugin.summary,
        "properties": properties,
        "required": [name for name, option in plugin.options.items() if option.default is inspect.Parameter.empty],
        "additionalProperties": False,
    }


def _create_option_schema(plugin: Plugin, name: str) -> Schema:
    try:
        schema = get_option_adapter(plugin, name).json_schema()
    except PydanticUserError:  # the type has no JSON representation
        return {}
    schema = _widen_schema(_inline_references(schema, schema.get("$defs", {})))
    default = to_json_data(plugin.options[name].default)
    return schema | {"default": default} if isinstance(default, int | float) else schema


def _inline_references(value: Any, definitions: Schema) -> Any:
    """Inline an option's own `$defs`, which would not resolve from the root. A recursive one accepts anything."""
    if isinstance(value, list):
        return [_inline_references(item, definitions) for item in value]
    if not isinstance(value, dict):
        return value
    if "$ref" in value:
        name = value["$ref"].rpartition("/")[2]
        other_definitions = {key: item for key, item in definitions.items() if key != name}
        return _inline_references(definitions.get(name, {}), other_definitions)
    return {key: _inline_references(item, definitions) for key, item in value.items() if key != "$defs"}
