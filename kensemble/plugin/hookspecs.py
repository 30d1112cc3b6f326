"""The pluggy hook specifications. Each hook returns or yields `Plugin` records or decorated functions."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from kensemble.plugin.step import Plugin

hookspec = pluggy.HookspecMarker("kensemble")
hookimpl = pluggy.HookimplMarker("kensemble")

HookResult = Iterable[Plugin | Callable[..., Any]] | None


@hookspec
def kensemble_loaders() -> HookResult:
    """Provide loaders, which read a file format."""


@hookspec
def kensemble_normalizers() -> HookResult:
    """Provide normalizers, which transform one source."""


@hookspec
def kensemble_combiners() -> HookResult:
    """Provide combiners, which reduce the sources to one prediction."""


@hookspec
def kensemble_postprocessors() -> HookResult:
    """Provide post-processors, which transform a blend."""


@hookspec
def kensemble_metrics() -> HookResult:
    """Provide metrics, which score a prediction."""
