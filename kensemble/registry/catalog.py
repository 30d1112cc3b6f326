"""Load the catalog of plugins that a registry can name."""

from collections.abc import Sequence
from pathlib import Path

from kensemble.builtin import (
    auto,
    calibration,
    combiners,
    confidence,
    decisions,
    leaderboard,
    linear,
    loaders,
    metrics,
    normalizers,
    postprocessors,
    search,
    stacked,
    text_combiners,
)
from kensemble.plugin.manager import PluginCatalog, collect_plugins

# In the order in which `kensemble plugins` lists their steps.
_BUILTIN_MODULES = (
    loaders,
    normalizers,
    combiners,
    search,
    linear,
    stacked,
    confidence,
    auto,
    leaderboard,
    postprocessors,
    text_combiners,
    decisions,
    calibration,
    metrics,
)


def load_catalog(paths: Sequence[Path] = ()) -> PluginCatalog:
    """Load the built-ins, installed plugin packages, and the files or directories in `paths`. No other code is run."""
    return collect_plugins(_BUILTIN_MODULES, paths)
