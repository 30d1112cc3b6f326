"""The registry lines that make `build` write one of the compared blends."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

from kensemble._utils.formatting import format_items
from kensemble.plugin.step import Step
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry, ResolvedSource


def format_adoption(registry: ResolvedRegistry, blend: BlendSpec) -> str:
    """Return, as YAML, the keys of `registry` that must change to give `blend`."""
    current_sources = {source.name: source for source in registry.blend.sources}
    lines = []
    if _get_weights(blend) != _get_weights(registry.blend):
        lines.append("# " + _format_line("use only these sources and weights", _get_weights(blend)))

    inheriting_sources = []
    overriding_names = []
    for source in blend.sources:
        current = current_sources.get(source.name)
        if current is None or _to_registry_value(source.normalize) != _to_registry_value(current.normalize):
            if "normalize" in source.config.model_fields_set:
                overriding_names.append(json.dumps(source.name)[1:-1])  # escaped, to stay within the comment
            else:
                inheriting_sources.append(source)
    if inheriting_sources:
        lines.append(_format_line("normalize", _to_registry_value(inheriting_sources[0].normalize)))
    if overriding_names:
        lines.append(f"# and change the own normalize of {format_items(overriding_names)} likewise")

    first_source = blend.sources[0]
    if _get_reducers(first_source) != _get_reducers(current_sources.get(first_source.name, first_source)):
        lines.append(_format_line("reduce", _get_reducers(first_source)))
    lines.append(_format_line("combine", blend.combine.to_registry_value()))
    if _to_registry_value(blend.postprocess) != _to_registry_value(registry.blend.postprocess):
        lines.append(_format_line("postprocess", _to_registry_value(blend.postprocess)))
    return "\n".join(lines)


def _get_weights(blend: BlendSpec) -> dict[str, Any]:
    return {source.name: source.column_weights or source.weight for source in blend.sources}


def _get_reducers(source: ResolvedSource) -> dict[str, Any]:
    return {"draws": source.reduce_draws.to_registry_value(), "models": source.reduce_models.to_registry_value()}


def _to_registry_value(steps: Sequence[Step]) -> Any:
    values = [step.to_registry_value() for step in steps]
    return values[0] if len(values) == 1 else values


def _format_line(key: str, value: Any) -> str:
    """Return `key: value` on one line, in YAML's flow style."""
    plain_value = json.loads(json.dumps(value, default=str))
    in_brackets = yaml.safe_dump([plain_value], default_flow_style=True, sort_keys=False, width=10**6).strip()
    return f"{key}: {in_brackets[1:-1]}"
