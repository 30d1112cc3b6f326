"""Test the JSON Schema that `kensemble schema` prints for editors."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator

from kensemble.commands.schema import create_registry_schema
from kensemble.registry.catalog import load_catalog

VALID_REGISTRIES = [
    "sources: [a.csv, b.csv]",
    "sources: a.csv",
    "sources: {a: 2, b: , 7: {weight: 0.5, lb: 0.81, segment: [x, y], enabled: false}}",
    "{sources: [a], id: [site, day], test: '{name}.csv', output: out.csv, plugins: here, sample: s.csv}",
    "{sources: [a], oof: {path: '{name}.csv', draws: 0..10, models: 3, columns: 0}, labels: y, cv: 10, metric: auc}",
    "{sources: [a], labels: {columns: [y, z], positive: 1}, cv: {column: fold}, metric: {use: pearson, per: cell}}",
    "{sources: [a], segments: {x: {rows: [0, 5]}, y: {where: {kind: b}}}, reduce: median}",
    "{sources: [a], normalize: [rank, {use: zscore, per: cell}], combine: {use: greedy, rounds: 5}}",
    "{sources: [a], postprocess: [{use: clip, low: 0}, {use: topk, k: 3}], reduce: {draws: mean, models: gmean}}",
    "{sources: [a], variants: {v: {sources: [a], normalize: none}}, output: {transform: expm1, digits: 4}}",
    "{sources: [a], combine: {use: stacked, model: xgboost, features: std, params: {max_depth: 2}}}",
]
INVALID_REGISTRIES = [
    "id: x",
    "sources: []",
    "sources: [a, a]",
    "sources: {a: {wieght: 2}}",
    "sources: {a: heavy}",
    "{sources: [a], combnie: mean}",
    "{sources: [a], combine: meen}",
    "{sources: [a], combine: rank}",
    "{sources: [a], combine: [mean, median]}",
    "{sources: [a], combine: sorted}",
    "{sources: [a], combine: {rounds: 5}}",
    "{sources: [a], combine: {use: greedy, runds: 5}}",
    "{sources: [a], combine: {use: greedy, rounds: many}}",
    "{sources: [a], combine: {use: mean, per: cell}}",
    "{sources: [a], metric: {use: f1, average: micra}}",
    "{sources: [a], cv: 1}",
    "{sources: [a], labels: {path: train.csv}}",
    "{sources: [a], segments: {x: {rows: [0, -1]}}}",
    "{sources: [a], segments: {x: {rows: 5}}}",
    "{sources: [a], variants: {v: {postprocess: [argmax, nothing]}}}",
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(create_registry_schema(load_catalog()), allow_nan=False))
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.parametrize("registry", VALID_REGISTRIES)
def test_schema_accepts_valid_registry(validator, registry):
    validator.validate(yaml.safe_load(registry))


@pytest.mark.parametrize("registry", INVALID_REGISTRIES)
def test_schema_rejects_invalid_registry(validator, registry):
    assert not validator.is_valid(yaml.safe_load(registry))


def test_every_key_has_a_type(validator):
    schema = validator.schema
    models = [schema, *(model.get("anyOf", [model])[0] for model in schema["$defs"].values())]
    keys = [(key, value) for model in models for key, value in model.get("properties", {}).items()]
    assert len(keys) > 40
    assert [key for key, value in keys if not value.keys() & {"type", "anyOf", "$ref"}] == []


def test_schema_includes_user_plugin_and_its_options(workspace):
    workspace.write_file(
        "plugin.py",
        """
        import enum
        import numpy as np
        from kensemble import normalizer

        class Side(enum.Enum):
            LOW = "low"

        @normalizer
        def squash(x, *, side: Side, floor=0.5, table: np.ndarray = None):
            return x
        """,
    )
    validator = Draft7Validator(json.loads(workspace.run_successfully("schema", "--plugins", "plugin.py")))

    def is_valid_normalizer(step):
        return validator.is_valid({"sources": ["a"], "normalize": step})

    assert is_valid_normalizer({"use": "squash", "side": "low", "floor": 1, "table": [1], "per": "cell"})
    assert not is_valid_normalizer({"use": "squash", "side": "high"})
    assert not is_valid_normalizer({"use": "squash", "side": "low", "floor": "x"})
    assert not is_valid_normalizer("squash")
    assert "squash" not in workspace.run_successfully("schema")
    assert "missing.py" in workspace.run_expecting_error("schema", "--plugins", "missing.py")
