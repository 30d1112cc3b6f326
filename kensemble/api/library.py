"""The Python API of a model library."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kensemble.api.arguments import PathLike, Paths, as_list, as_path, as_paths, as_registry
from kensemble.api.results import Result
from kensemble.checks import CheckPolicy
from kensemble.exceptions import KensembleError
from kensemble.registry.resolved import SideName
from kensemble.registry.resolver import RegistryLike

if TYPE_CHECKING:
    import pandas as pd

    from kensemble.commands.prune import PruneRecord  # noqa: F401
    from kensemble.commands.pseudo_label import PseudoLabelRecord  # noqa: F401
    from kensemble.commands.sources import SourcesRecord  # noqa: F401


def log_predictions(
    name: str,
    oof: Any = None,
    test: Any = None,
    *,
    folds: Any = None,
    params: Mapping[str, Any] | None = None,
    tags: str | Sequence[str] = (),
    cost: float | None = None,
    library: PathLike = "predictions",
    id: str | Sequence[str] = (),
    overwrite: bool = False,
    skip_checks: str | Sequence[str] = (),
) -> Path:
    """Store a model's predictions in a library, atomically.

    Logging the same predictions again changes nothing, and a later call may add the side that is missing.

    Parameters
    ----------
    name : str
        The model's name in registries.
    oof, test : DataFrame, Series or array of shape (rows[, columns]), optional
        At least one is required. Ids are a column, or a pandas index other than the default row numbers; without
        them, rows are matched by position.
    folds : array or Series of shape (rows,), or list of (train, validation) indices, optional
        The fold of each OOF row. A registry with no `cv` uses them.
    params : mapping, optional
        Hyperparameters. Values that JSON cannot hold are stored as their `repr`.
    tags : str or list of str, optional
    cost : float, optional
        The inference cost in any unit, such as seconds, for `prune --max-cost`.
    library : path, default "predictions"
        The library's directory, which is created if necessary.
    id : str or list of str, optional
        The id columns; by default `id`, or else a first column that does not hold floats.
    overwrite : bool, default False
        Replace a different model of the same name.
    skip_checks : str or list of str, optional

    Returns
    -------
    Path
        The model's directory.

    Raises
    ------
    KensembleError
        If ids, values or shapes are invalid, or `name` is taken by a different model. The library is unchanged.
    """
    from kensemble.data.library import store_model

    if cost is not None and (isinstance(cost, bool) or not isinstance(cost, Real) or not 0 <= cost < math.inf):
        raise KensembleError(f"cost must be a finite number of 0 or more, not {cost!r}")
    if not isinstance(params, Mapping | None):
        raise KensembleError(f"params must be a dict, not {type(params).__name__}")
    details = {
        "params": _convert_param(params or {}),
        "tags": tuple(dict.fromkeys(map(str, sorted(tags) if isinstance(tags, set) else as_list(tags)))),
        "cost": None if cost is None else float(cost),
    }
    predictions: dict[SideName, Any] = {"oof": oof, "test": test}
    predictions = {side: values for side, values in predictions.items() if values is not None}
    checks = CheckPolicy.from_names(as_list(skip_checks))
    return store_model(Path(library).expanduser(), name, predictions, folds, as_list(id), details, overwrite, checks)


def _convert_param(value: Any) -> Any:
    """Convert a hyperparameter to JSON data; other objects become their `repr`, without a memory address."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_param(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_param(item) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class SourceList(Result["SourcesRecord"]):
    """The result of `sources`."""

    @classmethod
    def render(cls, record: Any) -> Iterable[Any]:
        from kensemble.report.sources import render_sources

        return render_sources(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each source, with a column `params.NAME` for each parameter."""
        import pandas as pd

        return pd.json_normalize([vars(row) for row in self.record.rows]).dropna(axis="columns", how="all")


def sources(
    registry: RegistryLike,
    *,
    sort: str = "score",
    name: str | Sequence[str] = (),
    tag: str | Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    max_cost: float | None = None,
    limit: int | None = None,
    plugins: Paths = (),
    cache: bool = True,
) -> SourceList:
    """Rank a registry's sources by OOF score, with their tags, parameters, cost and date.

    Parameters
    ----------
    registry : path or dict
    sort : {"score", "name", "cost", "date"}
    name, tag : str or list of str, optional
        Keep the sources that match one of the globs in `name`, and have every tag in `tag`.
    params : mapping, optional
        Keep the sources that were logged with these values.
    max_cost : float, optional
    limit : int, optional
        The maximum number of rows.
    plugins : path or list of paths, optional
    cache : bool, default True

    Returns
    -------
    SourceList
    """
    from kensemble.commands.sources import SourceFilter, list_sources

    source_filter = SourceFilter(as_list(name), as_list(tag), params or {}, max_cost)
    return SourceList(
        list_sources(as_registry(registry, plugins), source_filter, sort, limit, as_paths(plugins), cache)
    )


class Pruning(Result["PruneRecord"]):
    """The result of `prune`. `sources` names the chosen subset."""

    @classmethod
    def render(cls, record: Any) -> Iterable[Any]:
        from kensemble.report.prune import render_pruning

        return render_pruning(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each number of sources."""
        import pandas as pd

        return pd.DataFrame([vars(row) for row in self.record.rows])


def prune(
    registry: RegistryLike,
    *,
    max_sources: int | None = None,
    max_cost: float | None = None,
    output: PathLike | None = None,
    plugins: Paths = (),
    cache: bool = True,
    skip_checks: str | Sequence[str] = (),
) -> Pruning:
    """Score the best subset of each size, with the selection inside the folds, and choose one.

    Parameters
    ----------
    registry : path or dict
    max_sources : int, optional
    max_cost : float, optional
        The limit of the sum of the sources' costs. With neither limit, the choice is the smallest subset that scores
        within one standard error of all sources.
    output : path, optional
        Where to write the pruned registry.
    plugins : path or list of paths, optional
    cache : bool, default True
    skip_checks : str or list of str, optional

    Returns
    -------
    Pruning
    """
    from kensemble.commands.prune import prune_sources

    limits = (max_sources, max_cost)
    return Pruning(
        prune_sources(
            as_registry(registry, plugins), *limits, as_path(output), as_paths(plugins), cache, as_list(skip_checks)
        )
    )


class PseudoLabels(Result["PseudoLabelRecord"]):
    """The result of `pseudo_label`. `counts` has the number of rows of each class."""

    @classmethod
    def render(cls, record: Any) -> Iterable[Any]:
        from kensemble.report.pseudo_label import render_pseudo_labels

        return render_pseudo_labels(record)


def pseudo_label(
    registry: RegistryLike,
    output: PathLike,
    *,
    min_confidence: float | None = None,
    max_std: float | None = None,
    keep_fraction: float | None = None,
    soft: bool = False,
    per_fold: bool | None = None,
    plugins: Paths = (),
    cache: bool = True,
    skip_checks: str | Sequence[str] = (),
) -> PseudoLabels:
    """Write the test rows that the registry's blend is confident of, with their labels.

    Parameters
    ----------
    registry : path or dict
    output : path
    min_confidence : float, optional
        For classification, the minimum probability of a row's likeliest class.
    max_std, keep_fraction : float, optional
        For regression, the maximum standard deviation of the sources, or the fraction of rows where it is lowest.
    soft : bool, default False
        Write probabilities instead of classes.
    per_fold : bool, optional
        Label the rows once for each fold, without that fold's labels. By default, if every source declares `models`.
    plugins : path or list of paths, optional
    cache : bool, default True
    skip_checks : str or list of str, optional

    Returns
    -------
    PseudoLabels
    """
    from kensemble.commands.pseudo_label import PseudoLabelOptions, write_pseudo_labels

    options = PseudoLabelOptions(min_confidence, max_std, keep_fraction, soft, per_fold)
    path = Path(output).expanduser()
    return PseudoLabels(
        write_pseudo_labels(
            as_registry(registry, plugins), path, options, as_paths(plugins), cache, as_list(skip_checks)
        )
    )
