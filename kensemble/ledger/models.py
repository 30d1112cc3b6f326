"""Encode fitted models as JSON data and decode them. Decoding imports nothing that the data names."""

import base64
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from kensemble.builtin.auto import Auto
from kensemble.builtin.auto.candidates import Calibrated
from kensemble.builtin.auto.splines import SplineStack
from kensemble.builtin.boosted_blend import BoostedBlend
from kensemble.builtin.calibration import Isotonic, Temperature
from kensemble.builtin.confidence import Confidence
from kensemble.builtin.decisions.classes import Multipliers
from kensemble.builtin.decisions.grades import ClassCuts, ColumnCuts, Cuts
from kensemble.builtin.decisions.thresholds import Threshold
from kensemble.builtin.extrapolation import LinearExtrapolation
from kensemble.builtin.features import CategoricalFeature, FeatureEncoder, GroupFeatures, NumericFeature, WithFeatures
from kensemble.builtin.linear.fitting import Coefficients
from kensemble.builtin.linear.model import GroupCoefficients, Linear, Terms
from kensemble.builtin.mixture import Mixture
from kensemble.builtin.postprocessors import Snap
from kensemble.builtin.search.weights import SingleSource
from kensemble.builtin.stacked import Stack
from kensemble.builtin.stacked.boosting import Boosted
from kensemble.builtin.stacked.forest import Forest, Tree
from kensemble.builtin.stacked.networks import Network
from kensemble.exceptions import KensembleError
from kensemble.pipeline.fit import FittedPipeline, FixedCombiner, FixedPostprocessor, LearnedModel
from kensemble.plugin.model import Identity, Model, PerTarget, WeightedMean
from kensemble.plugin.step import Step


@dataclass(frozen=True)
class ModelFormat:
    """The class of one stored tag, and the attribute that each stored field name maps to."""

    model_class: type[Model]
    attributes: Mapping[str, str]

    def get_stored_name(self, attribute: str) -> str:
        return next((name for name, mapped in self.attributes.items() if mapped == attribute), attribute)


def _define_format(model_class: type[Model], /, *names: str, **renamed: str) -> ModelFormat:
    """Define a format from fields stored under their attribute's name, and `stored_name="attribute"` pairs."""
    return ModelFormat(model_class, {name: name for name in names} | renamed)


# The tags and stored field names are a file format and never change. To rename an attribute, replace "old" with
# old="new". A new attribute needs a default value, since older files lack it.
MODEL_FORMATS: dict[str, ModelFormat] = {
    "auto": _define_format(Auto, "blend", "rule", "choice"),
    "boosted-blend": _define_format(
        BoostedBlend,
        "base",
        "link",
        "input_link",
        "source_indices",
        "booster_json",
        "output_scale",
        "split_weights",
        "label_range",
        "uses_features",
    ),
    "calibrated": _define_format(Calibrated, "blend", "calibration"),
    "categorical-feature": _define_format(CategoricalFeature, "column", "categories"),
    "class-cuts": _define_format(ClassCuts, "cuts", grade_of_column="column_grades"),
    "coefficients": _define_format(Coefficients, "shared", "intercept", "penalty", own="per_column"),
    "column-cuts": _define_format(ColumnCuts, "columns"),
    "confidence": _define_format(Confidence, "base", "feature", "strength", "rescale", usual="mean_variance"),
    "cuts": _define_format(Cuts, "at", "grades"),
    "feature-encoder": _define_format(FeatureEncoder, "features", "group_features"),
    "fitted": _define_format(FittedPipeline, "combiner", "postprocessors"),
    "fixed-combiner": _define_format(FixedCombiner, "step", "weights", "names", "probabilities"),
    "fixed-postprocessor": _define_format(FixedPostprocessor, "step", "columns"),
    "forest": _define_format(Forest, "trees"),
    "group-features": _define_format(GroupFeatures, "column", "link"),
    "group-coefficients": _define_format(GroupCoefficients, "column", "keys", "shared", "intercept", own="per_column"),
    "isotonic": _define_format(Isotonic, "knots", "levels", "renormalize"),
    "learned": _define_format(LearnedModel, "title", "model", "combines", "rowwise"),
    "linear": _define_format(Linear, "terms", "coefficients", "encoder", "groups", space="link"),
    "linear-extrapolation": _define_format(LinearExtrapolation, "link", "slope", "intercept", "low", "high"),
    "mixture": _define_format(Mixture, "models", "shares", "description"),
    "multipliers": _define_format(Multipliers, logs="log_factors", source="input_link"),
    "network": _define_format(Network, "weights", "biases", "link", "activation"),
    "numeric-feature": _define_format(NumericFeature, "column", "center", "scale", "has_indicator"),
    "one-source": _define_format(SingleSource, "weights", "clip"),
    "per-target": _define_format(PerTarget, "models", "renormalize"),
    "recalibrated": _define_format(
        SplineStack, "base", "knots", "source_knots", "correction", "label_range", "source_indices"
    ),
    "snap": _define_format(Snap, "values"),
    "stack": _define_format(
        Stack,
        "name",
        "terms",
        "model",
        "extrapolation",
        "uses_features",
        features="spread_features",
        space="link",
        probabilities="returns_probabilities",
    ),
    "temperature": _define_format(Temperature, "temperature", source="input_link", space="link"),
    "terms": _define_format(Terms, "features", space="link", floors="log_offsets", centres="centers"),
    "threshold": _define_format(Threshold, "at"),
    "tree": _define_format(Tree, "children", "inputs", "thresholds", "values", "depth"),
    "unchanged": _define_format(Identity),
    "weights": _define_format(WeightedMean, "weights", "clip"),
    "with-features": _define_format(WithFeatures, "encoder", "model"),
    "xgboost": _define_format(Boosted, "json"),
}

_TAGS_BY_CLASS = {model_format.model_class: tag for tag, model_format in MODEL_FORMATS.items()}
_PLUGIN_TAG_PREFIX = "plugin:"
_STORABLE_DTYPE_KINDS = "biufU"


class ModelSerializationError(KensembleError):
    """A model holds something other than data."""


def encode_model(value: Any, steps: Sequence[Step], owner: str = "the blend") -> Any:
    """Return `value` as JSON data.

    `steps` are the blend's combiner and post-processors, which are stored as indices. `owner` names `value` in errors.
    """
    if isinstance(value, LearnedModel):
        owner = value.title
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _STORABLE_DTYPE_KINDS:
        array = np.asarray(value, value.dtype.newbyteorder("<"))
        shape = list(array.shape) if isinstance(value, np.ndarray) else None
        return {"array": array.dtype.str, "shape": shape, "data": base64.b64encode(array.tobytes()).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, str | int | float | None):
        return value
    if type(value) in (tuple, list):
        items = [encode_model(item, steps, owner) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"mapping": {key: encode_model(item, steps, owner) for key, item in value.items()}}
    if isinstance(value, Step) and value in steps:
        return {"step": steps.index(value)}
    if isinstance(value, Model) and is_dataclass(value):
        tag = _TAGS_BY_CLASS.get(type(value), _PLUGIN_TAG_PREFIX + type(value).__name__)
        model_format = _find_format(tag, steps)
        if model_format and model_format.model_class is type(value):
            stored_fields = {
                model_format.get_stored_name(field.name): encode_model(getattr(value, field.name), steps, owner)
                for field in fields(value)
                if field.init
            }
            return {"model": tag, "fields": stored_fields}
    description = "a function" if callable(value) else f"an object of type {type(value).__name__}"
    raise ModelSerializationError(
        f"{owner} cannot be frozen: its fitted model is or contains {description}. Return a kensemble.Model, "
        "defined at the top level of its module, that is a dataclass of numbers, text, arrays, tuples and other models"
    )


def decode_model(data: Any, steps: Sequence[Step]) -> Any:
    """Invert `encode_model`; raise `KensembleError` for invalid `data`."""
    try:
        return _decode_value(data, steps)
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise KensembleError(f"the stored model is damaged, or its plugin has changed ({error})") from None


def _decode_value(data: Any, steps: Sequence[Step]) -> Any:
    match data:
        case list():
            return tuple(_decode_value(item, steps) for item in data)
        case {"array": str(dtype), "shape": shape, "data": str(text)} if np.dtype(dtype).kind in _STORABLE_DTYPE_KINDS:
            array = np.frombuffer(base64.b64decode(text, validate=True), dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
        case {"float": text}:
            return float(text)
        case {"list": list(items)}:
            return list(_decode_value(items, steps))
        case {"mapping": items}:
            return {key: _decode_value(item, steps) for key, item in items.items()}
        case {"step": index}:
            return steps[index]
        case {"model": tag, "fields": stored_fields}:
            return _decode_tagged_model(tag, stored_fields, steps)
        case dict():
            raise ValueError("an entry has an unknown type")
    return data


def _decode_tagged_model(tag: str, stored_fields: Mapping[str, Any], steps: Sequence[Step]) -> Model:
    model_format = _find_format(tag, steps)
    if model_format is None:
        advice = (
            "the blend's plugins no longer define it" if tag.startswith(_PLUGIN_TAG_PREFIX) else "upgrade kensemble"
        )
        raise KensembleError(f"unknown model '{tag}'; {advice}")
    arguments = {
        model_format.attributes.get(name, name): _decode_value(item, steps) for name, item in stored_fields.items()
    }
    return model_format.model_class(**arguments)


def _find_format(tag: str, steps: Sequence[Step]) -> ModelFormat | None:
    """Return the format of `tag`. A plugin's model is stored under its own attribute names."""
    if tag in MODEL_FORMATS:
        return MODEL_FORMATS[tag]
    for model_class in _list_plugin_model_classes(steps):
        if tag == _PLUGIN_TAG_PREFIX + model_class.__name__:
            return _define_format(model_class)
    return None


def _list_plugin_model_classes(steps: Sequence[Step]) -> list[type[Model]]:
    """List the uniquely named top-level `Model` dataclasses in the modules or packages that define `steps`."""
    packages = {getattr(step.plugin.function, "__module__", "").partition(".")[0] for step in steps} - {"kensemble"}
    model_classes = {
        model_class
        for model_class in _iter_subclasses(Model)
        if model_class.__module__.partition(".")[0] in packages
        and getattr(sys.modules.get(model_class.__module__), model_class.__name__, None) is model_class
        and hasattr(model_class, "__dataclass_fields__")
    }
    name_counts = Counter(model_class.__name__ for model_class in model_classes)
    return [model_class for model_class in model_classes if name_counts[model_class.__name__] == 1]


def _iter_subclasses(parent: type[Model]) -> Iterator[type[Model]]:
    for child in parent.__subclasses__():
        yield child
        yield from _iter_subclasses(child)
