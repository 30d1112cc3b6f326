"""Shell completion of plugin and variant names. No plugin file is executed for it."""

from collections.abc import Callable, Iterable
from pathlib import Path

import click

from kensemble.exceptions import KensembleError

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _create_completer(list_candidates: Callable[[click.Context], Iterable[str]]) -> Completer:
    def complete(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
        try:
            return sorted({name for name in list_candidates(context) if name.startswith(prefix) and name.isprintable()})
        except KensembleError:  # the registry may be incomplete
            return []

    return complete


def _list_installed_plugins(kind: str | None = None) -> list[str]:
    from kensemble.registry.catalog import load_catalog

    plugins_by_kind = load_catalog().plugins
    return [name for plugin_kind, plugins in plugins_by_kind.items() if kind in (None, plugin_kind) for name in plugins]


def create_step_completer(kind: str) -> Completer:
    return _create_completer(lambda _: _list_installed_plugins(kind))


@_create_completer
def complete_kinds(_: click.Context) -> Iterable[str]:
    from kensemble.plugin.traits import PLUGIN_KINDS

    return PLUGIN_KINDS


@_create_completer
def complete_plugin_names(_: click.Context) -> Iterable[str]:
    return ["new", *_list_installed_plugins()]


@_create_completer
def complete_variants(context: click.Context) -> Iterable[str]:
    from kensemble.registry.resolver import read_registry_config

    registry = context.params.get("registry") or next(iter(context.args), None)
    return read_registry_config(Path(registry)).variants if registry else ()
