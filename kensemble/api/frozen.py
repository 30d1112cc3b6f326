"""`freeze` and `apply` as functions, for notebook-only competitions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kensemble.api.arguments import PathLike, Paths, as_list, as_path, as_paths, as_predictions, as_registry
from kensemble.api.results import Result
from kensemble.api.submission import Submission, check_write_arguments
from kensemble.commands import frozen as frozen_commands
from kensemble.exceptions import KensembleError
from kensemble.registry.resolver import RegistryLike


class FreezeReport(Result[frozen_commands.FreezeRecord]):
    """The result of `freeze`, with the `sources` that `apply` needs, the `unused_sources` and the `score`."""

    @classmethod
    def render(cls, record: frozen_commands.FreezeRecord) -> Iterable[Any]:
        from kensemble.report.freeze import render_freeze

        return render_freeze(record)


def freeze(
    registry: RegistryLike,
    output: PathLike = "frozen.json",
    *,
    variant: str | None = None,
    plugins: Paths = (),
    cache: bool = True,
    skip_checks: str | Sequence[str] = (),
) -> FreezeReport:
    """Fit a blend and write it to a file for `apply`. A registry with labels needs no test files.

    Parameters
    ----------
    registry : path or dict
    output : path, default "frozen.json"
    variant : str, optional
    plugins : path or list of paths, optional
    cache : bool, default True
    skip_checks : str or list of str, optional

    Returns
    -------
    FreezeReport
    """
    registry = as_registry(registry, plugins)
    path = Path(output).expanduser()
    return FreezeReport(frozen_commands.freeze(registry, path, variant, cache, as_paths(plugins), as_list(skip_checks)))


def apply(
    frozen: PathLike,
    sources: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    *,
    test: PathLike | None = None,
    root: PathLike | None = None,
    sample: Any = None,
    index: Any = None,
    write: bool = True,
    plugins: Paths = (),
    skip_checks: str | Sequence[str] = (),
) -> Submission:
    """Run a frozen blend on test predictions, with no registry, OOF predictions or labels.

    Parameters
    ----------
    frozen : path
        A file that `freeze` wrote.
    sources : dict, optional
        Test predictions by source name: a DataFrame, a Series, a path, or an array of shape (rows[, columns]).
        Other sources are read from `test`, or else from the paths that they had.
    output : path, optional
        By default the file name in the registry's `output`.
    test : path, optional
        A template for the sources' files, in which `{name}` is replaced by the source's name.
    root : path, optional
        The directory that the sources' paths are relative to.
    sample, index : path or DataFrame, optional
        Replacements for the registry's tables of these names.
    write : bool, default True
        If False, nothing is written.
    plugins : path or list of paths, optional
    skip_checks : str or list of str, optional

    Returns
    -------
    Submission
    """
    check_write_arguments(output, write)
    if not isinstance(sources, Mapping | None):
        raise KensembleError(f"sources must be a dict of predictions by source name, not {type(sources).__name__}")
    files = frozen_commands.NewFiles(
        root=as_path(root),
        test=None if test is None else os.fspath(test),
        sources={str(name): as_predictions(value) for name, value in (sources or {}).items()},
        sample=sample,
        index=index,
    )
    result = frozen_commands.apply(
        Path(frozen).expanduser(),
        as_path(output),
        files,
        as_paths(plugins),
        as_list(skip_checks),
        write=write,
        keep_frames=True,
    )
    return Submission(result)


def list_frozen_sources(frozen: PathLike, *, plugins: Paths = (), skip_checks: str | Sequence[str] = ()) -> list[str]:
    """List the sources whose test predictions `apply` needs. None of their files need exist.

    Parameters
    ----------
    frozen : path
    plugins : path or list of paths, optional
    skip_checks : str or list of str, optional

    Returns
    -------
    list of str
    """
    path = Path(frozen).expanduser()
    return frozen_commands.list_frozen_sources(path, as_paths(plugins), as_list(skip_checks)).sources
