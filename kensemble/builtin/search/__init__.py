"""Combiners that search for the weights with the best score on the labelled rows."""

from kensemble.builtin.search.exhaustive import best, grid
from kensemble.builtin.search.selection import greedy

__all__ = ["best", "greedy", "grid"]
