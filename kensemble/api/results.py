"""The base class of the API's results, which wrap a command's record and display its report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kensemble._utils.serialization import to_json_data
from kensemble.api.arguments import PathLike, as_path
from kensemble.registry.resolver import RegistryLike

if TYPE_CHECKING:
    import pandas as pd

Record = TypeVar("Record")
ResultType = TypeVar("ResultType", bound="Result[Any]")


class Result(ABC, Generic[Record]):
    """The result of a command. It prints as the command's report, and Jupyter displays it as tables.

    Attributes
    ----------
    record : dataclass
        What the command returned. Its fields, which are the keys of `--json`, are attributes of the result too.
    """

    def __init__(self, record: Record) -> None:
        self.record = record

    @classmethod
    @abstractmethod
    def render(cls, record: Record) -> Iterable[Any]:
        """Return the tables and lines of the report on `record`."""

    def to_dict(self) -> Any:
        """Return what the command prints with `--json`.

        Returns
        -------
        dict, or list of dict for `runs`
        """
        return to_json_data(self.record)

    def __getattr__(self, name: str) -> Any:
        if name not in self._list_field_names():
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.record, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._list_field_names()]

    def _list_field_names(self) -> list[str]:
        record = vars(self).get("record")  # absent while `copy` or `pickle` creates the instance
        return [field.name for field in fields(record)] if is_dataclass(record) else []

    def __repr__(self) -> str:
        from kensemble.report.notebook import render_text

        return render_text(self.render(self.record))

    def _repr_html_(self) -> str:
        from kensemble.report.notebook import render_html

        return render_html(self.render(self.record))


def run_with_page(command: Callable[[], ResultType], html: PathLike | None, registry: RegistryLike) -> ResultType:
    """Run `command`, and write its report to `html` if that is given. The path is checked before the command runs."""
    path = as_path(html)
    if path is None:
        return command()
    from kensemble.report.page import check_page_path, write_page

    check_page_path(path, registry)
    result = command()
    result.record = write_page(result.record, path, result.render, registry)
    return result


def create_frame(rows: Iterable[Mapping[str, Any]]) -> "pd.DataFrame":
    """Return `rows` as a DataFrame, without the columns that have no value."""
    import pandas as pd

    return pd.DataFrame(list(rows)).dropna(axis="columns", how="all")
