"""The built-in metrics, in numpy alone.

Each takes labels `y` and predictions `pred` of one shape, (rows,) or (rows, columns), and optional sample weights
`weight`, (rows,). Several columns are scored separately and averaged, unless they are the classes of one label.
"""

from kensemble.builtin.metrics.correlation import pearson, spearman
from kensemble.builtin.metrics.labels import accuracy, balanced_accuracy, f1, fbeta, mcc, pfbeta, qwk
from kensemble.builtin.metrics.mapk import mapk
from kensemble.builtin.metrics.probability import balanced_logloss, brier, kl, logloss
from kensemble.builtin.metrics.ranking import auc, average_precision, gini, partial_auc
from kensemble.builtin.metrics.regression import (
    gaussian_log_likelihood,
    mae,
    mape,
    median_absolute_error,
    mse,
    pinball,
    r2,
    rmse,
    rmsle,
    rmspe,
    smape,
)
from kensemble.builtin.metrics.survival import concordance

__all__ = [
    "accuracy",
    "auc",
    "average_precision",
    "balanced_accuracy",
    "balanced_logloss",
    "brier",
    "concordance",
    "f1",
    "fbeta",
    "gaussian_log_likelihood",
    "gini",
    "kl",
    "logloss",
    "mae",
    "mape",
    "mapk",
    "mcc",
    "median_absolute_error",
    "mse",
    "partial_auc",
    "pearson",
    "pfbeta",
    "pinball",
    "qwk",
    "r2",
    "rmse",
    "rmsle",
    "rmspe",
    "smape",
    "spearman",
]
