"""The exceptions that users see."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class KensembleError(Exception):
    """Invalid input. The command line prints the problems and exits with status 2.

    Attributes
    ----------
    problems : tuple of str
        One message for each problem.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class SourceError(KensembleError):
    """Raised by a combiner that cannot use one source; kensemble adds the source's name to the message.

    Parameters
    ----------
    position : int
        The source's index along the first axis of `preds`.
    problem : str
    """

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position
        self.args = (position, problem)  # pickle passes these to __init__ in a worker process

    def get_source_name(self, names: Sequence[str]) -> str:
        """Return the source's name, or its number from 1 if `names` is empty."""
        return names[self.position] if names else str(self.position + 1)


class PluginError(KensembleError):
    """A plugin raised an exception, or returned a value that violates its contract."""


def run_collecting_errors(tasks: Iterable[Callable[[], T]]) -> list[T]:
    """Run every task and return the results, or raise one `KensembleError` with the problems of all that fail."""
    results = []
    problems: list[str] = []
    for task in tasks:
        try:
            results.append(task())
        except KensembleError as error:
            problems += error.problems
    if problems:
        raise KensembleError(*dict.fromkeys(problems))
    return results
