"""The result of `blend`, `build` and `apply`: the report, the test predictions and the held-out predictions."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_path
from kensemble.api.results import Result
from kensemble.commands.build_report import BuildRecord
from kensemble.data.inputs import InputFiles, compute_file_digest
from kensemble.exceptions import KensembleError

if TYPE_CHECKING:
    import pandas as pd

    from kensemble.commands.build import BuildResult


class Predictions(ABC):
    """A table of ids and predictions."""

    _id_columns: tuple[str, ...]

    @abstractmethod
    def to_polars(self) -> pl.DataFrame:
        """Return the ids and the predictions.

        Returns
        -------
        polars.DataFrame of shape (rows, id columns + prediction columns)
        """

    def to_pandas(self, index: bool = False) -> "pd.DataFrame":
        """Return the ids and the predictions.

        Parameters
        ----------
        index : bool, default False
            Make the ids the index, for alignment with other pandas objects.

        Returns
        -------
        pandas.DataFrame of shape (rows, id columns + prediction columns)
        """
        frame = self.to_polars().to_pandas()
        return frame.set_index(list(self._id_columns)) if index and self._id_columns else frame

    def to_numpy(self) -> Array:
        """Return the predictions without the ids.

        Returns
        -------
        ndarray of shape (rows,) or (rows, columns)
        """
        frame = self.to_polars().drop(pl.selectors.by_name(self._id_columns))
        if frame.width == 1:
            return frame.to_series().to_numpy(writable=True)
        return frame.to_numpy(writable=True)


class HeldOutPredictions(Predictions):
    """The blend's prediction of each scored OOF row by the fit that excluded its fold, as `save_oof` writes it."""

    def __init__(self, frame: pl.DataFrame, id_columns: tuple[str, ...]) -> None:
        self._frame = frame
        self._id_columns = id_columns

    def to_polars(self) -> pl.DataFrame:
        return self._frame.clone()

    def __repr__(self) -> str:
        return repr(self._frame)


class Submission(Result[BuildRecord], Predictions):
    """A blended submission. `to_pandas`, `to_polars` and `to_numpy` return its rows.

    Attributes
    ----------
    id : str
        The run's id.
    output : str or None
        The path of the written file.
    score : Score or None
        With labels, the metric's `held_out` and `in_sample` values.
    segments : list of SegmentRecord
    notes : list of str
    """

    def __init__(self, result: "BuildResult") -> None:
        super().__init__(result.record)
        self._frames = result.frames
        self._id_columns = result.ids
        self._digits = result.registry.config.output.digits
        self._path = Path(os.path.abspath(result.path))
        self._oof = None if result.oof_frame is None else HeldOutPredictions(result.oof_frame, result.oof_ids)
        # Of a large submission, only a frame without rows is kept, and the rows are read from the file.
        is_only_on_disk = bool(result.frames) and result.frames[0].is_empty()
        self._find_loader = result.registry.catalog.find_loader if is_only_on_disk else None

    @classmethod
    def render(cls, record: BuildRecord) -> Iterable[Any]:
        from kensemble.report.build import render_build

        return render_build(record)

    @property
    def weights(self) -> dict[str, float]:
        """Each source's effective weight by name; empty for a combiner that has no weights."""
        if len(self.record.segments) > 1:
            raise KensembleError("each segment has its own weights; see .segments")
        return self.record.segments[0].weights

    @property
    def oof(self) -> HeldOutPredictions:
        """The held-out predictions, with `to_numpy()`, `to_pandas()` and `to_polars()`."""
        if self._oof is None:
            raise KensembleError(
                "there are no held-out predictions, since this result was not fitted on oof and labels"
            )
        return self._oof

    def to_polars(self) -> pl.DataFrame:
        if not self._frames:
            raise KensembleError("this build had no test files, so it has only held-out predictions; see .oof")
        frame = self._read_output() if self._find_loader else pl.concat(self._frames, how="vertical_relaxed")
        if self._digits is None:
            return frame
        return frame.with_columns(pl.selectors.float().round(self._digits))

    def _read_output(self) -> pl.DataFrame:
        assert self._find_loader
        if not self._path.is_file() or compute_file_digest(self._path) != self.record.summary.digest:
            raise KensembleError(
                f"{format_path(self._path)} has changed since run {self.record.id} wrote it; build again"
            )
        schema = self._frames[0].schema
        parse_types = {name: pl.Float64 if dtype.is_float() else pl.String for name, dtype in schema.items()}
        return InputFiles(self._find_loader).open(self._path).read(parse_types).cast(schema)


def check_write_arguments(output: object, write: bool) -> None:
    """Reject an `output` that `write=False` would ignore."""
    if output is not None and not write:
        raise KensembleError("write=False writes no output; give only one of them")
