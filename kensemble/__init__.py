"""Blend Kaggle submissions from a YAML registry."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from kensemble import testing
    from kensemble._utils.notes import note
    from kensemble.api.commands import blend, build, check, compare, init, inspect, plugins, tta
    from kensemble.api.estimators import BlendClassifier, BlendRegressor
    from kensemble.api.frozen import apply, freeze, list_frozen_sources
    from kensemble.api.library import log_predictions, prune, pseudo_label, sources
    from kensemble.api.runs import (
        diff_runs,
        note_run,
        pick,
        plot_runs,
        restore_run,
        runs,
        score_run,
        show_run,
        submit,
        sync,
    )
    from kensemble.exceptions import KensembleError, SourceError
    from kensemble.plugin.decorators import combiner, loader, metric, normalizer, postprocessor
    from kensemble.plugin.hookspecs import hookimpl
    from kensemble.plugin.leaderboard import Leaderboard, LeaderboardFit
    from kensemble.plugin.metadata import Metadata
    from kensemble.plugin.model import Model, SplitFit, Training
    from kensemble.plugin.step import Plugin
    from kensemble.plugin.traits import Objective, Scale, ScoreModel, SquaredError
    from kensemble.plugin.truth import Truth

# Imported on first use, so that `kensemble --help` loads no numerical library.
_EXPORTS_BY_MODULE = {
    "api.commands": ["blend", "build", "check", "compare", "init", "inspect", "plugins", "tta"],
    "api.frozen": ["apply", "freeze", "list_frozen_sources"],
    "api.runs": [
        "diff_runs",
        "note_run",
        "pick",
        "plot_runs",
        "restore_run",
        "runs",
        "score_run",
        "show_run",
        "submit",
        "sync",
    ],
    "api.library": ["log_predictions", "prune", "pseudo_label", "sources"],
    "api.estimators": ["BlendClassifier", "BlendRegressor"],
    "exceptions": ["KensembleError", "SourceError"],
    "plugin.decorators": ["combiner", "loader", "metric", "normalizer", "postprocessor"],
    "plugin.hookspecs": ["hookimpl"],
    "plugin.leaderboard": ["Leaderboard", "LeaderboardFit"],
    "plugin.metadata": ["Metadata"],
    "plugin.model": ["Model", "SplitFit", "Training"],
    "_utils.notes": ["note"],
    "plugin.step": ["Plugin"],
    "plugin.traits": ["Objective", "Scale", "ScoreModel", "SquaredError"],
    "plugin.truth": ["Truth"],
}

__all__ = [
    "BlendClassifier",
    "BlendRegressor",
    "KensembleError",
    "Leaderboard",
    "LeaderboardFit",
    "Metadata",
    "Model",
    "Objective",
    "Plugin",
    "Scale",
    "ScoreModel",
    "SourceError",
    "SplitFit",
    "SquaredError",
    "Training",
    "Truth",
    "apply",
    "blend",
    "build",
    "check",
    "combiner",
    "compare",
    "diff_runs",
    "freeze",
    "hookimpl",
    "init",
    "inspect",
    "list_frozen_sources",
    "loader",
    "log_predictions",
    "metric",
    "normalizer",
    "note",
    "note_run",
    "pick",
    "plot_runs",
    "plugins",
    "postprocessor",
    "prune",
    "pseudo_label",
    "restore_run",
    "runs",
    "score_run",
    "show_run",
    "sources",
    "submit",
    "sync",
    "testing",
    "tta",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("kensemble.testing")
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"kensemble.{module}"), name)
    raise AttributeError(f"module 'kensemble' has no attribute {name!r}")
