"""`Plugin`, a named function with its traits, and `Step`, a plugin with its options set."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kensemble.exceptions import KensembleError, PluginError
from kensemble.plugin.traits import (
    Aggregate,
    NormalizerForm,
    Objective,
    OptionPredicate,
    PluginKind,
    SpreadUsage,
    Traits,
)

BUILTIN_PROVIDER = "built-in"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_TRACEBACK_FRAMES = 6


@dataclass(frozen=True, eq=False)
class Plugin:
    """A function registered under a kind and a name.

    Parameters
    ----------
    kind : {"loader", "normalizer", "combiner", "postprocessor", "metric"}
    name : str
        The name that registries use.
    function : callable
        Its keyword-only parameters are the step's options.
    traits : Traits or mapping, optional
        The arguments that the decorator of `kind` would take.
    provider : str, optional
        Where the plugin comes from; set when it is loaded.
    """

    kind: PluginKind
    name: str
    function: Callable[..., Any]
    traits: Traits = field(default_factory=Traits)
    provider: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.traits, Mapping):
            object.__setattr__(self, "traits", Traits().update(self.kind, self.traits))

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return dict(inspect.signature(self.function).parameters)  # a dict, unlike a mappingproxy, can be pickled
        except ValueError:  # some compiled functions have no signature
            return {}

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        """The keyword-only parameters, except `metadata`, which the host supplies."""
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name != "metadata"
        }

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, on one line."""
        return (inspect.getdoc(self.function) or "").partition("\n\n")[0].replace("\n", " ")


@dataclass(frozen=True, eq=False)
class Step:
    """A plugin as a registry configures it. `per` is a group column, "row", or None for the whole segment.

    `aggregate` and `column_weights` apply to metrics only.
    """

    plugin: Plugin
    options: Mapping[str, Any] = field(default_factory=dict)
    per: str | None = None
    aggregate: Aggregate = Aggregate.MEAN
    column_weights: Mapping[str, float] | None = None

    @property
    def name(self) -> str:
        return self.plugin.name

    @property
    def title(self) -> str:
        """The kind and name, for messages."""
        return f"{self.plugin.kind} '{self.name}'"

    @property
    def traits(self) -> Traits:
        return self.plugin.traits

    @property
    def is_learned(self) -> bool:
        return self.evaluate_trait(self.traits.learned)

    @property
    def takes_text(self) -> bool:
        return self.evaluate_trait(self.traits.text)

    @property
    def spread_usage(self) -> SpreadUsage:
        """Whether a combiner reads the spread of the draws, or the names of the statistics that it reads."""
        spread = self.traits.spread
        return spread(self.options) if callable(spread) else spread

    @property
    def objective(self) -> Objective:
        """The training loss of a metric, for this step's options."""
        objective = self.traits.objective
        return objective(self.options) if callable(objective) else objective

    @property
    def metadata_columns(self) -> tuple[str, ...]:
        """The metadata columns that the step declares for its options."""
        columns = self.traits.metadata_columns
        return tuple(columns(self.options) if callable(columns) else columns)

    def evaluate_trait(self, trait: OptionPredicate) -> bool:
        """Return the value, for this step's options, of a trait that may be a function of them."""
        return bool(trait(self.options) if callable(trait) else trait)

    def replace_function(self, function: Callable[..., Any]) -> "Step":
        """Return a step that calls `function`, such as one of the traits, with this step's options."""
        return replace(self, plugin=replace(self.plugin, function=function))

    def _get_settings(self) -> dict[str, Any]:
        """Return the options, and the settings other than `per` that the host applies."""
        settings = dict(self.options)
        if self.aggregate is not Aggregate.MEAN:
            settings["aggregate"] = self.aggregate.value
        if self.column_weights is not None:
            settings["column_weights"] = dict(self.column_weights)
        return settings

    def to_registry_value(self) -> str | dict[str, Any]:
        """Return the step as a registry writes it: a name, or a mapping with `use`."""
        settings = self._get_settings()
        if self.per:
            settings["per"] = self.per
        return {"use": self.name, **settings} if settings else self.name

    def __str__(self) -> str:
        description = self.name
        settings = self._get_settings()
        if settings:
            description += f"({', '.join(f'{name}={value}' for name, value in settings.items())})"
        return f"{description} per {self.per}" if self.per else description

    def __call__(self, *arguments: Any, **context: Any) -> Any:
        """Call the plugin with its options, and with the items of `context` that it declares as parameters."""
        keywords = {name: value for name, value in context.items() if name in self.plugin.parameters}
        keywords.update(self.options)
        return call_plugin(self.title, self.plugin.function, *arguments, **keywords)


def is_rowwise(step: Step) -> bool:
    """Return whether `step` may be called on blocks of rows, because no row's result depends on another row."""
    if step.plugin.kind == "normalizer":
        return step.per == "row" or step.traits.form is NormalizerForm.VALUES
    return step.traits.elementwise or step.evaluate_trait(step.traits.rowwise)


def call_plugin(title: str, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call plugin code, converting an exception to a `PluginError` that shows only the plugin's stack frames."""
    try:
        # An overflow or 0/0 that matters produces a non-finite result, which the caller rejects.
        with np.errstate(all="ignore"):
            return function(*arguments, **options)
    except (KensembleError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_host_file(frame.filename)]
        stack = "".join(traceback.format_list(frames[:_MAX_TRACEBACK_FRAMES])).rstrip()
        raise PluginError(f"{title} raised {type(error).__name__}: {error}\n{stack}".rstrip()) from error


def _is_host_file(filename: str) -> bool:
    path = Path(filename)
    return path.is_relative_to(_PACKAGE_DIRECTORY) and not path.is_relative_to(_PACKAGE_DIRECTORY / "builtin")
