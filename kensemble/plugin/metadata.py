"""Row metadata: the columns of a row other than its predictions and labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from kensemble._utils.arrays import Array, make_read_only
from kensemble._utils.formatting import suggest_choice
from kensemble.exceptions import KensembleError


class MissingMetadataError(KensembleError, KeyError):
    """A step asked for a metadata column that its rows do not have."""


class Metadata(Mapping[str, Array]):
    """A read-only mapping of column name to an array shaped (rows,). A column is read on first access.

    Numbers are float64, with NaN where missing. Text has dtype object, with None where missing.

    Parameters
    ----------
    names : sequence of str
        The available columns.
    read_column : callable
        Returns the array for one of `names`.
    origin : str, optional
        Where the columns come from, for error messages.
    """

    def __init__(self, names: Sequence[str], read_column: Callable[[str], Array], origin: str = "these rows") -> None:
        self.origin = origin
        self._names = names
        self._read_column = read_column
        self._columns: dict[str, Array] = {}
        self._loaded_names: set[str] = set()  # shared with the results of `take`

    @classmethod
    def from_columns(cls, columns: Mapping[str, Array], origin: str = "these rows") -> "Metadata":
        """Wrap arrays that are already in memory."""
        metadata = cls(tuple(columns), columns.__getitem__, origin)
        metadata._loaded_names.update(columns)
        return metadata

    def take(self, rows: Array | slice) -> "Metadata":
        """Return the metadata of `rows`: row indices, a boolean mask or a slice."""
        if not self._names:
            return self
        subset = Metadata(self._names, partial(self._take_column, rows), self.origin)
        subset._loaded_names = self._loaded_names
        return subset

    def _take_column(self, rows: Array | slice, name: str) -> Array:
        return self[name][rows]

    def require_column(self, name: str) -> None:
        """Raise `MissingMetadataError`, a `KeyError`, unless the column `name` exists."""
        if name not in self._names:
            advice = suggest_choice(str(name), self._names) if self._names else ""
            raise MissingMetadataError(f"no metadata column '{name}' in {self.origin}. {advice}".strip())

    def __getitem__(self, name: str) -> Array:
        if name not in self._columns:
            self.require_column(name)
            self._columns[name] = make_read_only(self._read_column(name))
            self._loaded_names.add(name)
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process cannot use this one's open files. The final fit runs here before any fold is sent away, so
        # the columns that it has read are the ones that the folds need.
        columns = {name: self[name] for name in self._names if name in self._loaded_names}
        return Metadata.from_columns, (columns, self.origin)


NO_METADATA = Metadata.from_columns({})
