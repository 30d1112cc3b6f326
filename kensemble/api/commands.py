"""The commands that take a registry's sources, and those that help to write a registry, as functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kensemble._utils.serialization import to_json_data
from kensemble.api.arguments import BySource, PathLike, Paths, as_list, as_path, as_paths, as_registry, as_sources
from kensemble.api.results import Result, create_frame, run_with_page
from kensemble.api.submission import Submission, check_write_arguments
from kensemble.commands.resolve import load_registry, load_registry_for_build, load_registry_for_side
from kensemble.exceptions import KensembleError
from kensemble.registry.catalog import load_catalog
from kensemble.registry.resolved import SideName
from kensemble.registry.resolver import RegistryLike

if TYPE_CHECKING:
    import pandas as pd

    from kensemble.commands.check import CheckRecord
    from kensemble.commands.compare.report import CompareRecord
    from kensemble.commands.init import InitRecord
    from kensemble.commands.inspect import InspectRecord
    from kensemble.commands.plugins import PluginsRecord
    from kensemble.commands.tta import TtaRecord


def blend(
    predictions: BySource,
    weights: BySource | None = None,
    *,
    normalize: Any = None,
    combine: Any = None,
    postprocess: Any = None,
    oof: BySource | None = None,
    labels: Any = None,
    metric: Any = None,
    cv: Any = None,
    groups: Any = None,
    output: PathLike | dict[str, Any] | None = None,
    plugins: Paths = (),
    cache: bool = True,
    **keys: Any,
) -> Submission:
    """Blend predictions that are in memory or in files.

    Parameters
    ----------
    predictions : dict or list
        Each source's test predictions: a DataFrame, a Series, a path, or an array of shape (rows[, columns]).
    weights : dict, list or array of shape (sources,), optional
        A weight for every source, by name or by position.
    normalize, combine, postprocess, metric : str, dict or callable, optional
        Steps, as in a registry. `normalize` and `postprocess` may be lists.
    oof : dict or list, optional
        Out-of-fold predictions of shape (OOF rows[, columns]) for every source, by name or by position.
    labels : Series, array of shape (OOF rows,), str or dict, optional
    cv : int, dict, Series, array of shape (OOF rows,), list of (train, validation) indices or splitter, optional
        The folds of the held-out scores. A Series is joined by its index; an array, indices and a scikit-learn
        splitter follow the order of the labels. Splits must partition the rows.
    groups : Series, array of shape (OOF rows,) or str, optional
        Groups that no fold may split, or the name of their column. A splitter receives them.
    output : path or dict, optional
        Without it, nothing is written and no run is recorded.
    plugins : path or list of paths, optional
    cache : bool, default True
    **keys
        Other registry keys, such as `id`, `sample` and `skip_checks`.

    Returns
    -------
    Submission
    """
    if "sources" in keys:
        raise KensembleError("blend takes the sources as its first argument; for a whole registry use build")
    if groups is not None:
        if not isinstance(cv, Mapping):
            cv = {} if cv is None else {"folds": cv}
        if "group" in cv:
            raise KensembleError("groups and cv['group'] are both given; remove one of them")
        cv = {**cv, "group": groups}
    keys |= {
        "sources": as_sources(predictions, weights, oof),
        "normalize": normalize,
        "combine": combine,
        "postprocess": postprocess,
        "labels": labels,
        "metric": metric,
        "cv": cv,
        "output": output,
    }
    registry = {key: value for key, value in keys.items() if value is not None}
    return build(registry, write=output is not None, plugins=plugins, cache=cache)


def build(
    registry: RegistryLike,
    output: PathLike | None = None,
    *,
    variant: str | None = None,
    write: bool = True,
    save_oof: PathLike | None = None,
    html: PathLike | None = None,
    plugins: Paths = (),
    cache: bool = True,
    skip_checks: str | Sequence[str] = (),
) -> Submission:
    """Write the submission that a registry describes, and record the run.

    Parameters
    ----------
    registry : path or dict
        In a dict, a table may replace any path, and `labels` and `cv` take the forms that `blend` takes.
    output : path, optional
        By default the registry's `output`.
    variant : str, optional
    write : bool, default True
        If False, no submission is written and no run is recorded.
    save_oof : path, optional
        Where to write the held-out predictions. With it, the registry needs no test files.
    html : path, optional
        Where to write the report with figures.
    plugins : path or list of paths, optional
    cache : bool, default True
    skip_checks : str or list of str, optional

    Returns
    -------
    Submission
    """
    from kensemble.commands import build as build_command
    from kensemble.commands.recording import build_and_record

    check_write_arguments(output, write)
    registry = as_registry(registry, plugins)

    def run_command() -> Submission:
        allow_oof_only = write and save_oof is not None and output is None
        resolved = load_registry_for_build(
            registry, as_paths(plugins), variant, cache, as_list(skip_checks), allow_oof_only
        )
        options: dict[str, Any] = {"cache": cache, "oof_output": as_path(save_oof), "keep_frames": True}
        if write:
            return Submission(build_and_record(resolved, as_path(output), variant, **options))
        return Submission(build_command.build(resolved, None, variant, write=False, **options))

    return run_with_page(run_command, html, registry)


class Comparison(Result["CompareRecord"]):
    """The result of `compare`, with `rows`, best first, and `ablations`, largest gain first."""

    @classmethod
    def render(cls, record: "CompareRecord") -> Iterable[Any]:
        from kensemble.report.compare import render_comparison

        return render_comparison(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each blend, best first; with `ablate`, for each source."""
        return create_frame(vars(row) for row in self.record.ablations or self.record.rows)


def compare(
    registry: RegistryLike,
    *,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    normalize: Any = (),
    combine: Any = (),
    against: str | None = None,
    ablate: str | Sequence[str] = (),
    html: PathLike | None = None,
    plugins: Paths = (),
    cache: bool = True,
    skip_checks: str | Sequence[str] = (),
) -> Comparison:
    """Score combiners and variants on held-out rows.

    Parameters
    ----------
    registry : path or dict
    only, skip : str or list of str, optional
        The names of the rows to keep, or to leave out.
    normalize, combine : step or list of steps, optional
        Steps to cross with each other, instead of the default rows.
    against : str, optional
        The row, variant or run id that gains are measured from; by default the best single source.
    ablate : str or list of str, optional
        Names or globs of sources. Only the registry's blend is fitted, with and without each of them.
    html : path, optional
    plugins : path or list of paths, optional
    cache : bool, default True
    skip_checks : str or list of str, optional

    Returns
    -------
    Comparison
    """
    from kensemble.commands import compare as compare_command
    from kensemble.commands.compare.candidates import RowSelection

    registry = as_registry(registry, plugins)
    selection = RowSelection(
        tuple(as_list(only)), tuple(as_list(skip)), tuple(as_list(normalize)), tuple(as_list(combine)), against
    )

    def run_command() -> Comparison:
        resolved = load_registry(registry, as_paths(plugins), cache=cache, skip_checks=as_list(skip_checks))
        return Comparison(compare_command.compare(resolved, selection, as_list(ablate), cache))

    return run_with_page(run_command, html, registry)


class Inspection(Result["InspectRecord"]):
    """The result of `inspect`. `parts` has an item for each segment of each side."""

    @classmethod
    def render(cls, record: "InspectRecord") -> Iterable[Any]:
        from kensemble.report.inspect import render_inspection

        return render_inspection(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each source in each segment of each side."""
        return _create_source_frame(self.record.parts)


def inspect(
    registry: RegistryLike,
    *,
    side: SideName | None = None,
    refit: bool = False,
    html: PathLike | None = None,
    plugins: Paths = (),
    cache: bool = True,
) -> Inspection:
    """Report each source's score, distribution and correlations, and suspected faults.

    Parameters
    ----------
    registry : path or dict
    side : {"oof", "test"}, optional
        Read only these files; by default both sides.
    refit : bool, default False
        Refit a learned blend without each source, however long that takes.
    html : path, optional
    plugins : path or list of paths, optional
    cache : bool, default True

    Returns
    -------
    Inspection
    """
    from kensemble.commands import inspect as inspect_command

    registry = as_registry(registry, plugins)

    def run_command() -> Inspection:
        resolved = load_registry_for_side(registry, as_paths(plugins), side, cache)
        return Inspection(inspect_command.inspect(resolved, refit, cache, bool(html)))

    return run_with_page(run_command, html, registry)


class DrawReport(Result["TtaRecord"]):
    """The result of `tta`. `parts` has an item for each segment of each side."""

    @classmethod
    def render(cls, record: "TtaRecord") -> Iterable[Any]:
        from kensemble.report.tta import render_tta

        return render_tta(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each source in each segment of each side."""
        return _create_source_frame(self.record.parts)


def tta(
    registry: RegistryLike,
    *,
    budget: int | None = None,
    output: PathLike | None = None,
    tolerance: float = 0.05,
    side: SideName | None = None,
    html: PathLike | None = None,
    plugins: Paths = (),
    cache: bool = True,
) -> DrawReport:
    """Analyze test-time augmentation draws: how to reduce them, how many are enough, and where more would help.

    Parameters
    ----------
    registry : path or dict
    budget : int, optional
        The number of additional draws of each source to allocate among its rows.
    output : path, optional
        Where to write the allocation; by default draw_budget.csv.
    tolerance : float, default 0.05
        Draws are enough when the noise of their mean is this fraction of the differences between rows.
    side : {"oof", "test"}, optional
    html : path, optional
    plugins : path or list of paths, optional
    cache : bool, default True

    Returns
    -------
    DrawReport
    """
    from kensemble.commands import tta as tta_command

    registry = as_registry(registry, plugins)

    def run_command() -> DrawReport:
        resolved = load_registry_for_side(registry, as_paths(plugins), side, cache)
        return DrawReport(tta_command.tta(resolved, budget, as_path(output), tolerance, cache, bool(html)))

    return run_with_page(run_command, html, registry)


def _create_source_frame(parts: Iterable[Any]) -> "pd.DataFrame":
    import pandas as pd

    rows = [
        {"side": part.side, "segment": part.segment} | to_json_data(source) for part in parts for source in part.sources
    ]
    return pd.json_normalize(rows, sep="_").dropna(axis="columns", how="all")


class CheckReport(Result["CheckRecord"]):
    """The result of `check`, with `ok`, the passed checks in `checked`, and `notes`."""

    @classmethod
    def render(cls, record: "CheckRecord") -> Iterable[Any]:
        from kensemble.report.check import render_check

        return render_check(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each passed check and each note."""
        rows = [{"kind": "checked", "text": text} for text in self.record.checked]
        rows += [{"kind": "note", "text": text} for text in self.record.notes]
        return create_frame(rows)


def check(
    target: RegistryLike,
    *,
    sample: PathLike | None = None,
    id: str | Sequence[str] = (),
    plugins: Paths = (),
    skip_checks: str | Sequence[str] = (),
) -> CheckReport:
    """Validate a registry or a submission file. Nothing is written.

    Parameters
    ----------
    target : path or dict
        A registry or, with `sample`, a submission file.
    sample : path, optional
        The sample submission.
    id : str or list of str, optional
        The submission's id columns; by default the sample's first column.
    plugins : path or list of paths, optional
    skip_checks : str or list of str, optional

    Returns
    -------
    CheckReport

    Raises
    ------
    KensembleError
        With every problem in `problems`.
    """
    from kensemble.commands import check as check_command
    from kensemble.commands.check_file import check_file

    if sample is None and not id:
        registry = as_registry(target, plugins)
        resolved = load_registry(registry, as_paths(plugins), cache=False, skip_checks=as_list(skip_checks))
        return CheckReport(check_command.check(resolved))
    if not isinstance(target, str | os.PathLike) or not isinstance(sample, str | os.PathLike):
        raise KensembleError("check needs the paths of a submission and of its sample")
    return CheckReport(check_file(Path(target).expanduser(), Path(sample).expanduser(), as_list(id)))


class RegistryDraft(Result["InitRecord"]):
    """The result of `init`, with the registry's `text`, its `sources`, and the open questions in `doubts`."""

    @classmethod
    def render(cls, record: "InitRecord") -> Iterable[Any]:
        from kensemble.report.init import render_init

        return render_init(record)


def init(directory: PathLike = ".", output: PathLike | None = None, *, plugins: Paths = ()) -> RegistryDraft:
    """Draft a registry from the files in a directory. Open questions become CHECK comments.

    Parameters
    ----------
    directory : path, default "."
    output : path, optional
        By default registry.yaml. An existing file is never overwritten.
    plugins : path or list of paths, optional

    Returns
    -------
    RegistryDraft
    """
    from kensemble.commands import init as init_command

    return RegistryDraft(init_command.init(Path(directory).expanduser(), as_path(output), as_paths(plugins)))


class PluginList(Result["PluginsRecord"]):
    """The result of `plugins`."""

    @classmethod
    def render(cls, record: "PluginsRecord") -> Iterable[Any]:
        from kensemble.report.plugins import render_plugins

        return render_plugins(record)

    def to_pandas(self) -> "pd.DataFrame":
        """Return a row for each plugin."""
        return create_frame(to_json_data(self.record.plugins))


def plugins(name: str | None = None, *, plugins: Paths = ()) -> PluginList:
    """Describe the installed plugins and their options.

    Parameters
    ----------
    name : str, optional
        A plugin, or a kind such as "combiner".
    plugins : path or list of paths, optional
        Plugin files or directories to list too.

    Returns
    -------
    PluginList
    """
    from kensemble.commands.plugins import list_plugins

    return PluginList(list_plugins(load_catalog(as_paths(plugins)), name))
