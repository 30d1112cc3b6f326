"""Simulate the public and private leaderboards of past runs, by resampling their held-out predictions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from kensemble._utils.arrays import Array
from kensemble._utils.formatting import format_path
from kensemble._utils.notes import note, suppress_notes
from kensemble._utils.progress import report_progress
from kensemble.commands.restore import PastRun
from kensemble.data.context import open_context
from kensemble.exceptions import KensembleError
from kensemble.io.cells import cast_to_text
from kensemble.ledger.snapshot import make_absolute_path
from kensemble.pipeline.blend import fit_blend
from kensemble.pipeline.bootstrap import SIMULATION_COUNT, simulate_scores
from kensemble.plugin.truth import Truth

_NOISE_LEVEL = 0.95
_MIN_SHARED_ROW_FRACTION = 0.5
_MIN_DEFINED_FRACTION = 0.1
_REFIT_TOLERANCE = 1e-6  # relative, of the held-out score
_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class ShakeUp:
    """The sizes of a simulation, and its results that belong to no single run."""

    public_fraction: float
    public_rows: int
    private_rows: int
    held_out_rows: int
    simulations: int
    reference: str  # the run from which `public_noise` is measured
    chance_same_leader: float  # that one run is first on both leaderboards


@dataclass(frozen=True)
class RunChances:
    chance_first: float  # on the private rows
    chance_first_public: float
    public_noise: float | None  # the 95th percentile of the sampling error of its public difference from the reference


@dataclass(frozen=True, eq=False)
class _HeldOutPredictions:
    """The scored OOF rows of one run."""

    keys: pl.DataFrame  # the ids as text, in columns that are named by position
    truth: Truth
    values: Array  # (rows[, columns])


def simulate_shake_up(
    runs: Mapping[str, PastRun], test_row_count: int, public_fraction: float, plugins: Sequence[Path]
) -> tuple[ShakeUp | None, dict[str, RunChances]]:
    """Return the simulation and the chances of each key of `runs`; the first run that is included is the reference.

    A run whose held-out predictions cannot be reproduced is left out with a note.
    """
    held_out = {}
    for index, (run_id, run) in enumerate(runs.items()):
        report_progress("Refitting runs", index, len(runs))
        with _note_omission(run_id):
            held_out[run_id] = _reproduce_held_out(run, plugins)
    truth, preds = _align_runs(held_out) if held_out else (None, {})
    if truth is None or len(preds) < 2:
        note("no shake-up is simulated: it needs the held-out predictions of two runs, built with oof and labels")
        return None, {}

    public_row_count = max(round(public_fraction * test_row_count), 1)
    private_row_count = max(test_row_count - public_row_count, 1)
    values = list(preds.values())
    # Different seeds make the two sets of rows independent.
    public = truth.loss_sign * simulate_scores(replace(truth, seed=truth.seed + 1), values, public_row_count)
    private = truth.loss_sign * simulate_scores(truth, values, private_row_count)
    is_defined = np.isfinite(public).all(axis=0) & np.isfinite(private).all(axis=0)
    if is_defined.sum() < _MIN_DEFINED_FRACTION * SIMULATION_COUNT:
        note(f"no shake-up is simulated: there are too few rows or groups to resample {truth.metric.name}")
        return None, {}
    if len(truth) < private_row_count:
        note("there are fewer held-out rows than private rows, so the chances overstate the held-out differences")

    public = public[:, is_defined]
    public_wins = _share_wins(public)
    private_wins = _share_wins(private[:, is_defined])
    differences = public - public[0]
    noise = np.quantile(np.abs(differences - differences.mean(axis=1, keepdims=True)), _NOISE_LEVEL, axis=1)
    chances = {
        run_id: RunChances(
            chance_first=float(private_wins[index].mean()),
            chance_first_public=float(public_wins[index].mean()),
            public_noise=float(noise[index]) if index else None,
        )
        for index, run_id in enumerate(preds)
    }
    shake_up = ShakeUp(
        public_fraction=public_fraction,
        public_rows=public_row_count,
        private_rows=private_row_count,
        held_out_rows=len(truth),
        simulations=int(is_defined.sum()),
        reference=next(iter(preds)),
        chance_same_leader=float((public_wins * (private_wins > 0)).sum(axis=0).mean()),
    )
    return shake_up, chances


def _share_wins(losses: Array) -> Array:
    """Return each run's share of first place in each simulation, (runs, simulations). Tied runs share equally."""
    is_first = np.isclose(losses, losses.min(axis=0), rtol=_TIE_TOLERANCE, atol=0)
    return is_first / is_first.sum(axis=0)


@contextmanager
def _note_omission(run_id: str) -> Iterator[None]:
    try:
        yield
    except KensembleError as error:
        note(f"run {run_id} is left out of the shake-up: {' '.join(map(str.strip, error.problems))}")


def _reproduce_held_out(run: PastRun, plugins: Sequence[Path]) -> _HeldOutPredictions:
    """Refit `run` from its snapshot; raise `KensembleError` unless its inputs and its score are the recorded ones."""
    if run.row.score is None:
        raise KensembleError("it has no held-out score in the current metric")
    with suppress_notes():  # they were reported when the run was built
        registry = run.create_loader(plugins).load_oof_registry(run.snapshot)
        with open_context(registry, True) as context:
            oof_fit = fit_blend(context, registry.blend, None)
            digests = context.inputs.compute_digests()
            context.inputs.verify_unchanged()
            score = oof_fit.evaluation.held_out_score
    for name, recorded_digest in run.snapshot.inputs.items():
        path = make_absolute_path(name, run.ledger.directory)
        # The digest of a large file depends on the order of its columns, so only the score verifies such a file.
        if not recorded_digest.startswith("values:") and digests.get(path, recorded_digest) != recorded_digest:
            raise KensembleError(f"{format_path(path)} has changed")
    if not math.isclose(score, run.row.score, rel_tol=_REFIT_TOLERANCE):
        raise KensembleError(f"refitting it gives the held-out score {score:.8g}, not the recorded {run.row.score:.8g}")

    ids = oof_fit.labelled.oof.ids
    rows = oof_fit.evaluation.scored_rows
    id_frame = ids.slice(0, len(ids))[rows]
    keys = pl.DataFrame({str(index): cast_to_text(column) for index, column in enumerate(id_frame)})
    return _HeldOutPredictions(keys, oof_fit.labelled.truth.take(rows), oof_fit.evaluation.held_out[rows])


def _align_runs(held_out: Mapping[str, _HeldOutPredictions]) -> tuple[Truth, dict[str, Array]]:
    """Return the labels of the rows that the runs share, and each run's predictions of those rows."""
    # If any run declares groups, they apply to all of them.
    base = max(held_out.values(), key=lambda run: run.truth.resampling_groups is not None)
    is_shared = np.ones(len(base.truth), bool)
    preds = {}
    for run_id, run in held_out.items():
        with _note_omission(run_id):
            preds[run_id], is_shared = _align_run(run, base, is_shared)
    return base.truth.take(is_shared), {run_id: values[is_shared] for run_id, values in preds.items()}


def _align_run(run: _HeldOutPredictions, base: _HeldOutPredictions, is_shared: Array) -> tuple[Array, Array]:
    """Return the predictions of `run` in the rows and columns of `base`, and `is_shared` without the rows it lacks."""
    rows = np.full(len(base.truth), -1)
    if run.keys.width == base.keys.width:
        matches = base.keys.with_row_index("base_row").join(run.keys.with_row_index("row"), on=base.keys.columns)
        rows[matches["base_row"].to_numpy()] = matches["row"].to_numpy()
    is_shared = is_shared & (rows >= 0)
    if is_shared.mean() < _MIN_SHARED_ROW_FRACTION:
        raise KensembleError("its OOF ids are not those of the other runs")

    values = run.values[rows]
    y = run.truth.y[rows[is_shared]]
    if y.ndim == 2 and sorted(run.truth.columns) == sorted(base.truth.columns):
        column_order = [run.truth.columns.index(name) for name in base.truth.columns]
        y = y[:, column_order]
        values = values[:, column_order] if values.ndim == 2 else values
    base_y = base.truth.y[is_shared]
    if y.dtype != base_y.dtype or not np.array_equal(y, base_y, equal_nan=y.dtype.kind == "f"):
        raise KensembleError("its labels differ from those of the other runs")
    return values, is_shared
