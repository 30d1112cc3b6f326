"""Measure the distribution shift from a source's OOF predictions to its test predictions."""

from dataclasses import dataclass

import numpy as np

from kensemble._utils.arrays import Array

# Averaging fold models on the test rows alone causes KS distances of up to about 0.17.
_MIN_DISTANCE = 0.2
_KS_CRITICAL_VALUE = 1.95  # at a significance level of 0.001


@dataclass(frozen=True)
class Drift:
    """The shift, before normalizing, of the column with the largest distance."""

    distance: float  # Kolmogorov-Smirnov
    shift: float  # of the mean, in OOF standard deviations
    scale: float  # test std / OOF std
    clear: bool  # the distance is both large and significant


def measure_drift(oof: Array, test: Array) -> Drift:
    """Compare two arrays shaped (rows[, columns])."""
    from scipy.stats import ks_2samp

    oof = oof.reshape(len(oof), -1)
    test = test.reshape(len(test), -1)
    with np.errstate(all="ignore"):
        distances = ks_2samp(oof, test, method="asymp").statistic
        column = int(np.argmax(distances))
        oof_std = oof[:, column].std()
        shift = (test[:, column].mean() - oof[:, column].mean()) / oof_std
        scale = test[:, column].std() / oof_std
    # The logarithm is a Bonferroni correction for the number of columns.
    critical_distance = np.sqrt((_KS_CRITICAL_VALUE**2 + np.log(len(distances)) / 2) * (1 / len(oof) + 1 / len(test)))
    distance = float(distances[column])
    return Drift(distance, float(shift), float(scale), bool(distance > max(_MIN_DISTANCE, critical_distance)))
