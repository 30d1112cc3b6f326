"""Test a plugin against the contract, by calling it as the pipeline does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kensemble.exceptions import KensembleError, PluginError
from kensemble.plugin.decorators import get_declared_plugins, get_function_name, unwrap_partial
from kensemble.plugin.manager import PluginCatalog, PluginsByKind, convert_to_plugins
from kensemble.plugin.step import Plugin, Step
from kensemble.plugin.traits import PLUGIN_KINDS
from kensemble.registry.steps import parse_step
from kensemble.testing.contracts import CHECKS_BY_KIND, ContractError, check_loader
from kensemble.testing.examples import Example, create_examples

__all__ = ["ContractError", "check"]


def check(plugin: Callable[..., Any] | Plugin, example: Any = None, labels: Any = None, /, **options: Any) -> None:
    """Check that a plugin keeps the contract.

    Its results must have the right shape, be finite and repeatable and, if it declares `rowwise` or `elementwise`,
    be independent of other rows. It must not modify its input. It is run on synthetic predictions of several kinds,
    and may reject all but one of them with `KensembleError`.

    Parameters
    ----------
    plugin : callable or Plugin
        A decorated function.
    example : array-like or path, optional
        Replaces the synthetic predictions: a loader's file, a combiner's `preds` of shape
        (sources, rows[, columns]), or otherwise one source's predictions of shape (rows[, columns]).
    labels : array-like of shape (rows[, columns]), optional
        Required with `example` for metrics and learned steps.
    **options
        The step's options, as in a registry.

    Raises
    ------
    ContractError
        If the plugin violates the contract.
    """
    for step in _create_steps(plugin, options):
        try:
            if step.plugin.kind != "loader":
                _check_examples(step, create_examples(step, example, labels))
            elif example is None:
                raise TypeError("a loader is checked on a file: check(loader, path)")
            else:
                check_loader(step, Path(example))
        except KensembleError as error:
            raise ContractError(str(error)) from error


def _create_steps(plugin: Callable[..., Any] | Plugin, options: dict[str, Any]) -> list[Step]:
    """Return a step for each kind that `plugin` is declared as, with `options` validated as in a registry."""
    if isinstance(plugin, Plugin):
        records = [plugin]
    else:
        kinds = dict.fromkeys(record.kind for record in get_declared_plugins(unwrap_partial(plugin)))
        records = [record for kind in kinds for record in convert_to_plugins(plugin, kind)]
        if not records:
            name = get_function_name(plugin)
            raise TypeError(f"'{name}' is not a plugin; decorate it, as with @kensemble.normalizer")
    no_plugins: PluginsByKind = {kind: {} for kind in PLUGIN_KINDS}
    steps = []
    for record in records:
        catalog = PluginCatalog(no_plugins | {record.kind: {record.name: record}}, builtins=no_plugins)
        steps.append(parse_step({**options, "use": record.name}, record.kind, catalog))
    return steps


def _check_examples(step: Step, examples: list[Example]) -> None:
    rejections = []
    for example in examples:
        try:
            CHECKS_BY_KIND[step.plugin.kind](step, example)
        except (PluginError, ContractError) as error:
            hint = "\nIts input is read-only: work on a copy." if "read-only" in str(error) else ""
            raise ContractError(f"On {example.name}: {error}{hint}") from error
        except KensembleError as error:
            rejections.append(f"{example.name}: {error}")
    if len(rejections) == len(examples):
        raise ContractError("\n".join([f"{step.title} refused every input; give check an example.", *rejections]))
