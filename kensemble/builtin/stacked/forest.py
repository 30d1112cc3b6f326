"""A random forest as the second-level model, stored as arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array
from kensemble.builtin.stacked.problem import Problem
from kensemble.plugin.model import Model, Spread

_MAX_ROWS_PER_TREE = 10_000


@dataclass(frozen=True, eq=False)
class Tree(Model):
    """A regression tree, as arrays indexed by node. A leaf is its own child, so every row can take `depth` steps."""

    children: Array  # (nodes, 2)
    inputs: Array  # the input column that each node splits on
    thresholds: Array
    values: Array  # (nodes, columns)
    depth: int

    def predict(self, preds: Array, spread: Spread) -> Array:
        rows = np.arange(len(preds))
        nodes = np.zeros(len(preds), np.intp)
        for _ in range(self.depth):
            goes_right = preds[rows, self.inputs[nodes]] > self.thresholds[nodes]
            nodes = self.children[nodes, goes_right.view(np.uint8)]
        return self.values[nodes]


@dataclass(frozen=True, eq=False)
class Forest(Model):
    trees: tuple[Tree, ...]

    def predict(self, preds: Array, spread: Spread) -> Array:
        inputs = preds.astype(np.float32)  # the precision in which scikit-learn chose the thresholds
        return sum((tree.predict(inputs, {}) for tree in self.trees), np.zeros(1)) / len(self.trees)


def fit_forest(problem: Problem) -> Model:
    """Fit regression trees, for classes too: on one-hot labels they split as Gini does, and labels may be soft."""
    from sklearn.ensemble import RandomForestRegressor

    row_count = min(len(problem.inputs), _MAX_ROWS_PER_TREE)
    forest = RandomForestRegressor(min_samples_leaf=max(2, round(row_count**0.5 / 3)), max_features="sqrt")
    if len(problem.inputs) > row_count and problem.params.get("bootstrap", True):
        forest.set_params(max_samples=row_count)
    problem.fit_sklearn(forest, problem.inputs, problem.flat_labels, problem.weights)
    trees = tuple(_convert_tree(estimator.tree_) for estimator in forest.estimators_)
    return problem.verify_model(Forest(trees), forest.predict(problem.verification_inputs))


def _convert_tree(tree: Any) -> Tree:
    """Convert a scikit-learn `tree_`, whose leaves have negative children and features."""
    children = np.column_stack([tree.children_left, tree.children_right])
    return Tree(
        children=np.where(children < 0, np.arange(len(children))[:, None], children),
        inputs=np.maximum(tree.feature, 0),
        thresholds=tree.threshold.copy(),
        values=tree.value[:, :, 0].copy(),
        depth=int(tree.max_depth),
    )
