"""Fit a combiner that is declared with `public_scores=True`: gather the scores, and read the test rows once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kensemble._utils.arrays import Array, compute_weighted_mean
from kensemble._utils.formatting import format_count, format_items
from kensemble._utils.notes import suppress_notes
from kensemble.data.context import open_context
from kensemble.data.dataset import Dataset
from kensemble.data.submission import load_test_dataset
from kensemble.exceptions import KensembleError, PluginError
from kensemble.ledger.database import Ledger
from kensemble.ledger.recipe import serialize_blend
from kensemble.ledger.runs import read_details, select_runs
from kensemble.ledger.snapshot import make_relative_path
from kensemble.pipeline.statistics import SegmentStatistics
from kensemble.pipeline.transform import SegmentStream, report_all_source_errors
from kensemble.plugin.leaderboard import Leaderboard, LeaderboardFit, PublicScore
from kensemble.plugin.manager import PluginCatalog
from kensemble.plugin.step import Step, call_plugin
from kensemble.plugin.traits import ScoreModel, ScoreStatistic
from kensemble.registry.resolved import BlendSpec, ResolvedRegistry
from kensemble.registry.steps import parse_step

_MAX_PAST_RUN_COUNT = 500
_MAX_ERROR_SCORE = 1e150  # its square must be finite
# The recipe keys that determine a source's values before normalization.
_SOURCE_VALUE_KEYS = ("test", "notebook", "dataset", "submission", "registry", "run", "reduce")


def fit_leaderboard_weights(registry: ResolvedRegistry, blend: BlendSpec, cache: bool = True) -> BlendSpec:
    """Return `blend` as a weighted mean, with the weights that its combiner derives from public scores."""
    metric = registry.metric
    if metric is None or metric.traits.score_model is None:
        names = [name for name, plugin in registry.catalog.plugins["metric"].items() if plugin.traits.score_model]
        raise KensembleError(
            f"{blend.combine.name} needs the competition's metric, which must be one of {', '.join(names)}"
        )
    _check_segments(registry, blend)
    score_model = _adapt_score_model(metric.traits.score_model, metric, blend)
    has_postprocessors = bool(blend.postprocess)
    blend, notes = _add_metric_normalizer(registry, blend, score_model, metric)

    with suppress_notes(), open_context(registry, cache) as context:  # the build that follows repeats these notes
        test, _ = load_test_dataset(context, blend.sources)
        with report_all_source_errors(test, blend), np.errstate(all="ignore"):
            gram = _compute_gram(_iter_normalized_blocks(test, blend), score_model.statistic)
        digests = context.inputs.compute_digests()
    if not np.isfinite(gram).all():
        raise KensembleError(f"{blend.combine.name} cannot use values so large that their squares overflow; clip them")

    scores = [
        PublicScore(one_hot, source.config.lb)
        for one_hot, source in zip(np.eye(len(blend.sources)), blend.sources)
        if source.config.lb is not None
    ]
    try:
        scores += _iter_run_scores(registry, blend, score_model, digests)
    except KensembleError as error:
        notes.append(f"past runs' scores are not used: {error}")
    _check_scores(scores, score_model, metric)

    source_names = tuple(source.name for source in blend.sources)
    prior = np.array([source.weight for source in blend.sources])
    fit = _call_combiner(blend.combine, Leaderboard(source_names, prior, scores, score_model, gram, len(test.ids)))
    scores_whole_blend = len(test.columns) == 1 or metric.per or score_model.pools_columns
    forecast = fit.forecast if scores_whole_blend and not has_postprocessors else None
    notes.append(_describe_fit(scores if fit.scores is None else fit.scores, forecast, metric))
    blend = set_leaderboard_weights(blend, dict(zip(source_names, fit.weights.tolist())))
    return replace(blend, notes=tuple(notes), forecast=forecast)


def set_leaderboard_weights(blend: BlendSpec, weights: Mapping[str, float]) -> BlendSpec:
    """Return `blend` as the mean under `weights`. The combiner keeps its name and options, for reports and recipes."""
    sources = tuple(replace(source, learned_weight=weights.get(source.name)) for source in blend.sources)
    traits = replace(blend.combine.traits, public_scores=False, elementwise=True, weighted=True)
    plugin = replace(blend.combine.plugin, function=_combine_with_weights, traits=traits)
    return replace(blend, sources=sources, combine=replace(blend.combine, plugin=plugin))


def _combine_with_weights(preds: Array, weights: Array, **options: Any) -> Array:
    return compute_weighted_mean(preds, weights)


def _call_combiner(step: Step, leaderboard: Leaderboard) -> LeaderboardFit:
    fit = step(leaderboard)
    if not isinstance(fit, LeaderboardFit):
        raise PluginError(f"{step.title} must return a LeaderboardFit, not {type(fit).__name__}.")
    weights = call_plugin(step.title, np.asarray, fit.weights, float)
    if weights.shape != leaderboard.weights.shape or not np.isfinite(weights).all() or weights.sum() <= 0:
        raise PluginError(f"{step.title} must return {len(leaderboard.names)} finite weights with a positive sum.")
    return replace(fit, weights=weights)


def _check_segments(registry: ResolvedRegistry, blend: BlendSpec) -> None:
    names = [source.name for source in blend.sources if set(source.segments) != registry.segments.keys()]
    if names:
        raise KensembleError(
            f"{blend.combine.name} cannot separate {format_items(names)}: each is used in only some segments, while a "
            f"public score is one number over all of {format_items(list(registry.segments))}, and so also reflects "
            "the sources of the other rows. Set the weights by hand, learn them from OOF, or use sources that cover "
            "every segment"
        )


def _check_scores(scores: Sequence[PublicScore], score_model: ScoreModel, metric: Step) -> None:
    low, high = (0, _MAX_ERROR_SCORE) if score_model.statistic is ScoreStatistic.SQUARED_ERROR else (-1, 1)
    for public in scores:
        if not low <= public.score <= high:
            raise KensembleError(f"a leaderboard score of {public.score:g} is not possible for {metric}")


def _adapt_score_model(score_model: ScoreModel, metric: Step, blend: BlendSpec) -> ScoreModel:
    """Return the score model of `metric` when it is averaged over its `per` groups."""
    if not metric.per:
        return score_model
    if score_model.statistic is not ScoreStatistic.SQUARED_ERROR:
        return replace(score_model, normalizer=score_model.normalizer or "zscore")
    if score_model.to_statistic is not float:
        raise KensembleError(
            f"{blend.combine.name} cannot use {metric}: a mean of roots does not give the squared error"
        )
    return score_model


def _add_metric_normalizer(
    registry: ResolvedRegistry, blend: BlendSpec, score_model: ScoreModel, metric: Step
) -> tuple[BlendSpec, list[str]]:
    """Give the score model's normalizer, and its inverse, to sources that have none; return the blend and its notes."""
    if score_model.statistic is ScoreStatistic.SQUARED_ERROR:
        for source in blend.sources:
            for step in source.normalize:
                if step.traits.rescales:
                    raise KensembleError(
                        f"{blend.combine.name} cannot follow {step}: the scores are of the values before it"
                    )
    if not score_model.normalizer or all(source.normalize for source in blend.sources):
        return blend, []
    step = registry.catalog.create_step("normalizer", score_model.normalizer, metric.per)
    sources = tuple(replace(source, normalize=source.normalize or (step,)) for source in blend.sources)
    postprocess = blend.postprocess
    if isinstance(step.traits.inverse, str):
        postprocess = (registry.catalog.create_step("normalizer", step.traits.inverse), *postprocess)
    message = f"for {metric.name}, {blend.combine.name} blends the sources after {step}"
    return replace(blend, sources=sources, postprocess=postprocess), [message]


def _iter_normalized_blocks(test: Dataset, blend: BlendSpec) -> Iterator[Array]:
    """Yield blocks of (sources, rows[, columns]), and check each segment for outliers."""
    for segment in test.segments:
        stream = SegmentStream(test, segment, blend.sources)
        statistics = SegmentStatistics(stream)
        for preds, _ in stream.iter_blocks(statistics.raw):
            yield np.stack(preds)
        statistics.check_outliers(blend.combine)


def _compute_gram(blocks: Iterable[Array], statistic: ScoreStatistic) -> Array:
    """Accumulate `Leaderboard.gram` over `blocks` of (sources, rows[, columns])."""
    is_squared_error = statistic is ScoreStatistic.SQUARED_ERROR
    products = np.zeros((1, 1))
    column_sums = np.zeros((1, 1))
    row_count = 0
    offset = None  # the first block's means; subtracting them avoids cancellation in the covariances
    for block in blocks:
        block = block.reshape(*block.shape[:2], -1)
        if offset is None:
            offset = block.mean(axis=1, keepdims=True)
        block = block - (block[:1] if is_squared_error else offset)
        cells = block.reshape(len(block), -1)
        products = products + cells @ cells.T
        column_sums = column_sums + block.sum(axis=1)
        row_count += block.shape[1]
    if not is_squared_error:
        products = products - column_sums @ column_sums.T / row_count
    return products / (row_count * column_sums.shape[1])


def _describe_fit(scores: Sequence[PublicScore], forecast: float | None, metric: Step) -> str:
    text = f"the weights come from {format_count(len(scores), 'leaderboard score')}"
    run_count = sum(public.run_id is not None for public in scores)
    if run_count:
        text += f", {run_count} of them past runs'"
    if forecast is not None:
        text += f"; the forecast of its public {metric.name} is {forecast:.6g}"
    return f"{text}. This fits the public split, so expect less on the private one"


def _iter_run_scores(
    registry: ResolvedRegistry, blend: BlendSpec, score_model: ScoreModel, digests: Mapping[Path, str]
) -> Iterator[PublicScore]:
    """Yield the scores of the runs that were weighted means of the same files, under the same steps as `blend`."""
    ledger = Ledger(registry.directory)
    recipe = serialize_blend(registry, blend, Path(), registry.directory)
    inputs = {make_relative_path(path, registry.directory): digest for path, digest in digests.items()}
    scored_runs = select_runs(ledger, "public IS NOT NULL", limit=_MAX_PAST_RUN_COUNT)
    for run in {run.digest: run for run in reversed(scored_runs)}.values():
        report, snapshot = read_details(ledger, run.id)
        weights, *other_weights = [segment["weights"] for segment in report["segments"]]
        is_comparable = (
            _is_weighted_mean(snapshot["recipe"]["combine"], registry.catalog)
            and abs(sum(weights.values()) - 1) <= 1e-9
            and all(other == weights for other in other_weights)
            and not snapshot["parts"]
            and all(inputs.get(path, digest) == digest for path, digest in snapshot["inputs"].items())
        )
        matched = _match_weights(weights, snapshot["recipe"], recipe, score_model) if is_comparable else None
        if matched is not None and run.public is not None:
            yield PublicScore(matched, run.public, run.id)


def _is_weighted_mean(combine: Any, catalog: PluginCatalog) -> bool:
    try:
        step = parse_step(combine, "combiner", catalog)
    except KensembleError:  # its plugin is not loaded
        return False
    return step.traits.public_scores or step.evaluate_trait(step.traits.weighted_mean)


def _match_weights(
    weights: Mapping[str, float], run_recipe: Mapping[str, Any], recipe: Mapping[str, Any], score_model: ScoreModel
) -> Array | None:
    """Return a run's `weights` in the order of the sources of `recipe`; None if its sources or steps differ."""
    if run_recipe["output"].get("transform") != recipe["output"].get("transform"):
        return None
    # A single source has the same score with or without the score model's normalizer and its inverse.
    is_single_source = len(weights) == 1 and score_model.normalizer and not run_recipe.get("postprocess")
    if run_recipe.get("postprocess") != recipe.get("postprocess") and not is_single_source:
        return None
    keys = list(_SOURCE_VALUE_KEYS)
    if not is_single_source or any(source.get("normalize") for source in run_recipe["sources"].values()):
        keys.append("normalize")
    identities = [[source.get(key) for key in keys] for source in recipe["sources"].values()]
    matched = np.zeros(len(identities))
    for name, weight in weights.items():
        identity = [run_recipe["sources"][name].get(key) for key in keys]
        if identity in identities:
            matched[identities.index(identity)] += weight
        elif weight:
            return None
    return matched
