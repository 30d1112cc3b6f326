"""The five decorators. Each attaches a `Plugin` record to a function and returns the function unchanged."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, overload

from kensemble.plugin.step import Plugin, Step
from kensemble.plugin.traits import PluginKind, Traits

F = TypeVar("F", bound=Callable[..., Any])
_PLUGINS_ATTRIBUTE = "__kensemble__"
_PARAMETERS_DOCSTRING = """

Parameters
----------
name : str, optional
    The name that registries use; by default the function's.
**traits
    Fields of `kensemble.plugin.traits.Traits` that apply to this kind of plugin.
"""


class Decorator(Protocol):
    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(self, *, name: str | None = None, **traits: Any) -> Callable[[F], F]: ...


def _create_decorator(kind: PluginKind, summary: str) -> Decorator:
    def decorate(function: F | None = None, /, *, name: str | None = None, **traits: Any) -> Any:
        typed_traits = Traits().update(kind, traits)

        def attach_plugin(function: F) -> F:
            plugin = Plugin(kind, name or get_function_name(function), function, typed_traits)
            others = [
                other for other in get_declared_plugins(function) if (other.kind, other.name) != (kind, plugin.name)
            ]
            setattr(function, _PLUGINS_ATTRIBUTE, (*others, plugin))
            return function

        return attach_plugin if function is None else attach_plugin(function)

    decorate.__name__ = decorate.__qualname__ = kind
    decorate.__doc__ = summary + _PARAMETERS_DOCSTRING
    return decorate


loader = _create_decorator(
    "loader", "Declare `f(path)`, which returns a DataFrame, an Arrow table or an array, or yields batches of them."
)
normalizer = _create_decorator(
    "normalizer", "Declare `f(x)`, which returns new values for one source's column in one group, shaped (rows,)."
)
combiner = _create_decorator(
    "combiner",
    "Declare `f(preds, weights)`, which reduces (sources, rows[, columns]) to (rows[, columns]).\n\n"
    "With `learned=True` it is `f(training)`, and returns a `Model` or a function of `preds`.",
)
postprocessor = _create_decorator(
    "postprocessor",
    "Declare `f(pred)`, which maps a blend shaped (rows[, columns]) to an array with as many rows.\n\n"
    "With `learned=True` it is `f(pred, truth)`, and returns a `Model` or a function of `pred`.",
)
metric = _create_decorator(
    "metric", "Declare `f(y, pred)`, which scores two arrays shaped (rows[, columns]). `higher_is_better` is required."
)


def unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def get_function_name(function: Callable[..., Any]) -> str:
    return getattr(unwrap_partial(function), "__name__", type(function).__name__)


def get_declared_plugins(candidate: object) -> Sequence[Plugin]:
    """Return the records that decorators attached to `candidate`; empty for any other object."""
    plugins = getattr(candidate, _PLUGINS_ATTRIBUTE, ())
    return plugins if isinstance(plugins, tuple) else ()


def create_step(function: Callable[..., Any], per: str | None = None, **options: Any) -> Step:
    """Create a step directly from a decorated function."""
    return Step(get_declared_plugins(function)[0], options, per)
