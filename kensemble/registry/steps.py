"""Resolve `name` or `{use: name, option: value}` to a `Step`, validating the options by the plugin's signature."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_type_hints

from pydantic import ConfigDict, NonNegativeFloat, TypeAdapter, ValidationError

from kensemble._utils.formatting import suggest_choice
from kensemble.exceptions import KensembleError
from kensemble.plugin.decorators import get_declared_plugins, get_function_name, unwrap_partial
from kensemble.plugin.manager import PluginCatalog, convert_to_plugins
from kensemble.plugin.step import Plugin, Step
from kensemble.plugin.traits import PLUGIN_KINDS, Aggregate, PluginKind
from kensemble.registry.validation import describe_validation_error
from kensemble.registry.yaml_loader import KEY, KeyPath, YamlDocument

_BOOLEANS = {"true": True, "false": False}
METRIC_SETTINGS: Mapping[str, TypeAdapter[Any]] = {
    "aggregate": TypeAdapter(Aggregate),
    "column_weights": TypeAdapter(
        dict[str, NonNegativeFloat], config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    ),
}
_KINDS_WITH_PER = ("normalizer", "metric")
_INLINE_METRIC_TRAITS = ("higher_is_better", "takes")  # a function passed from Python may declare these as options
_TYPES_BY_DEFAULT_TYPE = {bool: bool, int: float | int, float: float, str: str}


@dataclass(frozen=True)
class StepResolver:
    """Resolves steps, recording each problem in `document` instead of raising."""

    document: YamlDocument
    catalog: PluginCatalog

    def resolve_steps(self, value: Any, kind: PluginKind, key_path: KeyPath) -> tuple[Step, ...]:
        """Resolve one step, a list of them, or `none`; invalid steps are omitted."""
        if value is None or (isinstance(value, str) and value.lower() == "none"):
            return ()
        if isinstance(value, list | tuple):
            steps = [self.resolve_step(item, kind, (*key_path, index)) for index, item in enumerate(value)]
        else:
            steps = [self.resolve_step(value, kind, key_path)]
        return tuple(step for step in steps if step is not None)

    def resolve_step(self, value: Any, kind: PluginKind, key_path: KeyPath) -> Step | None:
        """Return the step, or None after recording why it is invalid."""
        options = dict(value) if isinstance(value, Mapping) else {"use": value}
        plugin = self._find_plugin(options.pop("use", None), kind, (*key_path, "use"))
        if plugin is None:
            return None
        problem_count = len(self.document.problems)
        if kind == "metric" and not plugin.provider:
            traits = {name: options.pop(name) for name in _INLINE_METRIC_TRAITS if name in options}
            plugin = self._apply_metric_traits(plugin, traits, key_path)
        per = plugin.traits.per
        if plugin.kind in _KINDS_WITH_PER and "per" in options:
            per = options.pop("per")
            if not isinstance(per, str):
                self.document.add_problem((*key_path, "per"), "'per' needs one group column, or row")
        title = f"{kind} '{plugin.name}'"
        settings = self._pop_metric_settings(plugin, title, options, key_path) if kind == "metric" else {}
        if "aggregate" in settings and per is None:
            self.document.add_problem((*key_path, "aggregate"), "'aggregate' needs 'per', the groups that it reduces")
        options = self._validate_options(plugin, title, options, key_path)
        return Step(plugin, options, per, **settings) if len(self.document.problems) == problem_count else None

    def _pop_metric_settings(
        self, plugin: Plugin, title: str, options: dict[str, Any], key_path: KeyPath
    ) -> dict[str, Any]:
        """Remove and return the settings that every metric takes, unless it has an option of that name."""
        settings = {}
        for name, adapter in METRIC_SETTINGS.items():
            if name in options and name not in plugin.options:
                settings[name] = self._convert_or_report(options.pop(name), adapter, title, (*key_path, name))
        return settings

    def _convert_or_report(self, value: Any, adapter: TypeAdapter[Any], title: str, key_path: KeyPath) -> Any:
        try:
            return _convert_option(value, adapter)
        except ValidationError as exception:
            description = describe_validation_error(exception.errors()[0])
            self.document.add_problem(key_path, f"option '{key_path[-1]}' of {title} {description}")
            return None

    def _apply_metric_traits(self, plugin: Plugin, traits: Mapping[str, Any], key_path: KeyPath) -> Plugin:
        try:
            plugin = replace(plugin, traits=plugin.traits.update("metric", traits))
        except ValueError as error:
            self.document.add_problem(key_path, str(error))
        if plugin.traits.higher_is_better not in (True, False):
            hint = "give {'use': function, 'higher_is_better': True or False}"
            self.document.add_problem(key_path, f"say which way metric '{plugin.name}' is better: {hint}")
        return plugin

    def _validate_options(
        self, plugin: Plugin, title: str, options: Mapping[str, Any], key_path: KeyPath
    ) -> dict[str, Any]:
        """Return `options` converted to the types that the plugin's signature declares."""
        converted = {}
        for name, value in options.items():
            if name not in plugin.options:
                choices = [*plugin.options, "per"] if plugin.kind in _KINDS_WITH_PER else list(plugin.options)
                if plugin.kind == "metric":
                    choices.extend(METRIC_SETTINGS)
                hint = suggest_choice(str(name), choices) if choices else "It takes none."
                self.document.add_problem((*key_path, name, KEY), f"{title} has no option '{name}'. {hint}")
                continue
            converted[name] = self._convert_or_report(value, get_option_adapter(plugin, name), title, (*key_path, name))
        for name, parameter in plugin.options.items():
            if name not in options and parameter.default is inspect.Parameter.empty:
                example = f"{{use: {plugin.name}, {name}: ...}}"
                self.document.add_problem(key_path, f"{title} needs the option '{name}': {example}")
        return converted

    def _find_plugin(self, name: Any, kind: PluginKind, key_path: KeyPath) -> Plugin | None:
        if callable(name):
            return self._wrap_function(name, kind, key_path)
        if not isinstance(name, str):
            self.document.add_problem(key_path, f"a {kind} is one step: a name, or {{use: name, option: value}}")
            return None
        plugins = self.catalog.plugins[kind]
        if kind == "postprocessor":
            plugins = self.catalog.list_postprocessors()
        if name in plugins:
            return plugins[name]
        case_insensitive_matches = [plugin for plugin in plugins.values() if plugin.name.lower() == name.lower()]
        if len(case_insensitive_matches) == 1:
            return case_insensitive_matches[0]
        hint = suggest_choice(name, plugins)
        other_kind = next((other for other in PLUGIN_KINDS if name in self.catalog.plugins[other]), None)
        if other_kind:
            hint = f"That is a {other_kind}. {hint}"
        self.document.add_problem(key_path, f"unknown {kind} '{name}'. {hint}")
        return None

    def _wrap_function(self, function: Callable[..., Any], kind: PluginKind, key_path: KeyPath) -> Plugin | None:
        """Return the plugin for a function that is passed from Python in place of a name."""
        declared_kinds = [plugin.kind for plugin in get_declared_plugins(unwrap_partial(function))] or [kind]
        if kind not in declared_kinds:
            if (kind, declared_kinds[0]) != ("postprocessor", "normalizer"):
                self.document.add_problem(
                    key_path, f"'{get_function_name(function)}' is a {declared_kinds[0]}, not a {kind}"
                )
                return None
            kind = "normalizer"
        plugin = convert_to_plugins(function, kind)[0]
        registered = self.catalog.plugins[plugin.kind].get(plugin.name)
        if registered is None:
            return plugin
        if registered.function is function:
            return registered
        # A qualified name keeps reports and the ledger from confusing it with the registered plugin.
        module_name = getattr(unwrap_partial(function), "__module__", "user")
        return replace(plugin, name=f"{module_name}.{plugin.name}")


def parse_step(value: Any, kind: PluginKind, catalog: PluginCatalog) -> Step:
    """Resolve a step from outside a registry, such as a command-line flag; raise `KensembleError` if it is invalid."""
    document = YamlDocument("")
    step = StepResolver(document, catalog).resolve_step(value, kind, ())
    if step is None:
        raise KensembleError(*(message.removeprefix("use: ") for _, message in document.problems))
    return step


def get_option_adapter(plugin: Plugin, name: str) -> TypeAdapter[Any]:
    """Return a validator for an option, from its annotation or else from the type of its default."""
    parameter = plugin.options[name]
    annotation: Any = parameter.annotation
    if isinstance(annotation, str):
        annotation = Any
        with suppress(NameError, TypeError, KeyError):  # the type may be imported only under TYPE_CHECKING
            annotation = get_type_hints(unwrap_partial(plugin.function), include_extras=True)[name]
    if annotation is inspect.Parameter.empty:
        annotation = _TYPES_BY_DEFAULT_TYPE.get(type(parameter.default), Any)
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))


def _convert_option(value: Any, adapter: TypeAdapter[Any]) -> Any:
    """Validate `value`, preferring numbers and booleans to strings, and accepting a scalar for a list."""
    with suppress(ValidationError):
        return adapter.validate_python(_parse_scalars(value), strict=True)
    if not isinstance(value, list | tuple | Mapping):
        with suppress(ValidationError):
            return adapter.validate_python(value)
        with suppress(ValidationError):
            return adapter.validate_python([value])
    return adapter.validate_python(value)


def _parse_scalars(value: Any) -> Any:
    """Recursively convert strings that represent a number or a boolean."""
    if isinstance(value, Mapping):
        return {key: _parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_scalars(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?\d{1,18}", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return _BOOLEANS.get(value.lower(), value)
